"""Inside a keeper: hold a run's processes, all together, to limits on their memory and their number.

It looks a few times a second, and less often at processes that lie still between two commands: a thousand live runs
would otherwise keep two processors busy. Control groups would be exact, but take root or a service manager.
Resource limits count reserved addresses, which breaks sanitizers and JITs, and do not bind root.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_EVERY, _AT_REST = 0.2, 2.0  # Seconds between two looks.
_DELETED = " (deleted)"
_TO_TIDY = 8 << 20  # Left for a command that removes files, if those alone fill the memory.
_PAGE = os.sysconf("SC_PAGE_SIZE")


class _Process(NamedTuple):
    parent: int
    threads: int
    memory: int
    name: str


class Watch:
    def __init__(self) -> None:
        self._limits: dict[str, float] = {}
        self._notes: list[dict[str, str]] = []
        self._due = 0.0
        self._between_commands = False
        self._seen: object = None
        self._stranded: set[int] = set()
        self.shared: str | None = None  # A directory in memory that is the run's alone, and counts toward its limit.

    def hold_to(self, limits: dict[str, float]) -> None:
        self._limits, self._between_commands = limits, False
        if abs(self._due - (now := time.monotonic())) > _EVERY:  # Nothing was running, or it lay still.
            self._due = now + _EVERY

    def look(self, timeout: float | None) -> float | None:
        """Enforce the limits if it is time to. Gives `timeout`, cut short to when it is time again."""
        if not self._limits:
            return timeout
        if (began := time.monotonic()) >= self._due:
            before, self._seen = self._seen, self._enforce()
            least = _AT_REST if self._between_commands and before == self._seen else _EVERY
            self._due = (now := time.monotonic()) + max(least, min(_AT_REST, 20 * (now - began)))
        left = max(0.0, self._due - time.monotonic())
        return left if timeout is None else min(left, timeout)

    def take(self) -> list[dict[str, str]]:
        """Notes on what was killed since the last call."""
        notes, self._notes = self._notes, []
        return notes

    def command_ended(self) -> None:
        """Note each process whose working directory has gone since the last call. An overlay renames one by copying it."""
        stranded, self._between_commands = set(), True
        for pid, process in _descendants().items():
            with suppress(OSError):
                directory = os.readlink(f"/proc/{pid}/cwd")
                if directory.endswith(_DELETED):
                    stranded.add(pid)
                    if pid not in self._stranded:
                        text = (
                            f"{process.name} was running in {directory.removesuffix(_DELETED)}, which was moved or removed"
                        )
                        self._note(f"{text}; restart it in its new directory", "directory")
        self._stranded = stranded

    def _enforce(self) -> object:
        """Gives what it saw."""
        ours, memory, count = _descendants(), self._limits["memory"], self._limits["processes"]
        files = 0
        if self.shared:
            usage = os.statvfs(self.shared)
            files = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        if sum(process.threads for process in ours.values()) > count:
            _kill(lambda: set(_descendants()))
            self._note(f"the run had more than {count:.0f} processes and threads, and all were killed", "processes")
        elif sum(process.memory for process in ours.values()) + files > memory:
            shares = {pid: _share(pid, process, self.shared if files else None) for pid, process in ours.items()}
            while shares and sum(shares.values()) + files > max(memory, files + _TO_TIDY):
                del shares[largest := max(shares, key=shares.__getitem__)]
                _signal({largest}, signal.SIGKILL)
                self._note(f"the run used more than {memory / 2**20:.0f} MB, and {ours[largest].name} was killed", "memory")
        return ours, files

    def _note(self, text: str, limit: str) -> None:
        if (note := {"kind": "limit", "limit": limit, "text": text}) not in self._notes:
            self._notes.append(note)


def kill_session(leader: int) -> None:
    """End a command and all that it started, also what has a process group of its own, as under `timeout`."""

    def members() -> set[int]:
        found = set()
        for pid, process in _descendants().items():  # Parents come first.
            with suppress(ProcessLookupError):
                if process.parent in found or os.getsid(pid) == leader:
                    found.add(pid)
        return found

    _kill(members)


def _kill(find: Callable[[], set[int]]) -> None:
    stopped: set[int] = set()
    while fresh := find() - stopped:  # Stopped first, or they would breed as they die.
        _signal(fresh, signal.SIGSTOP)
        stopped |= fresh
    _signal(stopped, signal.SIGKILL)


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _table() -> dict[int, _Process]:
    table = {}
    if sys.platform == "darwin":
        with os.popen("/bin/ps -axo pid=,ppid=,rss=,ucomm=") as listing:
            for pid, parent, size, name in (line.split(None, 3) for line in listing):
                table[int(pid)] = _Process(int(parent), 1, int(size) << 10, name.strip())
        return table
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError, IndexError), open(f"/proc/{entry}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b") ")
            fields, program = tail.split(), head.partition(b"(")[2].decode(errors="replace")
            table[int(entry)] = _Process(int(fields[1]), int(fields[17]), int(fields[21]) * _PAGE, program)
    return table


def _descendants() -> dict[int, _Process]:
    children: dict[int, list[int]] = {}
    for pid, process in (table := _table()).items():
        children.setdefault(process.parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return {pid: table[pid] for pid in found}


def _share(pid: int, process: _Process, counted: str | None) -> int:
    """Its part of the memory that no file backs, where the kernel tells: forked workers share most of theirs.

    What it maps from the directory `counted` is left out.
    """
    with suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        size = sum(int(line.split()[1]) << 10 for line in file if line.startswith((b"Pss_Anon:", b"Pss_Shmem:")))
        if counted:
            with open(f"/proc/{pid}/smaps", "rb") as mappings:
                pattern = rb"(?s) [r-][w-][x-]s [^\n]* %s/.*?\nPss: *(\d+)" % os.fsencode(counted)
                size -= sum(int(found) << 10 for found in re.findall(pattern, mappings.read()))
        return max(size, 0)
    return process.memory
