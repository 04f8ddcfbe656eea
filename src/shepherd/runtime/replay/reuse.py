"""What an edited replay can still take from the record after it has gone live."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from shepherd.runtime.step.recorder import Recorder, reaches_outside
from shepherd.runtime.verbs.declaration import concerns_another_run
from shepherd.trace import changes
from shepherd.trace.commit import Commit, State, origin, state
from shepherd.trace.effects import EditFile, Effect, FunctionCall, ModelCall, ReadFile, Shell, WriteFile
from shepherd.trace.grants import Policy
from shepherd.trace.messages import Conversation
from shepherd.trace.outcomes import Failed

_REUSABLE = (ModelCall, FunctionCall, Shell, ReadFile, WriteFile, EditFile)


def _key(effect: Effect) -> str | None:
    return Conversation.of(effect.messages).id if isinstance(effect, ModelCall) else str(effect)


class Reuse:
    """A step is reused, once, by an effect with the same inputs and the same starting state.

    A model call's state is its request. A command's is every file, the shell, and its grants. What
    reaches the world outside has that world for its state, which is taken to be the same only for as
    long as such effects come exactly as recorded.
    """

    def __init__(
        self,
        recorder: Recorder,
        steps: Iterable[Commit],
        same: Callable[[Effect, Effect], bool],
        granted: Callable[[str], Policy | None],
    ) -> None:
        self._recorder, self._same, self._granted = recorder, same, granted
        self._lock = threading.Lock()
        self._inside: dict[str | None, list[Commit]] = defaultdict(list)
        self._outside: deque[Commit] = deque()
        for commit in steps:
            frame = origin(commit).frame
            if reaches_outside(commit.effect, granted(frame or "") or recorder.start.policy):
                self._outside.append(commit)
            elif isinstance(commit.effect, _REUSABLE):
                self._inside[_key(commit.effect)].append(commit)

    def find(self, effect: Effect, before: State | None, policy: Policy) -> Commit | None:
        """`before` is the sandbox's state, for an effect that runs in it, if it is known."""
        with self._lock:
            if reaches_outside(effect, policy):
                if self._outside and self._fits(self._outside[0], effect, before, policy):
                    return self._outside.popleft()
                self._outside.clear()
                return None
            waiting = self._inside.get(_key(effect), [])
            if found := next((commit for commit in waiting if self._fits(commit, effect, before, policy)), None):
                waiting.remove(found)
            return found

    def _fits(self, commit: Commit, effect: Effect, before: State | None, policy: Policy) -> bool:
        by, recorder = origin(commit), self._recorder
        if by.handled or by.frame is None or not self._same(commit.effect, effect):
            return False
        if isinstance(effect, ModelCall):
            return not isinstance(commit.outcome, Failed)
        if isinstance(effect, FunctionCall):
            return not concerns_another_run(effect)  # That has moved on.
        if before is None:
            return False
        assert commit.parent
        then = state(commit.parent)
        if recorder.sandbox.busy or then.processes or state(commit).processes or getattr(commit.outcome, "timed_out", False):
            return False
        if self._granted(by.frame) != policy:
            return False
        return then.shell == before.shell and changes.same_content(recorder.batch, by.before or then.tree, before.tree)
