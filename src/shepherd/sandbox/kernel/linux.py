"""The Linux system calls that Python, or some builds of it, lack. Each acts on the calling thread, and raises `OSError`."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

NEWNS, NEWIPC, NEWUSER, NEWPID, NEWNET, FS = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000, 0x200
NEWTIME, REMOUNT = 0x80, 32
READ_ONLY, NOSUID, NODEV, NOEXEC, REC, PRIVATE, SLAVE = 1, 2, 4, 8, 16384, 1 << 18, 1 << 19
DUMPABLE, SUBREAPER, NO_NEW_PRIVILEGES = 4, 36, 38
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE, _AT_NOFOLLOW = -100, 0x1000, 0x8000, 0x100

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix", "/snap", "/sys", "/var/lib/dpkg")

_libc = ctypes.CDLL(None, use_errno=True)


def check(result: int, what: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{what}: {os.strerror(number)}")
    return result


def syscall(number: int, what: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    values = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    return check(_libc.syscall(ctypes.c_long(number), *values), what)


def unshare(flags: int) -> None:
    check(_libc.unshare(flags), "unshare")


def setns(fd: int, kind: int) -> None:
    check(_libc.setns(fd, kind), "setns")


def prctl(option: int, value: int = 0) -> int:
    zero = ctypes.c_ulong(0)
    return check(_libc.prctl(option, ctypes.c_ulong(value), zero, zero, zero), "prctl")


def pidfd_open(pid: int) -> int:
    return syscall(434, "pidfd_open", pid, 0)


def memfd_create(name: str) -> int:
    return check(_libc.memfd_create(name.encode(), 1), "memfd_create")  # Closed on exec.


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())
    check(result, f"mount {kind or source} on {target}")


def clone_mount(path: str, *, recursive: bool = True) -> int:
    """A bind mount of `path` that is not attached anywhere yet."""
    flags = 1 | os.O_CLOEXEC | (_AT_RECURSIVE if recursive else 0)
    return syscall(428, f"bind {path}", _AT_FDCWD, os.fsencode(path), flags)


def attach(fd: int, target: str, *, read_only: bool = False) -> None:
    """Put a cloned mount in place, and close it."""
    try:
        if read_only:
            _set_read_only(fd, b"", _AT_EMPTY_PATH | _AT_RECURSIVE)
        syscall(429, f"mount on {target}", fd, b"", _AT_FDCWD, os.fsencode(target), 4)
    finally:
        os.close(fd)


def bind(source: str, target: str, *, read_only: bool = False) -> None:
    attach(clone_mount(source), target, read_only=read_only)


def _set_read_only(fd: int, path: bytes, flags: int) -> None:
    syscall(442, "make a mount read-only", fd, path, flags, struct.pack("4Q", 1, 0, 0, 0), 32)


def make_read_only(path: str) -> None:
    """One mount, and none of those below it."""
    _set_read_only(_AT_FDCWD, os.fsencode(path), _AT_NOFOLLOW)


def pivot(new_root: str) -> None:
    """Make `new_root` the root of this mount namespace, and let go of all else."""
    os.chdir(new_root)
    check(_libc.pivot_root(b".", b"."), "pivot_root")
    check(_libc.umount2(b".", 2), "unmount the old root")
    os.chdir("/")


def limit_capabilities(keep: frozenset[int] = frozenset()) -> None:
    """Programs that this thread starts get no capability but those in `keep`."""
    for capability in range(64):
        if capability not in keep and _libc.prctl(24, capability, 0, 0, 0) < 0:
            if capability < 32:
                check(-1, "drop capabilities")
            break  # The kernel has no more.


@contextmanager
def capabilities_inherited() -> Iterator[None]:
    """Programs that this thread starts meanwhile keep its capabilities, as those of user 0 always do.

    All but SETGID and SETUID: with those CRIU tries to become user 0, whom this namespace lacks.
    """
    if os.geteuid() == 0:
        yield
        return
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), (ctypes.c_uint32 * 6)()
    check(_libc.capget(header, sets), "capget")  # Effective, permitted and inheritable: low halves, then high ones.
    sets[2], sets[5] = sets[1] & ~0b11000000, sets[4]
    check(_libc.capset(header, sets), "capset")
    try:
        for capability in range(64):
            if (sets[2] | sets[5] << 32) >> capability & 1:
                check(_libc.prctl(47, *map(ctypes.c_ulong, (2, capability, 0, 0))), "raise an ambient capability")
        yield
    finally:
        sets[2] = sets[5] = 0  # That empties the ambient set too.
        check(_libc.capset(header, sets), "capset")


def leave_keyring() -> None:
    """Take a new, empty session keyring, so that the user's Kerberos tickets and the like are not inherited."""
    if number := {"x86_64": 250, "aarch64": 219, "riscv64": 219}.get(os.uname().machine):
        _libc.syscall(ctypes.c_long(number), ctypes.c_long(1), None)  # Where this is refused, keys are too.


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
