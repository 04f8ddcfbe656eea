"""Listing, reading and writing many small files at once, through `bulk.c`.

Each function does as much as is plain and goes well. The caller does the rest file by file, and so meets any error
itself. Where the library was not built, that is all of the work.
"""

import os
import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shepherd.store.threads import Threads
from shepherd.trace.tree import Entry

UNKNOWN = -1  # A signature that equals no other.
_A_THREAD = 100  # Directories that are worth one.
_STATUS = struct.Struct("7q")
Status = tuple[int, int, int, int, int, int, int]  # signature, mode, size, mtime, ctime, uid, gid


@cache
def library() -> Any:
    import ctypes
    from ctypes import c_char_p, c_size_t, c_void_p

    try:
        found = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "bulk.so"))
    except OSError:
        return None
    found.survey.restype, found.survey.argtypes = c_void_p, [c_char_p, c_void_p]
    found.release.restype, found.release.argtypes = None, [c_void_p]
    found.read_files.restype, found.read_files.argtypes = c_size_t, [c_char_p, c_size_t, c_char_p, c_char_p, c_void_p]
    found.write_files.restype, found.write_files.argtypes = c_size_t, [c_size_t, c_char_p, c_char_p, c_char_p]
    return found


def signature(status: os.stat_result) -> int:
    """A number that changes when a file does. `bulk.c` gives the same one."""
    times = status.st_ctime_ns * 0xC2B2AE3D27D4EB4F + status.st_mtime_ns * 0x165667B19E3779F9
    return (status.st_ino * 0x9E3779B97F4A7C15 + times + status.st_size * 0x85EBCA77C2B2AE63 + status.st_mode) % (1 << 63)


class Listing(NamedTuple):
    names: list[bytes]
    packed: bytes = b""

    def signatures(self) -> dict[bytes, int]:
        if not self.packed:
            return dict.fromkeys(self.names, UNKNOWN)
        return dict(zip(self.names, memoryview(self.packed).cast("q")[:: _STATUS.size // 8].tolist(), strict=True))

    def unless_older(self, since: int) -> list[bytes]:
        """The names, less those of files that are known not to have changed after `since`."""
        if not self.packed:
            return self.names
        statuses = zip(self.names, _STATUS.iter_unpack(self.packed), strict=True)
        return [name for name, (signature, _, _, _, changed, _, _) in statuses if changed > since or signature == UNKNOWN]

    def statuses(self) -> dict[bytes, Status]:
        """The mode is 0 where the signature is `UNKNOWN`."""
        return dict(zip(self.names, _STATUS.iter_unpack(self.packed), strict=False))


def survey(directory: bytes) -> Listing:
    sizes = array("L", (0, 0))
    if not (c := library()) or not (address := c.survey(directory, sizes.buffer_info()[0])):
        return Listing(os.listdir(directory))
    import ctypes

    try:
        found = ctypes.string_at(address, sizes[0] + sizes[1])
    finally:
        c.release(address)
    return Listing(found[sizes[0] :].split(b"\0")[:-1], found[: sizes[0]])


def survey_all(directories: Sequence[bytes]) -> dict[bytes, Listing]:
    """On several processors. Those that cannot be listed are left out, and so are all if that would be no quicker."""
    found: dict[bytes, Listing] = {}

    def share(some: Sequence[bytes]) -> None:
        for directory in some:
            with suppress(OSError):
                found[directory] = survey(directory)

    count = min(len(directories) // _A_THREAD, os.cpu_count() or 1, 4)
    if count > 1 and library():
        with Threads(count, count) as threads:
            for number in range(count):
                threads.run(partial(share, directories[number::count]))
    return found


def read(directory: bytes, names: Sequence[bytes], sizes: Sequence[int]) -> list[bytes]:
    """The contents of the first of these files, up to one that cannot be read or has another size."""
    out = array("B", b"\0") * (sum(sizes) + 1)
    done = library().read_files(directory, len(names), b"\0".join(names), array("q", sizes).tobytes(), out.buffer_info()[0])
    data = out.tobytes()
    return [data[start:end] for start, end in pairwise(accumulate(sizes[:done], initial=0))]


def write(files: Sequence[tuple[bytes, Entry]], contents: Sequence[bytes]) -> int:
    """Make the first of these files, up to one that fails. Gives their number."""
    if not (c := library()):
        return 0
    attributes = array("q")
    for (_, entry), content in zip(files, contents, strict=True):
        attributes.extend((entry.mode, len(content), entry.mtime, entry.uid, entry.gid))
    paths = b"\0".join([path for path, _ in files])
    return int(c.write_files(len(files), paths, attributes.tobytes(), b"".join(contents)))
