"""Getting a call to a run's driver, in this process or in another."""

import inspect
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar, cast

from shepherd.errors import ShepherdError
from shepherd.runtime.control import requests
from shepherd.runtime.engine.driver import Driver, Retired, RunTask
from shepherd.runtime.engine.session import Session
from shepherd.store.runs import Status
from shepherd.trace.commit import Commit

P = ParamSpec("P")
R = TypeVar("R")
_AWAKE = 256  # Idle runs that keep their sandbox. The others bring it up again when they need it.
_POLL = 0.03


class Dispatcher:
    """Holds this process's drivers, and answers the requests that other processes leave for them."""

    def __init__(self, session: Session, run_task: RunTask) -> None:
        self.session, self.history, self._run_task = session, session.history, run_task
        self._drivers: OrderedDict[str, Driver] = OrderedDict()
        self._mutex = threading.RLock()
        self._listening = False

    def call(self, run: str, method: Callable[Concatenate[Driver, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a `@request` method on the run's driver, wherever that is."""
        while True:
            with suppress(Retired, requests.Unheard):
                if driver := self._driver(run):
                    return method(driver, *args, **kwargs)
                bound = inspect.signature(method).bind(None, *args, **kwargs)
                bound.apply_defaults()
                return cast(R, requests.send(self.history.store, run, method.__name__, bound.args[1:]))

    def call_here(self, run: str, method: Callable[Concatenate[Driver, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """The same, once this process has taken the run over."""
        while True:
            with suppress(Retired):
                return method(self.take_over(run, "paused"), *args, **kwargs)

    def take_over(self, run: str, status: Status) -> Driver:
        """A driver in this process. A task that another process is running is left with `status`."""
        while (driver := self._driver(run)) is None:
            with suppress(requests.Unheard):
                requests.send(self.history.store, run, Driver.close.__name__, (status, status == "stopped"))
        return driver

    def local(self, run: str) -> Driver | None:
        return self._drivers.get(run)

    def _driver(self, run: str) -> Driver | None:
        """The run's driver, made if need be. `None` if another process has its lock."""
        with self._mutex:
            if driver := self._drivers.get(run):
                self._drivers.move_to_end(run)
                return driver
            lock = self.history.store.lock(run)
            if not lock.acquire(wait=False):
                return None
            try:
                driver = self._drivers[run] = Driver(self.session, run, lock, self._run_task, self._forget)
            except BaseException:
                lock.release(remove=True)
                raise
            oldest = list(self._drivers.values())[:-_AWAKE] if len(self._drivers) > _AWAKE else []
            if not self._listening:
                self._listening = True
                threading.Thread(target=self._listen, daemon=True).start()
        for other in oldest:
            other.close_if_idle()
        return driver

    def _forget(self, run: str) -> None:
        with self._mutex:
            self._drivers.pop(run, None)

    def _listen(self) -> None:
        store = self.history.store
        while True:
            time.sleep(_POLL)
            with self._mutex:
                if not self._drivers:
                    self._listening = False
                    return
                with suppress(ShepherdError):
                    for number, run in requests.waiting(store):
                        if driver := self._drivers.get(run):
                            threading.Thread(target=requests.answer, args=(store, number, driver), daemon=True).start()

    def is_held(self, run: str) -> bool:
        return run in self._drivers or self.history.is_locked(run)

    def is_driven(self, run: str) -> bool:
        """Whether more steps may come without this thread's doing."""
        if driver := self._drivers.get(run):
            return driver.execution is not None or self.history.status(run) == "running"
        return self.history.is_driven(run)

    def recent_commits(self, run: str) -> Iterable[Commit]:
        execution = driver.execution if (driver := self.local(run)) else None
        return execution.latest.copy() if execution else ()

    def wait(self, run: str, through: tuple[Status, ...], timeout: float | None) -> None:
        """Until the run's status is none of `through`."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        with self.session.changed:
            while self.history.status(run) in through and (left := deadline - time.monotonic()) > 0:
                self.session.changed.wait(min(left, 1.0 if run in self._drivers else _POLL))

    def release(self, run: str) -> None:
        """Have whoever holds a run end its task and its processes."""
        if self.is_held(run):
            self.call(run, Driver.close, "stopped", True)

    def stop(self, run: str) -> None:
        """A paused run that nobody holds needs no driver to be stopped, only its lock."""
        self.release(run)
        if self.history.record(run).status != "paused":
            return
        lock = self.history.store.lock(run)
        while not lock.acquire(wait=False):
            self.release(run)
        try:
            if self.history.record(run).status == "paused":
                self.history.store.set_status(run, "stopped")
        finally:
            lock.release(remove=True)
        self.session.announce()

    def close(self, status: Status = "stopped") -> None:
        failure = None
        while drivers := list(self._drivers.values()):
            for driver in drivers:
                try:
                    driver.close(status, now=status == "interrupted")
                except ShepherdError as error:
                    failure = error
        self.session.close()
        with self._mutex:
            self.history.close()
        if failure:
            raise failure
