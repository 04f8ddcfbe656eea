"""One stretch of a task's running: from a start or a resume until it ends or is halted."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.models import Model
from shepherd.runtime.engine import compensation
from shepherd.runtime.engine.frame import Frame, Halted
from shepherd.runtime.engine.nested import NestedCall
from shepherd.runtime.engine.session import Session
from shepherd.runtime.replay.playback import Ended, Playback
from shepherd.runtime.step.notes import Notes
from shepherd.runtime.step.recorder import Recorder
from shepherd.runtime.tasks import references
from shepherd.runtime.tasks.handles import policy_of
from shepherd.runtime.tasks.run_options import require_image
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import Task, describe, model_for
from shepherd.trace.commit import Commit, Origin, State, asked, state
from shepherd.trace.effects import Effect, Finish, FunctionCall, ModelCall, Shell, TaskCall
from shepherd.trace.outcomes import Failed, Outcome, Reply, Returned

MAX_NESTING = 50
# The execution whose step this thread is in the middle of, as a handler or an effect function is.
stepping: ContextVar[Execution | None] = ContextVar("stepping", default=None)


class BodyProcess(Protocol):
    name: str  # Of its frame.

    def kill(self) -> None: ...


class Execution:
    """Performs a task's effects, from the playback or for real. `run_task` runs a body or the agent loop for a frame."""

    def __init__(
        self,
        session: Session,
        recorder: Recorder,
        playback: Playback,
        notes: Notes,
        run_task: Callable[[Frame], Returned | Failed],
    ) -> None:
        self.session, self.recorder, self.playback, self._run_task = session, recorder, playback, run_task
        self.halted = False
        self.notes = notes
        self.unfinished: dict[str, tuple[str | None, Effect]] = {}  # Intents that were cut off, not to be done again.
        self.latest: deque[Commit] = deque(maxlen=64)  # So that a watcher in this process need not read them back.
        self.bodies: set[BodyProcess] = set()
        self.crowd = 0  # How many bodies have threads, and so may issue effects side by side.
        self._gate = threading.Condition()
        self._paused_at: float | None = None
        self._paused_for = 0.0
        self._in_flight = 0
        self.steps_left: int | None = None  # Before it pauses by itself.

    # Pausing and halting

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wait while the run is paused. A pause, in turn, waits for the block."""
        if stepping.get() is self:
            yield
            return
        with self._gate:
            self._gate.wait_for(lambda: self.halted or self._may_begin())
            if self.halted:
                raise Halted
            self._in_flight += 1
        token = stepping.set(self)
        try:
            yield
        finally:
            stepping.reset(token)
            with self._gate:
                self._in_flight -= 1
                self._gate.notify_all()

    def _may_begin(self) -> bool:
        """Threads do not begin more steps side by side than are left."""
        return not self.paused and (self.steps_left is None or self._in_flight < self.steps_left)

    def count_step(self) -> bool:
        """The task has made a commit. Tells whether that was the last of `steps_left`, and so it is paused."""
        with self._gate:
            if not self.steps_left:
                return False
            self.steps_left -= 1
            if not self.steps_left:
                self._paused_at = self._paused_at or time.monotonic()
            return not self.steps_left

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    @property
    def at_rest(self) -> bool:
        """Paused, with no step in progress."""
        return self.paused and not self._in_flight

    def paused_for(self) -> float:
        since = self._paused_at
        return self._paused_for + (0 if since is None else time.monotonic() - since)

    def pause(self) -> None:
        with self._gate:
            self._paused_at = self._paused_at or time.monotonic()
            if stepping.get() is not self:
                self.wait_for_rest()

    def wait_for_rest(self) -> None:
        with self._gate:
            self._gate.wait_for(lambda: not self._in_flight or not self.paused or self.halted)

    def go_on(self, steps: int | None) -> None:
        with self._gate:
            self._paused_for, self._paused_at, self.steps_left = self.paused_for(), None, steps
            self._gate.notify_all()

    def halt(self) -> None:
        with self._gate:
            self.halted = True
            self._gate.notify_all()
        for process in list(self.bodies):
            process.kill()

    def deliver_notes(self) -> None:
        if self.notes and not self.playback.is_replaying:
            with self.recorder.turn:
                if not self.halted:  # Or they would land after a revert, or on the next execution's model call.
                    self.notes.land()

    # Tasks

    def run(self, frame: Frame) -> Returned | Failed:
        if self.playback.mode == "edit":
            with self.recorder.turn:
                self.playback.enter(frame.name, frame.policy)
        try:
            return self._run_task(frame)
        except Ended as ended:
            if ended.frame != frame.name or ended.outcome is None:
                raise
            return ended.outcome

    def finish(self, frame: Frame, clock: list[int]) -> None:
        """A task has returned. A body's last writes, and the times that it read, need a commit."""
        recorder = self.recorder
        with self.step(), recorder.turn:
            frame.check()
            if self.playback.end(frame.name) or not frame.spec["body"]:
                return
            recorder.come_back()
            if clock or (not frame.parent and recorder.settle().tree != state(recorder.trace.head).tree):
                recorder.perform(Finish(), frame.origin(clock=clock or None), frame, lambda _: Returned())

    def recorded(self, frame: Frame, effect: Effect, **ran: Any) -> Commit | None:
        """An edited replay spends its budgets on recorded steps too, as a full rerun would."""
        spends = self.playback.mode == "edit"
        with self.recorder.turn:
            frame.check()
            if spends and not ran:
                frame.check_budgets()
            commit = self.playback.take(frame.name, effect, not self.crowd, frame.check, **ran)
        if commit and spends:
            frame.spend(commit)
        return commit

    def perform(
        self,
        frame: Frame,
        effect: Effect,
        do: Callable[[Any], Outcome] | None = None,
        ready: Callable[[], bool] | None = None,
        **by: Any,
    ) -> Commit:
        """The commit for one of a task's effects: from the record if that has it, or else made now.

        An effect that waits does so first, until it is `ready`: outside any step, so that it holds up no pause or stop.
        """
        if ready:
            with self.step():
                if commit := self.recorded(frame, effect):
                    return commit
            while not ready():
                frame.check()
                frame.check_budgets(only_time=True)
        with self.step():
            if commit := self.recorded(frame, effect):
                return commit
            frame.check_budgets()
            return self._commit(frame, effect, do, frame.origin(**by))

    def _commit(
        self,
        frame: Frame,
        effect: Effect,
        call: Callable[[Any], Outcome] | None,
        by: Origin,
        rewind: Callable[[], State | None] | None = None,
    ) -> Commit:
        def act(chosen: Effect) -> Outcome:
            if call and type(chosen) is type(effect) and getattr(chosen, "name", "") == getattr(effect, "name", ""):
                return call(chosen)
            return Failed.of(ShepherdError(f"A handler cannot turn `{effect}` into `{chosen}`.", "Return an outcome."))

        by_program = call if isinstance(effect, Shell) else None  # What it does depends on more than the effect says.

        def reuse(chosen: Effect, before: State | None) -> Commit | None:
            earlier = None if by_program else self.playback.reuse
            # Files are not swapped beneath a body that has threads, which may be writing to them.
            return earlier.find(chosen, None if self.crowd else before, frame.policy) if earlier else None

        answer = None
        if key := next((key for key, intent in self.unfinished.items() if intent == (frame.name, effect)), None):
            del self.unfinished[key]
            cause = f"`{effect}` was cut off, and may have had effects outside the run. It was not done again."
            answer = Failed.of(ShepherdError(cause, "To do it again, revert to the step before this one and resume."))
        commit = self.recorder.perform(effect, by, frame, act, answer, key, reuse=reuse, rewind=rewind, inside=by_program)
        self.latest.append(commit)
        frame.spend(commit)
        return commit

    def call_model(self, frame: Frame, effect: ModelCall, model: Model | str | None = None, **by: Any) -> Commit:
        def check() -> None:
            frame.check()
            frame.check_budgets(only_time=True)

        def complete(chosen: ModelCall) -> Outcome:
            ours = model or frame.model
            is_ours = ours and models.name_of(ours) == chosen.model  # A handler may have chosen another.
            with models.unless(check):
                reply = models.resolve(ours if ours and is_ours else chosen.model).complete(chosen)
            if not isinstance(reply, Reply):
                raise ShepherdError(f"The model {chosen.model} gave {reply!r:.60}.", "`complete` must return an sp.Reply.")
            return reply

        return self.perform(frame, effect, complete, **by)

    def call(self, frame: Frame, target: Function, arguments: dict[str, Any], label: str, **by: Any) -> Commit:
        """Call an effect function or a nested task. `label` tells this call from the frame's others."""
        if isinstance(target, Task):
            target, arguments = frame.subtask(target, arguments)
        signature = target._signature
        kind = TaskCall if isinstance(target, Task) else FunctionCall
        effect = kind(target.name, references.placeless(signature.dump(arguments)))

        def arguments_of(chosen: FunctionCall | TaskCall) -> dict[str, Any]:
            same = {name: arguments[name] for name in arguments if chosen.arguments.get(name) == effect.arguments[name]}
            ours = frame.with_held(same)
            if chosen == effect:
                return dict(ours)
            return dict(self.session.look_up(signature.load(chosen.arguments, self.recorder.start.root, ours)))

        if not isinstance(target, Task):
            ready = target._ready(**arguments) if target._ready else None

            def invoke(chosen: FunctionCall) -> Outcome:
                if target._undo:
                    compensation.remember(self.session, self.recorder.run, target)
                return _invoke(target, lambda: arguments_of(chosen))

            return self.perform(frame, effect, invoke, ready, **by)
        task, child = target, f"{frame.name}/{target.name}#{label}"
        writes = NestedCall(frame, child, task._has_body)

        def nested(chosen: Any) -> Outcome:
            if child.count("/") > MAX_NESTING:
                return Failed.of(ShepherdError(f"Tasks nest more than {MAX_NESTING} deep.", "Use a loop instead."))
            try:
                given = arguments_of(chosen)
                require_image(self.recorder.start, task.name, task._options.get("image"))
            except ShepherdError as error:
                return Failed.of(error)
            policy, model = policy_of(given.values()) & frame.policy, model_for(task, frame.model)
            writes.open()
            outcome = self.run(Frame(self, child, describe(task, given), task, given, policy, model, frame))
            if self.steps_left is None:
                return outcome
            with self.step():  # The call's own commit is one more step.
                return outcome

        with self.step():
            if commit := self.recorded(frame, effect):
                return commit
            if not self.playback.is_replaying:
                frame.check_budgets()
        made = frame.origin(child=child, **by)
        if self.playback.is_replaying:
            then = self.playback.calls.get(child)
            was_replaced = then and then.effect != asked(then)  # By a handler.
            outcome = nested(then.effect if then and was_replaced else effect)
            recorded = self.recorded(frame, effect, outcome=outcome)
            return recorded or self._commit(frame, effect, lambda _: writes.close(outcome), made, writes.rewind)
        return self._commit(frame, effect, lambda chosen: writes.close(nested(chosen)), made, writes.rewind)


def _invoke(function: Function, arguments: Callable[[], dict[str, Any]]) -> Outcome:
    try:
        args, kwargs = function._signature.spread(arguments())
        value = function._function(*args, **kwargs)
        if function._async:
            import asyncio

            value = asyncio.run(value)
        return Returned(function._signature.dump_result(value))
    except Exception as error:
        return Failed.of(error)
