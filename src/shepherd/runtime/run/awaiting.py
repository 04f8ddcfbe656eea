"""The verbs that wait for a task or a command, in forms that leave an event loop free."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Self

from shepherd.runtime.run.branching import Branching
from shepherd.runtime.tasks import ambient
from shepherd.runtime.tasks.task import Task
from shepherd.runtime.tasks.threads import in_thread
from shepherd.store.runs import Status
from shepherd.trace.commit import Commit
from shepherd.trace.outcomes import ShellResult

_GLANCE = 0.5  # How long a thread goes on waiting after its caller was cancelled.


class Awaiting(Branching):
    def __await__(self) -> Generator[Any, None, Self]:
        return self.wait_async().__await__()

    async def wait_async(self, timeout: float | None = None) -> Self:
        """`wait`. Cancelling it leaves the run going."""
        if ambient.link or not isinstance(timeout, int | float | None):  # It is one step of the body's, or an error.
            return await in_thread(lambda: self.wait(timeout))
        return await self._through(("running",), timeout)

    async def _through(self, statuses: tuple[Status, ...], timeout: float | None) -> Self:
        deadline, over = time.monotonic() + (float("inf") if timeout is None else timeout), threading.Event()

        def wait() -> None:
            while not over.is_set() and self.status in statuses and (left := deadline - time.monotonic()) > 0:
                self._dispatcher.wait(self.id, statuses, min(left, _GLANCE))

        try:
            await in_thread(wait)
        finally:
            over.set()
        return self

    async def sh_async(self, command: str, timeout: float | None = None) -> ShellResult:
        """`sh`. Cancelling it leaves the command going; `stop` ends that."""
        return await in_thread(lambda: self.sh(command, timeout))

    async def pause_async(self) -> Self:
        return await in_thread(self.pause)

    async def replay_async(
        self, task: Task[..., Any] | None = None, name: str | None = None, *, unguarded: bool = False
    ) -> Self:
        return await in_thread(lambda: self.replay(task, name, unguarded=unguarded))

    async def bisect_async(self, check: str | Callable[[Self], object]) -> Commit:
        return await in_thread(lambda: self.bisect(check))
