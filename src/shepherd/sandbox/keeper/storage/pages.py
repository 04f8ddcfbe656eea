"""Inside a keeper: store of a frozen process's memory only the pages that differ from the image before.

CRIU can do that only where the kernel tracks written pages, and its images then need all earlier ones. So CRIU lists
the pages and writes them to /dev/null, and they are read and compared here.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import chain, count, repeat
from typing import NamedTuple

from shepherd.sandbox.keeper.storage import levels, pagemap
from shepherd.sandbox.keeper.storage.delta import Delta, Reader
from shepherd.sandbox.keeper.storage.levels import Level, Stack
from shepherd.sandbox.keeper.storage.pagemap import PAGE, PRESENT, Pagemap, open_in
from shepherd.sandbox.kernel import memory, procfs

_LARGE = 4096  # Pages. In a smaller process, to compare them all costs about as much as the faults that tracking causes.
_AHEAD = 4  # Large processes whose stacks are opened while CRIU runs. Each level takes two descriptors.
_BESIDES = 1 << 20  # Bytes, roughly, of an image's other files.


class Unreadable(Exception):
    """CRIU was told to discard pages that cannot be had otherwise."""


class Plan(NamedTuple):
    """For one dump. `earlier` is its folder in the image before, and `discarded` numbers the files that CRIU need not write.

    It should take at most `room` bytes, with all that it shares.
    """

    earlier: int | None
    discarded: list[int]
    room: float


class Packer:
    def __init__(self) -> None:
        self._tracked: dict[str, tuple[object, memory.Tracking]] = {}  # Each process's, with its `_mark` as that began.
        self._large: list[str] = []

    def pack(self, folder: int, plan: Plan, dump: Callable[[Callable[[], None]], None]) -> list[int]:
        """`dump` runs CRIU, and is given work to do meanwhile. Gives the numbers that the next plan may discard."""
        for number in plan.discarded:
            os.symlink(os.devnull, f"pages-{number}.img", dir_fd=folder)
        with ExitStack() as ahead:
            stacks: dict[str, Stack] = {}

            def prepare() -> None:
                with suppress(OSError):
                    stacks.update((owner, self._stack(plan, owner, ahead)) for owner in self._large)

            dump(prepare)
            maps = _maps(folder, plan.discarded)
            size = PAGE * sum(len(span) for listed in maps.values() for span in listed.spans)
            waste = max(0.0, min(1.0, plan.room / (1.05 * size + _BESIDES) - 1))
            for owner, listed in maps.items():
                with ExitStack() as opened:
                    stack = stacks.get(owner) or self._stack(plan, owner, opened)
                    self._pack(folder, owner, listed, stack, is_written=listed.number not in plan.discarded, waste=waste)
        return [listed.number for owner, listed in maps.items() if owner.isdigit()]

    def _stack(self, plan: Plan, owner: str, opened: ExitStack) -> Stack:
        return Stack(plan.earlier, owner, opened, whole=owner not in self._tracked)

    def _pack(self, folder: int, owner: str, listed: Pagemap, stack: Stack, *, is_written: bool, waste: float) -> None:
        mark, tracking = self._tracked.pop(owner, (None, None))
        is_large = owner.isdigit() and sum(map(len, listed.spans)) >= _LARGE
        can_track = is_large and memory.can_track(int(owner))
        if is_large and owner not in self._large:
            self._large = [*self._large, owner][-_AHEAD:]
        with ExitStack() as opened:
            if is_written and not stack.levels:
                _adopt(folder, owner, listed)
            else:
                read = _from_file(folder, listed, opened) if is_written else _from_process(int(owner))
                is_tracked = can_track and mark == _mark(owner, stack.levels)
                Delta(owner, listed, stack, read, tracking if is_tracked else None).write(folder, waste)
            if can_track:
                with suppress(OSError):
                    written = list(levels.read(folder, owner, opened))
                    self._tracked[owner] = _mark(owner, written), memory.Tracking(int(owner))


def _maps(folder: int, discarded: list[int]) -> dict[str, Pagemap]:
    """By owner. There are none if any is of a kind that is not known here: the dump then stays as CRIU wrote it."""
    try:
        names = [name for name in os.listdir(folder) if name.startswith("pagemap-")]
        maps = {name.removeprefix("pagemap-").removesuffix(".img"): pagemap.read(folder, name) for name in names}
    except (ValueError, LookupError):
        if discarded:
            raise Unreadable from None
        return {}
    if any(listed.number in discarded and not owner.isdigit() for owner, listed in maps.items()):
        raise Unreadable
    for number in discarded:
        os.unlink(f"pages-{number}.img", dir_fd=folder)
    return maps


def _mark(pid: str, stack: list[Level]) -> object:
    started = procfs.read(f"{pid}/stat").rpartition(b") ")[2].split()[19:20]
    return started, [level.identity for level in stack]


def _from_process(pid: int) -> Reader:
    def read(address: int, buffer: memoryview) -> None:
        try:
            memory.read(pid, address * PAGE, buffer)
        except OSError as error:
            raise Unreadable from error

    return read


def _from_file(folder: int, listed: Pagemap, opened: ExitStack) -> Reader:
    file = opened.enter_context(open_in(folder, name := f"pages-{listed.number}.img", "rb"))
    os.unlink(name, dir_fd=folder)
    offsets = dict(zip(chain(*listed.spans), count(0, PAGE)))

    def read(address: int, buffer: memoryview) -> None:
        os.preadv(file.fileno(), [buffer], offsets[address])

    return read


def _adopt(folder: int, owner: str, listed: Pagemap) -> None:
    """What CRIU wrote becomes a first level."""
    name, pages, _ = levels.files(owner)
    os.rename(f"pages-{listed.number}.img", pages, src_dir_fd=folder, dst_dir_fd=folder)
    os.unlink(name, dir_fd=folder)
    levels.describe(folder, "", owner, listed.magic, chain(*listed.spans), zip(listed.spans, repeat(PRESENT)))
