"""A run that this process holds the lock of: its status, and the verbs that change it."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from shepherd.errors import Exhausted, ShepherdError
from shepherd.runtime import background, events
from shepherd.runtime.binding import Binding
from shepherd.runtime.execution import Execution, Frame, Halted, stepping
from shepherd.runtime.handles import policy_of
from shepherd.runtime.line import Line
from shepherd.runtime.notes import Notes
from shepherd.runtime.record import CatchUp, Ended, Replay
from shepherd.runtime.recorder import Recorder, reaches_outside
from shepherd.runtime.transcript import is_turn
from shepherd.sandbox import janitor
from shepherd.store.locks import Lock
from shepherd.trace.commit import Commit, Origin, state
from shepherd.trace.effects import Effect, Say, TaskCall
from shepherd.trace.grants import Policy
from shepherd.trace.outcomes import Failed, Outcome, Returned

if TYPE_CHECKING:
    from shepherd.runtime.site import Site

_NO_END = {"result": None, "error": None}


class Retired(Exception):
    """The driver gave up its lock just before it was asked. Get a new one."""


class Wrapped(Protocol):
    """The program that `shepherd wrap` runs in the sandbox, in place of a task."""

    def say(self, text: str) -> None: ...

    def hold(self, held: bool) -> None:
        """Keep its next model call waiting, or let it go."""

    def leave(self) -> None:
        """Commit what it has done, and let go of it. The caller has the turn."""


class Driver:
    """It is also the `Actor` of steps that are made by hand."""

    def __init__(self, site: Site, run: str, lock: Lock) -> None:
        self._site, self._store, self.run, self._lock = site, site.store, run, lock
        row = site.row(run)
        if asks := row.info.get("imported", {}).get("asks"):
            cause = f"The run {row.name} was imported, and going on from it takes {' and '.join(asks)}."
            raise ShepherdError(cause, "Read it with `shepherd log`. If you trust it, import it again with --trust.")
        self.recorder = Recorder(self._store, site.backend, run, site.line(row), site.first(row))
        self.recorder.handlers = site.binding(run).handlers
        self.recorder.listeners.append(self._committed)
        self.policy: Policy = self.recorder.start.policy
        self.execution: Execution | None = None
        self.wrapped: Wrapped | None = None
        self._retired = self._cut_short = False
        self._restored: dict[str, Any] = row.info.get("restored", {})
        self.notes = Notes(self.recorder, self)
        # Held to end, pause or unpause `execution`, and to act on which of those it is. The turn is taken first.
        self._steering = threading.RLock()
        if row.status == "running":
            self._store.update_run(run, "interrupted")

    def check(self) -> None:
        if self._retired:
            raise Retired

    def time_left(self) -> None:
        return None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self.recorder.turn:
            self.check()
            yield

    def _set(self, status: str | None, **info: Any) -> None:
        self._store.update_run(self.run, status, **info)
        self._site.announce()

    def _committed(self, commit: Commit) -> None:
        self._site.remember(self.run, self.recorder.line)
        self._note_processes()

    def _note_processes(self) -> None:
        sandbox = self.recorder.sandbox
        self._note_restored(processes=sandbox.restored, why=sandbox.why_restored or "")

    def _note_restored(self, **how: str) -> None:
        if how.get("processes") != "none" and self._restored | how != self._restored:
            self._restored |= how
            self._set(None, restored=self._restored)

    # Steps by hand

    def step(self, effect: Effect, waited: bool | None = None) -> Commit:
        def refuse(chosen: Effect) -> Outcome:
            return Failed.of(ShepherdError(f"Only a task can `{chosen}`.", "Return an outcome from the handler."))

        self.check()
        try:
            return self.recorder.perform(effect, Origin(waited=waited), self, refuse)
        except ShepherdError as error:
            if not self._cut_short:
                raise
            raise ShepherdError(f"The run was stopped during `{effect}`.", "It left no step. Do it again.") from error

    def _keeps(self, note: Say) -> bool:
        """Whether a note has to wait: a model call that is under way, or about to be, would not see it."""
        with self._steering:
            if waits := bool(self.execution and not self.execution.at_rest):
                self.notes.add(note)
            return waits

    def say(self, text: str) -> Commit | None:
        if wrapped := self.wrapped:
            wrapped.say(text)
            return None
        if self._keeps(note := Say(text)):
            return None
        with self._turn(), self._steering:
            if self._keeps(note):
                return None
            self.notes.land()
            commit = self.step(note)
            row = self._site.row(self.run)
            if (
                row.status == "finished"
                and self.recorder.start.task
                and not self._site.spec(row)["body"]
                and not isinstance(commit.outcome, Failed)
            ):
                self._set("paused", **_NO_END)
            return commit

    def wake(self) -> None:
        """Bring the head's background processes back, if they are not up."""
        with self._turn():
            self.recorder.come_back()
            self.recorder.sandbox.up()
            self._note_processes()

    def look(self) -> dict[str, Any] | None:
        return background.look(self)

    def dial(self, directory: str) -> None:
        background.dial(self, directory)

    # Running the task

    def resume(self, binding: Binding | None = None, **info: Any) -> None:
        """Go on with the task. A `binding` takes the place of the one that it has."""
        if wrapped := self.wrapped:
            self._set("running")
            wrapped.hold(False)
            return
        with self._steering:
            if (execution := self.execution) and binding is None and not execution.halted:
                self._set("running")
                execution.go_on()
                return
        if execution:
            execution.pause()
        with self._halted():
            row = self._site.row(self.run)
            if row.status == "finished":
                return
            binding = binding or self._site.binding(self.run).completed(self._site, row)
            spec = info.get("task") or self._site.spec(row)
            record = CatchUp(self.recorder, lambda commit: self._restarts_at(commit, spec, binding))
            if len(self.recorder.line) > 1 or "from" in row.info:
                parked = spec["body"] and self._restarts_at(record.first, spec, binding)
                self._note_restored(task="process" if parked else "replay" if spec["body"] else "transcript")
            self._begin(record, spec, binding, info)

    def _restarts_at(self, commit: Commit, spec: dict[str, Any], binding: Binding) -> bool:
        return bool(self._site.parking.find((commit.id, "", binding.task))) if spec["body"] else is_turn(commit, "")

    def replay(self, source: Line, binding: Binding, *, edited: bool, status: str) -> None:
        """Take this run, which is at step 0, along `source`. `status` is that of the source's run."""
        with self._turn():
            row = self._site.row(self.run)
            ended = status == "finished"
            record = Replay(self.recorder, source, row.info.get("models", ()), edited=edited, ended=ended)
            self._begin(record, self._site.spec(row), binding, {})

    def _begin(self, record: CatchUp | Replay, spec: dict[str, Any], binding: Binding, info: dict[str, Any]) -> None:
        self._site.bindings[self.run] = replace(binding, error=None)
        self.recorder.handlers = binding.handlers
        execution = Execution(self._site, self.recorder, record, self.notes)
        arguments = binding.arguments or {}
        policy = policy_of(arguments.values()) & self.policy if binding.task else self.policy
        frame = Frame(execution, "", spec, binding.task, arguments, policy, binding.model)
        for key, (name, effect) in events.intents(self._store, self.run).items():
            if isinstance(effect, Say):
                continue
            if outside := reaches_outside(effect, policy):
                execution.unfinished[key] = name, effect
            else:
                self._store.remove_intent(self.run, key)
            if not isinstance(effect, TaskCall):
                fate = "It is not done again" if outside else "It left nothing behind, and is done again"
                logging.getLogger("shepherd").warning("`%s` was cut off before its outcome. %s.", effect, fate)
        with self._steering:
            self._set("running", **_NO_END, **info)
            self.execution = execution
        context = contextvars.copy_context()
        context.run(stepping.set, None)
        threading.Thread(target=context.run, args=(self._work, execution, frame), daemon=True).start()

    def _work(self, execution: Execution, frame: Frame) -> None:
        error: BaseException | None = None
        outcome: Returned | Failed | None
        try:
            outcome = execution.run(frame)
        except Halted:
            return
        except Ended:
            outcome = None
        except BaseException as caught:
            error, outcome = caught, Failed.of(caught)
        with self.recorder.turn:
            if execution.halted:
                return
            try:
                self._end(execution, outcome, error)
            except Exception as trouble:  # The status cannot be written, so it reads as interrupted.
                self._site.binding(self.run).error = error or trouble
                self._retire()

    def _end(self, execution: Execution, outcome: Returned | Failed | None, error: BaseException | None) -> None:
        went_on = self._wind_up(execution)
        info: dict[str, Any] = {}
        if isinstance(execution.record, Replay):
            info["dropped"] = [commit.id for commit in execution.record.dropped] or None
        if isinstance(outcome, Failed):
            self._site.binding(self.run).error = error
            status = "exhausted" if isinstance(outcome.exception(), Exhausted) else "failed"
            info["error"] = [outcome.error, outcome.message, outcome.hint]
        elif outcome and went_on and not self._site.spec(self._site.row(self.run))["body"]:
            self.resume()  # A note came in just as the agent finished.
            return
        else:
            status, info["result"] = "finished" if outcome else "stopped", outcome and outcome.value
        if not self.recorder.sandbox.busy:
            self.recorder.reset()
        with self._site.changed:  # Whoever waits for the status finds the lock free too.
            self._set(status, **info)
            if not self.recorder.sandbox.busy:
                self._retire()

    def _wind_up(self, execution: Execution) -> bool:
        """Leave the sandbox at the head, and commit the notes that were waiting. Tells whether there were any."""
        recorder = self.recorder
        left_writes = bool(execution.bodies) or recorder.sandbox.dirty
        execution.halt()
        execution.record.moved.notify_all()
        recorder.guests.clear()
        with self._steering:
            self.execution = None
        recorder.come_back()
        recorder.sandbox.dirty |= left_writes
        if recorder.settle().tree != state(recorder.line.head).tree and left_writes:
            recorder.sandbox.restore(recorder.batch, state(recorder.line.head), self._store.anchor(recorder.line.head.id))
        return bool(self.notes.land())

    @contextmanager
    def _halted(self, status: str = "paused", now: bool = False) -> Iterator[None]:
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
            if wrapped := self.wrapped:
                self.wrapped = None
                wrapped.leave()
                self._set(status)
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

    def pause(self) -> None:
        if wrapped := self.wrapped:
            wrapped.hold(True)
            self._set("paused")
        with self._steering:  # A task that is just beginning reads as running already.
            execution = self.execution
        if execution:
            execution.pause()
            with self._turn(), self._steering:
                if self.execution is execution and execution.paused:
                    self._set("paused")
                    if execution.at_rest:
                        execution.deliver_notes()

    def revert(self, to: Commit) -> None:
        recorder = self.recorder
        recorder.require(to)
        with self._halted():
            self.notes.land()
            old = recorder.line.head
            with self._store.db.transaction():
                if old != to:
                    self._store.shelve(self.run, old.id)
                self._store.set_head(self.run, to.id)
                for key in self._store.intents(self.run):
                    self._store.remove_intent(self.run, key)
                self._restored = {}
                self._store.update_run(self.run, "paused" if recorder.start.task else "open", **_NO_END, restored=None)
            self._site.announce()  # Not in the transaction: a waiter reads the store while it holds the condition.
            self._site.binding(self.run).error = None
            recorder.line = recorder.line.to(to)
            self._site.remember(self.run, recorder.line)
            recorder.behind, recorder.sandbox.restored = True, "none"
            try:
                recorder.come_back()
                recorder.batch.abandon()  # No commit follows, and the batch may be holding `gc` off.
            except BaseException:
                recorder.reset()
                raise

    def close(self, status: str = "stopped", now: bool = False) -> None:
        """End the task and every process, and give up the lock."""
        try:
            with self._halted(status, now):
                self._retire()
        except Retired:
            pass
        except ShepherdError:
            with self.recorder.turn:
                self._retire()
            raise
        janitor.wait()

    def rest(self) -> None:
        """Close, but only if nothing at all would be lost by it."""
        if self.recorder.turn.acquire(blocking=False):
            try:
                if not (
                    self.execution or self.wrapped or self.recorder.sandbox.busy or self.recorder.staging or self._retired
                ):
                    self._retire()
            finally:
                self.recorder.turn.release()

    def _retire(self) -> None:
        if self._retired:
            return
        self._retired, self.execution = True, None
        with suppress(ShepherdError, OSError):
            self.recorder.reset()
        self._site.forget(self)
        self._lock.release(remove=True)
        self._site.announce()
