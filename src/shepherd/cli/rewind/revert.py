"""`shepherd revert`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, drive, output, render, running
from shepherd.cli.failures import UsageError
from shepherd.history import contact


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="the step to go back to, as in RUN@8; or a run, before TO")
    parser.add_argument("to", metavar="TO", nargs="?", help="a step or a commit, where several runs share it")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    ws = running.workspace(args)
    if args.to:
        found = ws.get(args.ref)
        target = ws.commit(f"{found.id}@{args.to}" if args.to.removeprefix("-").isdigit() and len(args.to) < 8 else args.to)
    else:
        found, target = running.locate(ws, args.ref, sole=True)
        if args.ref in (found.name, found.id):
            raise UsageError("No step was given.", f"Write {found.name}@STEP. `shepherd log {found.name}` lists them.")
    left, outside = found.head, contact.left_behind(found.trace, target)
    found.revert(target)
    about = running.run_json(found)
    output.result(args, about | {"shelved": left.id if left != target else None, "outside": outside}, render.headline(about))
    if not args.json:
        undo = [(["revert", found.name, left.id[:8]], f"undo this: back to step {left.step}")] * (left != target)
        verb = "resume" if about["task"] or drive.is_wrapped(found) else "shell"
        render.suggest(([verb, found.name], "continue from here"), *undo)
