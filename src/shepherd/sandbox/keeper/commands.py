"""Inside a keeper: start a command, gather its output, and keep draining what it left running."""

import os
import select
import signal
import socket
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from shepherd.sandbox.keeper.watchdog import Watch, kill_session
from shepherd.sandbox.kernel.spawning import Spawn

_HELD = 256 << 10
_MAX_COLLECTED = 16 << 20
_LOG_BYTES = 60 << 10


class Stream:
    """One pipe's output: in memory while it is small, then in the file `name` of the spool directory.

    Commands write to pipes, not files, because `echo >/dev/stderr` would truncate a file.
    """

    def __init__(self, spool: int, name: str, limit: int) -> None:
        self.name, self.size = name, 0
        self._spool, self._limit = spool, limit
        self._held = bytearray()
        self._file: int | None = None

    def add(self, data: bytes) -> None:
        self._held += data[: max(0, self._limit - self.size)]
        self.size += len(data)
        if self._file is not None or len(self._held) > _HELD:
            self.spill()

    def spill(self) -> None:
        if self._file is None:
            self._file = os.open(self.name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600, dir_fd=self._spool)
        while self._held:
            del self._held[: os.write(self._file, self._held)]

    def close(self) -> bytes | str:
        """The bytes, or the name of the file that has them."""
        if self._file is None:
            return bytes(self._held)
        os.close(self._file)
        return self.name


class Log:
    """The end of what background processes wrote to a command's `stream`, once the command had returned.

    `pipe` is as /proc names it, or empty once no process holds it. `writers` has each holder's argv.
    """

    def __init__(self, stream: str, **earlier: Any) -> None:
        self.stream, self.pipe = stream, ""
        self.id: str = earlier.get("id") or os.urandom(4).hex()
        self.text: bytes = earlier.get("text", b"")
        self.size: int = earlier.get("size", 0)
        self.writers: dict[str, list[str]] = earlier.get("writers", {})

    def add(self, data: bytes) -> None:
        self.text = (self.text + data)[-_LOG_BYTES:]
        self.size += len(data)

    def close(self) -> None:
        self.pipe = ""


class _Waiting(NamedTuple):
    """A shell that was started ahead of its command. It goes on once it has read a line from `gate`."""

    how: tuple[Spawn, list[str], dict[str, str]]
    pid: int
    gate: int
    readers: list[int]


class Commands:
    """A keeper's event loop. `spool` is a directory of the driver's; `exchange` is one that commands see."""

    def __init__(self, driver: socket.socket, spool: int, exchange: int) -> None:
        self.driver, self.spool, self.exchange = driver, spool, exchange
        self.streams: dict[int, Stream | Log] = {}
        self.logs: list[Log] = []
        self.sessions: list[int] = []
        self.others: dict[int, Callable[[], None]] = {}  # More descriptors to attend to, even during a command.
        self.watch = Watch()
        self._ended: dict[int, int] = {}
        self._count = 0
        self._waiting: _Waiting | None = None
        self._wake, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def reap(self) -> bool:
        """Collect the children that ended. Tells whether any is still alive."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] in self._ended:
                    code = os.waitstatus_to_exitcode(found[1])
                    self._ended[found[0]] = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def _drain(self, fd: int) -> None:
        for _ in range(32):  # More than a pipe holds, but a writer that never stops cannot keep us.
            try:
                data = os.read(fd, 1 << 16)
            except BlockingIOError:
                return
            if not data:
                os.close(fd)
                if isinstance(stream := self.streams.pop(fd), Log):
                    stream.close()
                return
            self.streams[fd].add(data)

    def follow(self, reader: int, log: Log) -> None:
        """Go on draining a pipe that background processes hold."""
        os.set_blocking(reader, False)
        log.pipe = f"pipe:[{os.fstat(reader).st_ino}]"
        self.streams[reader] = log

    def written(self, described: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The logs, up to date, for `processes.write`. Those of a few processes that ended are kept."""
        for fd in list(self.streams):
            self._drain(fd)
        for log in self.logs:
            holders = {str(one["pid"]): one["argv"] for one in described if log.pipe in one.get("pipes", ())}
            log.writers = holders or log.writers
        ended = [log for log in self.logs if log.text and not log.pipe][-8:]
        self.logs = [log for log in self.logs if log.pipe or log in ended]
        return [vars(log) for log in self.logs]

    def turn(self, timeout: float | None = None) -> bool:
        """Wait for something to happen. Tells whether the driver has spoken, or gone."""
        timeout = self.watch.look(timeout) if self.sessions else timeout
        poll = select.poll()
        for fd in (self.driver.fileno(), self._wake, *self.streams, *self.others):
            poll.register(fd, select.POLLIN)
        ready = [fd for fd, _ in poll.poll(None if timeout is None else min(timeout, 3600) * 1000)]
        for fd in ready:
            if fd == self._wake:
                os.read(fd, 4096)
                self.reap()
            elif fd in self.streams:
                self._drain(fd)
            elif fd in self.others:
                self.others[fd]()
        return self.driver.fileno() in ready

    def wait(self, pid: int, timeout: float | None) -> tuple[int, bool]:
        """A child's exit code, and whether it was killed for taking too long."""
        deadline, timed_out = None if timeout is None else time.monotonic() + timeout, False
        self._ended[pid] = -1
        while self._ended[pid] < 0:
            if self.turn(None if deadline is None else max(0, deadline - time.monotonic())):
                raise EOFError
            if deadline is not None and time.monotonic() >= deadline and self._ended[pid] < 0:
                deadline, timed_out = None, True
                kill_session(pid)
                with suppress(ProcessLookupError, PermissionError):  # On macOS, orphans are no descendants of ours.
                    os.killpg(pid, signal.SIGKILL)
        return self._ended.pop(pid), timed_out

    def expect(self, start: Spawn, argv: list[str], env: dict[str, str]) -> None:
        """Start a shell, which `run` takes if it is asked for the very same."""
        stdin, gate = os.pipe()
        try:
            pid, readers = _launch(start, argv, env, stdin)
        except OSError:
            os.close(gate)
            raise
        self._waiting, self._ended[pid] = _Waiting((start, argv, env), pid, gate, readers), -1

    def dismiss(self) -> None:
        """End the waiting shell, if there is one."""
        waiting, self._waiting = self._waiting, None
        if waiting:
            if self._ended.pop(waiting.pid) < 0:
                os.kill(waiting.pid, signal.SIGKILL)
                os.waitpid(waiting.pid, 0)
            for fd in (waiting.gate, *waiting.readers):
                os.close(fd)

    def _begin(self, start: Spawn, argv: list[str], env: dict[str, str], files: dict[str, bytes]) -> tuple[int, list[int]]:
        """The command's id, and the pipes of its output."""
        for name, data in files.items():
            self._leave(name, data)
        if (waiting := self._waiting) and waiting.how == (start, argv, env):
            with suppress(BrokenPipeError):  # Something has killed it.
                os.write(waiting.gate, b"\n")
                os.close(waiting.gate)
                self._waiting = None
                return waiting.pid, waiting.readers
        self.dismiss()
        return _launch(start, argv, env, os.open(os.devnull, os.O_RDONLY))

    def run(
        self,
        start: Spawn,
        argv: list[str],
        env: dict[str, str],
        timeout: float | None,
        max_output: int,
        files: dict[str, bytes],
        collect: str | None,
        limits: dict[str, float],
    ) -> dict[str, Any]:
        """Run a command to its end. It finds `files` in the exchange directory, and may leave `collect`."""
        self._count += 1
        self.watch.hold_to(limits)
        pid, readers = self._begin(start, argv, env, files)
        self.sessions.append(pid)
        streams = [Stream(self.spool, f"{self._count}.{name}", max_output) for name in ("out", "err")]
        self.streams |= zip(readers, streams, strict=True)
        code, timed_out = self.wait(pid, timeout)
        for reader, stream, name in zip(readers, streams, ("stdout", "stderr"), strict=True):
            if self.streams.get(reader) is stream:
                self._drain(reader)
            if self.streams.get(reader) is stream:  # A background process has the other end.
                self.logs.append(Log(name))
                self.follow(reader, self.logs[-1])
        if not (busy := self.reap()):
            self.sessions.clear()
        else:
            self.watch.command_ended()
        return {
            "code": code,
            "timed_out": timed_out,
            "output": [stream.close() for stream in streams],
            "sizes": [stream.size for stream in streams],
            "collected": self._take(collect) if collect else None,
            "busy": busy,
            "notes": self.watch.take(),
        }

    # Commands can write in the exchange directory, so nothing found there is trusted.

    def _leave(self, name: str, data: bytes) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.exchange)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.exchange), "wb") as file:
            file.write(data)

    def _take(self, name: str) -> bytes | None:
        with suppress(OSError):
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.exchange), "rb") as file:
                os.unlink(name, dir_fd=self.exchange)
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_COLLECTED:
                    return file.read(status.st_size)
        return None


def _launch(start: Spawn, argv: list[str], env: dict[str, str], stdin: int) -> tuple[int, list[int]]:
    """Start a program, and close `stdin`. Gives its id, and the pipes of its output."""
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    try:
        pid = start(argv, env, [stdin, *writers])
    except BaseException:
        for fd in readers:
            os.close(fd)
        raise
    finally:
        for fd in (stdin, *writers):
            os.close(fd)
    for fd in readers:
        os.set_blocking(fd, False)
    return pid, list(readers)
