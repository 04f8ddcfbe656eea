"""Inside a keeper: what Linux's /proc tells about a run's processes."""

import fcntl
import os
import re
import select
import socket
import stat
import termios
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from shepherd.sandbox.kernel import linux

_PIDFD_GETFD = 438
_SHARED = re.compile(rb" .([w-]).s \S+ \S+ (\d+) +(.*)")
_ORIGIN = b"shepherd origin:"


class Status(NamedTuple):
    state: str
    parent: int
    group: int
    session: int


def read(path: str) -> bytes:
    """A file in /proc, or nothing if its process has gone."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _list(path: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(f"/proc/{path}") if name.isdigit())
    except OSError:
        return []


def link(path: str) -> str:
    try:
        return os.readlink(f"/proc/{path}")
    except OSError:
        return ""


def others() -> list[int]:
    """Every process of this PID namespace but its first."""
    return _list("")[1:]


def threads(pids: Iterable[int]) -> list[str]:
    return [f"{pid}/task/{thread}" for pid in pids for thread in _list(f"{pid}/task")]


def status(task: int | str) -> Status:
    fields = read(f"{task}/stat").rpartition(b") ")[2].split(None, 4)
    return Status(fields[0].decode(), *map(int, fields[1:4])) if fields else Status("X", 0, 0, 0)


def states(pids: Iterable[int]) -> set[str]:
    return {status(thread).state for thread in threads(pids)}


def wakings(pids: Iterable[int]) -> dict[str, bytes]:
    """How often each thread has left a processor. A sleeping thread whose counts stand has not run."""
    return {thread: read(f"{thread}/status").partition(b"\nvoluntary_ctxt")[2] for thread in threads(pids)}


def traffic(pids: Iterable[int]) -> list[bytes]:
    """Counters that move with any byte read or written, and any packet."""
    return [read("self/net/dev"), *(read(f"{pid}/io").partition(b"syscr")[0] for pid in pids)]


def holdings(pids: Iterable[int]) -> list[object]:
    """All about the files in use that an image depends on, and that another process could change."""
    found: list[object] = []
    for pid in pids:
        found += [read(f"{pid}/maps"), re.findall(rb"S(?:ig|hd)Pnd:.*", read(f"{pid}/status"))]
        for name in ("cwd", *(f"fd/{fd}" for fd in _list(f"{pid}/fd"))):
            with suppress(OSError):
                file = os.stat(f"/proc/{pid}/{name}")
                found.append((link(f"{pid}/{name}"), file.st_mode, stat.S_ISREG(file.st_mode) and file.st_size))
    return found


def descriptors(pid: int) -> Iterator[tuple[int, str, os.stat_result]]:
    for fd in _list(f"{pid}/fd"):
        with suppress(OSError):
            yield fd, link(f"{pid}/fd/{fd}"), os.stat(f"/proc/{pid}/fd/{fd}")


def has_unread(pid: int) -> bool:
    """Whether input waits in a pipe, socket, terminal or watch. Another process can add to it, or take it, unseen."""
    fds = [fd for fd, name, found in descriptors(pid) if not (name.startswith("/") and stat.S_ISREG(found.st_mode))]
    for copy in _copies(pid, fds):
        with suppress(OSError):
            mode = os.fstat(copy).st_mode
            if stat.S_ISSOCK(mode) or link(f"self/fd/{copy}").endswith("[eventfd]"):
                if _is_readable(copy):
                    return True
            elif any(fcntl.ioctl(copy, termios.FIONREAD, bytes(4))):
                return True
    return False


def has_unread_datagrams(pid: int) -> bool:
    """CRIU keeps the queue of a Unix socket, but not of a UDP one."""
    sockets = _sockets(pid, [fd for fd, name, _ in descriptors(pid) if name.startswith("socket:")])
    internet = socket.AF_INET, socket.AF_INET6
    return any(one.family in internet and one.type == socket.SOCK_DGRAM and _is_readable(one.fileno()) for one in sockets)


def _is_readable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return any(events & select.POLLIN for _, events in poll.poll(0))


class Mapped(NamedTuple):
    """Files in shared mappings: each one's name, and `/` with its inode."""

    writable: set[bytes]  # A store to one gives it no new time.
    protected: set[bytes]  # `mprotect` may make them writable.


def mapped(pids: Iterable[int]) -> Mapped:
    found = Mapped(set(), set())
    for pid in pids:
        for mode, inode, path in _SHARED.findall(read(f"{pid}/maps")):
            (found.writable if mode == b"w" else found.protected).update((b"/" + inode, os.path.basename(path)))
    return found


def being_written(pids: Iterable[int]) -> set[bytes] | None:
    """The names of the files that are open for writing, or `None` if one of them may have another name too."""
    names = set()
    for pid in pids:
        for fd, path, found in descriptors(pid):
            with suppress(OSError):
                if (
                    stat.S_ISREG(found.st_mode)
                    and found.st_nlink
                    and os.lstat(f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR
                ):
                    if found.st_nlink > 1 or path.endswith(" (deleted)"):
                        return None
                    names.add(os.fsencode(os.path.basename(path)))
    return names


def describe(pids: Iterable[int]) -> list[dict[str, Any]]:
    """The living among `pids`, as `processes.write` takes them."""
    found = []
    for pid in pids:
        if (now := status(pid)).state in "ZX" or not (argv := _words(f"{pid}/cmdline")):
            continue
        start, argv, variables = _origin(pid) or (None, argv, _words(f"{pid}/environ"))
        env = dict(word.split("=", 1) for word in variables if word.find("=") > 0)
        links = {fd: link(f"{pid}/fd/{fd}") for fd in _list(f"{pid}/fd")}
        owner = [line.split()[1] for line in read(f"{pid}/status").splitlines() if line.startswith((b"Uid:", b"Gid:"))]
        listening, connected = _tcp(pid, [fd for fd, name in links.items() if name.startswith("socket:")])
        found.append(
            {
                "pid": pid,
                "parent": now.parent,
                "argv": argv,
                "working": now.state in "RD",
                "cwd": start or _start_directory(link(f"{pid}/cwd"), env.get("PWD"), argv),
                "env": env,
                "owner": list(map(int, owner)),
                "streams": [links.get(fd, "") for fd in range(3)],
                "ports": listening,
                "connections": connected,
                "pipes": [name for name in links.values() if name.startswith("pipe:")],
                "mounts": link(f"{pid}/ns/mnt"),
            }
        )
    return found


def _words(path: str) -> list[str]:
    data = read(path).rstrip(b"\0")
    return [os.fsdecode(word) for word in data.split(b"\0")] if data else []


def _origin(pid: int) -> tuple[str, list[str], list[str]] | None:
    """The directory, argv and environment that rename.c saved. A title such as `redis-server *:6379` overwrites them."""
    for line in read(f"{pid}/maps").splitlines():
        if line.endswith(b"/rename.so") and b" rw-p " in line:
            start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
            with suppress(OSError, ValueError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                saved = os.pread(memory.fileno(), min(end - start, 1 << 17), start).partition(_ORIGIN)[2]
                count, directory, *words = os.fsdecode(saved).split("\0")
                return directory, words[: int(count)], words[int(count) : words.index("", int(count))]
    return None


def _start_directory(cwd: str, pwd: str | None, argv: list[str]) -> str:
    """A daemon changes directory once it has read its arguments, which then make sense only in $PWD."""
    if pwd and pwd != cwd:
        if any(os.path.lexists(os.path.join(pwd, word)) > os.path.lexists(os.path.join(cwd, word)) for word in argv):
            return pwd
    return cwd


def _tcp(pid: int, fds: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """The ports that a process listens on, and those at both ends of its connections.

    /proc/net/tcp has them too, but takes milliseconds to walk the table that all namespaces share.
    """
    listening, connected = set(), []
    for copy in _sockets(pid, fds):
        with suppress(OSError):
            if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM:
                if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    listening.add(copy.getsockname()[1])
                else:
                    connected.append((copy.getsockname()[1], copy.getpeername()[1]))
    return sorted(listening), connected


def _sockets(pid: int, fds: list[int]) -> Iterator[socket.socket]:
    for copy in _copies(pid, fds):
        with suppress(OSError), socket.socket(fileno=os.dup(copy)) as found:
            yield found


def _copies(pid: int, fds: list[int]) -> Iterator[int]:
    """Each is open until the next is taken."""
    for fd in fds:
        with suppress(OSError), ExitStack() as opened:
            opened.callback(os.close, process := linux.pidfd_open(pid))
            opened.callback(os.close, copy := linux.syscall(_PIDFD_GETFD, "copy a descriptor", process, fd, 0))
            yield copy
