"""What `undo` and `redo` do to the user's directory: take out the applied work of some steps, and put it back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shepherd.store.files import renames
from shepherd.store.files.merge import refusal
from shepherd.store.runs import APPLIED
from shepherd.store.store import Store
from shepherd.store.worktree import swap, syncs
from shepherd.store.worktree.handover import Handover
from shepherd.trace.changes import Change, changes, same_content
from shepherd.trace.commit import Commit, workdir
from shepherd.trace.objects import load_record

_CONFLICT = "You have since changed what the prompt wrote"
_HINT = "Undo your own changes to these lines. Or `revert` the run, and see both versions with `apply --markers`."
Written = tuple[list[Change], str | None]  # What changed in the directory, and the record of that.


def _write(both: Handover, given: str, head: str, whole: str) -> Written:
    if same_content(both.batch, both.given, given):
        return [], None
    ours, result, clashes = both.merge(both.given, both.look(both.given, given), given)
    if clashes := clashes + both.hazards(ours, result):
        raise refusal(_CONFLICT, clashes, _HINT)
    return list(changes(both.batch, ours, result)), both.write(ours, result, given, head, whole)


def take_out(store: Store, root: Path, run: str, trace: Sequence[Commit], step: int) -> Written:
    """Take out what the user was given of the steps after `step`. Nothing else of the run's is applied."""
    if workdir(trace[-1]):
        return [], None
    with swap.locked(store, root) as batch:
        last = store.root(APPLIED + run)
        both = Handover(store, batch, root, run, trace, bool(last and load_record(batch, last).get("all")))
        if both.applied_step <= step:
            return [], None
        trees = []
        for end in (both.applied_step, step):
            steps = syncs.Since(trace[: end + 1])
            files, clashes = both.caught_up(both.work(steps).tree, steps)
            if clashes:
                raise refusal(_CONFLICT, [one.swapped() for one in clashes], _HINT)
            trees.append(both.since(both.given, files))
        given = renames.merge(batch, trees[0], both.given, trees[1])[0]
        is_whole = same_content(batch, given, trees[1])
        return _write(both, given, trace[step].id, trace[step if is_whole else 0].id)


def put_back(store: Store, root: Path, run: str, trace: Sequence[Commit], undone: str) -> Written:
    """Reverse the record `undone`, which `take_out` gave."""
    with swap.locked(store, root) as batch:
        if not batch.has(undone):  # It was unapplied, which put the files back, and then freed.
            return [], None
        record: dict[str, Any] = load_record(batch, undone)
        both = Handover(store, batch, root, run, trace, record["all"])
        before = load_record(batch, record["previous"]) if record["previous"] else {"commit": trace[0].id}
        given, clashes = renames.merge(batch, record["theirs"], both.given, record["earlier"])
        if clashes:
            raise refusal(_CONFLICT, clashes, _HINT)
        return _write(both, given, before.get("head", before["commit"]), before["commit"])
