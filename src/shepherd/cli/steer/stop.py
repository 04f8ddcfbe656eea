"""`shepherd stop`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import output, render, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")


def run(args: Namespace) -> None:
    about = running.run_json(running.workspace(args).get(args.run).stop())
    output.result(args, about, render.headline(about))
