"""Calling the `undo` of each effect function whose step a revert leaves behind.

A call is marked in the run's record before it begins, so none is made twice, whatever is killed when.
"""

import inspect
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.history.trace import Trace
from shepherd.runtime.engine.session import Session
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import from_file
from shepherd.store.runs import RunInfo
from shepherd.trace.commit import Commit, kind, origin
from shepherd.trace.effects import FunctionCall
from shepherd.trace.outcomes import Failed
from shepherd.trace.patch import listed

DUE, BEGUN, DONE, FAILED = "due", "begun", "done", "failed"
_log = logging.getLogger("shepherd")


def remember(session: Session, run: str, function: Function) -> None:
    """Before a function with an `undo` is called: note where any process can find it."""
    if session.undoable.get((run, function.name)) is not function:
        session.undoable[run, function.name] = function
        place = {function.name: [inspect.getabsfile(function._function), function.__qualname__]}
        session.history.store.update_info(run, lambda info: info._replace(undoable={**info.undoable, **place}))


@contextmanager
def around_revert(session: Session, run: str) -> Iterator[None]:
    """The old head is read afterwards, since a task takes steps until the revert halts it."""
    history = session.history
    task = history.task(history.record(run))
    if not (task and (task["body"] or task["tools"])):  # It calls no function of the user's.
        yield
        return
    before = history.store.shelved(run)[-1:]
    yield
    after = history.store.shelved(run)[-1:]
    _after_revert(session, run, history.store.commit(after[0] if after != before else history.record(run).head))


def _after_revert(session: Session, run: str, old_head: Commit) -> None:
    """It also takes up what an earlier revert left due."""
    store, record = session.history.store, session.history.record(run)
    trace, marks = session.history.trace(record), record.info.compensated
    left = [commit for commit in _left_behind(old_head, trace) if _is_call(commit) and commit.id not in marks]
    if not (left or marks):
        return
    by_obstacle: dict[str | None, list[Commit]] = defaultdict(list)
    for commit in left:
        by_obstacle[_obstacle(session, run, record.info, commit)].append(commit)
    if due := {commit.id: DUE for commit in by_obstacle.pop(None, ())}:
        store.update_info(run, lambda info: info._replace(compensated=due | dict(info.compensated)))
    for obstacle, commits in by_obstacle.items():
        _log.warning(
            "Not undone, as %s: %s.", obstacle, listed([f"{_call(one).name} at step {one.step}" for one in commits])
        )
    for commit in sorted(map(store.commit, filter(store.objects.has, due | dict(marks))), key=lambda one: -one.time):
        mark = marks.get(commit.id, DUE)
        if _has(trace, commit):
            if mark != DUE and not _has(trace.to(old_head), commit):
                _say(commit, "is back in the run, but its undo was called, and it is not done again")
        elif mark == BEGUN and _mark(session, run, commit, BEGUN, FAILED):
            _say(commit, "may or may not be undone: its undo was cut off, and is not called again")
        elif mark == DUE:
            _compensate(session, run, commit)


def _has(trace: Trace, commit: Commit) -> bool:
    return commit.step < len(trace) and trace[commit.step] == commit


def _left_behind(head: Commit | None, trace: Trace) -> Iterator[Commit]:
    while head and not _has(trace, head):
        yield head
        head = head.parent


def _is_call(commit: Commit) -> bool:
    """Whether a step is a call of the user's own function that returned. Those that steer runs are Shepherd's."""
    if kind(commit) != FunctionCall.kind or isinstance(commit.outcome, Failed):
        return False
    call = _call(commit)
    return not (call.name == "run_start" or (call.name.startswith("run_") and "run" in call.arguments))


def _call(commit: Commit) -> FunctionCall:
    assert isinstance(commit.effect, FunctionCall)
    return commit.effect


def _obstacle(session: Session, run: str, info: RunInfo, commit: Commit) -> str | None:
    if info.imported or commit.reused or session.history.store.maker(commit.id) != run:
        return "another run made the call"
    if _call(commit).name not in info.undoable:
        return "there is no undo"
    return "a handler gave the result" if origin(commit).handled else None


def _mark(session: Session, run: str, commit: Commit, old: str, new: str) -> bool:
    """Tells whether the mark was `old`, and so is ours."""
    store = session.history.store
    with store.db.transaction():
        if ours := session.history.record(run).info.compensated.get(commit.id) == old:
            store.update_info(run, lambda info: info._replace(compensated={**info.compensated, commit.id: new}))
    return ours


def _compensate(session: Session, run: str, commit: Commit) -> None:
    try:
        function = _find(session, run, _call(commit).name)
        result = function._signature.load_result(commit.outcome.value)
        arguments = function._signature.load(_call(commit).arguments, str(session.history.root))
    except ShepherdError as error:
        _say(commit, f"is not undone yet: {error.cause} A later revert of this run tries again")
        return
    if not (function._undo and _mark(session, run, commit, DUE, BEGUN)):
        return
    session.history.store.db.sync()
    try:
        if inspect.iscoroutine(done := function._undo(result, **arguments)):
            import asyncio

            asyncio.run(done)
    except Exception as error:
        _mark(session, run, commit, BEGUN, FAILED)
        _say(commit, f"was not undone: its undo raised {type(error).__name__}: {error}")
    else:
        _mark(session, run, commit, BEGUN, DONE)
        _say(commit, "was undone")


def _find(session: Session, run: str, name: str) -> Function:
    if known := session.undoable.get((run, name)):
        return known
    file, qualified = session.history.record(run).info.undoable[name]
    loaded = (
        vars(module) for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get("__file__") == file
    )
    try:
        found: Any = qualified.isidentifier() and (next(loaded, None) or from_file(file)).get(qualified)
    except Exception as error:
        raise ShepherdError(f"{file} cannot be loaded ({type(error).__name__}: {error}).", "Fix it.") from None
    if not (isinstance(found, Function) and found._undo):
        raise ShepherdError(f"{file} has no {name} with an undo at its top level.", "Put it there.")
    session.undoable[run, name] = found
    return found


def _say(commit: Commit, what: str) -> None:
    _log.warning("Step %d, `%.100s`, %s.", commit.step, commit.effect, what.rstrip("."))
