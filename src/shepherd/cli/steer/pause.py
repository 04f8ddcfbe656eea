"""`shepherd pause`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import output, render, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")


def run(args: Namespace) -> None:
    found = running.workspace(args).get(args.run)
    output.status("Waiting for the step in progress")
    about = running.run_json(found.pause())
    output.result(args, about, render.headline(about))
