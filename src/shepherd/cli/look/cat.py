"""`shepherd cat`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output
from shepherd.trace import changes, export
from shepherd.trace.commit import work_tree


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF")
    parser.add_argument("path", metavar="PATH", help="relative to the workspace root, as `log` and `diff` give it")


def run(args: Namespace) -> None:
    history = common.history(args)
    commit, objects = history.commit(args.ref), history.store.objects
    entry = changes.find_file(objects, work_tree(commit), args.path)
    if args.json:
        output.print_json({"commit": commit.id, "path": args.path, **export.exact("content", objects.get(entry.id))})
    else:
        output.write(objects.stream(entry.id))
