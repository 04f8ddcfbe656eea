"""Copies that share their blocks, where the filesystem can: `clonefile` on macOS, reflinks on Linux."""

import ctypes
import fcntl
import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from functools import cache

_FICLONE, _CLONE_NOFOLLOW = 0x40049409, 1


def _file(source: str, target: str) -> None:
    if stat.S_ISFIFO(os.lstat(source).st_mode):
        os.mkfifo(target)
    else:
        with open(source, "rb") as old, open(target, "xb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
    shutil.copystat(source, target)


def directory(source: str, target: str) -> None:
    """Make `target`, which must not exist. Raises `OSError` if the filesystem cannot."""
    if sys.platform != "darwin":
        shutil.copytree(source, target, symlinks=True, copy_function=_file)
    elif ctypes.CDLL(None, use_errno=True).clonefile(os.fsencode(source), os.fsencode(target), _CLONE_NOFOLLOW):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), source)


@cache
def works(where: str) -> bool:
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=where) as scratch, suppress(OSError):
        os.mkdir(f"{scratch}/a")
        with open(f"{scratch}/a/file", "w") as file:
            file.write("x")
        directory(f"{scratch}/a", f"{scratch}/b")
        return True
    return False
