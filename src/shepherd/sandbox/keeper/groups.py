"""Inside a keeper: which frozen processes must be dumped together, and which cannot be dumped at all."""

import os
import re
import socket
import stat
import struct
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from shepherd.sandbox.kernel import procfs

_T = TypeVar("_T")
Part = frozenset[int]  # Processes that share memory, a pipe, a terminal, a Unix socket or a parent.
_SOCK_DIAG, _BY_FAMILY, _DUMP, _SHOW_PEERS, _PEER, _WAITING = 4, 20, 0x301, 4 | 8, 2, 3  # linux/unix_diag.h
_DELETED = re.compile(rb" (/(?!dev/zero|memfd:|anon_hugepage|\[aio\]).*) \(deleted\)$", re.MULTILINE)


def _connected(items: Iterable[_T], marks: Callable[[_T], Iterable[Hashable]]) -> list[list[_T]]:
    """The classes of items that have a mark in common, directly or through others."""
    classes: list[tuple[set[Hashable], list[_T]]] = []
    for item in items:
        own, members = set(marks(item)), [item]
        for other in [other for other in classes if not own.isdisjoint(other[0])]:
            classes.remove(other)
            own, members = own | other[0], other[1] + members
        classes.append((own, members))
    return [members for _, members in classes]


def _unix_peers() -> dict[str, list[str]]:
    """For each Unix socket, the one that it is connected to, or those that wait to be accepted."""
    peers: dict[str, list[str]] = {}
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHH8xB3xiII8x", 40, _BY_FAMILY, _DUMP, socket.AF_UNIX, -1, 0, _SHOW_PEERS))
        data = b""
        while data := data or kernel.recv(1 << 16):
            size, kind = struct.unpack_from("=IH", data)
            if kind != _BY_FAMILY:
                break
            found = peers[f"socket:[{struct.unpack_from('=I', data, 20)[0]}]"] = []
            attributes, data = data[32:size], data[size + 3 & ~3 :]
            while attributes:
                size, kind = struct.unpack_from("=HH", attributes)
                if kind in (_PEER, _WAITING):
                    found += [f"socket:[{inode}]" for (inode,) in struct.iter_unpack("=I", attributes[4:size]) if inode]
                attributes = attributes[size + 3 & ~3 :]
    return peers


def _held(pid: int, peers: dict[str, list[str]]) -> Iterator[Hashable]:
    for fd, link, found in procfs.descriptors(pid):
        if link.startswith(("pipe:", "socket:")) or re.fullmatch(r"/dev/pts/\d+", link):
            yield from (link, *peers.get(link, ()))
            continue
        about = procfs.read(f"{pid}/fdinfo/{fd}")
        yield from (f"/dev/pts/{int(index)}" for index in re.findall(rb"tty-index:\s*(\d+)", about))
        yield from re.findall(rb"eventfd-id:\s*\d+", about)
        flags = sum(int(octal, 8) for octal in re.findall(rb"\nflags:\s*(\d+)", about))
        shares_offset = flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_APPEND
        is_file = stat.S_ISREG(found.st_mode) and link.startswith("/")
        if stat.S_ISFIFO(found.st_mode) or (is_file and (shares_offset or not found.st_nlink)):
            yield found.st_dev, found.st_ino


def parts(pids: Collection[int], logs: Collection[str]) -> list[Part]:
    """`logs` are the pipes to the keeper, which join nobody."""
    if len(roots(pids)) < 2:
        return [Part(pids)] if pids else []
    peers = _unix_peers()

    def marks(pid: int) -> set[Hashable]:
        memory = {name for name in procfs.mapped([pid]).writable if name.startswith(b"/")}
        return {pid, procfs.status(pid).parent, *memory, *_held(pid, peers)} - {1, *logs}

    return [Part(members) for members in _connected(pids, marks)]


def roots(pids: Iterable[int]) -> list[int]:
    return sorted(pid for pid in pids if procfs.status(pid).parent == 1)


def is_one_job(pids: Iterable[int]) -> bool:
    """Whether CRIU can take these as they are: one tree, whose root is in its session's first process group."""
    tops = list(map(procfs.status, roots(pids)))
    return len(tops) == 1 and tops[0].group == tops[0].session


def joined(apart: Iterable[Part], described: dict[int, dict[str, Any]]) -> list[list[Part]]:
    """Parts that go in one image: those with a TCP connection between them, and those that need the same session id."""

    def connections(part: Part) -> list[Hashable]:
        return [frozenset(ends) for pid in part if pid in described for ends in described[pid]["connections"]]

    def sessions(group: list[Part]) -> set[int]:
        pids = Part().union(*group)
        found = {procfs.status(pid).session for pid in pids}
        if is_one_job(pids) and (top := roots(pids)[0]) not in found:  # CRIU gives it a new session.
            found.discard(procfs.status(top).session)
        return found

    return [[part for group in groups for part in group] for groups in _connected(_connected(apart, connections), sessions)]


def obstacle(pid: int) -> str | None:
    """What CRIU is known to refuse without root, or to drop in silence. It can take seconds to find that out itself."""
    status, maps = procfs.read(f"{pid}/status"), procfs.read(f"{pid}/maps")
    if not maps:  # A zombie.
        return None
    if b" /SYSV" in maps:
        return "uses System V shared memory"
    if b"--type=zygote" in procfs.read(f"{pid}/cmdline"):  # It reserves terabytes, and watches files out of CRIU's reach.
        return "runs a Chromium browser"
    if b"[io_uring]" in maps:
        return "uses an io_uring"
    if deleted := _DELETED.search(maps):
        return f"maps a deleted file, {os.fsdecode(deleted[1])}"
    if re.search(rb"\nSeccomp:\s*[12]", status):
        return "has a seccomp filter"
    if re.search(rb"\nTracerPid:\s*[1-9]", status):
        return "is being traced"
    if any(procfs.link(f"{pid}/ns/{kind}") != procfs.link(f"self/ns/{kind}") for kind in ("user", "pid", "net", "mnt")):
        return "has namespaces of its own"
    if procfs.has_unread_datagrams(pid):
        return "has UDP datagrams that it has not read"
    return None
