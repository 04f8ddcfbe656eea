"""What the page asks and does. It is the page's own, and no public interface."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

from shepherd.errors import Damaged, ShepherdError
from shepherd.history import contact, diffs, events, reports
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.runtime.workspace import Workspace
from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.store.runs import RunRecord
from shepherd.trace import summary, tree
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit, work_tree

ROUTES = {"runs", "rows", "facts", "step", "browse", "changes", "compare"}
ROUTES |= {"say", "fork", "revert", "resume", "pause", "stop", "apply", "unapply"}
_TEXT, _FILES, _ROWS, _ENTRIES = 200_000, 100, 500, 2000
Json = dict[str, Any]


class _Graph:
    """A family's layout, as rows that can be read from any place."""

    def __init__(self, ws: Workspace, family: Sequence[RunRecord]) -> None:
        self.family = [(row.id, row.head) for row in family]
        self.segments, self.heads = reports.layout(internal.history(ws).store, family)
        self.continued = {one.after for one in self.segments if not one.opens}
        self.starts = [0, *accumulate(len(segment.ids) for segment in self.segments)]
        self.index = {
            oid: start + at for one, start in zip(self.segments, self.starts, strict=False) for at, oid in enumerate(one.ids)
        }

    def segment(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def leading_to(self, head: str) -> dict[int, int]:
        """For each segment on the way to a commit, its last row that is."""
        found = {}
        oid: str | None = head
        while oid:
            found[number := self.segment(self.index[oid])] = self.index[oid]
            oid = self.segments[number].after
        return found


class Api:
    """`go_on` resumes a run in this process."""

    def __init__(self, ws: Workspace, go_on: Callable[[Run], object] = Run.resume) -> None:
        self._ws, self._history, self._go_on = ws, internal.history(ws), go_on
        self._graph: _Graph | None = None

    # Looking

    def runs(self) -> Json:
        found = []
        for row in self._history.records():
            about = reports.describe(self._history, row)
            del about["result"]
            found.append(about | {"origin": reports.origin(about), "doing": self._doing(row, about["status"])})
        return {"root": str(self._ws.root), "runs": found}

    def _doing(self, row: RunRecord, status: str) -> str:
        with suppress(Damaged):  # It has its commit by now, and `gc` took the record.
            if status == "running" and (pending := events.intents(self._history.store, row.id)):
                return " ".join(summary.heading(pending[max(pending)][1]))[:300]
        return ""

    def rows(self, run: str, start: int, count: int, around: str = "") -> Json:
        """A window on the graph of a run's family: from row `start`, or else `around` a commit."""
        row, graph = self._history.record(run), self._graph
        family = reports.family(self._history.store, row)
        if graph is None or graph.family != [(one.id, one.head) for one in family]:
            graph = self._graph = _Graph(self._ws, family)
        row = next((one for one in family if one.id == row.id), row)
        total, count = graph.starts[-1], min(count, _ROWS)
        found = graph.index.get(around, graph.index.get(row.head, 0)) if around else None
        start = max(0, min(start if found is None else found - count // 2, total - count))
        ours = graph.leading_to(row.head)
        rows = [self._row(graph, index, row, ours) for index in range(start, min(total, start + count))]
        return {
            "total": total,
            "start": start,
            "found": found,
            "lanes": max(one.lane for one in graph.segments) + 1,
            "rows": rows,
        }

    def _row(self, graph: _Graph, index: int, run: RunRecord, ours: dict[int, int]) -> Json:
        number = graph.segment(index)
        segment, at = graph.segments[number], index - graph.starts[number]
        commit = self._history.store.commit(segment.ids[at])
        mine = index <= ours.get(number, -1)
        heads = graph.heads.get(commit.id, [])
        return _brief(commit) | {
            "lane": segment.lane,
            "opens": segment.opens and at == 0,
            "ends": commit.id == segment.tip and commit.id not in graph.continued,
            "mine": mine,
            "run": run.id if mine else graph.heads[segment.tip][0].run.id,
            "heads": [{"run": head.run.id, "name": head.run.name, "shelved": head.shelved} for head in heads],
        }

    def facts(self, run: str) -> Json:
        found = self._ws.get(run)
        usage = found.usage
        return {"facts": reports.facts(self._history, internal.record(found)), "usage": vars(usage) | {"reuse": usage.reuse}}

    def step(self, ref: str) -> Json:
        commit = self._ws.commit(ref)
        sections = [(title, text[: 2 * _TEXT]) for title, text in summary.sections(commit, _TEXT)]
        facts = reports.step_facts(self._history.store, commit, why_no_memory(self._history.store, commit))
        return _brief(commit) | {"time": commit.time, "facts": facts, "sections": sections, **self._diffs(commit.changes)}

    def browse(self, ref: str, path: str) -> Json:
        """A directory's entries, a link's target or a file's text."""
        objects, commit = self._history.store.objects, self._ws.commit(ref)
        entry = tree.lookup(objects, work_tree(commit), path)
        if entry is None:
            return {"kind": "missing"}
        if entry.is_dir:
            listed = sorted(tree.entries(objects, entry.id).items(), key=lambda item: (not item[1].is_dir, item[0]))
            entries = [{"name": os.fsdecode(name), "kind": one.kind, "size": one.size} for name, one in listed[:_ENTRIES]]
            return {"kind": "directory", "entries": entries, "more": len(listed) - len(entries)}
        content = b""
        for piece in objects.stream(entry.id) if entry.kind in (tree.FILE, tree.LINK) else ():
            if len(content := content + piece) > _TEXT:
                break
        text = None if b"\0" in content[:8000] else content[:_TEXT].decode(errors="backslashreplace")
        return {
            "kind": "link" if entry.kind == tree.LINK else "file",
            "text": text,
            "size": entry.size,
            "cut": entry.size > _TEXT,
        }

    def changes(self, run: str) -> Json:
        found = self._ws.get(run)
        return self._diffs(found.changes()) | {"ignored": diffs.left_out(self._history.store, found.trace[0], found.head)}

    def compare(self, left: str, right: str) -> Json:
        """Two runs' steps since they parted, and how their files differ."""
        runs = [self._ws.get(left), self._ws.get(right)]
        related = runs[0].trace[0] == runs[1].trace[0]
        shared = reports.shared(self._history, internal.record(runs[0]), runs[1].head) if related else -1
        sides = []
        for one in runs:
            line = one.trace
            first = max(shared + 1, len(line) - _ROWS)
            sides.append({"steps": list(map(_brief, line[first:])), "more": first - shared - 1, **self.facts(one.id)})
        return {
            "shared": shared,
            "sides": sides,
            **self._diffs(diffs.between(self._history.store, runs[0].head, runs[1].head)),
        }

    def _diffs(self, changes: Sequence[Change]) -> Json:
        found, room = [], 5 * _TEXT
        for change in changes[:_FILES]:
            text = "".join(diffs.patch(self._history.store, [change], binary=False))
            shown = text[: max(min(room, _TEXT), 0)]
            room -= len(shown)
            found.append({"path": change.path, "kind": change.kind, "diff": shown, "cut": shown != text})
        return {"changes": found, "more": len(changes) - len(found)}

    # Doing

    @contextmanager
    def _steered(self, run: str) -> Iterator[Run]:
        """Afterwards the run is let go, unless it is at work, so that a terminal can take it up."""
        found = self._ws.get(run)
        try:
            yield found
        finally:
            if driver := internal.dispatcher(found).local(found.id):
                driver.close_if_idle()

    def _resumed(self, run: Run) -> str:
        """What kept it from going on. The fork or the note stands, so this is no failure."""
        try:
            self._go_on(run)
        except ShepherdError as error:
            return f"It could not continue. {error}"
        return ""

    def say(self, run: str, text: str, resume: bool) -> Json:
        with self._steered(run) as found:
            found.say(text)
            return {"warning": self._resumed(found) if resume and found.status not in ("running", "open") else ""}

    def fork(self, run: str, ref: str, name: str, text: str, resume: bool) -> Json:
        source, commit = self._ws.get(run), self._ws.commit(ref)
        with self._steered(source.fork(commit, name.strip() or None).id) as fork:
            warnings = [_not_undone(source.trace, commit)]
            if text.strip():
                fork.say(text)
            if resume and fork.status == "paused":
                warnings.append(self._resumed(fork))
        return {"run": fork.id, "name": fork.name, "warning": " ".join(filter(None, warnings))}

    def revert(self, run: str, ref: str) -> Json:
        with self._steered(run) as found:
            left, target = found.trace, self._ws.commit(ref)
            found.revert(target)
        return {"warning": _not_undone(left, target)}

    def resume(self, run: str) -> Json:
        with self._steered(run) as found:
            self._go_on(found)
        return {}

    def pause(self, run: str) -> Json:
        self._ws.get(run).pause()
        return {}

    def stop(self, run: str) -> Json:
        self._ws.get(run).stop()
        return {}

    def apply(self, run: str) -> Json:
        return {"files": len(self._ws.get(run).apply())}

    def unapply(self, run: str) -> Json:
        return {"files": len(self._ws.get(run).unapply())}


def _not_undone(trace: Sequence[Commit], to: Commit) -> str:
    hosts = contact.left_behind(trace, to)
    return f"Later steps reached {', '.join(hosts)}. That cannot be undone." if hosts else ""


def _brief(commit: Commit) -> Json:
    brief = summary.brief(commit)
    return brief._replace(title=brief.title[:300])._asdict() | {"id": commit.id, "step": commit.step}
