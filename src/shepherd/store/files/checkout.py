"""From a tree to a directory of Shepherd's own, writing only what differs."""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from shepherd.store.files import native
from shepherd.store.files.scan import OPAQUE_XATTR
from shepherd.store.objects import INLINE, Objects
from shepherd.store.threads import Threads
from shepherd.trace import tree
from shepherd.trace.objects import Source
from shepherd.trace.tree import EMPTY, Entry

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
_HOLE, _SMALLEST_HOLE = bytes(64 << 10), 4096
_AT_ONCE, _FEW, _BYTES_AT_ONCE = 250, 4, 2 << 20  # Of small files.


def set_attributes(target: bytes | str | int, entry: Entry) -> None:
    """Give a path, or an open file, the owner, mode and time of an entry."""
    follow = entry.kind != tree.LINK
    if os.geteuid() == 0 and (entry.uid or entry.gid or not isinstance(target, int)):
        os.chown(target, entry.uid, entry.gid, follow_symlinks=follow)
    if follow:
        os.chmod(target, entry.mode)
    os.utime(target, ns=(entry.mtime, entry.mtime), follow_symlinks=follow)


def _fill(fd: int, pieces: Iterable[bytes]) -> None:
    """Write an empty file's content. Long runs of zeros become holes."""
    ends_in_hole = False
    for piece in pieces:
        for at in range(0, len(piece), len(_HOLE)):
            block = piece[at : at + len(_HOLE)]
            ends_in_hole = len(block) >= _SMALLEST_HOLE and _HOLE.startswith(block)
            if ends_in_hole:
                os.lseek(fd, len(block), os.SEEK_CUR)
                continue
            while block:
                block = block[os.write(fd, block) :]
    if ends_in_hole:
        os.ftruncate(fd, os.lseek(fd, 0, os.SEEK_CUR))


def create(source: Source, path: bytes, entry: Entry, flags: int = os.O_EXCL) -> None:
    """Make anything but a directory."""
    if entry.kind == tree.FILE:
        fd = os.open(path, _CREATE | flags, 0o600)
        try:
            _fill(fd, source.stream(entry.id))
            set_attributes(fd, entry)
        finally:
            os.close(fd)
    elif entry.kind == tree.WHITEOUT:
        os.mknod(path, stat.S_IFCHR, 0)
    else:
        if entry.kind == tree.LINK:
            os.symlink(source.get(entry.id), path)
        else:
            os.mkfifo(path)
        set_attributes(path, entry)


def move(source: Source, path: bytes, old: Entry | None, new: Entry | None) -> None:
    """Turn `path`, which is exactly `old`, into `new`. Nothing else may be writing there.

    A file that stays a file keeps its inode, so that a task's open descriptor follows it.
    """
    if old and new and old.kind == new.kind == tree.FILE and os.lstat(path).st_nlink == 1:
        if old.id != new.id:
            os.chmod(path, 0o600)
            create(source, path, new, os.O_TRUNC)
        set_attributes(path, new)
        return
    stays = bool(old and new and old.is_dir and new.is_dir)
    if not stays:
        remove(path)  # Even where the tree has nothing, there may be a socket.
    if new and new.is_dir:
        if not stays:
            os.mkdir(path, 0o700)
        elif old and old.mode & 0o700 != 0o700:
            os.chmod(path, 0o700)
        for name, before, after in tree.compare(source, tree.inside(old), new.id):
            if stays or not after or after.is_dir:
                move(source, path + b"/" + name, before, after)
            else:
                create(source, path + b"/" + name, after)
        set_attributes(path, new)
    elif new:
        create(source, path, new)


def write_layer(
    source: Source,
    path: bytes,
    old: str,
    new: str,
    donors: Sequence[bytes] = (),
    progress: Callable[[int], None] | None = None,
) -> int:
    """Fill the empty directory `path` with the overlay layer that turns `old` into `new`.

    `donors` are layers, top first, that together give `new`: files are linked from them, not
    written again. Gives the number of entries made.
    """
    count = min(4, os.cpu_count() or 1)
    with Threads(count, 2 * count) as threads:
        writer = _LayerWriter(source, threads, progress)
        writer.directory(path, old, new, donors)
        writer.take_files()()
    for directory, entry in writer.directories:
        set_attributes(directory, entry)
    return writer.count


class _LayerWriter:
    """Walks the trees and reads the store, while threads make the small files."""

    def __init__(self, source: Source, threads: Threads, progress: Callable[[int], None] | None) -> None:
        self._source, self._threads, self._progress = source, threads, progress
        self._files: list[tuple[bytes, Entry]] = []
        self._bytes = 0
        self.directories: list[tuple[bytes, Entry]] = []  # Each after those inside it.
        self.count = 0

    def directory(self, path: bytes, old: str, new: str, donors: Sequence[bytes]) -> None:
        source = self._source
        for name, before, after in tree.compare(source, old, new):
            target = path + b"/" + name
            self.count += 1
            if after is None:
                create(source, target, Entry(tree.WHITEOUT, 0))
            elif after.kind == tree.FILE:
                if not (donors and _link(donors, name, target, after)):
                    self._file(target, after)
            elif after.is_dir:
                os.mkdir(target, 0o700)
                hides = after.kind == tree.OPAQUE and not (before and before.kind == tree.OPAQUE)
                if hides:
                    os.setxattr(target, OPAQUE_XATTR, b"y")
                below = [inner for donor in donors if _is_real_dir(inner := donor + b"/" + name)]
                self.directory(target, EMPTY if hides else tree.inside(before), after.id, below)
                self.directories.append((target, after))
            else:
                create(source, target, after)
                if after.kind == tree.WHITEOUT:
                    # Or overlayfs lists the whiteout as a file, where this directory lies over no other.
                    with suppress(OSError):
                        os.setxattr(path, "user.overlay.origin", b"")
        if self._progress:
            self._progress(len(tree.entries(source, new)))

    def _file(self, path: bytes, entry: Entry) -> None:
        if entry.size > INLINE or not native.library():
            create(self._source, path, entry)
            return
        self._files.append((path, entry))
        self._bytes += entry.size
        if len(self._files) == _AT_ONCE or self._bytes > _BYTES_AT_ONCE:
            self._threads.run(self.take_files())

    def take_files(self) -> Callable[[], None]:
        """Read the small files that are waiting, and give the job of making them."""
        files, self._files, self._bytes = self._files, [], 0
        if len(files) <= _FEW or not isinstance(self._source, Objects):
            return partial(self._make, files, None)
        return partial(self._make, files, self._source.get_many([entry.id for _, entry in files]))

    def _make(self, files: list[tuple[bytes, Entry]], contents: list[bytes] | None) -> None:
        for path, entry in files[native.write(files, contents) if contents else 0 :]:
            create(self._source, path, entry)


def _is_real_dir(path: bytes) -> bool:
    with suppress(OSError):
        return stat.S_ISDIR(os.lstat(path).st_mode)
    return False


def _link(donors: Sequence[bytes], name: bytes, target: bytes, entry: Entry) -> bool:
    for donor in donors:
        try:
            found = os.lstat(origin := donor + b"/" + name)
            if (found.st_mode, found.st_size, found.st_mtime_ns) != (stat.S_IFREG | entry.mode, entry.size, entry.mtime):
                return False
            os.link(origin, target)
        except FileNotFoundError:
            continue
        except OSError:
            return False
        return True
    return False


def remove(path: bytes | str | os.PathLike[str]) -> None:
    """Remove whatever is at `path`, whatever its modes and its depth. No link is followed, and no mount crossed."""
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(top := os.fsencode(path)).st_mode):
            os.unlink(top)
            return
        device, todo = os.lstat(os.path.dirname(top)).st_dev, [(top, False)]
        while todo:
            directory, emptied = todo.pop()
            with suppress(FileNotFoundError):
                if emptied:
                    os.rmdir(directory)
                    continue
                if (found := os.lstat(directory)).st_dev != device:
                    raise OSError(f"{os.fsdecode(directory)} is a mount point")
                if found.st_mode & 0o700 != 0o700:
                    os.chmod(directory, 0o700)
                if len(directory) > len(top) + 400:  # Brought up, before its paths grow too long for the kernel.
                    os.rename(directory, directory := top + b"/" + os.urandom(8).hex().encode())
                todo.append((directory, True))
                with os.scandir(directory) as listing:
                    items = list(listing)
                for item in items:
                    if item.is_dir(follow_symlinks=False):
                        todo.append((item.path, False))
                    else:
                        with suppress(FileNotFoundError):
                            os.unlink(item.path)
