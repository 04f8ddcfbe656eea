"""Inside a keeper: files that belong to subordinate ids, which the driver can neither read nor make.

Layers and the store hold only files of the user's, and a tree records their owners. So the keeper gives files
away once it has mounted them, and lends them back for each scan.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

Owner = tuple[int, int]


def give(path: str, owner: Owner, directory: int | None = None) -> None:
    """Only while nothing of the run's is running, so that no part of the path can become a link."""
    mode = os.stat(path, dir_fd=directory, follow_symlinks=False).st_mode
    os.chown(path, *owner, dir_fd=directory, follow_symlinks=False)
    if mode & (stat.S_ISUID | stat.S_ISGID) and not stat.S_ISLNK(mode):  # A new owner clears those.
        os.chmod(path, stat.S_IMODE(mode), dir_fd=directory)


def _walk(scratch: int) -> Iterator[tuple[int, str, os.stat_result]]:
    for _, folders, files, directory in os.fwalk("upper", dir_fd=scratch):
        for name in (*folders, *files):
            with suppress(FileNotFoundError):
                yield directory, name, os.stat(name, dir_fd=directory, follow_symlinks=False)


class Loan:
    """The files of other users in the upper directories under `scratch`."""

    def __init__(self, scratch: int) -> None:
        self._scratch = scratch
        self._lent: dict[int, Owner] = {}

    def lend(self) -> dict[int, Owner]:
        """Make them the user's, while nothing runs. Gives their owners, by inode."""
        for directory, name, found in _walk(self._scratch):
            if found.st_uid or found.st_gid:
                self._lent[found.st_ino] = found.st_uid, found.st_gid
                give(name, (0, 0), directory)
        return self._lent

    def end(self) -> None:
        lent, self._lent = self._lent, {}
        for directory, name, found in _walk(self._scratch) if lent else ():
            if found.st_ino in lent:
                give(name, lent[found.st_ino], directory)
