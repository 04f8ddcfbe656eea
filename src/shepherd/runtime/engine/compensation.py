"""Calling the `undo` of each effect function whose step a revert leaves behind.

The revert's own transaction notes the head that it leaves, and a call is marked in the run's record before it begins.
So none is forgotten and none is made twice, whatever is killed when.
"""

import inspect
import logging
import sys
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

from shepherd.errors import ShepherdError
from shepherd.history import events
from shepherd.history.trace import Trace
from shepherd.runtime.engine.session import Session
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import from_file
from shepherd.runtime.verbs.declaration import concerns_another_run
from shepherd.store.runs import RunInfo
from shepherd.trace.commit import Commit, kind, origin
from shepherd.trace.effects import Effect, FunctionCall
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


def leave(session: Session, run: str, head: Commit) -> None:
    """In the transaction of a revert, while the run still has its intents."""
    history = session.history
    task = history.task(record := history.record(run))
    if not (record.info.undoable or (task and (task["body"] or task["tools"]))):  # It calls no function of the user's.
        return
    open_calls = [one.name for _, one in events.intents(history.store, run).values() if _is_users(one)]
    history.store.update_info(
        run, lambda info: info._replace(left={**info.left, head.id: [*info.left.get(head.id, ()), *open_calls]})
    )


@contextmanager
def after_reverting(session: Session, run: str) -> Iterator[None]:
    """Compensate for what the block leaves behind, and for what an earlier one left due."""
    yield
    if (info := session.history.record(run).info).left or info.compensated:
        (lock := session.history.store.lock(f"undo-{run}")).acquire()  # Or one that has begun would be taken for cut off.
        try:
            _catch_up(session, run)
        finally:
            lock.release(remove=True)


def _catch_up(session: Session, run: str) -> None:
    store, record = session.history.store, session.history.record(run)
    trace, marks, heads = session.history.trace(record), record.info.compensated, record.info.left
    old_heads = list(map(store.commit, filter(store.objects.has, heads)))
    behind = dict.fromkeys(commit for head in old_heads for commit in _left_behind(head, trace))
    left = [commit for commit in behind if _is_call(commit) and commit.id not in marks]
    by_obstacle: dict[str | None, list[Commit]] = defaultdict(list)
    for commit in left:
        by_obstacle[_obstacle(session, run, record.info, commit)].append(commit)
    due = {commit.id: DUE for commit in by_obstacle.pop(None, ())}

    def taken_up(info: RunInfo) -> RunInfo:
        newer = {head: calls for head, calls in info.left.items() if head not in heads}
        return info._replace(compensated=due | dict(info.compensated), left=newer)

    store.update_info(run, taken_up)
    if cut_off := [name for calls in heads.values() for name in calls]:
        _log.warning("Not undone, as the call was cut off before its result: %s.", listed(cut_off))
    for obstacle, commits in by_obstacle.items():
        _log.warning(
            "Not undone, as %s: %s.", obstacle, listed([f"{_call(one).name} at step {one.step}" for one in commits])
        )
    for commit in sorted(map(store.commit, filter(store.objects.has, due | dict(marks))), key=lambda one: -one.time):
        mark = marks.get(commit.id, DUE)
        if _has(trace, commit):
            if mark != DUE and not all(_has(trace.to(head), commit) for head in old_heads):
                _say(commit, "is back in the run, but its undo was called, and it is not done again")
        elif mark == BEGUN:
            _mark(session, run, commit, FAILED)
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
    """Whether a step is a call of the user's own function that returned."""
    return kind(commit) == FunctionCall.kind and not isinstance(commit.outcome, Failed) and _is_users(commit.effect)


def _is_users(call: Effect) -> TypeGuard[FunctionCall]:
    return isinstance(call, FunctionCall) and not concerns_another_run(call)


def _call(commit: Commit) -> FunctionCall:
    assert isinstance(commit.effect, FunctionCall)
    return commit.effect


def _obstacle(session: Session, run: str, info: RunInfo, commit: Commit) -> str | None:
    if info.imported or commit.reused or session.history.store.maker(commit.id) != run:
        return "another run made the call"
    if _call(commit).name not in info.undoable:
        return "there is no undo"
    return "a handler gave the result" if origin(commit).handled else None


def _mark(session: Session, run: str, commit: Commit, mark: str) -> None:
    session.history.store.update_info(run, lambda info: info._replace(compensated={**info.compensated, commit.id: mark}))


def _compensate(session: Session, run: str, commit: Commit) -> None:
    try:
        function = _find(session, run, _call(commit).name)
        result = function._signature.load_result(commit.outcome.value)
        arguments = function._signature.load(_call(commit).arguments, str(session.history.root))
    except ShepherdError as error:
        _say(commit, f"is not undone yet: {error.cause} A later revert of this run tries again")
        return
    assert function._undo
    _mark(session, run, commit, BEGUN)
    session.history.store.db.sync()
    try:
        if inspect.iscoroutine(done := function._undo(result, **arguments)):
            _await(done)
    except Exception as error:
        _mark(session, run, commit, FAILED)
        _say(commit, f"was not undone: its undo raised {type(error).__name__}: {error}")
    else:
        _mark(session, run, commit, DONE)
        _say(commit, "was undone")


def _await(undoing: Coroutine[Any, Any, Any]) -> None:
    """In a thread, since this one may have an event loop already, as in a notebook."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, undoing).result()


def _find(session: Session, run: str, name: str) -> Function:
    if known := session.undoable.get((run, name)):
        return known
    file, qualified = session.history.record(run).info.undoable[name]
    loaded = (
        vars(module) for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get("__file__") == file
    )
    try:
        found: Any = qualified.isidentifier() and (next(loaded, None) or from_file(file)).get(qualified)
    except (Exception, SystemExit) as error:
        raise ShepherdError(f"{file} cannot be loaded ({type(error).__name__}: {error}).", "Fix it.") from None
    if not (isinstance(found, Function) and found._undo):
        raise ShepherdError(f"{file} has no {name} with an undo at its top level.", "Put it there.")
    session.undoable[run, name] = found
    return found


def _say(commit: Commit, what: str) -> None:
    _log.warning("Step %d, `%.100s`, %s.", commit.step, commit.effect, what.rstrip("."))
