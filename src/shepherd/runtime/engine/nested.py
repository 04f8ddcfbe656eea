"""All that one call of a nested task wrote, so that a handler can see it and a veto can drop it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from shepherd.history import diffs
from shepherd.runtime.replay.playback import inside
from shepherd.trace.commit import State, origin, state
from shepherd.trace.effects import TaskCall
from shepherd.trace.outcomes import Outcome

if TYPE_CHECKING:
    from shepherd.runtime.engine.frame import Frame


class NestedCall:
    """The writes of one call of a nested task.

    The task's steps are commits already. A veto leaves them in the trace, and its own commit undoes them.
    """

    def __init__(self, caller: Frame, child: str, has_body: bool) -> None:
        self._caller, self._child, self._has_body = caller, child, has_body
        self._recorder = caller.execution.recorder
        self._began: tuple[int, State] | None = None

    def open(self) -> None:
        recorder = self._recorder
        if self._began or not any(issubclass(TaskCall, handler.kind) for handler in recorder.handlers):
            return
        with recorder.turn:
            self._caller.check()
            if not self._caller.execution.playback.began(self._child):
                head = recorder.trace.head
                self._began = head.step, recorder.settle()._replace(processes=state(head).processes)
                return
            first = next(commit for commit in recorder.trace if inside(origin(commit).frame, self._child))
            assert first.parent
            before, theirs = origin(first).before, self._has_body or origin(first).frame != self._child
            # The record does not tell a caller's own writes from those that a body made before its first step.
            if not (before and theirs and self._caller.spec["body"]):
                then = state(first.parent)
                self._began = first.parent.step, then._replace(tree=before) if before and not theirs else then

    def close(self, outcome: Outcome) -> Outcome:
        if self._began is None:
            return outcome
        with self._recorder.turn:
            self._caller.check()
            self._recorder.come_back()
            after = self._recorder.settle().tree
            changed = diffs.staged(self._recorder.batch, self._recorder.trace.head, self._began[1].tree, after)
        return outcome._bound(lambda: changed)

    def rewind(self) -> State | None:
        """The state before the task, unless going back to it would drop the work of others too."""
        if self._began:
            callers = {frame.name for frame in self._caller.chain()}
            others = [
                commit
                for commit in self._recorder.trace[self._began[0] + 1 :]
                if not inside(origin(commit).frame, self._child)
            ]
            beside = any(body.name not in callers for body in self._caller.execution.bodies)
            if not beside and all(commit.parent and state(commit) == state(commit.parent) for commit in others):
                return self._began[1]
        message = (
            "The task %s was denied after it ran, but its writes stay: they cannot be told from others made beside them."
        )
        logging.getLogger("shepherd").warning(message, self._child.lstrip("/"))
        return None
