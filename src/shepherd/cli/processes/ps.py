"""List a run's background processes."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import output, running
from shepherd.runtime import internal
from shepherd.sandbox.checkpoint.images import why_no_memory


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="default: the newest run")


def run(args: Namespace) -> None:
    ws = running.workspace(args)
    chosen = ws.get(args.run or running.newest(ws))
    found, why = chosen.processes(), why_no_memory(internal.history(ws).store, chosen.head)
    width = (columns := output.columns()) and max(columns - 30, 20)
    rows = [
        [str(one.pid), str(one.parent or "-"), ",".join(map(str, one.ports)) or "-", output.line(" ".join(one.argv), width)]
        for one in found
    ]
    text = output.table(rows, ["PID", "PARENT", "PORTS", "COMMAND"]) if rows else ""
    output.result(args, {"processes": [one._asdict() for one in found], "why_no_memory": why}, text)
    if not args.json and not found:
        output.note(f"{output.clean(chosen.name)} has no background processes.")
    elif not args.json and why:
        output.note(f"A fork or a revert restarts them, without their memory: {output.line(why)}.", "yellow")
