"""`shepherd merge`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render, running
from shepherd.trace import export


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run that gets the changes, as a step")
    parser.add_argument("other", metavar="OTHER")
    parser.add_argument("--all", action="store_true", help="Git-ignored files too")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    commit = running.workspace(args).get(args.run).merge(args.other, args.all)
    output.result(args, export.outline(commit), f"{render.step(commit)}\n{render.changes(commit.changes, 50)}".rstrip())
