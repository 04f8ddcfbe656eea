"""`Run`: one branch of the trace, and every verb on it."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from shepherd.errors import Conflict, Damaged, Denied, Diverged, ShepherdError
from shepherd.history import blame, contact, diffs, notebook, prompts, reports
from shepherd.history.blame import Line
from shepherd.history.events import Events
from shepherd.history.history import History
from shepherd.history.prompts import Prompt
from shepherd.history.trace import Trace
from shepherd.models import Model
from shepherd.models.usage import RunUsage
from shepherd.runtime.control import bisecting, creating
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.runtime.control.forwarding import Forward
from shepherd.runtime.engine import compensation
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.tasks import ambient, handles, references
from shepherd.runtime.tasks.calls import in_thread
from shepherd.runtime.tasks.handlers import with_installed
from shepherd.runtime.tasks.handles import Handle, Network, System
from shepherd.runtime.tasks.references import Named, RunRef
from shepherd.runtime.tasks.signature import Signature
from shepherd.runtime.tasks.task import Task, describe, loaded
from shepherd.runtime.verbs import results
from shepherd.runtime.verbs.declaration import Tool, require_writable, verb
from shepherd.runtime.verbs.results import Restored
from shepherd.sandbox.checkpoint import processes as background
from shepherd.store.runs import InfoChange, RunInfo, RunRecord
from shepherd.store.worktree import applying, syncing
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit, state
from shepherd.trace.effects import Effect, Merge, Shell, WriteFile
from shepherd.trace.outcomes import Failed, ShellResult

if TYPE_CHECKING:
    from shepherd.store.bundles.bundle import Sent

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
MAX_FORKS = 10_000  # In one call, which keeps every other writer of the store waiting.
_SAY = Tool("Add a note to a run's conversation. A run that is not running reads it once you resume it.", {"text": str})
_FORK = Tool("Make a new, paused run that shares the steps up to `step`, or all of them.", {"step": int | None})
_REVERT = Tool("Take a run's files and conversation back to just after `step`. It is then paused.", {"step": int})


class Run(RunRef):
    """A handle on a stored run. It works from any process, and after its workspace has closed."""

    def __init__(self, dispatcher: Dispatcher | None, run: str, signature: Signature | None = None) -> None:
        """In a body there is no dispatcher, and the `signature` of the run's task gives its result a type."""
        self._connection, self.id, self._signature = dispatcher, run, signature

    @property
    def _dispatcher(self) -> Dispatcher:
        if self._connection is None:
            raise ShepherdError(f"A body cannot do that to the run {self._name}.", "Do it in an @sp.effect function.")
        return self._connection

    @property
    def _history(self) -> History:
        return self._dispatcher.history

    @property
    def _record(self) -> RunRecord:
        return self._history.record(self.id)

    @property
    def _trace(self) -> Trace:
        return results.trace_in_body(self.head.id) if ambient.link else self._history.trace(self._record)

    # The record

    @property
    def name(self) -> str:
        return self._name or self._record.name

    @property
    @verb("watch")
    def status(self) -> str:
        """`open`, `running`, `paused`, `finished`, `failed`, `exhausted`, `stopped` or `interrupted`."""
        return self._history.status(self.id)

    @property
    def trace(self) -> Sequence[Commit]:
        """The commits so far. `trace[n]` is the one after step n."""
        return self._trace

    @property
    @verb("watch", results.COMMIT)
    def head(self) -> Commit:
        return self._trace.head

    @property
    @verb("watch", results.USAGE)
    def usage(self) -> RunUsage:
        """The tokens of every step, those shared with its parent too. `.fork` tells what a fork reused and saved."""
        return self._history.usage(self._record)

    @verb("watch")
    def _result(self) -> list[Any]:
        record = self._record
        return [record.info.result] if record.status == "finished" else []

    @property
    def result(self) -> Any:
        """The task's value once it has finished: typed if this process has the task, or else JSON data."""
        found = self._result()
        signature = self._task_signature() if found else None
        if signature is None:
            return found[0] if found else None
        value = references.replaced(signature.load_result(found[0]), Named, self._returned_run)
        if self._writable is None:
            return value
        return references.replaced(value, Run, lambda run: run._granted(self._writable))  # No more than this one's grant.

    def _task_signature(self) -> Signature | None:
        if ambient.link:
            return self._signature
        record = self._history.store.run(self.id)
        spec = record and self._history.task(record)
        task = self._dispatcher.session.binding(self.id).task or (loaded(spec) if spec else None)
        return task._signature if task else None

    def _returned_run(self, named: Named) -> Run:
        return Run(self._dispatcher, named.data["$run"]) if isinstance(named.data, dict) else self._other(named.data)

    @verb("watch", results.FAILURE)
    def _error(self) -> Failed | None:
        return self._record.info.error

    @property
    def error(self) -> ShepherdError | None:
        """Why the run failed, or what it ran out of."""
        stored = self._error()
        seen = None if ambient.link else self._dispatcher.session.binding(self.id).error
        if seen and (Failed.of(seen) != stored if stored else self._record.status not in ("running", "interrupted")):
            seen = None  # Another process has resumed the run since.
        if isinstance(seen, ShepherdError):
            return seen
        error = stored.exception() if stored else None
        if error:
            error.__cause__ = seen
        return error

    @property
    @verb("watch", results.RESTORED)
    def restored(self) -> Restored:
        session, record = self._dispatcher.session, self._record
        came_back = record.info.source or self._history.store.shelved(self.id)
        if came_back and state(self.head).processes and not record.info.restored.processes:
            self._dispatcher.call(self.id, Driver.wake)
        known, spec = self._record.info.restored, self._history.task(record)
        if came_back and spec and known.task is None:
            top = session.binding(self.id).task
            parked = top and any(session.parking.find((commit.id, "", top)) for commit in reversed(self._trace))
            known = known._replace(task="transcript" if not spec["body"] else "process" if parked else "replay")
        return Restored(known.task, known.processes or "none")

    @property
    @verb("watch")
    def enforced(self) -> dict[str, Any]:
        """The backend, and what it held this run to."""
        return dict(self._record.info.enforced)

    @property
    @verb("watch")
    def tags(self) -> dict[str, Any]:
        """Its task's labels, and those of the run that it came from."""
        return dict(self._record.info.tags)

    @property
    @verb("watch", results.COMMITS)
    def dropped(self) -> list[Commit]:
        """The steps by hand that an edited replay left out, because they came after it went live."""
        return list(map(self._history.store.commit, self._record.info.dropped))

    def events(self, since: int = 0) -> Events:
        """Intents and outcomes after step `since`, first the recorded ones and then as they happen."""
        if ambient.link:
            return cast(Events, results.EventsInBody(self, since))
        return Events(self._history, self.id, since, self._dispatcher.is_driven, self._dispatcher.recent_commits)

    def export(self, path: str | os.PathLike[str], *, since: Sequence[str | Commit] = ()) -> Sent:
        """Write the run to one file, for `ws.load`. What the refs in `since` reach is left out: the reader has it."""
        from shepherd.store.bundles import bundle

        self._require_user("export")
        if not isinstance(path, str | os.PathLike) or "\0" in str(path) or not Path(path).name:
            raise ShepherdError(f"{path!r:.60} is not the path of a file.", "Say where to write the bundle.")
        refs = since if isinstance(since, list | tuple) else [since]
        have = [self._history.commit(ref.id if isinstance(ref, Commit) else ref).id for ref in refs]
        return bundle.export(self._history.store, [self._record], Path(path), have)

    # Steps by hand

    def _step(self, effect: Effect) -> Commit:
        return _unless_failed(self._dispatcher.call(self.id, Driver.step, effect))

    @verb("steer", results.SHELL)
    def sh(self, command: str, timeout: float | None = None) -> ShellResult:
        """Run a bash command, as a step."""
        result: ShellResult = self._step(handles.shell(command, timeout)).outcome
        return result

    @verb("steer", results.COMMIT, binary="data")
    def write(self, path: str | os.PathLike[str], data: str | bytes) -> Commit:
        """Write a file, as a step."""
        if not isinstance(data, str | bytes) or not isinstance(path, str | os.PathLike):
            raise ShepherdError(f"Cannot write a {type(data).__name__} to {path!r}.", "Give a path, and text or bytes.")
        return self._step(WriteFile(os.fspath(path), data))

    @verb("steer", results.SAME_RUN, tool=_SAY)
    def say(self, text: str) -> Run:
        """Add a note to the agent's conversation. On a running run, it lands before the next model call."""
        if not isinstance(text, str) or not text.strip():
            raise ShepherdError(f"{text!r} is not a note.", "Give some text.")
        if commit := self._dispatcher.call(self.id, Driver.say, text):
            _unless_failed(commit)
        return self

    # Files

    @verb("watch", results.CHANGES)
    def changes(self, all: bool = False) -> list[Change]:
        """What differs from step 0. With `all`, Git-ignored files too."""
        return diffs.changes(self._history.store, self._trace, all)

    @verb("watch", tool=Tool("All that a run has changed, as a unified diff.", empty="No changes."))
    def diff(self, all: bool = False) -> str:
        return "".join(diffs.patch(self._history.store, self.changes(all)))

    @verb("watch", results.BYTES, tool=Tool("A file as a run has it now.", {"path": str}, empty="[empty]"))
    def read(self, path: str | os.PathLike[str]) -> bytes:
        return self.head.read(path)

    def _other(self, other: Run | str) -> Run:
        return Run(self._dispatcher, self._history.record(other.id if isinstance(other, Run) else other).id)

    @verb("watch", results.CLASHES)
    def conflicts(self, other: Run | str, all: bool = False) -> list[Any]:
        """The conflicts that merging `other` would have. In one of this run's handlers, the staged write counts."""
        driver = self._dispatcher.local(self.id)
        staged = (driver.recorder.batch, tree) if driver and (tree := driver.recorder.staged_tree()) else None
        return diffs.conflicts(self._history.store, self._trace, self._other(other)._trace, all, staged)

    @verb("steer", results.COMMIT)
    def _merge(self, other: Run | str, all: bool) -> Commit:
        other = self._other(other)
        theirs = other._trace
        diffs.require_none(diffs.conflicts(self._history.store, self._trace, theirs, all))
        return self._step(Merge(other.name, theirs.head.id, all))

    def merge(self, other: Run | str, all: bool = False) -> Commit:
        """Merge another run's changes by lines, as a step. Raises `Conflict`, and changes nothing, if it cannot."""
        try:
            return self._merge(other, all)
        except Conflict as error:
            if ambient.link:  # The record of an error does not have them.
                error.conflicts = tuple(self.conflicts(other, all))
            raise

    def _require_user(self, name: str) -> None:
        if self._writable is not None:
            raise Denied(f"A task cannot {name} a run.", "Return the run, or take its changes with repo.merge(run).")

    def apply(
        self,
        all: bool | Paths | None = False,
        *,
        paths: Paths | None = None,
        markers: bool = False,
        commits: bool = False,
        dry_run: bool = False,
        force: bool = False,
    ) -> list[Change]:
        """Merge this run's changes into the user's directory: all of them, or none and `Conflict`.

        `paths`, which may also come first, takes only those. With `markers`, conflicts are written into the files.
        `commits` puts the run's Git commits on the user's branch. A `dry_run` only gives what would be written.
        What Git commands such as `stash` and `checkout` did to the run's files is left out, unless `force`.
        """
        everything, chosen = (bool(all), paths) if isinstance(all, int | None) else (False, all)
        return self._apply(applying.Options(everything, force, _paths(chosen), markers, commits, dry_run)).changes

    def _apply(self, options: applying.Options, head: str | None = None) -> applying.Applied:
        self._require_user("apply")
        history, record = self._history, self._record
        if head not in (None, record.head):
            raise ShepherdError(f"The run {record.name} has moved on, so nothing was applied.", "Read its changes again.")
        return applying.apply(history.store, history.root, record, history.trace(record), options)

    def sync(self, markers: bool = False) -> Commit | None:
        """Merge what the user has changed and committed into this run, as a step, and tell its agent.

        Gives `None` if there is nothing new. A conflict raises `Conflict`, or with `markers` is written into the run.
        """
        return self._sync(markers)[0]

    def _sync(self, markers: bool) -> tuple[Commit | None, list[list[Any]]]:
        self._require_user("sync")
        try:
            return self._dispatcher.call(self.id, Driver.sync, bool(markers))
        except Conflict as error:
            if not error.conflicts:  # It came from another process, without them.
                with self._history.store.batch() as keep:
                    syncing.prepare(
                        self._history.store, keep, self._history.root, self.id, self._trace, markers=False, hold=False
                    )
            raise

    def unapply(self) -> list[Change]:
        """Take the last `apply` back, and keep what the user has changed since."""
        self._require_user("unapply")
        return applying.unapply(self._history.store, self._history.root, self.id)

    # Prompts

    @property
    def prompts(self) -> list[Prompt]:
        """What the user asked, in order, each with the steps that came of it."""
        return prompts.of(self._history.store, self._trace)

    def undo(self, count: int = 1, files_only: bool = False) -> Run:
        """Take back the last prompts: files, processes and conversation, and what was applied of them."""
        self._undo(count, files_only)
        return self

    def _undo(self, count: int, files_only: bool) -> dict[str, Any]:
        self._require_user("undo")
        if type(count) is not int or count < 1:
            raise ShepherdError(f"{count!r} is not a number of prompts.", "Give a whole number above 0.")
        trace = self._trace
        done = self._dispatcher.call(self.id, Driver.undo, count, bool(files_only))
        if self._history.start(self._record).policy.hosts and not files_only:
            contact.warn(trace, self.head)
        return done

    def redo(self) -> Run:
        """Take the last `undo` back."""
        self._redo()
        return self

    def _redo(self) -> dict[str, Any]:
        self._require_user("redo")
        return self._dispatcher.call(self.id, Driver.redo)

    def blame(self, path: str | os.PathLike[str]) -> list[Line]:
        """Each line of a file, with the step and the prompt that wrote it."""
        return blame.of(self._history.store, self._trace, *_paths([path]) or ())

    def bisect(self, check: str | Callable[[Run], object]) -> Commit:
        """The first step after which `check` fails: a command, or a function of a fork. Exit code 125 skips a step."""
        require_writable(self, "bisect")
        if not (callable(check) or (isinstance(check, str) and check.strip())):
            raise ShepherdError(f"{check!r} is not a check.", "Give a command, or a function that takes a run.")

        def passes(commit: Commit) -> bool | None:
            with self._throwaway(commit) as fork:
                return bisecting.verdict(
                    fork._step(Shell(check, cwd=".")).outcome if isinstance(check, str) else check(fork)
                )

        return bisecting.first_failure(self._trace, passes)

    @contextmanager
    def _throwaway(self, commit: Commit) -> Iterator[Run]:
        fork = Run(self._dispatcher, creating.branch(self._dispatcher.session, self._record, commit, None, "fork"))
        try:
            yield fork
        finally:
            fork._drop()

    # Background processes

    def _report(self, *, ended: bool) -> background.Report:
        """As they are now if they are up, and else as at the head. With `ended`, as at the last step that had any."""
        live = self._dispatcher.call(self.id, Driver.look) if self._dispatcher.is_held(self.id) else None
        if live and (live["logs"] or not ended):
            return live
        steps = reversed(self._trace) if ended else [self.head]
        oid = next(filter(None, (state(commit).processes for commit in steps)), None)
        return background.read(self._history.store.objects, oid) if oid else {"processes": [], "logs": []}

    def processes(self) -> list[background.Process]:
        """The background processes: as they are now if they are up, and otherwise as at the head."""
        return background.listed(self._report(ended=False))

    def logs(self) -> list[background.Output]:
        """The end of what background processes wrote after the commands that started them had returned."""
        return background.outputs(self._report(ended=True))

    def forward(self, port: int, local: int = 0) -> Forward:
        """Open one of the run's ports on this machine's loopback, at the result's `.port`, until that is closed."""
        require_writable(self, "forward")
        return Forward(self._dispatcher, self.id, port, local)

    # Steering

    @verb("steer", results.SAME_RUN, tool=Tool("Hold a run before its next step."))
    def pause(self) -> Run:
        """Hold the task before its next effect. Returns once those in progress have their commits."""
        if self.status == "running":
            self._dispatcher.call(self.id, Driver.pause)
        return self

    @verb("steer", results.SAME_RUN, tool=Tool("Let a run go on from its last step."), optional="steps")
    def resume(
        self,
        model: Model | str | None = None,
        task: Task[..., Any] | None = None,
        *,
        unguarded: bool = False,
        steps: int | None = None,
    ) -> Run:
        """Continue the task from the head, and with `steps`, pause after that many. `wait` for either.

        `unguarded` does so without the handlers that the run was made with.
        """
        if steps is not None and (type(steps) is not int or steps < 1):
            raise ShepherdError(f"{steps!r:.60} is not a number of steps.", "Give a whole number above 0.")
        dispatcher, record = self._dispatcher, self._record
        if self._history.start(record).agent:
            if steps:
                raise ShepherdError(f"The agent of {record.name} sets its own pace.", "Use pause() and resume().")
            if record.status not in ("running", "paused") or not dispatcher.is_held(self.id):
                cause = f"The agent of {record.name} needs a terminal to come back to."
                raise ShepherdError(cause, f"Run `shepherd resume {record.name}`.")
            dispatcher.call(self.id, Driver.resume)
            return self
        self._history.require_task(record)
        known, driver = dispatcher.session.binding(self.id), dispatcher.local(self.id)
        changed = model or task or unguarded or (driver and with_installed(known.handlers) != known.handlers)
        if not changed and (driver.execution if driver else dispatcher.is_driven(self.id)):
            dispatcher.call(self.id, Driver.resume_for, steps) if steps else dispatcher.call(self.id, Driver.resume)
        elif record.status != "finished":
            binding = dispatcher.session.complete_binding(record, task, model, unguarded=unguarded)
            spec = describe(task, binding.arguments or {}) if task else None
            dispatcher.call_here(self.id, Driver.resume_for, steps, binding, spec)
        return self

    @verb("steer", results.SAME_RUN, tool=Tool("End a run now. It can be resumed."))
    def stop(self) -> Run:
        """End the task now, and the run's processes. A command in progress is dropped. The run can be resumed."""
        self._dispatcher.stop(self.id)
        return self

    @verb("watch", results.SAME_RUN)
    def wait(self, timeout: float | None = None) -> Run:
        """Until the run is no longer running, or for `timeout` seconds."""
        if not isinstance(timeout, int | float | None):
            raise ShepherdError(f"{timeout!r} is not a timeout.", "Give a number of seconds, or leave it out.")
        self._dispatcher.wait(self.id, ("running",), timeout)
        return self

    def _finish(self) -> Run:
        """Wait through pauses too. Ctrl-C leaves the run interrupted."""
        try:
            self._dispatcher.wait(self.id, ("running", "paused"), None)
        except KeyboardInterrupt:
            self._dispatcher.call(self.id, Driver.close, "interrupted", True)
            raise
        return self

    def __await__(self) -> Generator[Any, None, Run]:
        return in_thread(self.wait).__await__()

    @verb("steer")
    def close(self) -> None:
        """End the run's processes, and keep its history."""
        self._dispatcher.release(self.id)

    @verb("steer")
    def discard(self) -> None:
        """Drop the run. Its forks keep the steps that they share, and `shepherd gc` frees the rest."""
        self._history.record(self.id)
        self.close()
        with suppress(Damaged):  # Discarding is how a damaged run is got rid of.
            applying.warn_of_lost_commits(self._history.store, self._trace)
        self._drop()

    def _drop(self) -> None:
        self.close()
        self._history.store.remove_run(self.id)
        self._history.remember(self.id, None)
        self._dispatcher.session.bindings.pop(self.id, None)

    # Branching

    def _target(self, where: int | Commit | str | None, record: RunRecord | None = None) -> Commit:
        """The step that a fork or a revert goes to, with a warning of what that cannot undo."""
        history, record = self._history, record or self._record
        trace = history.trace(record)
        if where is None or isinstance(where, int):
            commit = trace[-1 if where is None else where]
        else:
            commit = history.commit(where.id if isinstance(where, Commit) else where)
            if history.store.maker(commit.id) != self.id and trace.to(commit).ids[0] != record.info.start:
                cause = f"Commit {commit.id[:8]} is of another history than {record.name}."
                raise ShepherdError(cause, "Give one of its steps.")
        if history.start(record).policy.hosts:  # `warn` would read the whole trace to find that out.
            contact.warn(trace, commit)
        return commit

    @verb("steer", results.SAME_RUN, tool=_REVERT)
    def revert(self, to: int | Commit | str) -> Run:
        """Go back, in place. The steps left behind stay reachable by id, so a revert can be reverted."""
        if to is None:
            raise ShepherdError("revert() needs a step.", "Give a step number, a commit or its id.")
        with compensation.around_revert(self._dispatcher.session, self.id):
            self._dispatcher.call(self.id, Driver.revert, self._target(to))
        return self

    def fork(self, at: int | Commit | str | None = None, name: str | None = None, *, grant: Sequence[Handle] = ()) -> Run:
        """A new run that shares the steps up to `at`. It is born paused, or open if there is no task.

        The user may `grant` it more: `ws.network(...)` and `ws.system()`.
        """
        if not grant:
            return self._fork(at, name)
        if self._writable is not None or ambient.link:
            raise Denied("A task cannot give a fork more grants.", "Ask the user for them.")
        if not isinstance(grant, list | tuple) or not all(isinstance(one, Network | System) for one in grant):
            raise ShepherdError(f"{grant!r} cannot be granted to a fork.", "Give a list of ws.network(...) and ws.system().")
        source = self._record
        more: dict[str, Any] = (self._history.start(source).policy | handles.policy_of(grant)).to_json() | {"paths": {}}
        return self._branch(source, at, name, lambda info: info._replace(granted=more))

    @verb("steer", results.NEW_RUN, tool=_FORK)
    def _fork(self, at: int | Commit | str | None = None, name: str | None = None) -> Run:
        return self._branch(self._record, at, name)

    @verb("steer", results.NEW_RUNS)
    def forks(self, count: int, at: int | Commit | str | None = None) -> list[Run]:
        """`count` forks of one step, made together: all of them, or none."""
        if type(count) is not int or not 0 <= count <= MAX_FORKS:
            raise ShepherdError(f"{count!r:.60} is not a number of forks.", f"Give a whole number, up to {MAX_FORKS:,}.")
        source = self._record
        made = creating.branches(self._dispatcher.session, source, self._target(at, source), [None] * count, "fork")
        return [Run(self._dispatcher, run) for run in made]

    def _branch(
        self, source: RunRecord, at: int | Commit | str | None, name: str | None, change: InfoChange | None = None
    ) -> Run:
        session = self._dispatcher.session
        return Run(self._dispatcher, creating.branch(session, source, self._target(at, source), name, "fork", change))

    @verb("steer", results.NEW_RUN)
    def replay(self, task: Task[..., Any] | None = None, name: str | None = None, *, unguarded: bool = False) -> Run:
        """A new, ended run that takes its outcomes from this one's record.

        With no `task`, a divergence raises `Diverged`. An edited task goes live at the first effect that differs.
        """
        dispatcher, session, source = self._dispatcher, self._dispatcher.session, self._record
        if self._history.start(source).task is None:
            return Run(dispatcher, creating.branch(session, source, self.head, name, "replay"))
        binding = session.complete_binding(source, task, unguarded=unguarded or task is None)

        def edited(info: RunInfo) -> RunInfo:
            """Until it has ended, only the source's models count as the same."""
            return (
                binding.noted_in(info)._replace(models=info.models, task=describe(task, binding.arguments or {}))
                if task
                else info
            )

        new = Run(dispatcher, creating.branch(session, source, self._history.first(source), name, "replay", edited))
        dispatcher.call_here(new.id, Driver.replay, source, binding, edited=task is not None)
        error = new._finish().error
        if task is None and isinstance(error, Diverged):
            new.discard()
            raise error
        if task:
            kept = source.info.models if new._record.info.model in source.info.models else ()
            self._history.store.update_info(new.id, lambda info: binding.noted_in(info._replace(models=kept)))
        return new

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _repr_html_(self) -> str:
        if self._history.store.run(self.id) is None:
            return f"<i>The run {self.id} was discarded.</i>"
        return notebook.of_run(self.name, self.status, reports.facts(self._history, self._record), self.trace)

    def __repr__(self) -> str:
        if self._connection is None:
            return f"<Run {self._name}>"
        if self._history.store.run(self.id) is None:
            return f"<Run {self.id}, discarded>"
        return f"<Run {self.name}: {self.status} at step {self.head.step}>"


def in_body(run: str, name: str, writable: bool, signature: Signature | None = None) -> Run:
    return Run(None, run, signature)._granted(writable, name)


def _paths(given: object) -> list[str] | None:
    if given is None:
        return None
    found: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(one, str | os.PathLike) for one in found):
        raise ShepherdError(f"{given!r} is not a path, or a list of paths.", "Give paths relative to the workspace root.")
    return [os.fspath(one) for one in found]


def _unless_failed(commit: Commit) -> Commit:
    if isinstance(outcome := commit.outcome, Failed):
        raise outcome.exception()
    return commit
