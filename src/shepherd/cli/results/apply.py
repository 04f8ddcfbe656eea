"""`shepherd apply`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import output, render, running
from shepherd.history import diffs
from shepherd.runtime import internal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--all", action="store_true", help="Git-ignored files too")
    parser.add_argument("--force", action="store_true", help="also what `git stash`, `checkout` and the like did in the run")


def run(args: Namespace) -> None:
    found = running.workspace(args, warns=True).get(args.run)
    made = found.apply(args.all, force=args.force)
    ignored = 0 if args.all else diffs.left_out(internal.history(found).store, found.trace[0], found.head)
    text = f"Applied {found.name} to {output.clean(internal.history(found).root)}:\n{render.changes(made, 50)}"
    data = {"run": found.id, "changes": render.changes_json(made), "ignored": ignored}
    output.result(args, data, text if made else f"Your directory has all that {found.name} changed.")
    render.left_out(ignored)
    if made and not args.json:
        render.suggest((["unapply", found.name], "take it back"))
