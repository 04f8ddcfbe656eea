"""`shepherd unapply`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import output, render, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")


def run(args: Namespace) -> None:
    found = running.workspace(args, warns=True).get(args.run)
    made = found.unapply()
    text = f"Took back the last apply of {found.name}:\n{render.changes(made, 50)}"
    output.result(args, {"run": found.id, "changes": render.changes_json(made)}, text if made else "It was undone already.")
