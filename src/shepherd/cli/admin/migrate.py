"""`shepherd migrate`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output
from shepherd.store.migrate import migrate


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Move the store from .shepherd to under the Git directory, where `git clean -x` leaves it."


def run(args: Namespace) -> None:
    history = common.history(args)
    moved = migrate(history.root, history.store) if history.exists else None
    text = f"Moved the store to {output.clean(moved)}." if moved else "There is nothing to move."
    output.result(args, {"moved": bool(moved), "store": str(moved or history.directory)}, text)
