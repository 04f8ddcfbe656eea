"""`shepherd ls`."""

import time
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render
from shepherd.history import reports
from shepherd.store import location, repository
from shepherd.store.runs import TRANSITIONS


def add_arguments(parser: ArgumentParser) -> None:
    common.tag_option(parser, "only runs with this label; several must all match")
    parser.add_argument("--status", action="append", choices=list(TRANSITIONS), help="only runs with this status")


def run(args: Namespace) -> None:
    history = common.history(args)
    records = history.matching(common.pairs("--tag", args.tag), args.status)
    runs = [reports.describe(history, record) | reports.daily(history, record) for record in records]
    if not runs and not args.json and (args.tag or args.status):
        output.note("No run matches.")
        return
    if not runs and not args.json:
        output.note(f"There are no runs in {output.clean(history.root)} yet.")
        found = repository.around(history.root)
        for store in location.orphans(found) if found else ():
            output.note(f"A folder that was moved or deleted left runs behind: --store {output.clean(store)}")
        render.suggest((["run", "PROMPT"], "set a model to work"), (["demo"], "see a scripted one first"))
        return
    tagged = any(one["tags"] for one in runs)
    rows = [
        [
            output.paint(output.clean(one["name"]), "bold"),
            render.status(one["status"]),
            str(one["step"]),
            _age(one["created"]),
            output.line(one["branch"] or "", 24),
            f"{len(one['held'])} held back" if one["held"] else "live" if one["live"] else one["applied"] or "",
            output.line(reports.origin(one)),
            output.line(one["model"] or ""),
            *[output.line(reports.tags(one), 48)] * tagged,
            output.line(one["prompt"] or "", 48),
        ]
        for one in runs
    ]
    header = ["RUN", "STATUS", "STEPS", "MADE", "BRANCH", "APPLIED", "FROM", "MODEL", *["TAGS"] * tagged, "PROMPT"]
    output.result(args, runs, output.table(rows, header))


def _age(moment: float) -> str:
    span = time.time() - moment
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if span >= length:
            return f"{output.count(int(span // length), unit)} ago"
    return "just now"
