"""Inside a keeper: freeze, dump, thaw and restore the processes that commands left running."""

import marshal
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from shepherd.sandbox.keeper import criu, pages, volatile
from shepherd.sandbox.keeper.commands import Commands, Log
from shepherd.sandbox.kernel import procfs, spawning
from shepherd.sandbox.wire import FAILURE, NOTES

# An image is complete once it has the first of these. The second says why it never will be.
_STARTING, _FREEZING, _RESTING = 1.0, 5.0, 0.005  # Seconds to wait, at most.
_ASLEEP, _STOPPED = set("SITtZX"), set("TtZX")


class _Rest(NamedTuple):
    """Processes that went straight back to sleep after a thaw. While this holds, their image is good."""

    traffic: list[bytes]
    wakings: dict[str, bytes]
    holdings: list[object]


class Background:
    """`last_pid` is the namespace's ns_last_pid, open for writing, if the kernel has one."""

    def __init__(self, runner: Commands, last_pid: int | None) -> None:
        self._commands, self._last_pid = runner, last_pid
        self._frozen = False
        self._paused: set[int] = set()  # Stopped by a command, and not by us.
        self._known: set[int] = set()
        self._described: list[dict[str, Any]] = []
        self._image: int | None = None  # The latest one's directory, which the next one shares pages with.
        self._current = False  # Whether that image holds the processes as they are.
        self._rest: _Rest | None = None
        self._unpacked: tuple[int, int | None, dict[str, Any]] | None = None

    def _until(self, wanted: set[str], seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.0001
        while not procfs.states(procfs.others()) <= wanted:
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(pause * 1.3, 0.003))
        return True

    def look(self) -> dict[str, Any]:
        """The processes and their output. One that is new is first given a moment to start up."""
        self._let_start()
        return self._report()

    def _let_start(self) -> None:
        if not self._frozen and not self._known.issuperset(self._roots()):
            self._until(_ASLEEP, _STARTING)
            self._known = set(procfs.others())
        self._commands.reap()

    def _roots(self) -> list[int]:
        return [pid for pid in procfs.others() if procfs.status(pid).parent == 1]

    def _report(self) -> dict[str, Any]:
        self._described = procfs.describe(procfs.others())
        return {"processes": self._described, "logs": self._commands.written(self._described)}

    def freeze(self) -> dict[str, Any]:
        """As `look`, and with `same` if the last image still holds."""
        if not self._frozen:
            self._let_start()
            pids = procfs.others()
            self._current &= self._rest is not None and self._rest == self._resting(pids)
            self._paused = {pid for pid in pids if procfs.status(pid).state == "T"}
            self._stop()
            self._current &= self._rest is not None and self._rest.traffic == procfs.traffic(pids)
        busy = self._frozen = self._commands.reap()
        self._known = set(procfs.others())
        return self._report() | {"busy": busy, "same": self._current, "mapped": procfs.mapped(self._known)}

    def _resting(self, pids: list[int]) -> _Rest | None:
        wakings = procfs.wakings(pids)
        if procfs.states(pids) <= _ASLEEP and wakings == procfs.wakings(pids):
            return _Rest(procfs.traffic(pids), wakings, [*procfs.holdings(pids), *volatile.listing()])
        return None

    def _stop(self) -> None:
        deadline, patience = time.monotonic() + _FREEZING, 0.02
        while True:
            signal_all(signal.SIGSTOP)
            if self._until(_STOPPED, patience) or time.monotonic() > deadline:
                return
            if "D" in procfs.states(procfs.others()):  # A parent in vfork cannot stop until its child has gone on.
                self._continue()
                time.sleep(0.002)
            patience *= 2

    def _continue(self) -> None:
        for pid in set(procfs.others()) - self._paused:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def thaw(self) -> None:
        if self._frozen:
            pids = procfs.others()
            traffic = procfs.traffic(pids)
            self._continue()
            self._frozen, self._rest = False, None
            # To stop and continue wakes every thread. With no input and no output, the image would do just the same.
            if self._current and self._until(_ASLEEP, _RESTING):
                self._rest = rest if (rest := self._resting(pids)) and rest.traffic == traffic else None
        self._pack()

    def outdate(self) -> None:
        """Files are about to change beneath the frozen processes."""
        self._current = False

    def kill(self) -> None:
        signal_all(signal.SIGKILL)
        while self._commands.reap():
            time.sleep(0.0002)
        self._frozen = self._current = False
        self._paused = set()
        self._pack()

    def dump(self, tool: criu.Criu, image: int, hold: Callable[[], int], watched: list[str]) -> None:
        """Write an image into a directory, and close it. `hold` starts a process that stops itself."""
        self._pack()
        try:
            ends = {ends for one in self._described for ends in one["connections"]}
            flags = ["--tcp-established" if any((far, near) in ends for near, far in ends) else "--tcp-close"]
            with self._one_tree(hold) as (root, holder):
                flags += ["--shell-job"] if procfs.status(root).session != root else []
                tool.dump(image, root, flags, watched)
            pipes = [log.pipe for log in self._commands.logs if log.pipe]
            notes = {"flags": flags, "holder": holder, "pipes": pipes, "paused": self._paused, "last": self._highest()}
            saved = volatile.save(image)
        except OSError as error:
            with suppress(OSError):
                for name in os.listdir(image):
                    os.unlink(name, dir_fd=image)
                _write(image, FAILURE, str(error).encode(errors="replace"))
            os.close(image)
        else:
            self._unpacked, self._current = (image, self._image, notes | {"volatile": saved}), True
            self._image = os.open(".", os.O_RDONLY, dir_fd=image)  # The same directory, without the lock.

    def _pack(self) -> None:
        """Once the processes are going again: make the new image small, and let others at it."""
        if self._unpacked:
            (image, earlier, notes), self._unpacked = self._unpacked, None
            if earlier is not None:
                pages.pack(image, earlier)
                os.close(earlier)
            with suppress(OSError):
                _write(image, NOTES, marshal.dumps(notes | {"sizes": _sizes(image)}))
            os.close(image)

    @contextmanager
    def _one_tree(self, hold: Callable[[], int]) -> Iterator[tuple[int, int | None]]:
        roots = self._roots()
        if len(roots) == 1 and (lone := procfs.status(roots[0])).group == lone.session:
            yield roots[0], None
            return
        holder = hold()
        try:
            os.waitid(os.P_PID, holder, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            with criu.adopted(holder, roots):
                yield holder, holder
        finally:
            os.kill(holder, signal.SIGKILL)
            os.waitpid(holder, 0)

    def _highest(self) -> int:
        return int(procfs.read("sys/kernel/ns_last_pid") or 0)

    def resume(self, logs: list[dict[str, Any]], last: int) -> None:
        """Go on from a record: keep its output, and give no new process an id that a pid file may hold."""
        self._commands.logs = [Log(**log) for log in logs]
        if self._last_pid is not None and last > self._highest():
            with suppress(OSError):
                os.pwrite(self._last_pid, b"%d" % last, 0)

    def restore(self, tool: criu.Criu, spawn: spawning.Spawn, image: int, logs: list[dict[str, Any]]) -> None:
        """Bring an image's processes back, frozen, in a keeper that has run nothing."""
        with open(os.open(NOTES, os.O_RDONLY, dir_fd=image), "rb") as file:
            try:
                notes = marshal.loads(file.read())
            except (EOFError, ValueError, TypeError):
                notes = {"sizes": None}
        if notes["sizes"] != _sizes(image):  # CRIU would read on for ever at the end of a short file.
            raise criu.Failure("their image is damaged")
        self.resume(logs, notes["last"])
        followed = [log for log, old in zip(self._commands.logs, logs, strict=True) if old["open"]]
        with ExitStack() as held:
            pipes = {}
            for name, log in zip(notes["pipes"], followed, strict=True):
                reader, pipes[name] = os.pipe()
                held.callback(os.close, pipes[name])
                self._commands.follow(reader, log)
            try:
                volatile.load(image, notes["volatile"])
                tool.restore(spawn, image, notes["flags"], pipes)
            except OSError:
                self.kill()
                volatile.clear()
                raise
        if notes["holder"]:
            os.kill(notes["holder"], signal.SIGKILL)
            os.waitpid(notes["holder"], 0)
        self._until(_STOPPED, _FREEZING)
        self._commands.sessions += self._roots()
        self._frozen, self._paused, self._known = True, notes["paused"], set(procfs.others())
        self._image = os.open(".", os.O_RDONLY, dir_fd=image)


def _sizes(image: int) -> dict[str, int]:
    walk = os.fwalk(dir_fd=image)
    return {
        f"{top}/{name}": os.stat(name, dir_fd=fd).st_size for top, _, names, fd in walk for name in names if name != NOTES
    }


def _write(directory: int, name: str, data: bytes) -> None:
    with open(os.open("new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=directory), "wb") as file:
        file.write(data)
    os.rename("new", name, src_dir_fd=directory, dst_dir_fd=directory)


def signal_all(number: int) -> None:
    assert os.getpid() == 1  # Only in a run's own PID namespace does -1 mean the run's processes.
    with suppress(ProcessLookupError):
        os.kill(-1, number)
