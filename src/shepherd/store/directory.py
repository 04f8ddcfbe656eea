"""A directory that is followed when the user moves it."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path


class Followed:
    """Holds a descriptor on a directory, and asks the kernel where that is now."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, str(path)
        self._fd: int | None = None

    @property
    def path(self) -> Path:
        with suppress(OSError):  # It is yet to be made, or is gone.
            if self._fd is None:
                self._fd = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            elif (now := _where(self._fd)) != self._text and os.path.samestat(os.stat(now), os.fstat(self._fd)):
                self._path, self._text = Path(now), now
        return self._path

    def close(self) -> None:
        """The next use opens it again, where it was last seen."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def __del__(self) -> None:
        self.close()


def _where(fd: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{fd}")
