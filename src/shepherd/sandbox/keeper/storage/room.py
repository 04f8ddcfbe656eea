"""Inside a keeper: hold a project's images to their budget, as each new one is completed.

A tally saves measuring them all at every step. It misses what others delete, so it errs only upward.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

FILLED = 0.9  # Of the budget, after images were dropped. So that is not done at every step.
_TALLY = ".used"


def make(cache: int, image: int, budget: int) -> None:
    """Count a new image. Drop those used longest ago if all do not fit, but never one that is being read or written."""
    with suppress(OSError), _locked(os.open(_TALLY, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=cache)) as tally:
        before = os.read(tally, 32).strip()
        added = sum(512 * found.st_blocks for found in _contents(image, ".") if _is_new(found))
        if not before.isdigit() or (used := int(before) + added) > budget:
            used = _trim(cache, os.fstat(image), budget)
        os.pwrite(tally, b"%32d" % used, 0)


def _is_new(found: os.stat_result) -> bool:
    return found.st_nlink == 1 or stat.S_ISDIR(found.st_mode)


@contextmanager
def _locked(fd: int, flags: int = 0) -> Iterator[int]:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | flags)
        yield fd
    finally:
        os.close(fd)


def _contents(directory: int, name: str) -> Iterator[os.stat_result]:
    with suppress(FileNotFoundError):  # `gc` may be deleting it.
        for _, _, files, fd in os.fwalk(name, dir_fd=directory):
            yield os.fstat(fd)
            yield from (os.stat(file, dir_fd=fd, follow_symlinks=False) for file in files)


def _trim(cache: int, newest: os.stat_result, budget: int) -> int:
    """Gives the bytes that are left."""
    order = []
    for name in filter(str.isalnum, os.listdir(cache)):
        with suppress(FileNotFoundError):
            found = os.stat(name, dir_fd=cache)
            order.append((os.path.samestat(found, newest), found.st_mtime_ns, name))
    counted: dict[int, int] = {}
    used, is_full = 0, False
    for _, _, name in sorted(order, reverse=True):
        new = {found.st_ino: 512 * found.st_blocks for found in _contents(cache, name) if found.st_ino not in counted}
        is_full = is_full or used + sum(new.values()) > budget * FILLED
        if not (is_full and _remove_unless_used(cache, name)):
            counted |= new
            used += sum(new.values())
    return used


def _remove_unless_used(cache: int, name: str) -> bool:
    with suppress(OSError), _locked(os.open(name, os.O_RDONLY, dir_fd=cache), fcntl.LOCK_NB):
        shutil.rmtree(name, ignore_errors=True, dir_fd=cache)
        return True
    return False
