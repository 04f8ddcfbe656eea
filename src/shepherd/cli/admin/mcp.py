"""`shepherd mcp`: serve a run's tools over standard input and output."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, running
from shepherd.cli.failures import UsageError
from shepherd.runtime import internal


def add_arguments(parser: ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--run", metavar="RUN", help="continue in this run (default: a new one, at the first tool call)")
    which.add_argument("--name", help="a name for the new run")
    parser.add_argument("--allow-apply", action="store_true", help="let the client change your own files, with `apply`")
    common.grant_options(parser)
    common.sandbox_options(parser, image=True)


def run(args: Namespace) -> None:
    if args.run and (args.network or args.system or args.read_only or args.image):
        raise UsageError("A run keeps the grants and the image that it began with.", "Leave out those, or --run.")
    from shepherd.integrations import mcp

    ws = running.workspace(args)
    given, granted = args.run and ws.get(args.run), running.granted(ws, args)
    if args.name:
        internal.history(ws).store.check_name(args.name)
    mcp.server(lambda: given or ws.open(*granted, name=args.name), allow_apply=args.allow_apply).run("stdio")
