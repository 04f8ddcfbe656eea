"""Pausing, resuming, waiting for and ending a run."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Self

from shepherd.errors import Damaged, ShepherdError
from shepherd.models import Model
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.run.stored import Stored
from shepherd.runtime.tasks.handlers import with_installed
from shepherd.runtime.tasks.task import Task, describe
from shepherd.runtime.verbs import results
from shepherd.runtime.verbs.declaration import Tool, verb
from shepherd.store.worktree import applying


class Lifecycle(Stored):
    @verb("steer", results.SAME_RUN, tool=Tool("Hold a run before its next step."))
    def pause(self) -> Self:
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
    ) -> Self:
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
    def stop(self) -> Self:
        """End the task now, and the run's processes. A command in progress is dropped. The run can be resumed."""
        self._dispatcher.stop(self.id)
        return self

    @verb("watch", results.SAME_RUN)
    def wait(self, timeout: float | None = None) -> Self:
        """Until the run is no longer running, or for `timeout` seconds."""
        if not isinstance(timeout, int | float | None):
            raise ShepherdError(f"{timeout!r} is not a timeout.", "Give a number of seconds, or leave it out.")
        self._dispatcher.wait(self.id, ("running",), timeout)
        return self

    def _finish(self) -> Self:
        """Wait through pauses too. Ctrl-C leaves the run interrupted."""
        try:
            self._dispatcher.wait(self.id, ("running", "paused"), None)
        except KeyboardInterrupt:
            self._dispatcher.call(self.id, Driver.close, "interrupted", True)
            raise
        return self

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
