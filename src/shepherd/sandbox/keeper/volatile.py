"""Inside a keeper: /dev/shm and /run. They are memory, not files of the run, so they go with its image."""

import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from shepherd.sandbox.keeper import stage

SHARED, RUNTIME = _TOPS = "/dev/shm", "/run"
_GONE = ".shepherd-gone-"  # What dumpable.c keeps a name for, while it is mapped.
_TICK_NS = 20_000_000
_Saved = tuple[str, int, int, int, str]  # A path, its mode, its owner and group, and a link's target.


def _walk(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    """Parents first. What is mounted there, as the exchange directory is, is left out."""
    device = os.lstat(directory).st_dev
    for name in sorted(os.listdir(directory)):
        with suppress(FileNotFoundError):
            found = os.lstat(path := f"{directory}/{name}")
            if found.st_dev == device and path != stage.EXCHANGE:
                yield path, found
                if stat.S_ISDIR(found.st_mode):
                    yield from _walk(path)


def listing() -> list[object]:
    return [
        (path, found.st_ctime_ns, found.st_mtime_ns, stat.S_ISREG(found.st_mode) and found.st_atime_ns)
        for path, found in _all()
    ]


def _all() -> list[tuple[str, os.stat_result]]:
    return [entry for top in _TOPS for entry in _walk(top)]


def watch() -> list[object] | None:
    """A listing that any later change will alter, or `None` if one came too lately to be told from the next.

    A write through a mapping gives a file no new time. But to map it moves its time of access, if that is old.
    """
    for path, found in _all():
        if stat.S_ISREG(found.st_mode):
            if time.time_ns() - found.st_mtime_ns < _TICK_NS:
                return None
            os.utime(path, ns=(0, found.st_mtime_ns))
    return listing()


def sweep(mapped: Collection[bytes]) -> bool:
    """Remove what was kept only for mappings that have ended. Tells whether any file is left in /dev/shm."""
    names = os.listdir(SHARED)
    unused = [name for name in names if name.startswith(_GONE) and os.fsencode(name) not in mapped]
    for name in unused:
        with suppress(OSError):
            os.unlink(f"{SHARED}/{name}")
    return len(names) > len(unused)


def _is_same(path: str, name: str, image: int) -> bool:
    with open(path, "rb") as file, open(os.open(name, os.O_RDONLY, dir_fd=image), "rb") as copy:
        while (data := file.read(1 << 18)) == copy.read(1 << 18):
            if not data:
                return True
    return False


def _keep(path: str, name: str, image: int, earlier: int | None) -> None:
    with suppress(OSError):
        if earlier is not None and _is_same(path, name, earlier):
            return os.link(name, name, src_dir_fd=earlier, dst_dir_fd=image)
    with open(path, "rb") as file, open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=image), "wb") as copy:
        shutil.copyfileobj(file, copy)


def save(image: int, earlier: int | None) -> list[_Saved]:
    """Sockets are left out: CRIU binds again those that are in use. A file that is as in the `earlier` image is linked."""
    saved: list[_Saved] = []
    for path, found in (entry for entry in _all() if not stat.S_ISSOCK(entry[1].st_mode)):
        if stat.S_ISREG(found.st_mode):
            _keep(path, f"file-{len(saved)}", image, earlier)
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


def clear(*tops: str) -> None:
    """After a failed restore, so that a restart finds no stale socket or pid file."""
    for path, found in (entry for top in tops for entry in list(_walk(top))):
        if not stat.S_ISDIR(found.st_mode):
            os.unlink(path)
