"""What a run and the user's directory have in common, which `apply`, `sync` and `undo` all merge from."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from shepherd.store.files import renames
from shepherd.store.files.merge import Clash, Resolution
from shepherd.store.objects import Batch
from shepherd.store.runs import APPLIED
from shepherd.store.store import Store
from shepherd.store.worktree import git_notices, hazards, swap, syncs
from shepherd.store.worktree.git_edits import EditFinder, Edits, recorded
from shepherd.store.worktree.merge_base import common_tree, sparing_git
from shepherd.store.worktree.selection import GIT, PATCH, Selection, require_users_files
from shepherd.store.worktree.snapshot import scan_directory
from shepherd.trace import tree
from shepherd.trace.commit import Commit, work_tree
from shepherd.trace.objects import Links, Sink, encode_record, load_record
from shepherd.trace.tree import Entry

SIDES = "in your directory", "in the run"


def taking(sink: Sink, ours: str, theirs: str, paths: Iterable[str]) -> str:
    """`ours`, with what `theirs` has at some paths."""
    inner: dict[bytes, list[str]] = {}
    for path in paths:
        if path == ".":
            return theirs
        first, _, rest = path.partition("/")
        inner.setdefault(os.fsencode(first), []).append(rest or ".")
    edits: dict[bytes, Entry | None] = {}
    for name, rests in inner.items():
        mine, other = tree.child(sink, ours, name), tree.child(sink, theirs, name)
        if "." in rests:
            edits[name] = other
        elif (kept := taking(sink, tree.inside(mine), tree.inside(other), rests)) != tree.inside(mine):
            like = mine if mine and mine.is_dir else other
            assert like
            edits[name] = like._replace(id=kept) if other or kept != tree.EMPTY else None
    return tree.update(sink, ours, edits)


def paths_of(clashes: Iterable[Clash]) -> list[str]:
    return [path for clash in clashes for path in (clash.path, clash.moved_from) if path]


class Handover:
    """For the run `run`, whose steps are `trace`. `given` is its tree as far as the user has it.

    Either side may have seen syncs that the other has not, as after a revert. `given` and all that `work` returns hold
    the user's changes of every one of them, so that none of those looks like the run's doing.
    """

    def __init__(self, store: Store, batch: Batch, root: Path, run: str, trace: Sequence[Commit], all: bool) -> None:
        require_users_files(trace[-1], PATCH)
        self.store, self.batch, self.root, self.trace, self.name = store, batch, root, trace, APPLIED + run
        self.steps, self.previous, self._all = syncs.Since(trace), store.root(self.name), all
        self.record: dict[str, Any] = load_record(batch, self.previous) if self.previous else {}
        self.selection = Selection(batch, self.steps[0], all, root)
        given, seen = (self.record["theirs"], self.record.get("syncs", [])) if self.record else self._by_relatives()
        self.syncs = syncs.union(batch, seen, self.steps.syncs)
        self.given: str = syncs.carry(batch, given, syncs.missing(batch, seen, self.syncs))[0]

    @cached_property
    def _applied(self) -> list[str]:
        """The commits that runs which share steps with this one have applied."""
        records = [load_record(self.batch, oid) for name, _, oid in self.store.roots() if name.startswith(APPLIED)]
        return [record["commit"] for record in records if record["start"] == self.trace[0].id]

    def _by_relatives(self) -> tuple[str, list[str]]:
        first = self.trace[0]
        if not self._applied:
            return work_tree(first), []
        shared = common_tree(self.store, self.batch, self._applied, self.trace[-1], first)
        return self.selection.between(work_tree(first), shared), syncs.Since(self.trace[: self.applied_step + 1]).syncs

    @cached_property
    def applied_step(self) -> int:
        """The last step of which the user has been given anything."""
        heads = [self.record.get("head", self.record["commit"])] if self.record else self._applied
        known = {oid for head in heads for oid in self.store.ancestry(head)}
        return next((commit.step for commit in reversed(self.trace) if commit.id in known), 0)

    @property
    def whole(self) -> str:
        """The last commit that this run has applied with nothing left out."""
        return str(self.record.get("commit", self.trace[0].id))

    @property
    def start(self) -> str:
        """The user's files, with none of the run's work."""
        return syncs.carry(self.batch, work_tree(self.trace[0]), syncs.missing(self.batch, [], self.syncs))[0]

    def edits(self, steps: syncs.Since) -> Edits:
        """The run's files after `steps`, less what its Git commands did to them."""
        git_notices.require_finished(recorded(self.batch, steps[0], steps[0]), recorded(self.batch, steps[0], steps[-1]))
        return EditFinder(self.store, self.batch, self.root, steps, resume=True).at(len(steps) - 1)

    def work(self, steps: syncs.Since, force: bool = False) -> Edits:
        """The run's files as the user should get them, ignored ones included."""
        batch, start = self.batch, work_tree(steps[0])
        first, last = recorded(batch, steps[0], steps[0]), recorded(batch, steps[0], steps[-1])
        edits = Edits(work_tree(steps[-1]), [], []) if force else self.edits(steps)
        files, pointers = hazards.without_pointers(batch, start, edits.tree)
        files = hazards.with_own_repositories(batch, first, last, start, files)
        return Edits(files, edits.spared, edits.clashes + pointers)

    def caught_up(self, files: str, steps: syncs.Since, resolution: Resolution = "keep") -> tuple[str, list[Clash]]:
        """The files after `steps`, with the user's changes of the syncs that those lack."""
        return syncs.carry(self.batch, files, syncs.missing(self.batch, steps.syncs, self.syncs), resolution)

    def since(self, base: str, files: str, steps: Sequence[Commit] | None = None) -> str:
        """`base`, with the changes to `files` that count. Moves to an ignored place are looked for in `steps`."""
        selected = self.selection.between(base, files)
        return hazards.with_moved_files(self.batch, self.trace if steps is None else steps, base, selected, files)

    def look(self, *trees: str) -> str:
        return swap.look(self.batch, os.fsencode(self.root), *trees)

    def merge(self, base: str, ours: str, wanted: str, resolution: Resolution = "keep") -> tuple[str, str, list[Clash]]:
        """Merge into the user's files `ours`. Gives those, with any that the user renamed; the result; the conflicts."""
        batch, since = self.batch, self.trace[0].time - 1
        theirs = sparing_git(batch, base, wanted, ours)
        result, clashes = renames.merge(batch, base, ours, theirs, since, SIDES, resolution)
        gone = [one.path for one in clashes if tree.lookup(batch, base, one.path) and not tree.lookup(batch, ours, one.path)]
        if gone:
            now = self.selection.between(
                base, scan_directory(self.store, batch, self.root, unreadable=_skip, locked=True).id
            )
            if moves := renames.find(batch, base, now, gone):
                ours = taking(batch, ours, now, moves.values())
                result, clashes = renames.merge(batch, base, ours, theirs, since, SIDES, resolution)
        return ours, result, clashes

    def hazards(self, ours: str, result: str, force: bool = False) -> list[Clash]:
        """What must never be written, markers or not. A `.git` can be lost only with a directory that is replaced."""
        gone = (path for path, before, _ in tree.differences(self.batch, ours, result) if before)
        lost = [Clash(os.fsdecode(one), "a repository that the run would remove") for one in gone if _is_git(one)]
        return lost + ([] if force else hazards.open_databases(self.batch, self.root, ours, result))

    def write(self, ours: str, result: str, given: str, head: str, whole: str) -> str:
        """Change the user's files, and record that they have `given`: all up to the commit `whole`, and some of `head`."""
        trees = {"before": ours, "after": result, "theirs": given, "earlier": self.given}
        record: dict[str, Any] = {
            **trees,
            "start": self.trace[0].id,
            "commit": whole,
            "head": head,
            "previous": self.previous,
        }
        record |= {"syncs": self.syncs, "all": self._all, "git": git_place(self.root)}
        links = Links(records=filter(None, [whole, head, self.previous, *self.syncs]), trees=trees.values())
        oid = self.batch.put(encode_record(record, links))
        swap.swap(self.store, self.batch, self.root, ours, result, self.name, oid)
        return oid


def _is_git(path: bytes) -> bool:
    return os.path.basename(path) == GIT


def _skip(path: bytes) -> None:
    """What cannot be read is no target of a rename."""


def git_place(root: Path) -> list[Any] | None:
    state = git_notices.users_state(root)
    return [state.place, state.stashes[:1]] if state.exists else None
