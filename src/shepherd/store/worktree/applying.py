"""Merging a run's work into the user's directory, and taking that back."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.store.files.merge import Clash, merge, refusal, same
from shepherd.store.objects import Batch
from shepherd.store.runs import APPLIED, RunRecord
from shepherd.store.store import Store
from shepherd.store.worktree import git_notices, hazards, swap
from shepherd.store.worktree.git_edits import EditFinder, Edits, recorded
from shepherd.store.worktree.merge_base import common_tree, sparing_git
from shepherd.store.worktree.selection import GIT, Selection
from shepherd.trace import tree
from shepherd.trace.changes import Change, changes
from shepherd.trace.commit import Commit, work_tree
from shepherd.trace.objects import Links, Sink, encode_record, load_record
from shepherd.trace.patch import listed
from shepherd.trace.tree import Entry

_APPLY, _UNAPPLY = ("in your directory", "in the run"), ("in your directory", "by taking the apply back")
_FORCE = "To take the run's files as they are, pass force=True; `unapply` takes that back."


def _warn(notices: Iterable[str]) -> None:
    for notice in notices:
        logging.getLogger("shepherd").warning("%s", notice)


def _handed_over(store: Store, batch: Batch, run: str, trace: Sequence[Commit], selection: Selection) -> str:
    """The run's tree as far as the user has it already, by an apply of its own or of a run that shares steps with it."""
    first = trace[0]
    if own := store.root(APPLIED + run):
        return str(load_record(batch, own)["theirs"])
    records = [load_record(batch, oid) for name, _, oid in store.roots() if name.startswith(APPLIED)]
    heads = [record["commit"] for record in records if record["start"] == first.id]
    shared = common_tree(store, batch, heads, trace[-1], first) if heads else work_tree(first)
    return selection.between(work_tree(first), shared)


def _still_there(sink: Sink, base: str, given: str, ours: str) -> str:
    """`given`, less the files that the user has put back as they were in `base`."""
    edits: dict[bytes, Entry | None] = {}
    for name, before, after in tree.compare(sink, base, given):
        mine = tree.child(sink, ours, name)
        if mine and after and mine.is_dir and after.is_dir:
            edits[name] = after._replace(id=_still_there(sink, tree.inside(before), after.id, mine.id))
        elif same(sink, mine, before) or (mine and mine.is_dir and before and before.is_dir and not after):
            edits[name] = before
    return tree.update(sink, given, edits)


def _work(store: Store, batch: Batch, root: Path, trace: Sequence[Commit], force: bool) -> Edits:
    """The run's files as the user should get them, ignored ones included."""
    first, last = recorded(batch, trace[0], trace[0]), recorded(batch, trace[0], trace[-1])
    start, edits = work_tree(trace[0]), Edits(work_tree(trace[-1]), [], [])
    if not force:
        git_notices.require_finished(first, last)
        edits = EditFinder(store, batch, root, trace).at(len(trace) - 1)
    files, pointers = hazards.without_pointers(batch, start, edits.tree)
    return Edits(hazards.with_own_repositories(batch, first, last, start, files), edits.spared, edits.clashes + pointers)


def apply(store: Store, root: Path, run: RunRecord, trace: Sequence[Commit], all: bool, force: bool) -> list[Change]:
    with swap.locked(store, root) as batch:
        first, work = trace[0], _work(store, batch, root, trace, force)
        selection, start = Selection(batch, first, all, root), work_tree(first)

        def since(base: str) -> str:
            return hazards.with_moved_files(batch, trace, base, selection.between(base, work.tree), work.tree)

        theirs = since(start)
        unsafe = work.clashes + ([] if force else hazards.half_databases(batch, start, theirs, work.tree))
        if unsafe:
            raise refusal("The run's files are not safe to apply", unsafe, f"Put that right in the run. {_FORCE}")
        given = _handed_over(store, batch, run.id, trace, selection)
        ours = swap.look(batch, os.fsencode(root), start, given, theirs)
        base = _still_there(batch, start, given, ours)
        wanted = theirs if base == start else since(base)
        result, clashes = merge(batch, base, ours, sparing_git(batch, base, wanted, ours), first.time - 1, _APPLY)
        clashes += _lost_git(batch, ours, result) + ([] if force else hazards.open_databases(batch, root, ours, result))
        if clashes:
            hint = "Edit these files, in your directory or in the run, so that they agree. Then apply again."
            raise refusal("The run conflicts with your files", clashes, hint)
        made = list(changes(batch, ours, result))
        if made:
            previous = store.root(APPLIED + run.id)
            trees = {"before": ours, "after": result, "theirs": wanted}
            record = {**trees, "start": first.id, "commit": trace[-1].id, "previous": previous, "git": _git_place(root)}
            links = Links(records=filter(None, [trace[-1].id, previous]), trees=trees.values())
            swap.swap(store, batch, root, ours, result, APPLIED + run.id, batch.put(encode_record(record, links)))
        if work.spared:
            _warn(
                [f"Git commands in the run changed or removed {listed(work.spared)}. That is no edit, so it was left out."]
            )
        then, now = recorded(batch, first, first), recorded(batch, first, trace[-1])
        _warn([*git_notices.surprises(then, now, root), *git_notices.left_behind(then, now, run.name, current=True)])
        return made


def _git_place(root: Path) -> list[Any] | None:
    state = git_notices.users_state(root)
    return [state.place, state.stashes[:1]] if state.exists else None


def _lost_git(sink: Sink, ours: str, result: str) -> list[Clash]:
    """A `.git` can be lost only with a directory that something else replaces."""
    paths = (path for path, before, _ in tree.differences(sink, ours, result) if before)
    return [
        Clash(os.fsdecode(path), "a repository that the run would remove") for path in paths if os.path.basename(path) == GIT
    ]


def unapply(store: Store, root: Path, run: str) -> list[Change]:
    with swap.locked(store, root) as batch:
        if not (oid := store.root(APPLIED + run)):
            raise ShepherdError("This run has no apply to take back.", "Only what `apply` wrote can be taken back.")
        record: dict[str, Any] = load_record(batch, oid)
        base, theirs = record["after"], record["before"]
        ours = swap.look(batch, os.fsencode(root), base, theirs)
        # A repository that the apply made goes only if nobody has used it since.
        paths = [path for path, _, _ in tree.differences(batch, base, theirs) if os.path.basename(path) == GIT]
        made = {path: tree.lookup(batch, base, path) for path in paths}
        used = {path: entry for path, entry in made.items() if not same(batch, entry, tree.lookup(batch, ours, path))}
        result, clashes = merge(batch, base, ours, tree.graft(batch, theirs, used), sides=_UNAPPLY)
        if clashes := clashes + hazards.open_databases(batch, root, ours, result):
            hint = "Undo your own changes to these files, and try again."
            raise refusal("You have since changed what the apply wrote", clashes, hint)
        undone = list(changes(batch, ours, result))
        then, now = record.get("git"), _git_place(root)
        if then and now and then != now:
            switched = then[0] != now[0]
            if not undone:
                where = f"on {then[0]}, and you are now on {now[0]}" if switched else "before your last `git stash`"
                hint = f"{'Switch back' if switched else 'Pop the stash'}, and try again."
                raise ShepherdError(f"The run's changes are not in your files: it was applied {where}.", hint)
            _warn([f"The run was applied on {then[0]}, and is taken back on {now[0]}."] if switched else [])
        swap.swap(store, batch, root, ours, result, APPLIED + run, record["previous"])
        return undone


def warn_of_lost_commits(store: Store, start: Commit, head: Commit) -> None:
    """For a run that is being discarded. Its last commit stays in the store until `gc`."""
    with store.batch() as batch:
        first, last = recorded(batch, start, start), recorded(batch, start, head)
        notices = git_notices.left_behind(first, last, head.id[:12], current=False)
        _warn(f"{notice} (before the next `shepherd gc`)" for notice in notices)
