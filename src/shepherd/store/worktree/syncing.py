"""Merging what the user has changed into a run: their files, and their Git commits."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shepherd.store.files import renames
from shepherd.store.files.merge import Clash, Resolution, merge, refusal
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.store.worktree import git_state, swap, syncs
from shepherd.store.worktree.git_edits import recorded
from shepherd.store.worktree.git_state import GitState, Recorded
from shepherd.store.worktree.handover import Handover, paths_of, taking
from shepherd.store.worktree.merge_base import sparing_git
from shepherd.store.worktree.snapshot import snapshot
from shepherd.trace import changes, tree
from shepherd.trace.commit import Commit, state, work_tree
from shepherd.trace.objects import Sink
from shepherd.trace.tree import Entry

_CONFLICT = "Your files conflict with the run"
_HINT = "`<` is the run's and `>` yours. To give the run both, pass markers=True; `apply --markers` writes them for you."


class Prepared(NamedTuple):
    """`commit` is what a `Merge` step is to take, unless there is nothing new. `git` says what became of commits."""

    commit: str | None
    paths: list[str]
    conflicts: list[Clash]
    git: str


def prepare(
    store: Store, keep: Batch, root: Path, run: str, trace: Sequence[Commit], *, markers: bool, hold: bool
) -> Prepared:
    """With `hold`, a file that conflicts is left out. `keep` holds `gc` off until the caller has made the step."""
    resolution: Resolution = "markers" if markers else "keep"
    keep.hold_gc()
    with swap.locked(store, root) as batch:
        both = Handover(store, batch, root, run, trace, False)
        then, now, base = recorded(batch, both.steps[0], both.steps[0]), recorded(batch, trace[0], trace[-1]), both.given
        seen = snapshot(store, batch, root, then.start.policy, alone=bool(then.start.image), locked=True)
        users = both.selection.between(base, changes.work(batch, seen.tree))
        world, common, git = now.world, then.world, ""
        if seen.outside == tuple(then.start.outside):
            world, common, git = _with_commits(batch, then, now, replace(now, world=seen.tree))
        is_behind = bool(syncs.missing(batch, both.steps.syncs, both.syncs))
        if changes.same_content(batch, base, users) and not git and not is_behind:
            return Prepared(None, [], [], "")
        edits = both.edits(both.steps)
        if edits.clashes:
            raise refusal("The run's files are not safe to merge into", edits.clashes, "Put that right in the run.")
        ours, clashes = both.caught_up(edits.tree, both.steps, resolution)
        if clashes and not markers:
            raise refusal(_CONFLICT, clashes, _HINT)
        while True:
            theirs = sparing_git(batch, base, users, ours)
            result, found = renames.merge(batch, base, ours, theirs, 0.0, syncs.SIDES, resolution)
            clashes += found
            if markers or not found:
                break
            if not hold or users == (users := taking(batch, users, base, paths_of(found))):
                raise refusal(_CONFLICT, found, _HINT)
        if changes.same_content(batch, base, users) and not git and not is_behind:
            return Prepared(None, [], clashes, "")
        paths = [one.path for one in changes.changes(batch, work_tree(trace[-1]), result) if "/.git/" not in f"/{one.path}/"]
        world, common = _with_files(batch, world, result, now), _with_files(batch, common, users, then)
        oid = syncs.write(batch, then.start, common, base, (state(trace[-1]).tree, world), both.syncs)
        with batch.publish():
            store.index_commit(oid, None, 0, None, None)
        return Prepared(oid, paths, clashes, git)


def _with_files(sink: Sink, world: str, files: str, like: Recorded) -> str:
    """`world` with other files in its workspace, and the Git directory that it has."""
    top = tree.child(sink, world, changes.WORK)
    assert top
    edits: dict[bytes, Entry | None] = {changes.WORK: top._replace(id=files)}
    if (main := git_state.main_top(like)) and (place := like.place(GitState(like, main).common)):
        edits[place] = tree.lookup(sink, world, place)
    return tree.graft(sink, world, edits)


def _with_commits(sink: Sink, then: Recorded, now: Recorded, users: Recorded) -> tuple[str, str, str]:
    """The run's volumes with the user's commits; the volumes that both then have; and what was done, if anything."""
    top = git_state.main_top(then)
    old, run, user = (GitState(files, top or then.start.root) for files in (then, now, users))
    place = now.place(run.common)
    if not (place and run.exists and user.exists and old.common == run.common == user.common) or user.operation:
        return now.world, then.world, ""
    had, has, theirs = old.branches(), run.branches(), user.branches()
    if (user.branch, user.head, theirs) == (old.branch, old.head, had):
        return now.world, then.world, ""

    def objects(source: Recorded, without: Recorded) -> dict[bytes, Entry | None]:
        found = source.under(f"{run.common}/objects", without)
        return {place + b"/objects/" + os.fsencode(name): entry for name, entry in found}

    known = {old.head, user.head, *had.values(), *theirs.values(), *old.stashes, *(new for _, new, _ in user.moves)}
    is_contained = {run.head, *has.values(), *run.stashes} <= known and has.keys() <= had.keys() | theirs.keys()
    if is_contained and run.branch in (old.branch, user.branch):
        first, ours, other = (tree.inside(tree.child(sink, one.world, changes.GIT)) for one in (then, now, users))
        rest = merge(sink, first, ours, other)[0]  # What lies around a workspace that is a folder of a repository.
        edits = {changes.GIT: Entry(tree.DIR, 0o755, rest), place: users.entry(run.common)}
        world = tree.graft(sink, tree.graft(sink, now.world, edits), objects(now, users))
        return world, users.world, f"Git is now where the user's is, on {user.place} at {str(user.head)[:8]}."
    edits = objects(users, now)
    apart = []
    for name, oid in theirs.items():
        if oid not in (had.get(name), has.get(name), run.resolve(f"refs/remotes/user/{name}")):
            follows = has.get(name) == had.get(name) and name != run.branch
            apart += [name if follows else f"user/{name}"]
            ref = f"/refs/heads/{name}" if follows else f"/refs/remotes/user/{name}"
            edits[place + os.fsencode(ref)] = Entry(tree.FILE, 0o644, sink.put(f"{oid}\n".encode()), len(oid) + 1)
    if not apart:
        return now.world, then.world, ""
    return tree.graft(sink, now.world, edits), then.world, f"The user's new Git commits are on {', '.join(apart)}."
