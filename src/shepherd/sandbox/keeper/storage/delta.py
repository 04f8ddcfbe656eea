"""Comparing pages with an earlier image's, and writing those that differ as a new level."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, islice, repeat

from shepherd.sandbox.keeper.storage import levels, pagemap
from shepherd.sandbox.keeper.storage.levels import SHIFT, Stack
from shepherd.sandbox.keeper.storage.pagemap import IN_PARENT, PAGE, PRESENT, Pagemap, open_in
from shepherd.sandbox.kernel import memory

_DEEPEST = 32  # Levels. A restore reads the pagemap of each.
_CHUNK = 64  # Pages that are read at once, and compared while the processor's cache has them.
_SAMPLED = 61  # One in so many pages is compared even with no mark.
_NOWHERE = -1
Reader = Callable[[int, memoryview], None]  # Fills a buffer from an address.


class Delta:
    """One owner's pages, against its stack in the image before. It takes the outdated ones out of the stack's `places`."""

    def __init__(self, owner: str, listed: Pagemap, stack: Stack, read: Reader, tracking: memory.Tracking | None) -> None:
        self._owner, self._listed, self._stack, self._read = owner, listed, stack, read
        self._buffer, self._places = bytearray(_CHUNK * PAGE), stack.places
        if stack.levels and not (tracking and self._compare_marked(tracking)):
            self._compare(listed.spans)
        self._depths = [place >> SHIFT for place in map(self._places.get, chain(*listed.spans), repeat(_NOWHERE))]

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
        self._compare(pagemap.spans(sorted(sample)))
        if len(self._places) < known:
            return False
        self._compare(pagemap.spans(marked))
        return True

    def _compare(self, spans: Iterable[range]) -> None:
        places, files, is_at = self._places, self._stack.files, self._buffer.startswith
        offset, starts = (1 << SHIFT) - 1, range(0, _CHUNK * PAGE, PAGE)
        for chunk, _ in self._chunks(spans):
            for start, place in zip(starts, map(places.get, chunk), strict=False):
                if place is not None and not is_at(files[place >> SHIFT][(at := place & offset) : at + PAGE], start):
                    del places[chunk.start + start // PAGE]

    def _kept(self, waste: float) -> list[int]:
        """The levels to go on using. The others are little used or mostly outdated, and their pages are written again."""
        used = Counter(self._depths)
        new = used.pop(_NOWHERE, 0)
        spare, kept = 8 + new // 4, sorted(used, key=used.__getitem__, reverse=True)
        while kept and (used[kept[-1]] <= spare or len(kept) >= _DEEPEST):
            spare -= used[kept.pop()]
        dead = {depth: len(self._stack.levels[depth].addresses) - used[depth] for depth in kept}
        kept.sort(key=lambda depth: dead[depth] / used[depth])
        while kept and sum(dead[depth] for depth in kept) > waste * len(self._depths):
            kept.pop()
        return sorted(kept)

    def write(self, folder: int, waste: float) -> None:
        """`waste` is how many outdated pages the levels may hold, for each that is in use."""
        name, pages, _ = files = levels.files(self._owner)
        kept = self._kept(waste)
        drawn_on = set(kept)
        own = list(compress(chain(*self._listed.spans), [depth not in drawn_on for depth in self._depths]))
        os.unlink(name, dir_fd=folder)
        if not kept:
            self._write_level(folder, "", own, zip(self._listed.spans, repeat(PRESENT)))
            return
        # The top only lists the pages. A level sends all addresses but its own onward, whatever is mapped in later images.
        listing = zip(self._listed.spans, repeat(IN_PARENT))
        pagemap.write(folder, name, self._listed.magic, levels.number(self._owner), listing)
        open_in(folder, pages, "xb").close()
        paths = ["parent/" * depth for depth in range(1, 1 + bool(own) + len(kept))]
        for path in paths:
            with suppress(FileExistsError):
                os.mkdir(path, 0o700, dir_fd=folder)
        if own:
            self._write_level(folder, paths.pop(0), own, _with_gaps(pagemap.spans(own)))
        for path, depth in zip(paths, kept, strict=True):
            for file in files:
                old = self._stack.levels[depth].folder + file
                os.link(old, path + file, src_dir_fd=self._stack.folder, dst_dir_fd=folder)

    def _write_level(self, folder: int, path: str, own: list[int], entries: Iterable[tuple[range, int]]) -> None:
        with open_in(folder, path + levels.files(self._owner)[1], "xb") as file:
            file.writelines(data for _, data in self._chunks(pagemap.spans(own)))
        levels.describe(folder, path, self._owner, self._listed.magic, own, entries)


def _with_gaps(spans: Iterable[range]) -> Iterator[tuple[range, int]]:
    stop = 0
    for span in spans:
        yield from ((range(stop, span.start), IN_PARENT), (span, PRESENT))
        stop = span.stop
    yield range(stop, (1 << 48) // PAGE), IN_PARENT
