"""Inside a keeper: freeze, dump, thaw and restore the processes that commands left running."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from typing import Any, NamedTuple

from shepherd.sandbox.keeper import clock, criu, groups, imaging, volatile
from shepherd.sandbox.keeper.commands import Commands, Log
from shepherd.sandbox.kernel import procfs, spawning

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
        self._latest: imaging.Earlier | None = None
        self._current = False  # Whether that image holds the processes as they are.
        self._rest: _Rest | None = None
        self._unfinished: tuple[imaging.Job, imaging.Notes] | None = None
        self._imager = imaging.Imager()
        self._clock: list[int] = []  # At the last freeze.
        self._files: list[object] | None = None  # Those in memory, if the latest image holds them and no process.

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
        return groups.roots(procfs.others())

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
            self._clock = clock.read()
        busy = self._frozen = self._commands.reap()
        self._known = set(procfs.others())
        (mapped, protected), opened = procfs.mapped(self._known), procfs.being_written(self._known)
        shared = volatile.sweep(mapped)
        same = self._current if busy else self._files == volatile.listing()
        files = {"mapped": mapped, "being_written": None if opened is None else opened | protected, "shared": shared}
        return self._report() | {"busy": busy, "same": same} | files

    def _resting(self, pids: list[int]) -> _Rest | None:
        wakings = procfs.wakings(pids)
        is_idle = procfs.states(pids) <= _ASLEEP and not any(map(procfs.has_unread, pids))
        if is_idle and wakings == procfs.wakings(pids):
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
        self._finish()

    def outdate(self) -> None:
        """Files are about to change beneath the frozen processes."""
        self._current = False

    def kill(self) -> None:
        signal_all(signal.SIGKILL)
        while self._commands.reap():
            time.sleep(0.0002)
        self._frozen = self._current = False
        self._paused = set()
        self._finish()

    def dump(self, job: imaging.Job) -> None:
        """Write an image, and close the job's directories."""
        self._finish()
        self._files, self._current = None, False
        earlier = self._latest
        try:
            if earlier:  # Nobody deletes an image that is locked.
                fcntl.flock(earlier.image, fcntl.LOCK_SH)
            pipes = [log.pipe for log in self._commands.logs if log.pipe]
            notes = self._imager.dump(job, earlier, self._described, pipes)
            notes |= {"pipes": pipes, "paused": self._paused, "last": self._highest(), "clock": self._clock}
            notes |= {"user": os.geteuid(), "volatile": volatile.save(job.image, earlier and earlier.image)}
        except OSError as error:
            imaging.abandon(job.image, error)
            os.close(job.image)
            os.close(job.cache)
            return
        finally:
            if earlier:
                fcntl.flock(earlier.image, fcntl.LOCK_UN)
        self._unfinished, self._current = (job, notes), self._frozen and not self._imager.may_do_better
        self._follow(job.image, notes)
        if not self._frozen:
            self._files = volatile.watch()
            self._finish()

    def _follow(self, image: int, notes: imaging.Notes) -> None:
        if self._latest:
            os.close(self._latest.image)
        self._latest = imaging.Earlier(os.open(".", os.O_RDONLY, dir_fd=image), notes)  # Without the lock.

    def _finish(self) -> None:
        """Once the processes are going again: complete the new image, and let others at it."""
        if self._unfinished:
            (job, notes), self._unfinished = self._unfinished, None
            imaging.finish(job, notes)
            os.close(job.image)
            os.close(job.cache)

    def _highest(self) -> int:
        return int(procfs.read("sys/kernel/ns_last_pid") or 0)

    def resume(self, logs: list[dict[str, Any]], last: int) -> None:
        """Go on from a record: keep its output, and give no new process an id that a pid file may hold."""
        self._commands.logs = [Log(**log) for log in logs]
        if self._last_pid is not None and last > self._highest():
            with suppress(OSError):
                os.pwrite(self._last_pid, b"%d" % last, 0)

    def restore(
        self, tool: criu.Criu | None, spawn: spawning.Spawn, image: int, notes: imaging.Notes, logs: list[dict[str, Any]]
    ) -> dict[int, str]:
        """Bring an image's processes back, frozen, in a keeper that has run nothing. Gives why not, for any that failed."""
        imaging.check(image, notes)
        self.resume(logs, notes["last"])
        held = [log for log, old in zip(self._commands.logs, logs, strict=True) if old["open"]]
        followed = dict(zip(notes["pipes"], held, strict=True))
        try:
            failed = imaging.restore(tool, spawn, image, notes, lambda name, fd: self._commands.follow(fd, followed[name]))
        except OSError:
            self.kill()
            volatile.clear(volatile.SHARED, volatile.RUNTIME)
            raise
        if not procfs.others() and (notes["groups"] or notes["missing"]):
            volatile.clear(volatile.RUNTIME)
        self._until(_STOPPED, _FREEZING)
        self._commands.sessions += self._roots()
        self._known = set(procfs.others())
        self._frozen, self._paused = bool(self._known), notes["paused"]
        self._follow(image, notes)
        return failed


def signal_all(number: int) -> None:
    assert os.getpid() == 1  # Only in a run's own PID namespace does -1 mean the run's processes.
    with suppress(ProcessLookupError):
        os.kill(-1, number)
