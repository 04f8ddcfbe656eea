"""A run that this process holds the lock of: its status, its turn, and the task or agent that works in it."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from shepherd.errors import Exhausted, ShepherdError
from shepherd.runtime.engine import launching
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.engine.directory import Directory
from shepherd.runtime.engine.execution import Execution, stepping
from shepherd.runtime.engine.external import ExternalAgent
from shepherd.runtime.engine.frame import Frame, Halted
from shepherd.runtime.engine.session import Session
from shepherd.runtime.replay.playback import Ended, Playback
from shepherd.runtime.step.notes import Notes
from shepherd.runtime.step.recorder import Recorder
from shepherd.sandbox import janitor
from shepherd.store.locks import Lock
from shepherd.store.runs import InfoChange, Restoration, RunInfo, RunRecord, Status, TaskSpec
from shepherd.trace.commit import Commit, Origin, origin, state
from shepherd.trace.effects import Effect, Say
from shepherd.trace.grants import Policy
from shepherd.trace.outcomes import Failed, Outcome, Returned

Method = TypeVar("Method", bound=Callable[..., Any])
RunTask = Callable[[Frame], Returned | Failed]
REQUESTS: dict[str, Callable[..., Any]] = {}


def request(method: Method) -> Method:
    """Let other processes call a method of `Driver`, or a function that takes one first, by its name."""
    REQUESTS[method.__name__] = method
    return method


class Retired(Exception):
    """The driver gave up its lock just before it was asked. Get a new one."""


class Driver:
    """Drives one run for as long as it holds `lock`. It is also the `Actor` of steps that are made by hand."""

    def __init__(self, session: Session, run: str, lock: Lock, run_task: RunTask, on_retire: Callable[[str], None]) -> None:
        self.session, self.history, self._store = session, session.history, session.history.store
        self.run, self._lock, self._run_task, self._on_retire = run, lock, run_task, on_retire
        record = self._record()
        if asks := record.info.imported and record.info.imported.asks:
            cause = f"The run {record.name} was imported, and continuing from it takes {' and '.join(asks)}."
            raise ShepherdError(cause, "Read it with `shepherd log`. If you trust it, import it again with --trust.")
        trace, first, start = self.history.trace(record), self.history.first(record), self.history.start(record)
        self.recorder = Recorder(self._store, session.backend, run, trace, first, start)
        self.recorder.handlers, session.has_driven = session.binding(run).handlers, True
        self.recorder.sandbox.user = record.info.enforced.get("user", "root")  # An older run does not record it.
        self.recorder.listeners.append(self._committed)
        self.policy: Policy = self.recorder.start.policy
        self.execution: Execution | None = None
        self.agent: ExternalAgent | None = None
        self._retired = self._cut_short = False
        self._restored = record.info.restored
        self.notes = Notes(self.recorder, self)
        self.directory = Directory(self.history, self.recorder, self.step, self.tell)
        # Held to end, pause or unpause `execution`, and to act on which of those it is. The turn is taken first.
        self._steering = threading.RLock()
        if record.status == "running":
            self._store.set_status(run, "interrupted")

    def check(self) -> None:
        if self._retired:
            raise Retired

    def time_left(self) -> None:
        return None

    def _record(self) -> RunRecord:
        return self.history.record(self.run)

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.recorder.turn:
            self.check()
            yield

    def _set(self, status: Status, change: InfoChange | None = None) -> None:
        self._store.set_status(self.run, status, change=change)
        self.session.announce()

    def _committed(self, commit: Commit) -> None:
        self.history.remember(self.run, self.recorder.trace)
        self._note_processes()
        if (execution := self.execution) and origin(commit).actor != "hand" and execution.count_step():
            threading.Thread(target=self._pause_at_rest, args=(execution,), daemon=True).start()

    def _note_processes(self) -> None:
        sandbox = self.recorder.sandbox
        if sandbox.restored != "none":
            how = self._restored._replace(processes=sandbox.restored, why=sandbox.why_restored or "", each=sandbox.fates)
            self.note_restored(how)

    def note_restored(self, how: Restoration) -> None:
        if how != self._restored:
            self._restored = how
            self._store.update_info(self.run, lambda info: info._replace(restored=how))

    # Steps by hand

    @request
    def step(self, effect: Effect) -> Commit:
        def refuse(chosen: Effect) -> Outcome:
            return Failed.of(ShepherdError(f"Only a task can `{chosen}`.", "Return an outcome from the handler."))

        self.check()
        try:
            return self.recorder.perform(effect, Origin(), self, refuse)
        except ShepherdError as error:
            if not self._cut_short:
                raise
            raise ShepherdError(f"The run was stopped during `{effect}`.", "It left no step. Do it again.") from error

    def _queued(self, note: Say) -> bool:
        """Queue a note if it has to wait: a model call that is under way, or about to be, would not see it."""
        with self._steering:
            if waits := bool(self.execution and not self.execution.at_rest):
                self.notes.add(note)
            return waits

    @request
    def say(self, text: str) -> Commit | None:
        if self.directory.live:
            with self.turn():
                self.settle()
                self.directory.before_prompt()
        if agent := self.agent:
            agent.say(text)
            return None
        if self._queued(note := Say(text)):
            return None
        with self.turn(), self._steering:
            if self._queued(note):
                return None
            self.notes.land()
            commit, record = self.step(note), self._record()
            task = self.history.task(record)
            if record.status == "finished" and task and not task["body"] and not isinstance(commit.outcome, Failed):
                self._set("paused", RunInfo.without_end)
            return commit

    def tell(self, text: str) -> None:
        """A note of our own, which is no prompt. The caller has the turn."""
        if agent := self.agent:
            agent.say(text)
        elif (self.recorder.start.task or self.recorder.start.agent) and not self._queued(Say(text)):
            self.notes.add(Say(text))
            self.notes.land()

    def settle(self) -> None:
        if agent := self.agent:
            agent.settle()

    @request
    def wake(self) -> None:
        """Bring the head's background processes back, if they are not up."""
        with self.turn():
            self.recorder.come_back()
            self.recorder.sandbox.up()
            self._note_processes()

    # An external agent. The caller has the turn.

    def attach(self, agent: ExternalAgent) -> None:
        self.agent = agent
        self._set("running", RunInfo.without_end)

    def detach(self, status: Status, error: Failed | None = None) -> None:
        agent, self.agent = self.agent, None
        if agent:
            agent.leave()
        self._set(status, lambda info: info._replace(error=error))

    # Running the task

    @request
    def resume(self, binding: Binding | None = None, task: TaskSpec | None = None) -> None:
        self.resume_for(None, binding, task)

    @request
    def resume_for(self, steps: int | None, binding: Binding | None = None, task: TaskSpec | None = None) -> None:
        """Continue the task, and pause after `steps`. A `binding`, or a `task`, takes the place of the one that it has."""
        if agent := self.agent:
            self._set("running")
            agent.hold(False)
            return
        with self._steering:
            execution = self.execution
            if execution and binding is None and not execution.halted:
                self._set("running")
                execution.go_on(steps)
                return
        if execution:
            execution.pause()
        with self.halted():
            record = self._record()
            if record.status == "finished":
                return
            chosen, spec = binding or self.session.complete_binding(record), task or self.history.require_task(record)

            playback, how = launching.resuming(self.session, self.recorder, spec, chosen)
            if len(self.recorder.trace) > 1 or record.info.source:
                self.note_restored(self._restored._replace(task=how))

            def noted(info: RunInfo) -> RunInfo:
                return (binding.noted_in(info) if binding else info)._replace(task=task or info.task)

            self._begin(playback, spec, chosen, noted, steps=steps)

    def replay(self, source: RunRecord, binding: Binding, *, edited: bool) -> None:
        """Take this run, which is at step 0, along the steps of `source`."""
        with self.turn():
            record, steps = self._record(), self.history.trace(source)
            finished = source.status == "finished"
            playback = Playback.replaying(self.recorder, steps, record.info.models, edited=edited, finished=finished)
            self._begin(playback, self.history.require_task(record), binding, lambda info: info, source)

    def _begin(
        self,
        playback: Playback,
        spec: TaskSpec,
        binding: Binding,
        change: InfoChange,
        source: RunRecord | None = None,
        steps: int | None = None,
    ) -> None:
        self.session.bindings[self.run] = replace(binding, error=None)
        self.recorder.handlers = binding.handlers
        execution = Execution(self.session, self.recorder, playback, self.notes, self._run_task)
        execution.steps_left = steps
        frame = launching.top_frame(execution, self._record(), spec, binding)
        launching.take_up_intents(frame)
        with self._steering:
            self._set("running", lambda info: change(info).without_end())
            self.execution = execution
        context = contextvars.copy_context()
        context.run(stepping.set, None)
        threading.Thread(target=context.run, args=(self._work, frame, source), daemon=True).start()

    def _work(self, frame: Frame, source: RunRecord | None) -> None:
        error: BaseException | None = None
        outcome: Returned | Failed | None
        try:
            outcome = frame.execution.run(frame)
        except Halted:
            return
        except Ended:  # A replay has come to where its source was cut off, and ends as that did.
            outcome = source.info.error if source and source.status in ("failed", "exhausted") else None
        except BaseException as caught:
            error, outcome = caught, Failed.of(caught)
        with self.recorder.turn:
            if frame.execution.halted:
                return
            try:
                self._end(frame, outcome, error)
            except Exception as trouble:  # The status cannot be written, so it reads as interrupted.
                self.session.binding(self.run).error = error or trouble
                self._retire()

    def _end(self, frame: Frame, outcome: Returned | Failed | None, error: BaseException | None) -> None:
        has_notes, playback = self._wind_up(frame.execution), frame.execution.playback
        status: Status = "finished" if outcome else "stopped"
        failure, result = (outcome, None) if isinstance(outcome, Failed) else (None, outcome and outcome.value)
        if failure:
            self.session.binding(self.run).error = error
            status = "exhausted" if isinstance(failure.exception(), Exhausted) else "failed"
        elif outcome and has_notes and not frame.spec["body"]:
            self.resume_for(frame.execution.steps_left or None)  # A note came in just as the agent finished.
            return
        dropped = tuple(commit.id for commit in playback.dropped)
        if not self.recorder.sandbox.busy:
            self.recorder.reset()
        with self.session.changed:  # Whoever waits for the status finds the lock free too.
            self._set(status, lambda info: info._replace(result=result, error=failure, dropped=dropped or info.dropped))
            if not self.recorder.sandbox.busy:
                self._retire()

    def _wind_up(self, execution: Execution) -> bool:
        """Leave the sandbox at the head, and commit the notes that were waiting. Tells whether there were any."""
        recorder = self.recorder
        left_writes = bool(execution.bodies) or recorder.sandbox.dirty
        execution.halt()
        execution.playback.moved.notify_all()
        recorder.guests.clear()
        with self._steering:
            self.execution = None
        recorder.come_back()
        recorder.sandbox.dirty |= left_writes
        head = recorder.trace.head
        if recorder.settle().tree != state(head).tree and left_writes:
            recorder.sandbox.restore(recorder.batch, state(head), self._store.anchor(head.id))
        return bool(self.notes.land())

    @contextmanager
    def halted(self, status: Status = "paused", now: bool = False) -> Iterator[None]:
        """The turn, with no task running. One that was gets `status`. `now` does not wait for a command by hand."""
        while True:
            if execution := self.execution:
                execution.halt()
                self.recorder.interrupt(spare=self)
            if now:
                self._cut_short = True
                self.recorder.interrupt(spare=None)
            if self.recorder.turn.acquire(timeout=0.05):
                break
        try:
            self.check()
            if self.agent:
                self.detach(status)
            if execution := self.execution:
                try:
                    self._wind_up(execution)
                    self._set(status)
                except BaseException:  # Or it would read as running, with nothing to run it.
                    self._retire()
                    raise
            yield
        finally:
            self.recorder.turn.release()

    @request
    def pause(self) -> None:
        if agent := self.agent:
            agent.hold(True)
            self._set("paused")
        with self._steering:  # A task that is just beginning reads as running already.
            execution = self.execution
        if execution:
            execution.pause()
            self._note_paused(execution)

    def _pause_at_rest(self, execution: Execution) -> None:
        execution.wait_for_rest()
        with suppress(Retired):
            self._note_paused(execution)

    def _note_paused(self, execution: Execution) -> None:
        with self.turn(), self._steering:
            if self.execution is execution and execution.paused:
                self._set("paused")
                if execution.at_rest:
                    execution.deliver_notes()

    @request
    def close(self, status: Status = "stopped", now: bool = False) -> None:
        """End the task and every process, and give up the lock."""
        try:
            with self.halted(status, now):
                self._retire()
        except Retired:
            pass
        except ShepherdError:
            with self.recorder.turn:
                self._retire()
            raise
        janitor.wait()

    def close_if_idle(self) -> None:
        """Close, but only if nothing at all would be lost by it."""
        if self.recorder.turn.acquire(blocking=False):
            try:
                if not (self.execution or self.agent or self.recorder.sandbox.busy or self.recorder.staging):
                    self._retire()
            finally:
                self.recorder.turn.release()

    def _retire(self) -> None:
        if self._retired:
            return
        self._retired, self.execution = True, None
        with suppress(ShepherdError, OSError):
            self.recorder.reset()
        self._on_retire(self.run)
        self._lock.release(remove=True)
        self.session.announce()
