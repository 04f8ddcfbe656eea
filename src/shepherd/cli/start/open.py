"""`shepherd open`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--name", help="the run's name")
    common.tag_option(parser)
    common.in_image_option(parser)
    common.grant_options(parser)
    common.sandbox_options(parser, image=True)


def run(args: Namespace) -> None:
    ws = running.workspace(args)
    made = ws.open(*running.granted(ws, args), name=args.name, tags=common.pairs("--tag", args.tag))
    output.result(args, running.run_json(made), made.name)
    if not args.json:
        render.suggest((["exec", made.name, "--", "COMMAND"], "take one step"), (["shell", made.name], "take many"))
