"""The pages that an image has of one process, or of some shared memory, as a stack of levels.

This is CRIU's own incremental form: the folder `parent`, whose `parent` is the next level, and so on. Older levels
are hard links, so any image can be deleted without harm to another. An address is counted in pages.
"""

import mmap
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from typing import NamedTuple

from shepherd.sandbox.keeper.storage import pagemap
from shepherd.sandbox.keeper.storage.pagemap import PAGE, open_in

SHIFT = 48  # A page's place is its level, and below that its offset in the level's file.
_MOST_LINKS = 30_000  # Filesystems have a limit.


class Level(NamedTuple):
    folder: str
    addresses: "array[int]"
    pages: int  # A descriptor.
    identity: tuple[int, int]


def number(owner: str) -> int:
    """An owner is a process's id, or `shmem-` and the id of some shared memory. Its number is above any that CRIU gives."""
    return int(owner) + (1 << 24) if owner.isdigit() else int(owner.removeprefix("shmem-")) % (1 << 30) + (1 << 25)


def files(owner: str) -> tuple[str, str, str]:
    """A level's. The addresses are also in its pagemap, which takes far longer to read."""
    return f"pagemap-{owner}.img", f"pages-{number(owner)}.img", f"addresses-{owner}"


def read(folder: int, owner: str, opened: ExitStack) -> Iterator[Level]:
    """The newest first, down to any that is damaged or gone."""
    _, pages, addresses = files(owner)
    with suppress(OSError, ValueError):
        for depth in count(0 if os.access(addresses, os.F_OK, dir_fd=folder) else 1):
            path = "parent/" * depth
            with open_in(folder, path + addresses, "rb") as index:
                listed = array("Q", index.read())
            found = os.fstat(fd := opened.enter_context(open_in(folder, path + pages, "rb")).fileno())
            if not 0 < found.st_size == PAGE * len(listed) or found.st_nlink > _MOST_LINKS:
                return
            yield Level(path, listed, fd, (found.st_ino, found.st_mtime_ns))


def describe(
    folder: int, path: str, owner: str, magic: bytes, own: Iterable[int], entries: Iterable[tuple[range, int]]
) -> None:
    """Complete a level whose pages are written. They have the addresses `own`."""
    name, _, addresses = (path + file for file in files(owner))
    with open_in(folder, addresses, "xb") as file:
        array("Q", own).tofile(file)
    pagemap.write(folder, name, magic, number(owner), entries)


class Stack:
    """An owner's levels in an earlier image, ready to be compared with. `whole` says that all of them will be read."""

    def __init__(self, folder: int | None, owner: str, opened: ExitStack, *, whole: bool) -> None:
        self.folder, self.levels = folder, [] if folder is None else list(read(folder, owner, opened))
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if whole else 0)
        mapped = [opened.enter_context(mmap.mmap(level.pages, 0, flags, mmap.PROT_READ)) for level in self.levels]
        self.files = [opened.enter_context(memoryview(one)) for one in mapped]
        self.places: dict[int, int] = {}  # For each address, the page of the newest level that has one.
        for depth, level in reversed(list(enumerate(self.levels))):
            self.places.update(zip(level.addresses, count(depth << SHIFT, PAGE)))
