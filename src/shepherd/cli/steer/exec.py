"""`shepherd exec`."""

import sys
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, running
from shepherd.runtime import internal
from shepherd.trace import export
from shepherd.trace.outcomes import ShellResult, raw

_TIMED_OUT = 124  # As timeout(1) has it.


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] RUN -- COMMAND..."
    parser.add_argument("run", metavar="RUN", help="with RUN@8, a fork of that step, which is then thrown away")
    parser.add_argument(
        "command", metavar="COMMAND", nargs="*", default=[], help="one word is a line of bash; more are quoted"
    )
    parser.add_argument("--timeout", type=common.positive(float), metavar="SECONDS")
    common.sandbox_options(parser)


def run(args: Namespace) -> int:
    command, ws = common.command_line(args.command, "exec", args.run), running.workspace(args)
    found, commit = running.locate(ws, args.run)
    if args.run not in (found.name, found.id):
        found = args.cleanup.enter_context(internal.throwaway(found, commit))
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
