"""Hearing of changes to chosen files and directories, without root.

A mark is on an inode, so it hears of a write through any hard link. inotify could do the same, but its watches come out of
the allowance that the user's editor and development servers live on.
"""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from shepherd.sandbox.kernel import linux

# Before Linux 6.5, a write through an overlay is not reported for the file in its upper directory.
SINCE = (6, 5)
_CLOEXEC, _NONBLOCK, _REPORT_FID = 0x1, 0x2, 0x200
_ADD, _DONT_FOLLOW, _AT_FDCWD, _AT_HANDLE_FID = 0x1, 0x4, -100, 0x200
_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
DELETED, _MOVE_SELF, OVERFLOW, _ON_DIRECTORY = 0x400, 0x800, 0x4000, 0x40000000
_OF_FILE = ctypes.c_uint64(_MODIFY | _ATTRIB | _CLOSE_WRITE | DELETED)
_OF_DIRECTORY = ctypes.c_uint64(_MODIFY | _ATTRIB | _MOVED | _CREATE | _DELETE | DELETED | _MOVE_SELF | _ON_DIRECTORY)
_EVENT = struct.Struct("=IxxxxQ8x")  # Its length and its mask. A header and a filesystem's id follow, and then a handle.
_HANDLE_AT, _HANDLE_BYTES = _EVENT.size + 12, 128

_libc = ctypes.CDLL(None, use_errno=True)


def sees_through_overlays() -> bool:
    return linux.version() >= SINCE


class Listener:
    """Marks on one filesystem. An inode is known by its handle. Raises `OSError` where the kernel has no more to give."""

    def __init__(self) -> None:
        self._fd = linux.check(_libc.fanotify_init(_CLOEXEC | _NONBLOCK | _REPORT_FID, os.O_RDONLY), "fanotify")
        self._handle, self._mount = ctypes.create_string_buffer(8 + _HANDLE_BYTES), ctypes.byref(ctypes.c_int())

    def mark(self, path: bytes, *, directory: bool) -> bytes:
        """Listen to the inode at `path`, and give its handle. A directory tells of its names, and not of its files."""
        mask = _OF_DIRECTORY if directory else _OF_FILE
        linux.check(_libc.fanotify_mark(self._fd, _ADD | _DONT_FOLLOW, mask, _AT_FDCWD, path), "mark a file")
        struct.pack_into("I", self._handle, 0, _HANDLE_BYTES)
        linux.check(_libc.name_to_handle_at(_AT_FDCWD, path, self._handle, self._mount, _AT_HANDLE_FID), "name a file")
        return _handle(self._handle.raw, 0)

    def events(self) -> Iterator[tuple[int, bytes]]:
        """The mask and the handle of each since the last call. After an `OVERFLOW`, which has no handle, some were lost."""
        with suppress(BlockingIOError):
            while data := os.read(self._fd, 1 << 16):
                at = 0
                while at < len(data):
                    length, mask = _EVENT.unpack_from(data, at)
                    yield mask, _handle(data, at + _HANDLE_AT) if length > _HANDLE_AT else b""
                    at += length

    def close(self) -> None:
        os.close(self._fd)


def _handle(data: bytes, at: int) -> bytes:
    """The type and the bytes of a `struct file_handle`."""
    return data[at + 4 : at + 8 + struct.unpack_from("I", data, at)[0]]
