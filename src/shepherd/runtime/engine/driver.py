"""A run that this process holds the lock of: its status, and all that changes it."""

import contextvars
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from shepherd.errors import Exhausted, ShepherdError
from shepherd.history import events
from shepherd.runtime.engine import undoing
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.engine.directory import Directory
from shepherd.runtime.engine.execution import Execution, stepping
from shepherd.runtime.engine.frame import Frame, Halted
from shepherd.runtime.engine.session import Session
from shepherd.runtime.replay.playback import Ended, Playback
from shepherd.runtime.step.notes import Notes
from shepherd.runtime.step.recorder import Recorder, reaches_outside
from shepherd.runtime.tasks.handles import policy_of
from shepherd.sandbox import janitor
from shepherd.sandbox.checkpoint import processes
from shepherd.store.locks import Lock
from shepherd.store.runs import InfoChange, Restoration, RunInfo, RunRecord, Status, TaskSpec
from shepherd.trace.commit import Commit, Origin, is_turn, origin, state
from shepherd.trace.effects import EARLIER_FILES, NOTICE, Effect, Merge, Say, TaskCall
from shepherd.trace.grants import Policy
from shepherd.trace.outcomes import Failed, Outcome, Returned
from shepherd.trace.patch import listed

Method = TypeVar("Method", bound=Callable[..., Any])
RunTask = Callable[[Frame], Returned | Failed]
REQUESTS: dict[str, Callable[..., Any]] = {}


def request(method: Method) -> Method:
    """Let other processes call a method of `Driver`, by its name."""
    REQUESTS[method.__name__] = method
    return method


class Retired(Exception):
    """The driver gave up its lock just before it was asked. Get a new one."""


class ExternalAgent(Protocol):
    """A program that works in the sandbox in place of a task, as under `shepherd wrap`. It makes its own steps."""

    def say(self, text: str) -> None: ...

    def hold(self, held: bool) -> None:
        """Keep its next model call waiting, or let it go."""

    def settle(self) -> None:
        """Commit what it has done. The caller has the turn."""

    def leave(self) -> None:
        """Commit what it has done, and let go of it. The caller has the turn."""

    def rewound(self) -> None:
        """It was let go for an undo or a redo, and is to come back at the new head."""


class Driver:
    """Drives one run for as long as it holds `lock`. It is also the `Actor` of steps that are made by hand."""

    def __init__(self, session: Session, run: str, lock: Lock, run_task: RunTask, on_retire: Callable[[str], None]) -> None:
        self._session, self._history, self._store = session, session.history, session.history.store
        self.run, self._lock, self._run_task, self._on_retire = run, lock, run_task, on_retire
        record = self._record()
        if asks := record.info.imported and record.info.imported.asks:
            cause = f"The run {record.name} was imported, and continuing from it takes {' and '.join(asks)}."
            raise ShepherdError(cause, "Read it with `shepherd log`. If you trust it, import it again with --trust.")
        trace, first, start = self._history.trace(record), self._history.first(record), self._history.start(record)
        self.recorder = Recorder(self._store, session.backend, run, trace, first, start)
        self.recorder.handlers, session.has_driven = session.binding(run).handlers, True
        self.recorder.sandbox.user = record.info.enforced.get("user", "root")  # Runs from before it was recorded had 0.
        self.recorder.listeners.append(self._committed)
        self.policy: Policy = self.recorder.start.policy
        self.execution: Execution | None = None
        self._agent: ExternalAgent | None = None
        self._retired = self._cut_short = False
        self._restored = record.info.restored
        self.notes = Notes(self.recorder, self)
        self.directory = Directory(self._history, self.recorder, self.step, self._tell)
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
        return self._history.record(self.run)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self.recorder.turn:
            self.check()
            yield

    def _set(self, status: Status, change: InfoChange | None = None) -> None:
        self._store.set_status(self.run, status, change=change)
        self._session.announce()

    def _committed(self, commit: Commit) -> None:
        self._history.remember(self.run, self.recorder.trace)
        self._note_processes()
        if (execution := self.execution) and origin(commit).actor != "hand" and execution.count_step():
            threading.Thread(target=self._pause_at_rest, args=(execution,), daemon=True).start()

    def _note_processes(self) -> None:
        sandbox = self.recorder.sandbox
        if sandbox.restored != "none":
            how = self._restored._replace(processes=sandbox.restored, why=sandbox.why_restored or "", each=sandbox.fates)
            self._note_restored(how)

    def _note_restored(self, how: Restoration) -> None:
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
            with self._turn():
                self._settle()
                self.directory.before_prompt()
        if agent := self._agent:
            agent.say(text)
            return None
        if self._queued(note := Say(text)):
            return None
        with self._turn(), self._steering:
            if self._queued(note):
                return None
            self.notes.land()
            commit, record = self.step(note), self._record()
            task = self._history.task(record)
            if record.status == "finished" and task and not task["body"] and not isinstance(commit.outcome, Failed):
                self._set("paused", RunInfo.without_end)
            return commit

    def _tell(self, text: str) -> None:
        """A note of our own, which is no prompt. The caller has the turn."""
        if agent := self._agent:
            agent.say(text)
        elif (self.recorder.start.task or self.recorder.start.agent) and not self._queued(Say(text)):
            self.notes.add(Say(text))
            self.notes.land()

    # The user's directory

    def _settle(self) -> None:
        if agent := self._agent:
            agent.settle()

    @request
    def sync(self, markers: bool) -> tuple[Commit | None, list[list[Any]]]:
        """The step, and the path and the description of each conflict that was marked."""
        with self._turn():
            self._settle()
            commit, clashes = self.directory.sync(markers=markers)
            return commit, [[clash.path, str(clash)] for clash in clashes]

    @request
    def undo(self, count: int, files_only: bool) -> dict[str, Any]:
        with self._rewinding() as moves:
            return undoing.undo(self._history, self.run, moves, count, files_only)

    @request
    def redo(self) -> dict[str, Any]:
        with self._rewinding() as moves:
            return undoing.redo(self._history, self.run, moves)

    @contextmanager
    def _rewinding(self) -> Iterator[undoing.Moves]:
        """A task is halted. An external agent is let go only once nothing can be refused any more."""

        def revert(to: Commit) -> None:
            agent = self._agent
            self.revert(to)
            if agent:
                agent.rewound()

        def take_files(of: Commit) -> Commit:
            commit = self.step(Merge(EARLIER_FILES, of.id))
            if isinstance(commit.outcome, Failed):
                raise commit.outcome.exception()
            if paths := [change.path for change in commit.changes]:
                self._tell(f"{NOTICE}The user has put {listed(paths, 50)} back to another version. Read before you edit.")
            return commit

        with self._turn() if self._agent else self._halted():
            self._settle()
            yield undoing.Moves(revert, take_files)

    # Background processes

    @request
    def wake(self) -> None:
        """Bring the head's background processes back, if they are not up."""
        with self._turn():
            self.recorder.come_back()
            self.recorder.sandbox.up()
            self._note_processes()

    @request
    def look(self) -> processes.Report | None:
        """It does not wait for a long command, and leaves out environments, which may hold secrets."""
        if not self.recorder.turn.acquire(timeout=0.5):
            return None
        try:
            self.check()
            report = self.recorder.sandbox.look()
        finally:
            self.recorder.turn.release()
        return report and report | {"processes": [one._asdict() for one in processes.listed(report)]}

    @request
    def dial(self, directory: str) -> None:
        """Send a new socket in the run's network to the Unix socket in `directory`."""
        if not (made := self.recorder.sandbox.tcp_socket_if_up()):
            with self.recorder.turn:
                self.wake()
                made = self.recorder.sandbox.tcp_socket()
        with made, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.connect(f"{directory}/socket")
            socket.send_fds(sender, [b"\0"], [made.fileno()])

    # An external agent. The caller has the turn.

    def attach(self, agent: ExternalAgent) -> None:
        self._agent = agent
        self._set("running", RunInfo.without_end)

    def detach(self, status: Status, error: Failed | None = None) -> None:
        agent, self._agent = self._agent, None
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
        if agent := self._agent:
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
        with self._halted():
            record = self._record()
            if record.status == "finished":
                return
            chosen, spec = binding or self._session.complete_binding(record), task or self._history.require_task(record)

            def picks_up_at(commit: Commit) -> bool:
                return (
                    bool(self._session.parking.find((commit.id, "", chosen.task))) if spec["body"] else is_turn(commit, "")
                )

            playback = Playback.resuming(self.recorder, picks_up_at)
            if len(self.recorder.trace) > 1 or record.info.source:
                how = "transcript" if not spec["body"] else "process" if picks_up_at(playback.first) else "replay"
                self._note_restored(self._restored._replace(task=how))

            def noted(info: RunInfo) -> RunInfo:
                return (binding.noted_in(info) if binding else info)._replace(task=task or info.task)

            self._begin(playback, spec, chosen, noted, steps=steps)

    def replay(self, source: RunRecord, binding: Binding, *, edited: bool) -> None:
        """Take this run, which is at step 0, along the steps of `source`."""
        with self._turn():
            record, steps = self._record(), self._history.trace(source)
            finished = source.status == "finished"
            playback = Playback.replaying(self.recorder, steps, record.info.models, edited=edited, finished=finished)
            self._begin(playback, self._history.require_task(record), binding, lambda info: info, source)

    def _begin(
        self,
        playback: Playback,
        spec: TaskSpec,
        binding: Binding,
        change: InfoChange,
        source: RunRecord | None = None,
        steps: int | None = None,
    ) -> None:
        self._session.bindings[self.run] = replace(binding, error=None)
        self.recorder.handlers = binding.handlers
        execution = Execution(self._session, self.recorder, playback, self.notes, self._run_task)
        execution.steps_left = steps
        arguments = binding.arguments or {}
        policy = policy_of(arguments.values()) & self.policy if binding.task else self.policy
        if granted := self._record().info.granted:
            policy |= Policy.from_json(dict(granted))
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
                self._session.binding(self.run).error = error or trouble
                self._retire()

    def _end(self, frame: Frame, outcome: Returned | Failed | None, error: BaseException | None) -> None:
        has_notes, playback = self._wind_up(frame.execution), frame.execution.playback
        status: Status = "finished" if outcome else "stopped"
        failure, result = (outcome, None) if isinstance(outcome, Failed) else (None, outcome and outcome.value)
        if failure:
            self._session.binding(self.run).error = error
            status = "exhausted" if isinstance(failure.exception(), Exhausted) else "failed"
        elif outcome and has_notes and not frame.spec["body"]:
            self.resume_for(frame.execution.steps_left or None)  # A note came in just as the agent finished.
            return
        dropped = tuple(commit.id for commit in playback.dropped)
        if not self.recorder.sandbox.busy:
            self.recorder.reset()
        with self._session.changed:  # Whoever waits for the status finds the lock free too.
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
    def _halted(self, status: Status = "paused", now: bool = False) -> Iterator[None]:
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
            if self._agent:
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
        if agent := self._agent:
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
        with self._turn(), self._steering:
            if self.execution is execution and execution.paused:
                self._set("paused")
                if execution.at_rest:
                    execution.deliver_notes()

    @request
    def revert(self, to: Commit) -> None:
        recorder, store = self.recorder, self._store
        recorder.require(to)
        with self._halted():
            self.notes.land()
            with store.db.transaction():
                if recorder.trace.head != to:
                    store.shelve(self.run, recorder.trace.head.id)
                store.set_head(self.run, to.id)
                for key in store.intents(self.run):
                    store.remove_intent(self.run, key)
                self._note_restored(Restoration())
                store.set_status(self.run, "paused" if recorder.start.task else "open", change=RunInfo.without_end)
            self._session.announce()  # Not in the transaction: a waiter reads the store while it holds the condition.
            self._session.binding(self.run).error = None
            recorder.trace = recorder.trace.to(to)
            self._history.remember(self.run, recorder.trace)
            recorder.behind, recorder.sandbox.restored = True, "none"
            try:
                recorder.come_back()
                recorder.batch.abandon()  # No commit follows, and the batch may be holding `gc` off.
            except BaseException:
                recorder.reset()
                raise
            if self.directory.live:
                self.directory.follow()

    @request
    def close(self, status: Status = "stopped", now: bool = False) -> None:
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

    def close_if_idle(self) -> None:
        """Close, but only if nothing at all would be lost by it."""
        if self.recorder.turn.acquire(blocking=False):
            try:
                if not (self.execution or self._agent or self.recorder.sandbox.busy or self.recorder.staging):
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
        self._session.announce()
