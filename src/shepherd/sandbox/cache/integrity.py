"""Noticing that something other than Shepherd has changed a cache.

Every change to a file or a directory sets its ctime, which no program can set back. So a cached directory gets a
stamp when it is made, and is as it was if nothing in it is newer than that.
"""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import file_digest

from shepherd.store.files import native
from shepherd.store.files.scan import mtime
from shepherd.trace import tree
from shepherd.trace.tree import Entry

ALWAYS = 32  # A directory of so many entries is walked at every use.
# Between two walks of a larger one, so long may pass: at least, and for each entry. That is about 40 times a walk's time.
_LEAST_REST_NS, _REST_NS = 1_000_000_000, 100_000


def newer(top: str, since: int) -> Iterator[str]:
    """The paths under `top` that changed after `since`, relative to it."""
    start = os.fsencode(top) + b"/"
    todo = [start]
    while todo:
        try:
            for name in native.survey(directory := todo.pop()).unless_older(since):
                found = os.lstat(path := directory + name)
                if found.st_ctime_ns > since:
                    yield os.fsdecode(path[len(start) :])
                if stat.S_ISDIR(found.st_mode):
                    todo.append(path + b"/")
        except PermissionError:  # Its own mode closes it to others too.
            continue
        except OSError:
            yield "."


def matches(path: str, entry: Entry | None) -> bool:
    """Whether a file is what a tree says. A new hard link sets the ctime too, and is no damage."""
    with suppress(OSError):
        found = os.lstat(path)
        if stat.S_ISCHR(found.st_mode):  # A mount's whiteouts are links to one inode. A new one would show in its directory.
            return found.st_rdev == 0
        if entry and entry.kind == tree.FILE:
            if (found.st_mode, found.st_size, mtime(found)) == (stat.S_IFREG | entry.mode, entry.size, entry.mtime):
                with open(path, "rb") as file:
                    return file_digest(file, "sha256").hexdigest() == entry.id
    return False


class Stamps:
    """When each directory in a cache was last known to be whole. A name is such as `layers/1f3a`."""

    def __init__(self, cache: str) -> None:
        self._cache = cache

    def set(self, name: str, entries: int, when: int | None = None) -> None:
        path = f"{self._cache}/checked/{name}"
        if not os.path.isdir(folder := os.path.dirname(path)):
            os.makedirs(folder, exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(fd, b"%20d %20d" % (when or time.time_ns(), entries))  # One write of one length, as others may read.
        finally:
            os.close(fd)

    def get(self, name: str) -> tuple[int, int]:
        with suppress(OSError, ValueError), open(f"{self._cache}/checked/{name}", "rb", buffering=0) as file:
            when, entries = map(int, file.read(41).split())
            return when, entries
        return 0, 0

    def is_whole(self, name: str, is_right: Callable[[str], bool] = lambda _: False, *, now: bool = False) -> bool:
        """Walk a directory, if it is small, or its turn has come, or `now`. `is_right` judges a path that is newer."""
        (when, entries), start, top = self.get(name), time.time_ns(), f"{self._cache}/{name}"
        if not now and entries > ALWAYS and 0 <= start - when < max(_LEAST_REST_NS, entries * _REST_NS):
            return True
        try:
            if os.stat(top).st_ctime_ns > when:
                return False
        except OSError:
            return False
        changed = list(newer(top, when))
        if not all(map(is_right, changed)):
            return False
        if changed or entries > ALWAYS:
            with suppress(OSError):
                self.set(name, entries, start)
        return True

    def drop(self, name: str) -> None:
        """Take a damaged directory out of use. It keeps its files until `gc`, as a live run may stand on it."""
        with suppress(OSError):
            os.rename(f"{self._cache}/{name}", f"{self._cache}/{os.path.dirname(name)}/.{os.urandom(4).hex()}")
