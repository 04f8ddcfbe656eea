"""`shepherd ls`."""

import time
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render
from shepherd.history import reports
from shepherd.store import location, repository


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(args: Namespace) -> None:
    history = common.history(args)
    runs = [reports.describe(history, record) | reports.daily(history, record) for record in history.records()]
    if not runs and not args.json:
        output.note(f"There are no runs in {output.clean(history.root)} yet.")
        found = repository.around(history.root)
        for store in location.orphans(found) if found else ():
            output.note(f"A folder that was moved or deleted left runs behind: --store {output.clean(store)}")
        render.suggest((["run", "PROMPT"], "set a model to work"), (["demo"], "see a scripted one first"))
        return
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
            output.line(one["prompt"] or "", 48),
        ]
        for one in runs
    ]
    output.result(
        args, runs, output.table(rows, ["RUN", "STATUS", "STEPS", "MADE", "BRANCH", "APPLIED", "FROM", "MODEL", "PROMPT"])
    )


def _age(moment: float) -> str:
    span = time.time() - moment
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if span >= length:
            return f"{output.count(int(span // length), unit)} ago"
    return "just now"
