"""Notes that wait for a task's next model call. Each is stored as an intent, so that a kill loses none."""

from collections import deque
from contextlib import suppress

from shepherd.errors import Damaged
from shepherd.history import events
from shepherd.runtime.step.recorder import Actor, Recorder
from shepherd.trace.commit import Commit, Origin
from shepherd.trace.effects import Say
from shepherd.trace.outcomes import Returned


class Notes:
    """It is true while any note waits. It begins with those that an earlier driver of the run left."""

    def __init__(self, recorder: Recorder, hand: Actor) -> None:
        self._recorder, self._hand = recorder, hand
        self._waiting: deque[tuple[str, Say]] = deque()
        with suppress(Damaged):  # A revert must still work. A resume reports it.
            left = events.intents(recorder.store, recorder.run).items()
            self._waiting += ((key, effect) for key, (_, effect) in left if isinstance(effect, Say))

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, note: Say) -> None:
        self._waiting.append((self._recorder.intend(note, Origin()), note))

    def land(self) -> list[Commit]:
        """Commit them in order. The caller has the turn."""
        commits = []
        while self._waiting:
            key, note = self._waiting.popleft()
            commits.append(self._recorder.perform(note, Origin(waited=True), self._hand, lambda _: Returned(), key=key))
        return commits
