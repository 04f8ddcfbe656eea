"""`shepherd import FILE`: add the run in a bundle to this store."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import output, running
from shepherd.cli.failures import UsageError
from shepherd.runtime import internal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a bundle, from `shepherd export RUN --bundle FILE`")
    parser.add_argument("--name", help="what to call the run here (default: its own name)")
    parser.add_argument("--trust", action="store_true", help="allow its network grant, processes and wrapped agent")
    parser.add_argument("--max-size", type=float, default=16, metavar="GIB", help="refuse one that unpacks to more (16)")


def run(args: Namespace) -> None:
    if not 0 < args.max_size < float("inf"):
        raise UsageError(f"{args.max_size} is not a size.", "Give a number of GiB above 0.")
    ws = running.workspace(args)
    row = internal.record(ws.load(args.file, name=args.name, trust=args.trust, max_size=max(int(args.max_size * 2**30), 1)))
    asks = row.info.imported.asks if row.info.imported else []
    if asks:
        output.note(f"You can read {row.name} now. Continuing from it takes {' and '.join(asks)}: --trust allows that.")
    about = {"id": row.id, "name": row.name, "head": row.head, "status": row.status, "needs_trust": asks}
    output.result(args, [about], row.name)
