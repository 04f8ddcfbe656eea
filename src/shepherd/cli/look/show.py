"""`shepherd show`."""

import sys
import time
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render
from shepherd.cli.look import diff
from shepherd.history import diffs, reports
from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.trace import export, summary

_TEXT, _FILES = 20_000, 50


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", nargs="?", help="as in RUN@8 (default: the newest run's head)")
    parser.add_argument("--full", action="store_true", help="cut neither long output nor a long list of files")


def run(args: Namespace) -> None:
    history = common.history(args)
    commit = history.commit(args.ref or common.newest(history))
    store = history.store
    if args.json:
        output.print_json(export.whole(commit) | {"diff": "".join(diffs.patch(store, commit.changes))})
        return
    print(render.step(commit, digits=1), end="\n\n")
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(commit.time))
    print(
        render.facts(
            [("commit", commit.id), ("time", when), *reports.step_facts(store, commit, why_no_memory(store, commit))]
        )
    )
    for title, text in summary.sections(commit, sys.maxsize if args.full else _TEXT):
        print(f"\n{output.paint(output.line(title), 'bold')}\n{render.indented(text)}")
    if shown := commit.changes[: None if args.full else _FILES]:
        print(flush=True)
        diff.show(store, shown, exact=False)
    if more := len(commit.changes) - len(shown):
        output.note(f"{output.count(more, 'more file')} changed; --full shows them.", "dim")
