"""Going back: fork, revert, replay and bisect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from shepherd.errors import Denied, Diverged, ShepherdError
from shepherd.history import contact
from shepherd.runtime.control import bisecting, creating, rewinding
from shepherd.runtime.engine import compensation
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.run.lifecycle import Lifecycle
from shepherd.runtime.run.steps import Steps
from shepherd.runtime.tasks import ambient, handles
from shepherd.runtime.tasks.handles import Handle, Network, System
from shepherd.runtime.tasks.task import Task, describe
from shepherd.runtime.verbs import results
from shepherd.runtime.verbs.declaration import Tool, require_writable, verb
from shepherd.store.runs import THROWAWAY, InfoChange, RunInfo, RunRecord, new_run_id
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Shell

MAX_FORKS = 10_000  # In one call, which keeps every other writer of the store waiting.
_FORK = Tool("Make a new, paused run that shares the steps up to `step`, or all of them.", {"step": int | None})
_REVERT = Tool("Take a run's files and conversation back to just after `step`. It is then paused.", {"step": int})


class Branching(Steps, Lifecycle):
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
    def revert(self, to: int | Commit | str) -> Self:
        """Go back, in place. The steps left behind stay reachable by id, so a revert can be reverted."""
        if to is None:
            raise ShepherdError("revert() needs a step.", "Give a step number, a commit or its id.")
        with compensation.after_reverting(self._dispatcher.session, self.id):
            self._dispatcher.call(self.id, rewinding.revert, self._target(to))
        return self

    def fork(self, at: int | Commit | str | None = None, name: str | None = None, *, grant: Sequence[Handle] = ()) -> Self:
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
    def _fork(self, at: int | Commit | str | None = None, name: str | None = None) -> Self:
        return self._branch(self._record, at, name)

    @verb("steer", results.NEW_RUNS)
    def forks(self, count: int, at: int | Commit | str | None = None) -> list[Self]:
        """`count` forks of one step, made together: all of them, or none."""
        if type(count) is not int or not 0 <= count <= MAX_FORKS:
            raise ShepherdError(f"{count!r:.60} is not a number of forks.", f"Give a whole number, up to {MAX_FORKS:,}.")
        source = self._record
        made = creating.branches(self._dispatcher.session, source, self._target(at, source), [None] * count, "fork")
        return [self._handle(run) for run in made]

    def _branch(
        self, source: RunRecord, at: int | Commit | str | None, name: str | None, change: InfoChange | None = None
    ) -> Self:
        session = self._dispatcher.session
        return self._handle(creating.branch(session, source, self._target(at, source), name, "fork", change))

    @verb("steer", results.NEW_RUN)
    def replay(self, task: Task[..., Any] | None = None, name: str | None = None, *, unguarded: bool = False) -> Self:
        """A new, ended run that takes its outcomes from this one's record.

        With no `task`, a divergence raises `Diverged`. An edited task goes live at the first effect that differs.
        """
        dispatcher, session, source = self._dispatcher, self._dispatcher.session, self._record
        if self._history.start(source).task is None:
            return self._handle(creating.branch(session, source, self.head, name, "replay"))
        binding = session.complete_binding(source, task, unguarded=unguarded or task is None)

        def edited(info: RunInfo) -> RunInfo:
            """Until it has ended, only the source's models count as the same."""
            return (
                binding.noted_in(info)._replace(models=info.models, task=describe(task, binding.arguments or {}))
                if task
                else info
            )

        new = self._handle(creating.branch(session, source, self._history.first(source), name, "replay", edited))
        dispatcher.call_here(new.id, Driver.replay, source, binding, edited=task is not None)
        error = new._finish().error
        if task is None and isinstance(error, Diverged):
            new.discard()
            raise error
        if task:
            kept = source.info.models if new._record.info.model in source.info.models else ()
            self._history.store.update_info(new.id, lambda info: binding.noted_in(info._replace(models=kept)))
        return new

    def bisect(self, check: str | Callable[[Self], object]) -> Commit:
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
    def _throwaway(self, commit: Commit) -> Iterator[Self]:
        """No list of runs has it. If this process is killed, `gc` finds its lock free and removes it."""
        name = THROWAWAY + new_run_id()
        (lock := self._history.store.lock(name)).acquire()
        with ExitStack() as cleanup:
            cleanup.callback(lock.release, remove=True)
            session, marked = self._dispatcher.session, lambda info: info._replace(throwaway=True)
            fork = self._handle(creating.branch(session, self._record, commit, name, "fork", marked))
            cleanup.callback(fork._drop)
            yield fork
