"""The routes that only read."""

from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice

from shepherd.errors import Damaged
from shepherd.history import blame, diffs, events, prompts, reports
from shepherd.history.search import changing
from shepherd.history.trace import Trace
from shepherd.runtime import internal
from shepherd.runtime.workspace import Workspace
from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.store.runs import APPLIED, RunRecord
from shepherd.trace import patch, summary
from shepherd.trace.outcomes import Reply
from shepherd.ui import content
from shepherd.ui.content import Json
from shepherd.ui.graph import Graph
from shepherd.ui.search import Search

_ROWS, _HITS, _LINE, _PROMPT = 500, 100, 300, 10_000
_LATER = 50  # Steps. An agent makes other calls meanwhile, as for its subagents.
_APPLIED = {"yes": "applied", "partly": "partly applied", None: ""}


class Reading:
    def __init__(self, ws: Workspace) -> None:
        self._ws, self._history = ws, internal.history(ws)
        self._laid_out: tuple[object, Graph] | None = None
        self._known: dict[str, tuple[object, Json]] = {}

    # Runs

    def runs(self) -> Json:
        return {"root": str(self._ws.root), "runs": [self._about(row) for row in self._history.records()]}

    def _about(self, row: RunRecord) -> Json:
        about = reports.describe(self._history, row)
        del about["result"]
        return about | {
            "origin": reports.origin(about),
            "doing": self._doing(row, about["status"]),
            "undone": bool(row.info.undone),
            "compensates": bool(row.info.undoable),
            **self._at_head(row),
        }

    def _at_head(self, row: RunRecord) -> Json:
        """What changes only with a step or an apply, and so is not worked out at each poll."""
        history = self._history
        key, known = (row.head, history.store.root(APPLIED + row.id)), self._known.get(row.id)
        if known is None or known[0] != key:
            known = self._known[row.id] = (
                key,
                {
                    "agent": bool(history.start(row).agent),
                    "time": max(history.store.commit(row.head).time, row.info.created or 0),
                    "prompt": (prompts.first_text(history, row) or "")[:_LINE],
                    "applied": _APPLIED[reports.applied(history, row)],
                },
            )
        return known[1]

    def _trace(self, run: str) -> Trace:
        return self._history.trace(self._history.record(run))

    def _doing(self, row: RunRecord, status: str) -> str:
        with suppress(Damaged):  # It has its commit by now, and `gc` took the record.
            if status == "running" and (pending := events.intents(self._history.store, row.id)):
                return " ".join(summary.heading(pending[max(pending)][1]))[:_LINE]
        return ""

    def facts(self, run: str) -> Json:
        found = self._ws.get(run)
        usage = found.usage
        return {"facts": reports.facts(self._history, internal.record(found)), "usage": vars(usage) | {"reuse": usage.reuse}}

    def changes(self, run: str) -> Json:
        store, trace = self._history.store, self._trace(run)
        found = content.changes(store, diffs.changes(store, trace, False))
        return found | {"head": trace.head.id, "ignored": diffs.left_out(store, trace[0], trace.head)}

    def compare(self, left: str, right: str) -> Json:
        """Two runs' steps since they parted, and how their files differ."""
        runs = [self._ws.get(left), self._ws.get(right)]
        related = runs[0].trace[0] == runs[1].trace[0]
        shared = reports.shared(self._history, internal.record(runs[0]), runs[1].head) if related else -1
        sides = []
        for one in runs:
            trace = one.trace
            first = max(shared + 1, len(trace) - _ROWS)
            sides.append(
                {"steps": list(map(content.brief, trace[first:])), "more": first - shared - 1, **self.facts(one.id)}
            )
        return {
            "shared": shared,
            "sides": sides,
            **content.changes(self._history.store, diffs.between(self._history.store, runs[0].head, runs[1].head)),
        }

    # The graph

    def _graph(self, run: str) -> tuple[Graph, RunRecord]:
        store, row = self._history.store, self._history.record(run)
        family = reports.family(store, row)
        key, known = [(one.id, one.head, store.shelved(one.id)) for one in family], self._laid_out
        if known is None or known[0] != key:
            known = self._laid_out = key, Graph(store, family)
        return known[1], known[1].family[row.id]

    def rows(self, run: str, start: int, count: int, around: str = "") -> Json:
        """A window on the graph of a run's family: from row `start`, or else `around` a commit."""
        graph, row = self._graph(run)
        total, count = len(graph.ids), min(count, _ROWS)
        found = graph.index.get(around, graph.index[row.head]) if around else None
        start = max(0, min(start if found is None else found - count // 2, total - count))
        return {
            "total": total,
            "start": start,
            "found": found,
            "lanes": max(one.lane for one in graph.segments) + 1,
            "rows": [self._row(graph, index, row) for index in range(start, min(total, start + count))],
        }

    def _row(self, graph: Graph, index: int, run: RunRecord) -> Json:
        segment, oid = graph.segments[graph.segment(index)], graph.ids[index]
        return content.brief(self._history.store.commit(oid)) | {
            "lane": segment.lane,
            "opens": segment.opens and oid == segment.ids[0],
            "ends": oid == segment.tip and oid not in graph.continued,
            "mine": graph.leads(oid, run.head),
            "run": graph.owner(oid, run).id,
            "heads": [{"run": one.run.id, "name": one.run.name, "shelved": one.shelved} for one in graph.heads.get(oid, [])],
        }

    def place(self, run: str, commit: str) -> Json:
        """Whose step a commit is, and the runs that could revert to it: `back`, if a revert took them from it."""
        (graph, row), found = self._graph(run), self._ws.commit(commit)
        graph.find(found.id, row)
        owner = graph.owner(found.id, row)
        runs = {one.id: one for one in (owner, *(head.run for head in graph.heads.get(found.id, []) if head.shelved))}
        reverts = [
            {"id": one.id, "name": one.name, "back": not graph.leads(found.id, one.head)}
            for one in runs.values()
            if one.head != found.id
        ]
        return {"id": found.id, "step": found.step, "run": owner.id, "reverts": reverts}

    def neighbour(self, run: str, commit: str, by: int, along: bool) -> Json:
        """The commit that is `by` rows on. `along` the history, it is the next step or the one before."""
        (graph, row), oid = self._graph(run), self._ws.commit(commit).id
        index = graph.find(oid, row)
        if along:
            return {"id": graph.after(oid, row) if by > 0 else graph.before(oid)}
        return {"id": graph.ids[max(0, min(index + by, len(graph.ids) - 1))]}

    # Prompts

    def outline(self, run: str) -> Json:
        """The step at which each prompt begins."""
        found = self._ws.get(run).prompts
        listed: list[Json] = [{"text": one.text[:_LINE], "first": one.before.step + 1} for one in found]
        if listed and self._history.start(self._history.record(run)).task:
            listed[0]["first"] = 0
        return {"prompts": listed}

    def prompts(self, run: str, count: int) -> Json:
        """The last `count`, the latest first."""
        found = self._ws.get(run).prompts
        listed = [
            {
                "text": one.text[:_PROMPT],
                "before": one.before.id,
                "after": one.after.id,
                "time": one.after.time,
                "steps": one.after.step - one.before.step,
                "files": len(one.changes),
            }
            for one in found[::-1][:count]
        ]
        return {"total": len(found), "prompts": listed}

    def span(self, before: str, after: str) -> Json:
        """The steps between two commits, and what they changed together."""
        store, old, new = self._history.store, self._ws.commit(before), self._ws.commit(after)
        total = max(new.step - old.step, 0)
        steps = list(islice(reversed(Trace(store, new)), min(total, _ROWS)))[::-1]
        found = content.changes(store, diffs.between(store, old, new))
        return found | {"steps": list(map(content.brief, steps)), "earlier": total - len(steps)}

    # Steps and files

    def step(self, ref: str) -> Json:
        store, commit = self._history.store, self._ws.commit(ref)
        files = [change for change in commit.changes if not patch.is_in_git(change.path)]
        return content.brief(commit) | {
            "time": commit.time,
            "facts": reports.step_facts(store, commit, why_no_memory(store, commit)),
            "sections": content.sections(commit),
            "awaits": isinstance(commit.outcome, Reply) and bool(commit.outcome.tool_calls) and summary.is_own_loop(commit),
            "git": len(commit.changes) - len(files),
            **content.changes(store, files),
            **content.background(store, commit),
        }

    def results(self, run: str, ref: str) -> Json:
        """What came of a step's tool calls, where only a later model call has that."""
        commit, trace = self._ws.commit(ref), self._trace(run)
        is_ours = trace[commit.step : commit.step + 1] == [commit]
        return {"sections": content.results(commit, trace[commit.step + 1 : commit.step + _LATER] if is_ours else ())}

    def browse(self, ref: str, path: str) -> Json:
        commit = self._ws.commit(ref)
        return content.at_path(self._history.store, commit, path) | {"step": commit.step}

    def blame(self, ref: str, path: str) -> Json:
        """The first of each stretch of lines that one step wrote, counted from 0."""
        found = blame.of(self._history.store, Trace(self._history.store, self._ws.commit(ref)), path)
        firsts = [next(lines) for _, lines in groupby(found, lambda line: line.commit)]
        return {
            "spans": [
                {"line": one.number - 1, "id": one.commit.id, "step": one.step}
                | {"prompt": one.prompt.text[:_LINE] if one.prompt else "your own"}
                for one in firsts
            ]
        }

    def history(self, ref: str, path: str) -> Json:
        """The steps up to `ref` that changed a path, the latest first."""
        store = self._history.store
        found = changing(store, Trace(store, self._ws.commit(ref)), [path])[::-1]
        return {"steps": list(map(content.brief, found[:_ROWS])), "more": max(len(found) - _ROWS, 0)}

    def image(self, oid: str) -> tuple[str, bytes]:
        return content.image(self._history.store, oid)

    @cached_property
    def _search(self) -> Search:
        return Search(self._history.store)

    def search(self, run: str, text: str) -> Json:
        found = list(islice(self._search.hits(self._trace(run), text), _HITS + 1))
        hits = [content.brief(hit.commit) | {"where": hit.where, "snippet": hit.snippet} for hit in found[:_HITS]]
        return {"hits": hits, "more": len(found) > _HITS}
