"""Landlock: the calling thread, and all that it starts, gives up every access that is not listed.

Rules follow inodes, so make them after mounting. They only allow: nothing can be denied inside a
listed directory. They do not cover `stat`, `chmod`, `chown`, times or extended attributes.
"""

import errno
import os
import stat
import struct
import sys
from collections.abc import Iterable
from functools import cache

from shepherd.sandbox.kernel import linux

_CREATE, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE, _IOCTL, _UNIX = 1, 2, 4, 8, 1 << 14, 1 << 15, 1 << 16
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL | _UNIX
_CONNECT_TCP, _SEND_UDP = 2, 8
ABSTRACT_SOCKETS, SIGNALS = 1, 2

# The first version that can refuse each. Before 3, files are closed to all but truncation.
# Version 1 also refuses, with EXDEV, every rename and link from one directory to another.
SINCE = {"files": 3, "tcp": 4, "signals": 6, "abstract sockets": 6, "unix sockets": 9, "udp": 10}
_LATER_RIGHTS = (2, 3, 5, 9)  # The versions that added one each to the first 13 rights on files.


@cache
def abi() -> int:
    """The version of Landlock that this kernel offers, or 0."""
    try:
        return linux.syscall(_CREATE, "Landlock", None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def covers() -> list[str]:
    """Which of `SINCE` this kernel enforces."""
    return [what for what, version in SINCE.items() if abi() >= version]


def backs_mounts() -> bool:
    """Whether the overlay backend adds Landlock. Its mounts refuse truncation, so it needs only renames to work."""
    return abi() >= 2


def restrict(
    readable: Iterable[str] | None,
    writable: Iterable[str],
    *,
    listable: Iterable[str] = (),
    ports: Iterable[int] | None = None,
    scopes: int = ABSTRACT_SOCKETS | SIGNALS,
) -> None:
    """Confine the calling thread for good, as far as `covers` says. Raises `OSError` with no Landlock.

    Paths are files or directories. Links among them are followed, and those that are missing are
    passed over. With `readable` as `None`, reading is left alone. Under `listable`, names can be
    listed and no file read. An outsider's Unix socket can be reached only under `writable`. With
    `ports`, TCP connects to those ports alone, at any address, and UDP sends nothing. `scopes` are
    what stops at the edge of this confinement.
    """
    if not (version := abi()):
        raise OSError(errno.ENOSYS, "this kernel lacks Landlock")
    every = (1 << 13 + sum(version >= since for since in _LATER_RIGHTS)) - 1
    every &= ~_READ if readable is None else every
    network = 0 if ports is None else _CONNECT_TCP * (version >= SINCE["tcp"]) | _SEND_UDP * (version >= SINCE["udp"])
    handled = struct.pack("3Q", every, network, scopes if version >= SINCE["signals"] else 0)
    ruleset = linux.syscall(_CREATE, "make a Landlock ruleset", handled, len(handled), 0)
    try:
        for paths, access in ((listable, _READ_DIR), (readable or (), _READ), (writable, every)):
            for path in paths:
                _allow(ruleset, path, access & every)
        for port in ports if ports and network else ():
            linux.syscall(_ADD_RULE, f"allow port {port}", ruleset, 2, struct.pack("2Q", _CONNECT_TCP, port), 0)
        linux.prctl(linux.NO_NEW_PRIVILEGES, 1)
        linux.syscall(_RESTRICT_SELF, "apply Landlock", ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, access: int) -> None:
    try:
        fd = os.open(path, os.O_PATH)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        if access := access if stat.S_ISDIR(os.fstat(fd).st_mode) else access & _ON_FILES:
            linux.syscall(_ADD_RULE, f"allow {path}", ruleset, 1, struct.pack("=Qi", access, fd), 0)
    finally:
        os.close(fd)
