"""`shepherd import FILE`: add the run in a bundle to this store."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from shepherd.cli import common, output
from shepherd.store.bundles import bundle


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a bundle, from `shepherd export RUN --bundle FILE`")
    parser.add_argument("--name", help="what to call the run here (default: its own name)")
    parser.add_argument("--trust", action="store_true", help="allow its network grant, processes and wrapped agent")
    parser.add_argument("--max-size", type=float, default=16, metavar="GIB", help="refuse one that unpacks to more (16)")


def run(args: Namespace) -> None:

    if not 0 < args.max_size < float("inf"):
        raise common.UsageError(f"{args.max_size} is not a size.", "Give a number of GiB above 0.")
    store = common.history(args).store
    rows = bundle.load(store, Path(args.file), name=args.name, trust=args.trust, limit=int(args.max_size * 2**30))
    runs = []
    for row in rows:
        asks = row.info.imported.asks if row.info.imported else []
        runs.append({"id": row.id, "name": row.name, "head": row.head, "status": row.status, "needs_trust": asks})
        if asks:
            output.note(f"You can read {row.name} now. Continuing from it takes {' and '.join(asks)}: --trust allows that.")
    output.result(args, runs, "\n".join(row.name for row in rows))
