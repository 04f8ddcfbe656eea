"""`shepherd replay`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--name", help="the new run's name")
    common.sandbox_options(parser)


def run(args: Namespace) -> int:
    source = running.workspace(args).get(args.run)
    output.keep_stdout_for_json(args)
    output.status(f"Replaying {source.name}")
    again = source.replay(name=args.name)
    about = running.run_json(again)
    same = again.head == source.head
    verdict = f"It ends at the same commit as {source.name}, and called no model and no command."
    output.result(args, about | {"same": same}, render.headline(about) + f"\n{verdict}" * same)
    if (error := again.error) and not source.error:
        output.error(error.cause, error.hint)
        return 1
    return 0
