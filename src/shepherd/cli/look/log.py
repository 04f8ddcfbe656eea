"""`shepherd log`. Steps are listed oldest first, so that a run reads in order and `--follow` only appends."""

from argparse import ArgumentParser, Namespace
from bisect import bisect
from collections.abc import Sequence

from shepherd.cli import common, output, render
from shepherd.cli.failures import UsageError
from shepherd.cli.output import clean, paint
from shepherd.cli.watch import Watcher
from shepherd.history import prompts, reports, search
from shepherd.history.history import History
from shepherd.store.runs import RunRecord
from shepherd.trace import export

_LANES = ("blue", "green", "magenta", "cyan", "yellow")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", nargs="?", help="a run, or the step to end at (default: the newest run)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--graph", action="store_true", help="draw all its forks, and the steps that reverts left behind")
    how.add_argument("-f", "--follow", action="store_true", help="keep printing steps while the run is going")
    how.add_argument("--prompts", action="store_true", help="list what was asked, each with its steps and files")
    parser.add_argument("--grep", metavar="TEXT", help="only steps whose prompt, command, reply or output has TEXT")
    parser.usage = "%(prog)s [options] [REF] [-- PATH...]"
    parser.set_defaults(paths=[])
    parser.add_argument("-n", dest="last", type=common.positive(int), metavar="COUNT", help="only the last COUNT steps")


def run(args: Namespace) -> None:
    history = common.history(args)
    found, head = common.locate(history, args.ref or common.newest(history))
    paths = common.paths(history.root, args.paths)
    is_filtered = bool(paths) or args.grep is not None
    if is_filtered and (args.graph or args.follow):
        raise UsageError("--graph and --follow show every step.", "Leave out --grep and the paths.")
    if args.graph:
        if args.last:
            raise UsageError("A graph has no last steps.", "Give either -n or --graph.")
        return _graph_json(history, found) if args.json else draw(history, found)
    trace = history.trace(found).to(head)
    steps: Sequence[int] = range(len(trace))
    if is_filtered:
        matches = search.changing(history.store, trace, paths) if paths else trace
        steps = [commit.step for commit in matches if args.grep is None or search.mentions(commit, args.grep)]
    if args.prompts:
        asked = prompts.of(history.store, trace)
        asked = [one for one in asked if bisect(steps, one.before.step) < bisect(steps, one.after.step)]
        return _prompts(args, asked[-args.last if args.last else 0 :])
    steps = steps[-args.last if args.last else 0 :]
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
    if not (args.json or is_filtered):
        print(f"\n{footer(history, history.record(found.id))}")


def _prompts(args: Namespace, asked: Sequence[prompts.Prompt]) -> None:
    data, lines = [], []
    for one in asked:
        first, last = one.before.step + 1, one.after.step
        about = {"text": one.text, "before": one.before.id, "after": one.after.id, "steps": [first, last]}
        data.append(about | {"changes": render.changes_json(one.changes)})
        span = paint(f"step {last}" if first == last else f"steps {first}-{last}", "yellow")
        lines += [f"{span}  {paint(output.line(one.text, 200), 'bold')}", *render.changes(one.changes, 12).splitlines()]
    output.result(args, data, "\n".join(lines) or "No prompts.")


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
