"""`shepherd undo`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from shepherd.cli import common, drive, output, render, running
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.trace.changes import Change


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="default: the run that was last active")
    common.sandbox_options(parser)


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("-n", dest="count", type=common.positive(int), default=1, metavar="COUNT", help="how many prompts")
    parser.add_argument("--files-only", action="store_true", help="keep the conversation and the processes")


def run(args: Namespace) -> None:
    what = "Undid the files of" if args.files_only else "Undid"
    move(args, lambda found: internal.undo(found, args.count, args.files_only), what, "redo")


def move(args: Namespace, verb: Callable[[Run], dict[str, Any]], what: str, opposite: str) -> None:
    ws = running.workspace(args)
    found = ws.get(args.run or common.last_active(internal.history(ws)))
    was_driven = internal.dispatcher(found).is_driven(found.id)
    done = verb(found)
    lines = [f"{what}: {output.line(text, 100)}" for text in done["prompts"]]
    lines.append(f"{output.clean(found.name)} is at step {found.head.step}.")
    if done["changes"]:
        lines += ["In your directory:", render.changes([Change(**one) for one in done["changes"]], 50)]
    output.result(args, running.run_json(found) | done, "\n".join(lines))
    if not args.json:
        waits = not was_driven if drive.is_wrapped(found) else found.status == "paused"
        render.suggest(([opposite, found.name], "take this back"), *[(["resume", found.name], "continue from here")] * waits)
