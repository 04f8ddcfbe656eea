"""A run: one branch of the trace."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shepherd.errors import Damaged, Diverged, ShepherdError
from shepherd.models import reuse
from shepherd.runtime import contact
from shepherd.runtime.events import Events
from shepherd.runtime.line import Line
from shepherd.runtime.site import Site
from shepherd.store.store import RunRow, new_run_id
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit, state
from shepherd.trace.effects import Effect, Merge, WriteFile
from shepherd.trace.outcomes import Failed, ShellResult

if TYPE_CHECKING:
    from shepherd.models import Model
    from shepherd.runtime.background import Forward
    from shepherd.runtime.task import Task
    from shepherd.sandbox.processes import Output, Process

_INHERITED = ("start", "task", "model", "models", "handlers", "imported")


class Restored(NamedTuple):
    """How a run's task and its background processes came back, after its fork or its last revert."""

    task: Literal["process", "replay", "transcript"] | None
    processes: Literal["memory", "restarted", "lost", "none"]


class Run:
    """A handle on a stored run. It works from any process, and after its workspace has closed."""

    def __init__(self, site: Site, run: str) -> None:
        self._site, self.id = site, run

    # The record

    @property
    def _row(self) -> RunRow:
        return self._site.row(self.id)

    @property
    def _line(self) -> Line:
        return self._site.line(self._row)

    @property
    def name(self) -> str:
        return self._row.name

    @property
    def status(self) -> str:
        """`open`, `running`, `paused`, `finished`, `failed`, `exhausted`, `stopped` or `interrupted`."""
        return self._site.status(self.id)

    @property
    def trace(self) -> Sequence[Commit]:
        """The commits so far. `trace[n]` is the one after step n."""
        return self._line

    @property
    def head(self) -> Commit:
        return self._line.head

    @property
    def usage(self) -> reuse.RunUsage:
        """The tokens of every step, those shared with its parent too. `.fork` tells what a fork reused and saved."""
        site, row = self._site, self._row
        line, source = site.line(row), row.info.get("from")

        def fork() -> reuse.Fork | None:
            if not source or source["how"] != "fork":
                return None
            parent = site.store.run(source["run"])
            return reuse.of_fork(line, site.store.commit(source["commit"]), site.line(parent) if parent else ())

        return reuse.RunUsage.of(line, fork)

    @property
    def result(self) -> Any:
        """The task's value once it has finished: typed if this process has the task, or else JSON data."""
        from shepherd.runtime.task import loaded

        if (row := self._row).status != "finished" or not self._site.start(row).task:
            return None
        task = self._site.binding(self.id).task or loaded(self._site.spec(row))
        return task._signature.load_result(row.info.get("result"), self._site) if task else row.info.get("result")

    @property
    def error(self) -> ShepherdError | None:
        """Why the run failed, or what it ran out of."""
        seen, stored = self._site.binding(self.id).error, (row := self._row).info.get("error")
        if seen and (Failed.of(seen) != Failed(*stored) if stored else row.status not in ("running", "interrupted")):
            seen = None  # Another process has had the run go on since.
        if isinstance(seen, ShepherdError):
            return seen
        error = Failed(*stored).exception() if stored else None
        if error:
            error.__cause__ = seen
        return error

    @property
    def restored(self) -> Restored:
        row, site = self._row, self._site
        if state(self.head).processes and "processes" not in row.info.get("restored", {}) and self._came_back(row):
            site.do(self.id, "wake")
        known = self._row.info.get("restored", {})
        task = known.get("task")
        if task is None and site.start(row).task and self._came_back(row):
            top = site.binding(self.id).task
            parked = top and any(site.parking.find((commit.id, "", top)) for commit in reversed(self._line))
            task = "transcript" if not site.spec(row)["body"] else "process" if parked else "replay"
        return Restored(task, known.get("processes", "none"))

    def _came_back(self, row: RunRow) -> bool:
        return "from" in row.info or bool(self._site.store.shelved(self.id))

    @property
    def enforced(self) -> dict[str, Any]:
        """The backend, and what it held this run to."""
        return dict(self._row.info.get("enforced", {}))

    @property
    def dropped(self) -> list[Commit]:
        """The steps by hand that an edited replay left out, because they came after it went live."""
        return [self._site.store.commit(oid) for oid in self._row.info.get("dropped", ())]

    def events(self, since: int = 0) -> Events:
        """Intents and outcomes after step `since`, first the recorded ones and then as they happen."""
        return Events(self._site, self.id, since)

    def _leaving_for(self, where: int | Commit | str | None) -> Commit:
        """The step that a fork or a revert goes to, with a warning of what that cannot undo."""
        site, row = self._site, self._row
        line = site.line(row)
        if where is None or isinstance(where, int):
            commit = line[-1 if where is None else where]
        else:
            commit = site.commit(where.id if isinstance(where, Commit) else where)
            if site.store.maker(commit.id) != self.id and line.to(commit).ids[0] != row.info["start"]:
                raise ShepherdError(
                    f"Commit {commit.id[:8]} is of another history than {row.name}.", "Give one of its steps."
                )
        if site.start(row).policy.hosts:  # `warn` would read the whole line to find that out.
            contact.warn(line, commit)
        return commit

    # Steps by hand

    def _step(self, effect: Effect) -> Commit:
        return _unless_failed(self._site.do(self.id, "step", effect))

    def sh(self, command: str, timeout: float | None = None) -> ShellResult:
        """Run a bash command, as a step."""
        from shepherd.runtime.handles import shell

        result: ShellResult = self._step(shell(command, timeout)).outcome
        return result

    def write(self, path: str | os.PathLike[str], data: str | bytes) -> Commit:
        """Write a file, as a step."""
        if not isinstance(data, str | bytes) or not isinstance(path, str | os.PathLike):
            raise ShepherdError(f"Cannot write a {type(data).__name__} to {path!r}.", "Give a path, and text or bytes.")
        return self._step(WriteFile(os.fspath(path), data))

    def say(self, text: str) -> Run:
        """Add a note to the agent's conversation. On a running run, it lands before the next model call."""
        if not isinstance(text, str) or not text.strip():
            raise ShepherdError(f"{text!r} is not a note.", "Give some text.")
        if commit := self._site.do(self.id, "say", text):
            _unless_failed(commit)
        return self

    # Files

    def read(self, path: str | os.PathLike[str]) -> bytes:
        return self.head.read(path)

    def changes(self, all: bool = False) -> list[Change]:
        """What differs from step 0. With `all`, Git-ignored files too."""
        from shepherd.runtime import scope

        return scope.changes(self._site.store, self._line, all)

    def diff(self, all: bool = False) -> str:
        from shepherd.runtime import scope

        return scope.diff(self._site.store, self._line, all)

    def _other(self, other: Run | str) -> Run:
        return Run(self._site, self._site.row(other.id if isinstance(other, Run) else other).id)

    def conflicts(self, other: Run | str, all: bool = False) -> list[Any]:
        """The conflicts that merging `other` would have. In one of this run's handlers, the staged write counts."""
        from shepherd.runtime import scope

        local = self._site.local(self.id)
        staged = (local.recorder.batch, tree) if local and (tree := local.recorder.staged_tree()) else None
        return scope.conflicts(self._site.store, self._line, self._other(other)._line, all, staged)

    def merge(self, other: Run | str, all: bool = False) -> Commit:
        """Merge another run's changes by lines, as a step. Raises `Conflict`, and changes nothing, if it cannot."""
        from shepherd.runtime import scope

        line = (other := self._other(other))._line
        scope.require_mergeable(self._site.store, self._line, line, all)
        return self._step(Merge(other.name, line.head.id, all))

    def apply(self, all: bool = False, *, force: bool = False) -> list[Change]:
        """Merge this run's changes into the user's directory: all of them, or none and `Conflict`.

        What Git commands such as `stash` and `checkout` did to the run's files is left out, unless `force`.
        """
        from shepherd.runtime import applying

        return applying.apply(self._site.store, self._site.root, self._row, self._line, all, force)

    def unapply(self) -> list[Change]:
        """Take the last `apply` back, and keep what the user has changed since."""
        from shepherd.runtime import applying

        return applying.unapply(self._site.store, self._site.root, self.id)

    # Background processes

    def processes(self) -> list[Process]:
        """The background processes: as they are now if they are up, and otherwise as at the head."""
        from shepherd.runtime import background

        return background.listed(self._site, self.id)

    def logs(self) -> list[Output]:
        """The end of what background processes wrote after the commands that started them had returned."""
        from shepherd.runtime import background

        return background.outputs(self._site, self.id)

    def forward(self, port: int, local: int = 0) -> Forward:
        """Open one of the run's ports on this machine's loopback, at the result's `.port`, until that is closed."""
        from shepherd.runtime import background

        return background.Forward(self._site, self.id, port, local)

    # Branching

    def fork(self, at: int | Commit | str | None = None, name: str | None = None) -> Run:
        """A new run that shares the steps up to `at`. It is born paused, or open if there is no task."""
        return self._branch(self._leaving_for(at), name, "fork")

    def _branch(self, commit: Commit, name: str | None, how: str, **info: Any) -> Run:
        from shepherd.runtime.handlers import with_installed

        site, row, run = self._site, self._row, new_run_id()
        start, binding = site.start(row), site.binding(self.id)
        handlers = with_installed(binding.handlers)
        info = {key: row.info[key] for key in _INHERITED if key in row.info} | info
        info["handlers"] = list(dict.fromkeys([*info.get("handlers", ()), *(one.name for one in handlers if one.required)]))
        info |= {"from": {"run": self.id, "commit": commit.id, "how": how}, "enforced": site.backend.enforcement(start)}
        site.store.add_run(
            run, name, f"{row.name.partition('-fork')[0]}-{how}", commit.id, "paused" if start.task else "open", info
        )
        site.bindings[run] = replace(binding, handlers=handlers, error=None)
        site.remember(run, site.line(row).to(commit))
        return Run(site, run)

    def revert(self, to: int | Commit | str) -> Run:
        """Go back, in place. The steps left behind stay reachable by id, so a revert can be reverted."""
        if to is None:
            raise ShepherdError("revert() needs a step.", "Give a step number, a commit or its id.")
        self._site.do(self.id, "revert", self._leaving_for(to))
        return self

    def replay(self, task: Task[..., Any] | None = None, name: str | None = None, *, unguarded: bool = False) -> Run:
        """A new, ended run that takes its outcomes from this one's record.

        With no `task`, a divergence raises `Diverged`. An edited task goes live at the first effect that differs.
        """
        from shepherd.runtime.task import describe

        site, row = self._site, self._row
        line, status = site.line(row), self.status
        if site.start(row).task is None:
            return self._branch(line.head, name, "replay")
        binding = site.binding(self.id).completed(site, row, task, unguarded=unguarded or task is None)
        info = binding.info(row) | {"models": row.info.get("models", [])} if task else {}
        if task:
            info["task"] = describe(task, binding.arguments or {})
        new = self._branch(site.first(row), name, "replay", **info)
        site.do(new.id, "replay", line, binding, edited=task is not None, status=status, here=True)
        new._finish()
        if task is None and isinstance(error := new.error, Diverged):
            new.discard()
            raise error
        if task is None and new.status == "stopped" and status in ("failed", "exhausted"):
            site.store.update_run(new.id, status, error=row.info.get("error"))
        if task:
            same_model = binding.info()["model"] in row.info.get("models", ())
            site.store.update_run(new.id, **binding.info(row if same_model else None))
        return new

    # Steering

    def resume(
        self, model: Model | str | None = None, task: Task[..., Any] | None = None, *, unguarded: bool = False
    ) -> Run:
        """Have the task go on from the head. `unguarded` lets it do so without the handlers that it was made with."""
        from shepherd.runtime.handlers import with_installed
        from shepherd.runtime.task import describe

        site, row = self._site, self._row
        if site.start(row).agent:
            if row.status not in ("running", "paused") or not site.store.lock(self.id).taken():
                raise ShepherdError(
                    f"The agent of {row.name} needs a terminal to come back to.", f"Run `shepherd resume {row.name}`."
                )
            site.do(self.id, "resume")
            return self
        site.spec(row)
        known, local = site.binding(self.id), site.local(self.id)
        changed = model or task or unguarded or (local and with_installed(known.handlers) != known.handlers)
        if not changed and (local.execution if local else site.is_driven(self.id)):
            site.do(self.id, "resume")
        elif row.status != "finished":
            binding = known.completed(site, row, task, model, unguarded=unguarded)
            info = binding.info(row) | ({"task": describe(task, binding.arguments or {})} if task else {})
            site.do(self.id, "resume", binding, here=True, **info)
        return self

    def pause(self) -> Run:
        """Hold the task before its next effect. Returns once those in progress have their commits."""
        if self.status == "running":
            self._site.do(self.id, "pause")
        return self

    def stop(self) -> Run:
        """End the task now, and the run's processes. A command in progress is dropped. The run can be resumed."""
        self.close()
        if self.status == "paused":
            self._site.store.update_run(self.id, "stopped")
            self._site.announce()
        return self

    def wait(self, timeout: float | None = None) -> Run:
        """Until the run is no longer running, or for `timeout` seconds."""
        if not isinstance(timeout, int | float | None):
            raise ShepherdError(f"{timeout!r} is not a timeout.", "Give a number of seconds, or leave it out.")
        self._site.wait(self.id, ("running",), timeout)
        return self

    def _finish(self) -> Run:
        """Wait through pauses too. Ctrl-C leaves the run interrupted."""
        try:
            self._site.wait(self.id, ("running", "paused"), None)
        except KeyboardInterrupt:
            self._site.do(self.id, "close", "interrupted", True)
            raise
        return self

    def __await__(self) -> Generator[Any, None, Run]:
        from shepherd.runtime.calls import in_thread

        return in_thread(self.wait).__await__()

    def close(self) -> None:
        """End the run's processes, and keep its history."""
        if self._site.local(self.id) or self._site.store.lock(self.id).taken():
            self._site.do(self.id, "close", "stopped", True)

    def discard(self) -> None:
        """Drop the run. Its forks keep the steps that they share, and `shepherd gc` frees the rest."""
        from shepherd.runtime import applying

        self._site.row(self.id)
        self.close()
        with suppress(Damaged):  # Discarding is how a damaged run is got rid of.
            applying.warn_of_lost_commits(self._site.store, self._line)
        self._site.store.remove_run(self.id)
        self._site.bindings.pop(self.id, None)
        self._site.lines.pop(self.id, None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _repr_html_(self) -> str:
        from shepherd.runtime import history

        return history.html(self)

    def __repr__(self) -> str:
        if self._site.store.run(self.id) is None:
            return f"<Run {self.id}, discarded>"
        return f"<Run {self.name}: {self.status} at step {self.head.step}>"


def _unless_failed(commit: Commit) -> Commit:
    if isinstance(outcome := commit.outcome, Failed):
        raise outcome.exception()
    return commit
