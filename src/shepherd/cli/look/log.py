"""`shepherd log`. Steps are listed oldest first, so that a run reads as a story and `--follow` only appends."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render
from shepherd.cli.output import clean, paint
from shepherd.cli.watch import Watcher
from shepherd.history import reports
from shepherd.history.history import History
from shepherd.store.runs import RunRecord
from shepherd.trace import export

_LANES = ("blue", "green", "magenta", "cyan", "yellow")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", nargs="?", help="a run, or the step to end at (default: the newest run)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--graph", action="store_true", help="draw all its forks, and the steps that reverts left behind")
    how.add_argument("-f", "--follow", action="store_true", help="keep printing steps while the run is going")
    parser.add_argument("-n", dest="last", type=common.positive(int), metavar="COUNT", help="only the last COUNT steps")


def run(args: Namespace) -> None:
    history = common.history(args)
    found, head = common.locate(history, args.ref or common.newest(history))
    if args.graph:
        if args.last:
            raise common.UsageError("A graph has no last steps.", "Give either -n or --graph.")
        return _graph_json(history, found) if args.json else draw(history, found)
    trace = history.trace(found).to(head)
    steps = range(len(trace))[-args.last if args.last else 0 :]
    if args.follow:
        watcher = Watcher(history, found.id, steps[0] - 1, to_stdout=True, as_json=args.json)
        watcher.follow(lambda: history.is_driven(found.id))
    elif args.json:
        output.print_json(
            common.record_json(history, history.record(found.id))
            | {"steps": [export.outline(trace[number]) for number in steps]}
        )
    else:
        source = found.info.source
        for commit in map(trace.__getitem__, steps):
            print(render.step(commit, digits=len(str(head.step))))
            if source and (source.commit, source.how) == (commit.id, "fork"):
                print(paint(f"{'─' * len(str(head.step))} forked here", "dim"))
    if not args.json:
        print(f"\n{footer(history, history.record(found.id))}")


def footer(history: History, found: RunRecord) -> str:
    about = reports.describe(history, found)
    facts = reports.facts(history, found)
    for commit in reports.shelved(history, found):
        command = f"shepherd revert {found.name} {commit.id[:8]}"
        facts.append(("shelved", f"step {commit.step}, left by a revert; `{command}` goes back to it"))
    return f"{render.headline(about)}\n{render.facts(facts)}".rstrip()


def draw(history: History, found: RunRecord) -> None:
    segments, heads = reports.layout(history.store, reports.family(history.store, found))
    digits = len(str(max(segment.first + len(segment.ids) - 1 for segment in segments)))

    def lane(number: int, mark: str) -> str:
        return paint(mark, _LANES[number % len(_LANES)])

    def label(head: reports.Head) -> str:
        if head.shelved:
            return paint(f"shelved by {clean(head.run.name)}", "dim")
        return f"{paint(clean(head.run.name), 'bold')}: {render.status(history.status(head.run.id))}"

    for segment in segments:
        bars = [lane(number, "│ ") for number in range(segment.lane)]
        commits = [history.store.commit(oid) for oid in segment.ids]
        if segment.opens:
            corner = "".join(bars[:-1]) + lane(segment.lane - 1, "├") + lane(segment.lane, "─╮")
            print(corner, paint(_branch_note(heads[segment.tip][0]), "dim"))
        for commit in commits:
            here = heads.get(commit.id, [])
            left = "".join(bars) + lane(segment.lane, "◉ " if here else "● ")
            print(render.step(commit, left, f"({', '.join(map(label, here))})" if here else "", digits))


def _branch_note(head: reports.Head) -> str:
    if head.shelved:
        return output.line(f"left behind by a revert of {head.run.name}")
    how = reports.restored(head.run)
    return output.line(f"{head.run.name}{f', restored: {how}' if how else ''}")


def _graph_json(history: History, found: RunRecord) -> None:
    rows = reports.family(history.store, found)
    segments, _ = reports.layout(history.store, rows)
    runs = [reports.describe(history, row) | {"shelved": [one.id for one in reports.shelved(history, row)]} for row in rows]
    output.print_json(
        {"runs": runs, "steps": [export.outline(history.store.commit(i)) for one in segments for i in one.ids]}
    )
