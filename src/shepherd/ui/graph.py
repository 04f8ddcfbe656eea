"""A family of runs as rows that can be read from any place."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from shepherd.errors import ShepherdError
from shepherd.history import reports
from shepherd.history.reports import Head
from shepherd.store.runs import RunRecord
from shepherd.store.store import Store


class Graph:
    """A row is known by its index. `heads` has the runs that are at each commit, and those that a revert took from it."""

    def __init__(self, store: Store, family: Sequence[RunRecord]) -> None:
        self.family = {run.id: run for run in family}
        self.segments, self._tips = reports.layout(store, family)
        self.continued = {one.after for one in self.segments if not one.opens}
        self.starts = [0, *accumulate(len(segment.ids) for segment in self.segments)]
        self.ids = [oid for segment in self.segments for oid in segment.ids]
        self.index = {oid: index for index, oid in enumerate(self.ids)}
        self._lines: dict[str, dict[int, int]] = {}
        self._shelved = {run.id: self._still_shelved(store, run) for run in family}
        self.heads: dict[str, list[Head]] = {}
        for run in family:
            for oid in (run.head, *self._shelved[run.id]):
                self.heads.setdefault(oid, []).append(Head(run, oid != run.head))

    def _still_shelved(self, store: Store, run: RunRecord) -> list[str]:
        """The heads that reverts left behind, but for those on the way to the run's head or to another of them."""
        left = [oid for oid in store.shelved(run.id) if oid in self.index and oid != run.head]
        return [oid for oid in left if not any(self.leads(oid, tip) for tip in (run.head, *left) if tip != oid)]

    def segment(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def find(self, commit: str, run: RunRecord) -> int:
        if commit not in self.index:
            raise ShepherdError(f"{commit[:8]} is not a step of {run.name} or of its forks.", "Choose a step in the graph.")
        return self.index[commit]

    def leads(self, commit: str, head: str) -> bool:
        """Whether a commit is `head`, or on the way to it."""
        if head not in self._lines:
            line = {}  # For each segment on the way, its last row that is.
            oid: str | None = head
            while oid:
                line[number := self.segment(self.index[oid])] = self.index[oid]
                oid = self.segments[number].after
            self._lines[head] = line
        return self.index[commit] <= self._lines[head].get(self.segment(self.index[commit]), -1)

    def owner(self, commit: str, run: RunRecord) -> RunRecord:
        """The run that a step is of: `run`, if it has the step or once had it."""
        if any(self.leads(commit, head) for head in (run.head, *self._shelved[run.id])):
            return run
        return self._tips[self.segments[self.segment(self.index[commit])].tip][0].run

    def before(self, commit: str) -> str:
        """Step 0 gives itself."""
        index = self.index[commit]
        number = self.segment(index)
        return self.ids[index - 1] if index > self.starts[number] else self.segments[number].after or commit

    def after(self, commit: str, run: RunRecord) -> str:
        """The next step: on the way to the run's head if there is one, or else in the same lane. A tip gives itself."""
        index = self.index[commit]
        if index + 1 < self.starts[self.segment(index) + 1]:
            return self.ids[index + 1]
        onward = [one for one in self.segments if one.after == commit]
        onward.sort(key=lambda one: (not self.leads(one.ids[0], run.head), one.opens))
        return onward[0].ids[0] if onward else commit
