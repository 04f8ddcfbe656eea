"""Inside a keeper: store of a frozen process's memory only the pages that differ from the image before.

CRIU can do that only where the kernel tracks written pages, and its images then need all earlier ones. So CRIU lists
the pages and writes them to /dev/null, and they are read and compared here. Those that changed make a new level, in
CRIU's own incremental form: the folder `parent`, whose `parent` is the next level, and so on. Older levels are hard
links, so any image can be deleted without harm to another.
"""

import mmap
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, compress, count, islice, repeat
from typing import NamedTuple

from shepherd.sandbox.keeper.storage import pagemap
from shepherd.sandbox.keeper.storage.pagemap import IN_PARENT, PAGE, PRESENT, Pagemap, open_in
from shepherd.sandbox.kernel import memory, procfs

_DEEPEST = 32  # Levels. A restore reads the pagemap of each.
_CHUNK = 64  # Pages that are read at once, and compared while the processor's cache has them.
_TRACKED = 4096  # Pages. In a smaller process, to compare them all costs about as much as the faults that tracking causes.
_SAMPLED = 61  # One in so many pages is compared even with no mark.
_SHIFT = 48  # A page's place is its level, and below that its offset in the level's file.
_NOWHERE = -1
_MOST_LINKS = 30_000  # Filesystems have a limit.
_BESIDES = 1 << 20  # Bytes, roughly, of an image's other files.
_Reader = Callable[[int, memoryview], None]  # Fills a buffer from an address.


class Unreadable(Exception):
    """CRIU was told to discard pages that cannot be had otherwise."""


class _Level(NamedTuple):
    folder: str
    addresses: "array[int]"
    pages: int  # A descriptor.
    identity: tuple[int, int]


def _number(owner: str) -> int:
    """An owner is a process's id, or `shmem-` and the id of some shared memory. Its number is above any that CRIU gives."""
    return int(owner) + (1 << 24) if owner.isdigit() else int(owner.removeprefix("shmem-")) % (1 << 30) + (1 << 25)


def _files(owner: str) -> tuple[str, str, str]:
    """A level's. The addresses are also in its pagemap, which takes far longer to read."""
    return f"pagemap-{owner}.img", f"pages-{_number(owner)}.img", f"addresses-{owner}"


def discard(folder: int, numbers: Iterable[int]) -> None:
    """Before a dump: these of CRIU's files of pages are not to be written."""
    for number in numbers:
        os.symlink(os.devnull, f"pages-{number}.img", dir_fd=folder)


class Packer:
    def __init__(self) -> None:
        self._tracked: dict[str, tuple[object, memory.Tracking]] = {}  # Each process's, with its `_mark` as that began.

    def pack(self, folder: int, earlier: int | None, discarded: list[int], room: float) -> list[int]:
        """Rewrite a new dump, to take at most `room` bytes if it can. Gives the numbers that the next one may discard."""
        try:
            names = [name for name in os.listdir(folder) if name.startswith("pagemap-")]
            maps = {name.removeprefix("pagemap-").removesuffix(".img"): pagemap.read(folder, name) for name in names}
        except (ValueError, LookupError):
            if discarded:
                raise Unreadable from None
            return []
        if any(listed.number in discarded and not owner.isdigit() for owner, listed in maps.items()):
            raise Unreadable
        for number in discarded:
            os.unlink(f"pages-{number}.img", dir_fd=folder)
        size = PAGE * sum(len(span) for listed in maps.values() for span in listed.spans)
        waste = max(0.0, min(1.0, room / (1.05 * size + _BESIDES) - 1))
        for owner, listed in maps.items():
            self._pack(folder, earlier, owner, listed, is_written=listed.number not in discarded, waste=waste)
        return [listed.number for owner, listed in maps.items() if owner.isdigit()]

    def _pack(self, folder: int, earlier: int | None, owner: str, listed: Pagemap, is_written: bool, waste: float) -> None:
        mark, tracking = self._tracked.pop(owner, (None, None))
        can_track = owner.isdigit() and sum(map(len, listed.spans)) >= _TRACKED and memory.can_track(int(owner))
        with ExitStack() as opened:
            levels = [] if earlier is None else list(_levels(earlier, owner, opened))
            if is_written and not levels:
                _adopt(folder, owner, listed)
            else:
                read = _from_file(folder, listed, opened) if is_written else _from_process(int(owner))
                is_tracked = can_track and mark == _mark(owner, levels)
                _Delta(owner, listed, levels, read, tracking if is_tracked else None).write(folder, earlier, waste)
            if can_track:
                with suppress(OSError):
                    self._tracked[owner] = _mark(owner, list(_levels(folder, owner, opened))), memory.Tracking(int(owner))


def _mark(pid: str, levels: list[_Level]) -> object:
    started = procfs.read(f"{pid}/stat").rpartition(b") ")[2].split()[19:20]
    return started, [level.identity for level in levels]


def _levels(folder: int, owner: str, opened: ExitStack) -> Iterator[_Level]:
    """The newest first, down to any that is damaged or gone."""
    _, pages, addresses = _files(owner)
    with suppress(OSError, ValueError):
        for depth in count(0 if os.access(addresses, os.F_OK, dir_fd=folder) else 1):
            path = "parent/" * depth
            with open_in(folder, path + addresses, "rb") as index:
                listed = array("Q", index.read())
            found = os.fstat(fd := opened.enter_context(open_in(folder, path + pages, "rb")).fileno())
            if not 0 < found.st_size == PAGE * len(listed) or found.st_nlink > _MOST_LINKS:
                return
            yield _Level(path, listed, fd, (found.st_ino, found.st_mtime_ns))


def _from_process(pid: int) -> _Reader:
    def read(address: int, buffer: memoryview) -> None:
        try:
            memory.read(pid, address * PAGE, buffer)
        except OSError as error:
            raise Unreadable from error

    return read


def _from_file(folder: int, listed: Pagemap, opened: ExitStack) -> _Reader:
    file = opened.enter_context(open_in(folder, name := f"pages-{listed.number}.img", "rb"))
    os.unlink(name, dir_fd=folder)
    offsets = dict(zip(chain(*listed.spans), count(0, PAGE)))

    def read(address: int, buffer: memoryview) -> None:
        os.preadv(file.fileno(), [buffer], offsets[address])

    return read


def _adopt(folder: int, owner: str, listed: Pagemap) -> None:
    """What CRIU wrote becomes a first level."""
    name, pages, addresses = _files(owner)
    os.rename(f"pages-{listed.number}.img", pages, src_dir_fd=folder, dst_dir_fd=folder)
    os.unlink(name, dir_fd=folder)
    pagemap.write(folder, name, listed.magic, _number(owner), zip(listed.spans, repeat(PRESENT)))
    with open_in(folder, addresses, "xb") as file:
        array("Q", chain(*listed.spans)).tofile(file)


class _Delta:
    """One owner's pages, against the levels of the image before."""

    def __init__(
        self, owner: str, listed: Pagemap, levels: list[_Level], read: _Reader, tracking: memory.Tracking | None
    ) -> None:
        self._owner, self._listed, self._levels, self._read = owner, listed, levels, read
        self._buffer = bytearray(_CHUNK * PAGE)
        self._places: dict[int, int] = {}  # For each address, the newest level's page, unless that is outdated.
        for depth, level in reversed(list(enumerate(levels))):
            self._places.update(zip(level.addresses, count(depth << _SHIFT, PAGE)))
        if levels and not (tracking and self._compare_marked(tracking)):
            self._compare(listed.spans, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._depths = [place >> _SHIFT for place in map(self._places.get, chain(*listed.spans), repeat(_NOWHERE))]

    def _chunks(self, spans: Iterable[range]) -> Iterator[tuple[range, memoryview]]:
        view = memoryview(self._buffer)
        for span in spans:
            for chunk in pagemap.split(span, _CHUNK):
                self._read(chunk.start, filled := view[: PAGE * len(chunk)])
                yield chunk, filled

    def _compare_marked(self, tracking: memory.Tracking) -> bool:
        """Tells whether the marks hold. A sample of the other pages shows if any were moved, or the marks reset."""
        marked = list(tracking.written(self._listed.spans))
        sample, known = set(islice(chain(*self._listed.spans), 0, None, _SAMPLED)).difference(marked), len(self._places)
        self._compare(pagemap.spans(sorted(sample)), mmap.MAP_SHARED)
        if len(self._places) < known:
            return False
        self._compare(pagemap.spans(marked), mmap.MAP_SHARED)
        return True

    def _compare(self, spans: Iterable[range], flags: int) -> None:
        places, is_at = self._places, self._buffer.startswith
        offset, starts = (1 << _SHIFT) - 1, range(0, _CHUNK * PAGE, PAGE)
        with ExitStack() as opened:
            mapped = [opened.enter_context(mmap.mmap(level.pages, 0, flags, mmap.PROT_READ)) for level in self._levels]
            files = [opened.enter_context(memoryview(one)) for one in mapped]
            for chunk, _ in self._chunks(spans):
                for start, place in zip(starts, map(places.get, chunk), strict=False):
                    if place is not None and not is_at(files[place >> _SHIFT][(at := place & offset) : at + PAGE], start):
                        del places[chunk.start + start // PAGE]

    def _kept(self, waste: float) -> list[int]:
        """The levels to go on using. The others are little used or mostly outdated, and their pages are written again."""
        used = Counter(self._depths)
        new = used.pop(_NOWHERE, 0)
        spare, kept = 8 + new // 4, sorted(used, key=used.__getitem__, reverse=True)
        while kept and (used[kept[-1]] <= spare or len(kept) >= _DEEPEST):
            spare -= used[kept.pop()]
        dead = {depth: len(self._levels[depth].addresses) - used[depth] for depth in kept}
        kept.sort(key=lambda depth: dead[depth] / used[depth])
        while kept and sum(dead[depth] for depth in kept) > waste * len(self._depths):
            kept.pop()
        return sorted(kept)

    def write(self, folder: int, earlier: int | None, waste: float) -> None:
        """`waste` is how many outdated pages the levels may hold, for each that is in use."""
        name, pages, _ = files = _files(self._owner)
        kept = self._kept(waste)
        drawn_on = set(kept)
        own = list(compress(chain(*self._listed.spans), [depth not in drawn_on for depth in self._depths]))
        os.unlink(name, dir_fd=folder)
        if not kept:
            self._write_level(folder, "", own, zip(self._listed.spans, repeat(PRESENT)))
            return
        # The top only lists the pages. A level sends all addresses but its own onward, whatever is mapped in later images.
        pagemap.write(folder, name, self._listed.magic, _number(self._owner), zip(self._listed.spans, repeat(IN_PARENT)))
        open_in(folder, pages, "xb").close()
        paths = ["parent/" * depth for depth in range(1, 1 + bool(own) + len(kept))]
        for path in paths:
            with suppress(FileExistsError):
                os.mkdir(path, 0o700, dir_fd=folder)
        if own:
            self._write_level(folder, paths.pop(0), own, _with_gaps(pagemap.spans(own)))
        for path, depth in zip(paths, kept, strict=True):
            for file in files:
                os.link(self._levels[depth].folder + file, path + file, src_dir_fd=earlier, dst_dir_fd=folder)

    def _write_level(self, folder: int, path: str, own: list[int], entries: Iterable[tuple[range, int]]) -> None:
        name, pages, addresses = (path + file for file in _files(self._owner))
        with open_in(folder, pages, "xb") as file:
            file.writelines(data for _, data in self._chunks(pagemap.spans(own)))
        with open_in(folder, addresses, "xb") as file:
            array("Q", own).tofile(file)
        pagemap.write(folder, name, self._listed.magic, _number(self._owner), entries)


def _with_gaps(spans: Iterable[range]) -> Iterator[tuple[range, int]]:
    stop = 0
    for span in spans:
        yield from ((range(stop, span.start), IN_PARENT), (span, PRESENT))
        stop = span.stop
    yield range(stop, (1 << 48) // PAGE), IN_PARENT
