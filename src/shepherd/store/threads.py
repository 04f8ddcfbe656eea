"""Threads for the parts of a large job that need no interpreter lock: hashing, SQLite, and waiting for the disk."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor


class Threads:
    """They exist from the first `run` to the next `wait`. One thread does its jobs in order.

    No more than `backlog` jobs are unfinished at once, which bounds the memory that they hold.
    """

    def __init__(self, count: int, backlog: int) -> None:
        self._count, self._backlog = count, backlog
        self._pool: ThreadPoolExecutor | None = None
        self._jobs: deque[Future[object]] = deque()

    @property
    def idle(self) -> bool:
        return all(job.done() for job in self._jobs)

    def run(self, job: Callable[[], object]) -> None:
        """May raise the error of an earlier job."""
        if len(self._jobs) >= self._backlog:
            self._jobs.popleft().result()
        try:
            if self._pool is None:
                from concurrent.futures import ThreadPoolExecutor

                self._pool = ThreadPoolExecutor(self._count, "shepherd-store")
            self._jobs.append(self._pool.submit(job))
        except RuntimeError as error:
            if "shutdown" not in str(error):
                raise
            self.wait()  # Python is exiting, and starts no more.
            job()

    def wait(self) -> None:
        """Until every job has ended. Raises the first error among them."""
        for job in self.close():
            job.result()

    def close(self) -> deque[Future[object]]:
        """Like `wait`, for a caller that is failing already."""
        if self._pool:
            self._pool.shutdown()
        jobs, self._pool, self._jobs = self._jobs, None, deque()
        return jobs

    def __enter__(self) -> Threads:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.close()
        else:
            self.wait()
