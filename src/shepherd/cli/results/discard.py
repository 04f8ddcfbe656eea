"""`shepherd discard`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import output, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+")


def run(args: Namespace) -> None:
    ws = running.workspace(args, warns=True)
    found = {one: one.name for one in map(ws.get, args.runs)}  # A wrong name drops none of them.
    for one in found:
        one.discard()
    text = f"Discarded {', '.join(found.values())}. `shepherd gc` frees the space."
    output.result(args, {"discarded": [{"id": one.id, "name": name} for one, name in found.items()]}, text)
