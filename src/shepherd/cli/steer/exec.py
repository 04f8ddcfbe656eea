"""`shepherd exec`."""

import shlex
import sys
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, running
from shepherd.trace import export
from shepherd.trace.outcomes import ShellResult, raw

_TIMED_OUT = 124  # As timeout(1) has it.


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] RUN -- COMMAND..."
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "command", metavar="COMMAND", nargs="*", default=[], help="one word is a line of bash; more are quoted"
    )
    parser.add_argument("--timeout", type=common.positive(float), metavar="SECONDS")
    common.sandbox_options(parser)


def run(args: Namespace) -> int:
    if not (words := args.command):
        raise common.UsageError("No command was given.", f"Write: shepherd exec {args.run} -- COMMAND")
    found = running.workspace(args).get(args.run)
    command = words[0] if len(words) == 1 else shlex.join(words)
    output.status(f"$ {command}")
    result = found.sh(command, args.timeout)
    if args.json:
        output.print_json(export.whole(result.commit))
    else:
        show(result)
    return _TIMED_OUT if result.timed_out else result.exit_code % 256


def show(result: ShellResult) -> None:
    notes = [note["text"] for note in result.notes if note["kind"] != "contact" and not note.get("inferred")]
    output.write(raw(result, "stdout").stream())
    output.write(raw(result, "stderr").stream(), sys.stderr)
    for text in notes or ["timed out"] * result.timed_out:
        output.note(f"[{output.line(text)}]", "yellow")
