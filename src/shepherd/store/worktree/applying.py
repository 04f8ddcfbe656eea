"""Merging a run's work into the user's directory, and taking that back."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from shepherd.errors import ShepherdError
from shepherd.store.files.merge import Clash, Resolution, describe, merge, refusal, same
from shepherd.store.runs import APPLIED, RunRecord
from shepherd.store.store import Store
from shepherd.store.worktree import git_commits, git_notices, hazards, swap, syncs
from shepherd.store.worktree.git_edits import recorded
from shepherd.store.worktree.handover import Handover, git_place, paths_of, taking
from shepherd.store.worktree.selection import GIT
from shepherd.trace import tree
from shepherd.trace.changes import Change, changes, same_content
from shepherd.trace.commit import Commit
from shepherd.trace.grants import relative, within
from shepherd.trace.objects import Sink, load_record
from shepherd.trace.patch import listed
from shepherd.trace.tree import Entry

_UNAPPLY = "in your directory", "by taking the apply back"
_FORCE = "To take the run's files as they are, pass force=True; `unapply` takes that back."
_CONFLICT = "The run conflicts with your files"
_HINT = "`<` is yours and `>` the run's. markers=True writes both into your files, and `sync --markers` into the run's."


class Options(NamedTuple):
    all: bool = False
    force: bool = False
    paths: Sequence[str] | None = None
    markers: bool = False
    commits: bool = False
    dry_run: bool = False


class Applied(NamedTuple):
    """What was written, or would be; the conflicts that were marked or held back; the subjects of Git commits."""

    changes: list[Change]
    conflicts: list[Clash]
    commits: Sequence[str] = ()


def _warn(notices: Iterable[str]) -> None:
    for notice in notices:
        logging.getLogger("shepherd").warning("%s", notice)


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


def _chosen(sink: Sink, paths: Sequence[str], trees: Sequence[str]) -> list[str]:
    found = list(map(relative, paths))
    if unknown := [path for path in found if not any(tree.lookup(sink, one, path) for one in trees)]:
        raise ShepherdError(
            f"The run has no {listed(unknown)}, or it is ignored.", "Paths are relative to the workspace root."
        )
    return found


def _among(clashes: list[Clash], paths: Sequence[str] | None) -> list[Clash]:
    return [one for one in clashes if paths is None or any(within(one.path, path) for path in paths)]


def apply(store: Store, root: Path, run: RunRecord, trace: Sequence[Commit], options: Options) -> Applied:
    if options.commits and options.paths is not None:
        raise ShepherdError("Commits are applied whole.", "Give either paths, or commits=True.")
    resolution: Resolution = "markers" if options.markers else "keep"
    with swap.locked(store, root) as batch, ExitStack() as stack:
        both = Handover(store, batch, root, run.id, trace, options.all)
        work, start = both.work(both.steps, options.force), both.start
        files, behind = both.caught_up(work.tree, both.steps, resolution)
        theirs = both.since(start, files)
        paths = None if options.paths is None else _chosen(batch, options.paths, (start, both.given, theirs))
        unsafe = work.clashes + ([] if options.force else hazards.half_databases(batch, start, theirs, files))
        if unsafe := _among(unsafe, paths):
            raise refusal("The run's files are not safe to apply", unsafe, f"Put that right in the run. {_FORCE}")
        ours = both.look(start, both.given, theirs)
        base = _still_there(batch, start, both.given, ours)
        whole = theirs if base == start else both.since(base, files)
        wanted = whole if paths is None else taking(batch, base, whole, paths)
        ours, result, clashes = both.merge(base, ours, wanted, resolution)
        clashes += [one.swapped() for one in _among(behind, paths)]
        if refused := both.hazards(ours, result, options.force):
            raise refusal(_CONFLICT, refused, "Put that right, in your directory or in the run. Then apply again.")
        if clashes and not options.markers:
            raise refusal(_CONFLICT, clashes, _HINT)
        then, now = recorded(batch, both.steps[0], both.steps[0]), recorded(batch, both.steps[0], trace[-1])
        commits = stack.enter_context(git_commits.prepared(store, root, then, now)) if options.commits else None
        done = Applied(list(changes(batch, ours, result)), clashes, commits.subjects if commits else ())
        if not options.dry_run:
            if done.changes or clashes:
                is_whole = same_content(batch, wanted, whole)
                both.write(ours, result, wanted, trace[-1].id, trace[-1].id if is_whole else both.whole)
            if commits:
                commits.publish()
            _warn([f"These conflicts are now marked in your files:\n{describe(clashes)}"] if clashes else [])
        work.warn_of_spared()
        left = git_notices.left_behind(then, now, run.name, current=not options.commits)
        _warn([*git_notices.surprises(then, now, root), *left])
        return done


def follow(store: Store, root: Path, run: str, trace: Sequence[Commit]) -> Applied:
    """Write what a live run has changed since the last time. A file that conflicts is held back, and the rest goes."""
    with swap.locked(store, root) as batch:
        both = Handover(store, batch, root, run, trace, False)
        work, base = both.work(both.steps), both.given
        files, behind = both.caught_up(work.tree, both.steps)
        whole = both.since(base, files, trace[min(store.commit(both.whole).step, len(trace) - 1) :])
        held = work.clashes + [one.swapped() for one in behind] + hazards.half_databases(batch, base, whole, files)
        wanted = taking(batch, whole, base, paths_of(held))
        while True:
            ours, result, clashes = both.merge(base, both.look(base, wanted), wanted)
            if not (clashes := clashes + both.hazards(ours, result)):
                break
            held += clashes
            if wanted == (wanted := taking(batch, wanted, base, paths_of(clashes))):
                raise refusal(_CONFLICT, clashes, _HINT)
        if not same_content(batch, base, wanted):
            both.write(ours, result, wanted, trace[-1].id, both.whole if held else trace[-1].id)
        return Applied(list(changes(batch, ours, result)), held)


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
        then, now = record.get("git"), git_place(root)
        if then and now and then != now:
            switched = then[0] != now[0]
            if not undone:
                where = f"on {then[0]}, and you are now on {now[0]}" if switched else "before your last `git stash`"
                hint = f"{'Switch back' if switched else 'Pop the stash'}, and try again."
                raise ShepherdError(f"The run's changes are not in your files: it was applied {where}.", hint)
            _warn([f"The run was applied on {then[0]}, and is taken back on {now[0]}."] if switched else [])
        swap.swap(store, batch, root, ours, result, APPLIED + run, record["previous"])
        return undone


def warn_of_lost_commits(store: Store, trace: Sequence[Commit]) -> None:
    """For a run that is being discarded. Its last commit stays in the store until `gc`."""
    head, start = trace[-1], syncs.Since(trace)[0]
    with store.batch() as batch:
        first, last = recorded(batch, start, start), recorded(batch, start, head)
        notices = git_notices.left_behind(first, last, head.id[:12], current=False)
        _warn(f"{notice} (before the next `shepherd gc`)" for notice in notices)
