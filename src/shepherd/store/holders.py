"""Naming a stopped process that holds a lock, since whoever waits for it would wait for ever."""

import os
import time
from contextlib import suppress
from pathlib import Path

from shepherd.errors import ShepherdError

PATIENCE = 3.0  # Seconds.


def _stopped(path: Path | str) -> int | None:
    with suppress(OSError, ValueError, IndexError):  # Only Linux tells.
        inode = os.stat(path).st_ino
        for line in Path("/proc/locks").read_text().splitlines():
            *_, pid, file, _, _ = line.split()
            if "->" not in line and file.endswith(f":{inode}"):
                with suppress(OSError):
                    if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T":
                        return int(pid)
    return None


class Waiting:
    """One wait for the holder of a lock on `path`. Call `check` now and then."""

    def __init__(self, path: Path | str, what: str) -> None:
        self._path, self._what = path, what
        self._next = time.monotonic() + PATIENCE

    def check(self) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + 1
        if pid := _stopped(self._path):
            cause = f"Process {pid} holds {self._what}, and is stopped."
            raise ShepherdError(cause, f"Continue it with `fg` in its terminal or `kill -CONT {pid}`, or end it.")
