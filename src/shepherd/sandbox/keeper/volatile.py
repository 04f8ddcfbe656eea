"""Inside a keeper: /dev/shm and /run. They are memory, not files of the run, so they go with its image."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

from shepherd.sandbox.keeper import mounts

_TOPS = ("/dev/shm", "/run")
_Saved = tuple[str, int, int, int, str]  # A path, its mode, its owner and group, and a link's target.


def _walk(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    """Parents first. What is mounted there, as the exchange directory is, is left out."""
    device = os.lstat(directory).st_dev
    for name in sorted(os.listdir(directory)):
        with suppress(FileNotFoundError):
            found = os.lstat(path := f"{directory}/{name}")
            if found.st_dev == device and path != mounts.EXCHANGE:
                yield path, found
                if stat.S_ISDIR(found.st_mode):
                    yield from _walk(path)


def listing() -> list[tuple[str, int]]:
    return [(path, found.st_ctime_ns) for top in _TOPS for path, found in _walk(top)]


def save(image: int) -> list[_Saved]:
    """Sockets are left out: CRIU binds again those that are in use."""
    saved: list[_Saved] = []
    for path, found in (entry for top in _TOPS for entry in _walk(top) if not stat.S_ISSOCK(entry[1].st_mode)):
        if stat.S_ISREG(found.st_mode):
            with (
                open(path, "rb") as file,
                open(os.open(f"file-{len(saved)}", os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=image), "wb") as copy,
            ):
                shutil.copyfileobj(file, copy)
        target = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ""
        saved.append((path, found.st_mode, found.st_uid, found.st_gid, target))
    return saved


def load(image: int, saved: list[_Saved]) -> None:
    for number, (path, mode, owner, group, target) in enumerate(saved):
        if stat.S_ISDIR(mode):
            os.makedirs(path, exist_ok=True)
        elif os.path.lexists(path):
            continue
        elif target:
            os.symlink(target, path)
        elif stat.S_ISFIFO(mode):
            os.mkfifo(path)
        else:
            with open(os.open(f"file-{number}", os.O_RDONLY, dir_fd=image), "rb") as file, open(path, "xb") as copy:
                shutil.copyfileobj(file, copy)
        os.lchown(path, owner, group)
        if not target:
            os.chmod(path, stat.S_IMODE(mode))


def clear() -> None:
    """After a failed restore, so that a restart finds no stale socket or pid file."""
    for path, found in (entry for top in _TOPS for entry in list(_walk(top))):
        if not stat.S_ISDIR(found.st_mode):
            os.unlink(path)
