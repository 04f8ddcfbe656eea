"""Reading the memory of a stopped process, and asking the kernel which of its pages were written."""

import ctypes
import errno
import mmap
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress

from shepherd.sandbox.kernel import procfs

_libc = ctypes.CDLL(None)
_Vector = ctypes.c_size_t * 2
_SOFT_DIRTY, _EXCLUSIVE, _OF_FILE, _PRESENT = 1 << 55, 1 << 56, 1 << 61, 1 << 63  # In /proc/PID/pagemap.
_BITS, _UNWRITTEN = _SOFT_DIRTY | _EXCLUSIVE | _OF_FILE | _PRESENT, _EXCLUSIVE | _PRESENT


def read(pid: int, address: int, buffer: memoryview) -> None:
    local = _Vector(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if _libc.process_vm_readv(pid, local, one, _Vector(address, len(buffer)), one, flags) != len(buffer):
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:  # Slower, but it reads what the process itself may not.
            if os.preadv(file.fileno(), [buffer], address) != len(buffer):
                raise OSError(errno.EIO, "a part of its memory cannot be read")


@cache
def _has_soft_dirty() -> bool:
    return b" sd " in procfs.read("self/smaps")


def can_track(pid: int) -> bool:
    """Pages of hugetlbfs get no marks. Some garbage collectors use the marks themselves, and reset them."""
    if not _has_soft_dirty() or re.search(rb"\nHugetlbPages:\s*[1-9]", procfs.read(f"{pid}/status")):
        return False
    return not any(link.endswith("/clear_refs") for _, link, _ in procfs.descriptors(pid))


def _regions(pid: int) -> set[tuple[int, int]]:
    found = re.findall(rb"^(\w+)-(\w+) ", procfs.read(f"{pid}/maps"), re.MULTILINE)
    return {(int(start, 16) // mmap.PAGESIZE, int(stop, 16) // mmap.PAGESIZE) for start, stop in found}


class Tracking:
    """Which pages of a process change from now on. Here an address is counted in pages."""

    def __init__(self, pid: int) -> None:
        self._pid, self._regions = pid, _regions(pid)
        with open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file:
            file.write(b"4")

    def written(self, spans: Iterable[range]) -> Iterator[int]:
        """Those that may have. Two kinds get no mark.

        A page that was dropped and read again is the kernel's shared page of zeros. And `mremap` moves whole tables of
        pages as they are, which shows only in a region with new bounds.
        """
        new = sorted(_regions(self._pid) - self._regions)
        with open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as file:
            for span in spans:
                entries = memoryview(os.pread(file.fileno(), 8 * len(span), 8 * span.start)).cast("Q")
                below = bisect_left(new, (span.stop, 0))
                if len(entries) != len(span) or (below and new[below - 1][1] > span.start):
                    yield from span
                else:
                    yield from compress(span, [entry & _BITS != _UNWRITTEN for entry in entries])
