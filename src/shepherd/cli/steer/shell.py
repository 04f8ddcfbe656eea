"""`shepherd shell`: a prompt at which each command is a step. Commands get no terminal, as an agent's get none."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from shepherd.cli import common, output, render, running
from shepherd.cli.failures import Terminated
from shepherd.cli.steer.exec import show
from shepherd.errors import ShepherdError
from shepherd.runtime.run import Run
from shepherd.trace import export, summary
from shepherd.trace.commit import workdir

_UNFINISHED = ("unexpected end of file", "unexpected EOF", "delimited by end-of-file")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="an open run, to add steps to; any other ref is forked first")
    parser.add_argument("--name", help="fork under this name, and keep the fork even if no file changes")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    found, commit = running.locate(running.workspace(args), args.ref)
    in_place = args.ref in (found.name, found.id) and found.status == "open" and not args.name
    here = found if in_place else found.fork(commit, args.name)
    where = here.name if in_place else f"{here.name}, a fork of {found.name} after step {commit.step}"
    output.note(f"You are in {where}. Each command is a step, and `exit` or Ctrl-D leaves.", "dim")
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` its editing and history.)
    changed = False
    while True:
        try:
            command = _read(f"{here.name}@{here.head.step} $ " if interactive else "")
            if command.split()[:1] == ["exit"]:
                break
            changed |= bool(command.strip()) and _step(here, command, args.json)
        except EOFError:
            if interactive:
                output.note("")
            break
        except KeyboardInterrupt as error:
            if not interactive or isinstance(error, Terminated):
                raise
            output.note("")
    if not (in_place or changed or args.name):
        name = here.name
        here.discard()
        output.note(f"No file changed, so {name} was discarded.", "dim")
    elif changed and not args.json:
        taking = [] if workdir(here.head) else [(["apply", here.name], "take them into your directory")]
        render.suggest((["diff", here.name], "read the changes"), *taking)


def _read(prompt: str) -> str:
    command = input(prompt)
    while _is_unfinished(command):
        command += "\n" + input(prompt and "> ")
    return command


def _is_unfinished(command: str) -> bool:
    """Bash only parses it here."""
    parsed = subprocess.run(
        ["bash", "-n"], input=os.fsencode(command), capture_output=True, env={"PATH": os.environ.get("PATH", os.defpath)}
    )
    return command.endswith("\\") or any(sign.encode() in parsed.stderr for sign in _UNFINISHED)


def _step(here: Run, command: str, as_json: bool) -> bool:
    """Tells whether it changed a file."""
    try:
        result = here.sh(command)
    except ShepherdError as error:
        if not sys.stdin.isatty():
            raise
        output.error(error.cause, error.hint)
        return False
    if as_json:
        output.print_json(export.whole(result.commit))
    else:
        show(result)
        if tags := "  ".join(filter(None, [summary.trouble(result), summary.files(result.changes)])):
            output.note(f"[{output.line(tags)}]", "dim")
    return bool(result.changes)
