"""`undo` and `redo`: where each leads, and the list of undos that ties them together."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shepherd.errors import ShepherdError
from shepherd.history import diffs, prompts
from shepherd.history.history import History
from shepherd.history.trace import Trace
from shepherd.store.runs import Undone
from shepherd.store.worktree import undoing
from shepherd.trace.changes import Change, same_content
from shepherd.trace.commit import Commit, kind, objects, work_tree
from shepherd.trace.effects import Say
from shepherd.trace.objects import Scratch

_KEPT = 100  # Undos that can be redone.


class Moves(NamedTuple):
    """How the driver changes its run: back to a commit, or to that commit's files alone, as a step."""

    revert: Callable[[Commit], None]
    take_files: Callable[[Commit], Commit]


def _standing(history: History, run: str, trace: Trace) -> tuple[Undone, ...]:
    """The undos that can be redone: all of them, until the run is asked or changes something new."""
    undone = history.record(run).info.undone
    if not undone or not history.store.objects.has(undone[-1].before):
        return ()
    for commit in reversed(trace):
        if commit.id == undone[-1].after:
            return undone
        if not (parent := commit.parent):
            break
        is_work = not same_content(objects(commit), work_tree(parent), work_tree(commit))
        if not prompts.is_ours(commit) and (is_work or kind(commit) == Say.kind or prompts.mark(commit)):
            break
    return ()


def _report(texts: list[str], written: list[Change]) -> dict[str, Any]:
    return {"prompts": texts, "changes": [{"path": one.path, "kind": one.kind} for one in written]}


def undo(history: History, run: str, moves: Moves, count: int, files_only: bool) -> dict[str, Any]:
    """The user's directory goes first, as only that can conflict. Gives the prompts, and what changed there."""
    store, record = history.store, history.record(run)
    trace = history.trace(record)
    undone, asked = _standing(history, run, trace), prompts.of(store, trace)
    if files_only and undone and undone[-1].kept is not None:
        asked = asked[: undone[-1].kept]
    if count > len(asked):
        has = f"only {len(asked)} prompt{'s' * (len(asked) > 1)}" if asked else "no prompt"
        raise ShepherdError(f"The run {record.name} has {has} to undo.", f"See `shepherd log {record.name} --prompts`.")
    target = asked[-count].before
    if files_only:
        diffs.files_of(Scratch(store.objects), trace, target)  # Raises now, if it is going to.
    written, applied = undoing.take_out(store, history.root, run, trace, target.step)
    after = moves.take_files(target) if files_only else target
    entry = Undone(trace.head.id, after.id, applied, len(asked) - count if files_only else None)
    store.update_info(run, lambda info: info._replace(undone=(*undone, entry)[-_KEPT:]))
    if not files_only:
        moves.revert(target)
    return _report([prompt.text for prompt in asked[-count:]], written)


def redo(history: History, run: str, moves: Moves) -> dict[str, Any]:
    store, record = history.store, history.record(run)
    trace = history.trace(record)
    if not (undone := _standing(history, run, trace)):
        hint = f"`redo` follows an `undo`, until the next prompt. `shepherd log {record.name} --graph` shows all steps."
        raise ShepherdError(f"The run {record.name} has nothing to redo.", hint)
    last, target = undone[-1], store.commit(undone[-1].before)
    if last.kept is not None:
        diffs.files_of(Scratch(store.objects), trace, target)
    written = undoing.put_back(store, history.root, run, trace, last.applied)[0] if last.applied else []
    if last.kept is None:
        moves.revert(target)
        texts = [one.text for one in prompts.of(store, trace.to(target)) if one.after.step > store.commit(last.after).step]
        rest = undone[:-1]
    else:
        after, texts = moves.take_files(target), []
        rest = (*undone[:-2], *(one._replace(after=after.id) for one in undone[-2:-1]))
    store.update_info(run, lambda info: info._replace(undone=rest))
    return _report(texts, written)
