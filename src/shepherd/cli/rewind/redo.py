"""`shepherd redo`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli.rewind import undo
from shepherd.runtime import internal


def add_arguments(parser: ArgumentParser) -> None:
    undo.add_run(parser)


def run(args: Namespace) -> None:
    undo.move(args, internal.redo, "Redid", "undo")
