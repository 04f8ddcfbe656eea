"""What this process holds for a workspace, which the drivers of all its runs share."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.history.history import History
from shepherd.models import Model
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.engine.parking import Parking, allow_descriptors
from shepherd.runtime.tasks import references
from shepherd.runtime.tasks import task as tasks
from shepherd.runtime.tasks.handlers import with_installed
from shepherd.runtime.tasks.references import Named, RunRef
from shepherd.runtime.tasks.run_options import require_image
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import Task
from shepherd.sandbox import backends, janitor
from shepherd.sandbox.base import Backend
from shepherd.sandbox.cache import budget
from shepherd.store.runs import RunRecord
from shepherd.store.worktree.snapshot import Progress


class Session:
    """The backend, the parked processes and the loaded tasks of one open workspace.

    `handle` makes the `Run` of an id. `changed` is notified whenever a run's status changes.
    """

    def __init__(
        self, history: History, model: Model | str | None, backend: str, unenforced: bool, handle: Callable[[str], RunRef]
    ) -> None:
        self.history, self.model, self.handle = history, model, handle
        self.backend_name, self.unenforced = backend, unenforced
        self.progress: Progress | None = None
        self.bindings: dict[str, Binding] = {}
        self.undoable: dict[tuple[str, str], Function] = {}  # Effect functions with an `undo`, by run and name.
        self._making = threading.Lock()
        self.changed = threading.Condition()
        self.has_driven = False  # Whether any run may have added to the caches.

    @cached_property
    def backend(self) -> Backend:
        with self._making:  # Threads may come here together, and must all get one backend.
            if "backend" not in vars(self):
                allow_descriptors()
                store = self.history.store
                self.backend = backends.choose(self.backend_name, store, self.progress, unenforced=self.unenforced)
            return self.backend

    @cached_property
    def parking(self) -> Parking:
        with self._making:
            if "parking" not in vars(self):
                self.parking = Parking()
            return self.parking

    def announce(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def binding(self, run: str) -> Binding:
        return self.bindings.setdefault(run, Binding())

    def complete_binding(
        self,
        record: RunRecord,
        task: Task[..., Any] | None = None,
        model: Model | str | None = None,
        *,
        unguarded: bool = False,
    ) -> Binding:
        """A run's binding with the caller's choices, and with what it lacks found by name."""
        known, info, spec = self.binding(record.id), record.info, self.history.require_task(record)
        if task is not None:
            tasks.require(task)
            require_image(self.history.start(record), task.name, task._options.get("image"))
            model = model or task.model
        task, arguments = task or known.task or _task_by_name(record, spec), known.arguments
        if task and task is not known.task:
            recorded = {name: value for name, value in spec["arguments"].items() if name in task._signature.parameters}
            arguments = task._signature.load(recorded, str(self.history.root), known.arguments)
            arguments = self.look_up(arguments, trusted=not info.imported)
        if not model:
            name = models.Recorded(info.model) if info.model else None
            usual = None if spec.get("agent") else self.model
            candidates = [one for one in (known.model, task.model if task else None, usual) if one]
            model = next((one for one in candidates if name in (None, models.name_of(one))), name)
        handlers = with_installed(known.handlers)
        missing = [name for name in info.handlers if name not in [one.name for one in handlers]]
        if missing and not unguarded:
            hint = "Resume it inside the same `sp.handle` blocks, or continue without them: unguarded=True."
            raise ShepherdError(
                f"The run {record.name} was made with handlers that are not here: {', '.join(missing)}.", hint
            )
        return Binding(task, arguments, model, handlers, known.error)

    def look_up(self, value: Any, *, trusted: bool = True) -> Any:
        """`value` with the runs and tasks that it names. A bundle's record is not `trusted` to name code."""

        def find(named: Named) -> Any:
            data = named.data
            if named.is_run and isinstance(data, dict):
                return self.handle(data["$run"])._granted(data["writable"] and named.writable, data["name"])
            if named.is_run:
                return self.handle(self.history.record(named.name).id)._granted(named.writable)
            if isinstance(data, str) or not trusted or "import" not in data.get("$task", ()):
                raise ShepherdError(f"The task {named.name} cannot be loaded by its name.", "Start a new run, and pass it.")
            return tasks.from_reference(data["$task"])

        return references.replaced(value, Named, find)

    def close(self) -> None:
        """Its runs' drivers must have closed."""
        if self.has_driven:
            self.backend.close()
            janitor.later(lambda: budget.enforce(self.history.store.cache))
            janitor.wait()
        if "parking" in vars(self):
            self.parking.clear()


def _task_by_name(record: RunRecord, spec: dict[str, Any]) -> Task[..., Any] | None:
    """The task, unless the record is enough. A run from a bundle never chooses what code is loaded."""
    needed = spec["body"] or spec["tools"]
    if not record.info.imported:
        return tasks.imported(spec) if needed or tasks.loaded(spec) else None
    if needed:
        cause = f"The run {record.name} was imported, so its task {spec['name']} is not loaded by name."
        raise ShepherdError(cause, "Pass it yourself, as task=...")
    return None
