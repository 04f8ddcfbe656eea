"""Kernel locks, which end with the process that holds them and so are never stale."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from shepherd.store.holders import Waiting

_POLL = 0.002
_GIVE_WAY = 2.0  # Seconds. No longer, as one who holds the lock may be waiting for the one who gives way.


class Lock:
    """A lock on a file, made if need be, or on a directory."""

    def __init__(self, path: Path | str, *, create: bool = True) -> None:
        self.path = path
        self._flags = os.O_RDONLY | (os.O_CREAT if create else 0)
        self._fd: int | None = None

    @property
    def held(self) -> bool:
        return self._fd is not None

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        if shared and wait and self._fd is None:
            self._give_way()
        waiting, pause = None, _POLL / 4
        while not self._try(shared):
            if not wait:
                return False
            waiting = waiting or Waiting(self.path, "a lock on the store")
            waiting.check()
            time.sleep(pause := min(2 * pause, 10 * _POLL))
        return True

    def _try(self, shared: bool) -> bool:
        while self._fd is None:
            try:
                fd = os.open(self.path, self._flags, 0o600)
            except IsADirectoryError:
                fd = os.open(self.path, os.O_RDONLY)
            except OSError as error:
                if shared and error.errno in (errno.EROFS, errno.EACCES):  # A read-only store has no writer to keep out.
                    return True
                raise
            try:
                fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                if os.fstat(fd).st_nlink:  # Otherwise its last holder removed it, and it guards nothing.
                    self._fd = fd
            except BlockingIOError:
                return False
            finally:
                if self._fd is None:
                    os.close(fd)
        return True

    def acquire_within(self, seconds: float) -> bool:
        """Exclusively. `flock` keeps no queue, so shared holders that overlap would keep us out unless asked to wait."""
        deadline, wanted = time.monotonic() + seconds, self._wanted()
        try:
            while not (got := self.acquire(wait=False)) and time.monotonic() < deadline:
                with suppress(OSError):  # On a full disk, we can only wait for a gap.
                    wanted.acquire(wait=False)
                time.sleep(_POLL)
        finally:
            wanted.release(remove=True)
        return got

    def _wanted(self) -> Lock:
        return Lock(f"{self.path}.wanted")

    def _give_way(self) -> None:
        deadline, wanted = time.monotonic() + _GIVE_WAY, self._wanted()
        while wanted.taken() and time.monotonic() < deadline:
            time.sleep(10 * _POLL)

    def release(self, *, remove: bool = False) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            if remove:
                Path(self.path).unlink(missing_ok=True)
            os.close(fd)

    def taken(self) -> bool:
        """Whether anyone holds this lock exclusively."""
        try:
            fd = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(fd)
        return False

    def __enter__(self) -> Lock:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        self.release()
