"""All that a workspace has in this process: its store, its backend, and the runs that it drives."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shepherd.errors import ShepherdError
from shepherd.runtime.line import Line
from shepherd.store import location
from shepherd.store.directory import Followed
from shepherd.store.store import RunRow, Store
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Start

if TYPE_CHECKING:
    from shepherd.models import Model
    from shepherd.runtime.binding import Binding
    from shepherd.runtime.driver import Driver
    from shepherd.runtime.parking import Parking
    from shepherd.sandbox.base import Backend
    from shepherd.store.snapshot import Progress

_AWAKE = 256  # Idle runs that keep their sandbox. The others bring it up again when they need it.
_LINES = 1024  # Runs whose steps' ids stay in memory.
_POLL = 0.03


class Site:
    """Reading a store imports no sandbox and no task machinery, so that `shepherd log` starts quickly."""

    def __init__(
        self, root: Path, directory: Path | None, model: Model | str | None, backend: str, unenforced: bool
    ) -> None:
        self._root, self._directory, self.model = Followed(root), directory, model
        _ = self.root  # From here on, it is followed.
        self.progress: Progress | None = None
        self.bindings: dict[str, Binding] = {}
        self.lines: OrderedDict[str, Line] = OrderedDict()
        self.held: dict[int, Any] = {}  # What task processes know by token.
        self.changed = threading.Condition()
        self._backend, self._unenforced = backend, unenforced
        self._drivers: OrderedDict[str, Driver] = OrderedDict()
        self._mutex = threading.RLock()
        self._listening = False
        self._first: Commit | None = None

    @property
    def root(self) -> Path:
        return self._root.path

    @property
    def directory(self) -> Path:
        """The store's."""
        if "store" in vars(self):
            return self.store.directory
        return self._directory or location.find(self.root)

    @cached_property
    def store(self) -> Store:
        store = Store(self.directory)
        location.point(self.root, store.directory)
        return store

    @property
    def exists(self) -> bool:
        return "store" in vars(self) or (self.directory / "index.db").exists()

    @cached_property
    def backend(self) -> Backend:
        from shepherd.runtime.parking import allow_descriptors
        from shepherd.sandbox import backends

        allow_descriptors()
        return backends.choose(self._backend, self.store, self.progress, unenforced=self._unenforced)

    @cached_property
    def parking(self) -> Parking:
        from shepherd.runtime.parking import Parking

        return Parking()

    # The record

    def row(self, id_or_name: str) -> RunRow:
        row = self.store.run(id_or_name) if self.exists and isinstance(id_or_name, str) else None
        if row is None:
            from difflib import get_close_matches

            close = get_close_matches(str(id_or_name), [row.name for row in self.store.runs()] if self.exists else [], 1)
            hint = f"Did you mean {close[0]}?" if close else "`shepherd ls` lists the runs."
            raise ShepherdError(f"There is no run {id_or_name} in {self.directory}.", hint)
        return row

    def line(self, row: RunRow) -> Line:
        line = self.lines.get(row.id)
        if line is None or line.head.id != row.head:
            head = self.store.commit(row.head)
            line = line.to(head) if line else Line(self.store, head)
            if row.id not in self._drivers:
                self.remember(row.id, line)
        return line

    def remember(self, run: str, line: Line) -> None:
        self.lines.pop(run, None)
        self.lines[run] = line
        if len(self.lines) > _LINES:
            self.lines.popitem(last=False)

    def first(self, row: RunRow) -> Commit:
        """Step 0. A family of forks asks for the same one again and again."""
        if (first := self._first) is None or first.id != row.info["start"]:
            first = self._first = self.store.commit(row.info["start"])
        return first

    def start(self, row: RunRow) -> Start:
        effect = self.first(row).effect
        assert isinstance(effect, Start)
        return effect

    def spec(self, row: RunRow) -> dict[str, Any]:
        spec: dict[str, Any] | None = row.info.get("task") or self.start(row).task
        if spec is None:
            raise ShepherdError(f"The run {row.name} has no task.", "Drive it by hand: run.sh(...) or `shepherd exec`.")
        return spec

    def status(self, run: str) -> str:
        """A run that is marked as running, and whose lock nobody holds, was interrupted."""
        status = self.row(run).status
        if status == "running" and run not in self._drivers and not self.store.lock(run).taken():
            status = self.row(run).status  # It may have ended just now.
            return "interrupted" if status == "running" and not self.store.lock(run).taken() else status
        return status

    def is_driven(self, run: str) -> bool:
        """Whether more steps may come without this thread's doing."""
        if driver := self._drivers.get(run):
            return driver.execution is not None or self.status(run) == "running"
        row = self.store.run(run)
        return bool(row and row.status in ("running", "paused", "open") and self.store.lock(run).taken())

    def commit(self, ref: str) -> Commit:
        """A run's head, `RUN@STEP`, or the commit whose id starts so."""
        if not isinstance(ref, str) or not ref:
            raise ShepherdError(f"{ref!r} is not a ref.", "Give a run, RUN@STEP, or the start of a commit's id.")
        name, at, step = ref.partition("@")
        if at:
            if not (step.isascii() and step.removeprefix("-").isdigit() and len(step) < 19):
                raise ShepherdError(f"{step!r} is not a step.", f"Give a number, as in {name}@8.")
            return self.line(self.row(name))[int(step)]
        if self.exists and not self.store.run(ref) and len(ref) >= 4 and not ref.strip("0123456789abcdef"):
            found = self.store.commits_like(ref)
            if len(found) == 1:
                return self.store.commit(found[0])
            if found:
                raise ShepherdError(f"More than one commit starts with {ref}.", "Give more of the id.")
            raise ShepherdError(f"There is no run or commit {ref}.", "`shepherd ls` and `shepherd log` list them.")
        return self.line(self.row(ref)).head

    # Driving

    def binding(self, run: str) -> Binding:
        from shepherd.runtime.binding import Binding

        return self.bindings.setdefault(run, Binding())

    def local(self, run: str) -> Driver | None:
        return self._drivers.get(run)

    def driver(self, run: str) -> Driver | None:
        """The run's driver, made if need be. `None` if another process has its lock."""
        from shepherd.runtime.driver import Driver

        with self._mutex:
            if driver := self._drivers.get(run):
                self._drivers.move_to_end(run)
                return driver
            if not (lock := self.store.lock(run)).acquire(wait=False):
                return None
            try:
                driver = self._drivers[run] = Driver(self, run, lock)
            except BaseException:
                lock.release(remove=True)
                raise
            oldest = list(self._drivers.values())[:-_AWAKE] if len(self._drivers) > _AWAKE else []
            if not self._listening:
                self._listening = True
                threading.Thread(target=self._listen, daemon=True).start()
        for other in oldest:
            other.rest()
        return driver

    def do(self, run: str, verb: str, *arguments: Any, here: bool = False, **options: Any) -> Any:
        """Have a run's driver do something, wherever it is. With `here`, take the run over first."""
        from shepherd.runtime import orders
        from shepherd.runtime.driver import Retired

        while True:
            with suppress(Retired, orders.Unheard):
                if driver := self.driver(run):
                    return getattr(driver, verb)(*arguments, **options)
                if not here:
                    return orders.send(self.store, run, verb, arguments)
                orders.send(self.store, run, "close", ("paused",))

    def _listen(self) -> None:
        from shepherd.runtime import orders

        while True:
            time.sleep(_POLL)
            with self._mutex:
                if not self._drivers:
                    self._listening = False
                    return
                with suppress(ShepherdError):
                    for number, run in orders.waiting(self.store):
                        if driver := self._drivers.get(run):
                            threading.Thread(target=orders.carry_out, args=(self.store, number, driver), daemon=True).start()

    def forget(self, driver: Driver) -> None:
        with self._mutex:
            self._drivers.pop(driver.run, None)

    def announce(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def wait(self, run: str, through: tuple[str, ...], timeout: float | None) -> None:
        """Until the run's status is none of `through`."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        with self.changed:
            while self.status(run) in through and (left := deadline - time.monotonic()) > 0:
                self.changed.wait(min(left, 1.0 if run in self._drivers else _POLL))

    def close(self, status: str = "stopped") -> None:
        failure = None
        while drivers := list(self._drivers.values()):
            for driver in drivers:
                try:
                    driver.close(status, now=status == "interrupted")
                except ShepherdError as error:
                    failure = error
        if "backend" in vars(self):
            from shepherd.sandbox import budget, janitor

            janitor.later(lambda: budget.enforce(self.store.cache))
            janitor.wait()
        if "parking" in vars(self):
            self.parking.clear()
        self.held.clear()
        if "store" in vars(self):
            with self._mutex:
                self.store.db.close()
        self._root.close()
        if failure:
            raise failure
