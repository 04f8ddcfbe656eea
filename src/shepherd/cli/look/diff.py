"""`shepherd diff`. To a pipe, it writes a patch that `git apply` takes."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from shepherd.cli import common, output, render
from shepherd.history import diffs
from shepherd.history.trace import Trace
from shepherd.store.store import Store
from shepherd.trace.changes import Change
from shepherd.trace.grants import within
from shepherd.trace.patch import line_counts

_BAR = 40


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", nargs="?", help="alone, it is compared with step 0 (default: the newest run)")
    parser.add_argument("to", metavar="REF", nargs="?", help="compare the first with this one")
    parser.add_argument("--stat", action="store_true", help="only name the files, and count their lines")
    parser.add_argument("--all", action="store_true", help="Git-ignored files too")
    parser.usage = "%(prog)s [options] [REF [REF]] [-- PATH...]"
    parser.set_defaults(paths=[])


def run(args: Namespace) -> None:
    history = common.history(args)
    first = history.commit(args.ref or common.newest(history))
    store = history.store
    old, new = (first, history.commit(args.to)) if args.to else (Trace(store, first)[0], first)
    found = diffs.between(store, old, new, args.all)
    if paths := common.paths(history.root, args.paths):
        found = [one for one in found if any(within(one.path, path) for path in paths)]
    ignored = 0 if args.all or (paths and found) else diffs.left_out(store, old, new)
    if args.json:
        data = {"from": old.id, "to": new.id, "changes": render.changes_json(found), "ignored": ignored}
        output.print_json(data | ({} if args.stat else {"diff": "".join(diffs.patch(store, found))}))
    elif not found:
        output.note("No files differ.", "dim")
    elif args.stat:
        print(_stat(store, found))
    else:
        show(store, found)
    render.left_out(ignored)


def show(store: Store, found: Sequence[Change], *, exact: bool = True) -> None:
    for_reading = not exact or sys.stdout.isatty() or output.paint(" ", "bold") != " "
    for change in found:
        text = "".join(diffs.patch(store, [change], binary=not for_reading))
        if text and for_reading:
            print(render.diff(text))
        elif text:
            output.write(text.encode(errors="surrogateescape"))
        elif "/.git/" not in f"/{change.path}":
            output.note(f"{change.kind}, which a diff cannot show: {render.path(change.path)}", "dim")


def _stat(store: Store, found: Sequence[Change]) -> str:
    counts = [line_counts(store.objects, change) for change in found]
    scale = max(_BAR, *(sum(pair) for pair in counts if pair), 0) / _BAR
    rows = []
    for change, pair in zip(found, counts, strict=True):
        plus, minus = (int(-(-number // scale)) for number in pair or (0, 0))
        bar = output.paint("+" * plus, "green") + output.paint("-" * minus, "red")
        rows.append([render.path(change.path), change.kind, f"{sum(pair):,}" if pair else "binary", bar])
    added, removed = (sum(pair[side] for pair in counts if pair) for side in (0, 1))
    return (
        f"{output.table(rows)}\n{output.count(len(found), 'file')}, {output.count(added, 'line')} added, {removed:,} removed"
    )
