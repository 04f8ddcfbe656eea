"""The record of a sync, and carrying the user's changes in it over to other trees.

A sync is a `Merge` step. What it merges is a commit of its own, with no parent, that holds the user's files as the run
then took them. From there on the run is read as if it had begun with that commit.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import overload

from shepherd.store.files import renames
from shepherd.store.files.merge import Clash, Resolution
from shepherd.trace import changes, tree
from shepherd.trace.commit import Commit, Origin, State, data, objects, origin, state, work_tree, write_commit
from shepherd.trace.effects import USERS_CHANGES, Merge, Start
from shepherd.trace.objects import Sink, Source
from shepherd.trace.outcomes import Failed, Returned
from shepherd.trace.tree import DIR, EMPTY, Entry

SIDES = "in the run", "in your directory"
_REMEMBERED = 4096
_last: dict[str, int] = {}  # By a commit's id, the step of the last sync that leads to it, or 0.


def is_sync(commit: Commit) -> bool:
    effect = data(commit)["effect"]
    is_merge = effect["kind"] == Merge.kind and data(commit)["outcome"]["kind"] != Failed.kind
    return bool(is_merge and effect["other"] == USERS_CHANGES)


def write(sink: Sink, start: Start, users: str, base: str, move: tuple[str, str], earlier: Iterable[str]) -> str:
    """`users` has the user's volumes, and `base` the files that their changes are counted from.

    `move` is the run's volumes before and after, and `earlier` the syncs that the run holds by then.
    """
    kept = {name: Entry(DIR, 0o755, shared(sink, top)) for name, top in zip((b"from", b"to"), move, strict=True)}
    world = tree.update(sink, shared(sink, users), {changes.TMP: Entry(DIR, 0o755, tree.update(sink, EMPTY, kept))})
    by, ids = Origin(before=tree.update(sink, EMPTY, {changes.WORK: Entry(DIR, 0o755, base)})), sorted(earlier)
    return write_commit(sink, None, start, Returned(ids), State(world), by, time=time.time(), keeps=ids)[0]


def shared(sink: Sink, world: str) -> str:
    """The volumes that a run has from the user."""
    return tree.update(sink, EMPTY, {name: tree.child(sink, world, name) for name in (changes.WORK, changes.GIT)})


def move(sync: Commit) -> tuple[str, str]:
    before, after = (tree.inside(tree.lookup(objects(sync), state(sync).tree, f"tmp/{name}")) for name in ("from", "to"))
    return before, after


def last_step(head: Commit) -> int:
    """The step of the last sync up to `head`, or 0."""
    commit: Commit | None = head
    step = None
    while commit and (step := commit.step if is_sync(commit) else _last.get(commit.id)) is None:
        commit = commit.parent
    if len(_last) > _REMEMBERED:
        _last.clear()
    _last[head.id] = step = step or 0
    return step


class Since(Sequence[Commit]):
    """A trace from its last sync on, with the user's files of that sync as its first commit."""

    def __init__(self, trace: Sequence[Commit]) -> None:
        self._trace, self._first, self._skipped = trace, trace[0], 0
        self.syncs: list[str] = []  # The id of that first commit, if it is a sync's.
        if step := last_step(trace[-1]):
            sync = Commit(objects(trace[step]), data(trace[step])["effect"]["commit"])
            if data(sync)["effect"] == data(self._first)["effect"]:  # A bundle could hold anything there.
                self._first, self._skipped, self.syncs = sync, step - 1, [sync.id]

    def __len__(self) -> int:
        return len(self._trace) - self._skipped

    @overload
    def __getitem__(self, index: int) -> Commit: ...
    @overload
    def __getitem__(self, index: slice) -> list[Commit]: ...
    def __getitem__(self, index: int | slice) -> Commit | list[Commit]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index]
        return self._trace[at + self._skipped] if at else self._first


def _closure(source: Source, ids: Iterable[str]) -> dict[str, Commit]:
    found: dict[str, Commit] = {}
    todo = list(ids)
    while todo:
        if (oid := todo.pop()) not in found:
            found[oid] = Commit(source, oid)
            todo += data(found[oid])["outcome"].get("value") or ()
    return found


def missing(source: Source, has: Sequence[str], wanted: Sequence[str]) -> list[Commit]:
    """The syncs that `wanted` lead to and `has` do not, oldest first."""
    if set(wanted) <= set(has):
        return []
    known = _closure(source, has)
    return sorted((one for oid, one in _closure(source, wanted).items() if oid not in known), key=lambda one: one.time)


def union(source: Source, ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    """The fewest ids that lead to the syncs of both."""
    if not missing(source, ours, theirs):
        return list(ours)
    covered = _closure(source, theirs) if ours else {}
    return sorted({*(oid for oid in ours if oid not in covered), *theirs})


def carry(sink: Sink, files: str, syncs: Iterable[Commit], resolution: Resolution = "ours") -> tuple[str, list[Clash]]:
    """`files` with the user's changes in each of `syncs`."""
    clashes = []
    for sync in syncs:
        base = changes.work(sink, origin(sync).before or EMPTY)
        if files == base:
            files = work_tree(sync)
        else:
            files, found = renames.merge(sink, base, files, work_tree(sync), 0.0, SIDES, resolution)
            clashes += found
    return files, clashes
