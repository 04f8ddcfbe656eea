"""`shepherd blame`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output
from shepherd.history import blame
from shepherd.history.trace import Trace

_PROMPT = 32  # Characters of it on a line.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="a run, or one of its steps")
    parser.add_argument("path", metavar="PATH")


def run(args: Namespace) -> None:
    history = common.history(args)
    trace = Trace(history.store, history.commit(args.ref))
    found = blame.of(history.store, trace, common.within(history.root, args.path))
    if args.json:
        rows = [(one.number, one.text, one.step, one.commit.id, one.prompt and one.prompt.text) for one in found]
        output.print_json([dict(zip(("line", "text", "step", "commit", "prompt"), row, strict=True)) for row in rows])
        return
    asked = {one.step: output.line(one.prompt.text, _PROMPT) if one.prompt else "(yours)" for one in found}
    width, steps, numbers = max(map(len, asked.values()), default=0), len(str(trace.head.step)), len(str(len(found)))
    for one in found:
        by = f"{one.step:>{steps}} {one.commit.id[:8]} {asked[one.step]:<{width}} {one.number:>{numbers}}"
        print(output.paint(by, "yellow" if one.prompt else "dim"), output.clean(one.text))
