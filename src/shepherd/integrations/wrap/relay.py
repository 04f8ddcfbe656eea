"""Inside the sandbox: the agent's parent, which carries its input and output to the driver over TCP.

A process image cannot hold a descriptor that leads out of the sandbox. So both ends of the agent's terminal, or
of its pipes, are in here, and a revived relay only has to connect again. It runs as a script, with no packages,
on any Python from 3.9 that an image may have.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from contextlib import suppress
from typing import Any

# A frame is one of these, a length, and data.
HELLO, OUTPUT, ERRORS, EXIT, INPUT, SIZE = b"h", b"1", b"2", b"x", b"i", b"w"
STOPPED, CONTINUE = b"z", b"c"  # The agent has stopped, as by Ctrl-Z; and the user wants it back.
LENDER = "terminal"  # A socket, from which a jail that keeps /dev/pts shut gets both ends of one.
_MAX_FRAME = 1 << 20
_TURNS = 5  # Each step stops and continues every process, so a SIGSTOP counts only once it has lasted this many turns.
_MODE = re.compile(rb"\x1b\[\?(\d{1,5})([hl])")  # The alternate screen, bracketed paste and the like.


def send(link: socket.socket, kind: bytes, data: bytes = b"") -> None:
    link.sendall(kind + len(data).to_bytes(4, "big") + data)


def receive(link: socket.socket) -> tuple[bytes, bytes]:
    def exactly(count: int) -> bytes:
        data = b""
        while len(data) < count:
            if count > _MAX_FRAME or not (more := link.recv(count - len(data))):
                raise ConnectionResetError
            data += more
        return data

    head = exactly(5)
    return head[:1], exactly(int.from_bytes(head[1:], "big"))


def _borrowed(directory: str) -> list[int]:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(f"/proc/self/fd/{(place := os.open(directory, os.O_RDONLY))}/{LENDER}")  # The path must be short.
        os.close(place)
        return socket.recv_fds(link, 1, 2)[1]


def _take_terminal() -> None:
    """In the agent's process. The kernel ignores Ctrl-Z unless its parent is in the terminal's session."""
    if sys.platform != "linux":  # There the relay must stay in its command's session, to be found.
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        return
    os.setpgid(0, 0)
    earlier = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
    signal.signal(signal.SIGTTOU, earlier)
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)


class _Relay:
    def __init__(self, spec: dict[str, Any]) -> None:
        self._spec, self._typed, self._ending = spec, bytearray(), False
        self._modes: dict[bytes, bytes] = {}
        self._stopped_for = 0
        self._input: int | None
        if spec["size"]:
            self._input, terminal = _borrowed(spec["lender"]) if spec["lender"] else os.openpty()
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, bytes(spec["size"]))
            self._outputs, theirs = {self._input: OUTPUT}, [terminal] * 3
            if sys.platform == "linux":
                os.setsid()
                fcntl.ioctl(os.dup(terminal), termios.TIOCSCTTY, 0)  # CRIU wants a session's leader to hold its terminal.
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            self._input, self._outputs = stdin[1], {stdout[0]: OUTPUT, stderr[0]: ERRORS}
            theirs = [stdin[0], stdout[1], stderr[1]]
        self._agent = subprocess.Popen(
            spec["argv"],
            stdin=theirs[0],
            stdout=theirs[1],
            stderr=theirs[2],
            env=os.environ | spec["env"],
            start_new_session=not spec["size"],
            preexec_fn=_take_terminal if spec["size"] else None,
        )
        for fd in set(theirs):
            os.close(fd)
        os.set_blocking(self._input, False)

    def _signal(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self._agent.pid, number)

    def _mode_codes(self) -> bytes:
        return b"".join(b"\x1b[?" + mode + value for mode, value in self._modes.items())

    def run(self) -> None:
        while True:
            try:
                link = socket.create_connection(tuple(self._spec["driver"]))
            except OSError:  # Revived for some other command's sake. The agent must not use up its retries.
                self._signal(signal.SIGSTOP)
                time.sleep(0.05)
                continue
            with link, suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._signal(signal.SIGCONT)
                send(link, HELLO, (b"t" if self._spec["size"] else b"p") + self._spec["token"].encode())
                send(link, OUTPUT, self._mode_codes())
                code = self._carry(link)
                send(link, EXIT, b"%d" % (code if code >= 0 else 128 - code))
                while link.recv(1 << 16):  # Closing with input unread could discard the output that is on its way.
                    pass
                os._exit(0)  # The driver takes the end of the link for the end of this process.
            time.sleep(0.05)

    def _carry(self, link: socket.socket) -> int:
        while (code := self._agent.poll()) is None:
            readers = [*self._outputs, *([link.fileno()] if len(self._typed) < _MAX_FRAME else [])]
            writers = [self._input] if self._input is not None and (self._typed or self._ending) else []
            readable, writable, _ = select.select(readers, writers, [], 0.1)
            for fd in readable:
                self._forward(link, fd) if fd in self._outputs else self._obey(link, *receive(link))
            if writable:
                self._type(writable[0])
            if self._spec["size"] and not readable:
                self._report_stop(link)
        for _ in range(64):  # What it left running may never stop writing.
            for fd in select.select(list(self._outputs), [], [], 0)[0]:
                self._forward(link, fd)
        return code

    def _report_stop(self, link: socket.socket) -> None:
        stop = None
        with suppress(ChildProcessError, AttributeError):  # It has ended; or this is macOS, before Python 3.13.
            stop = os.waitid(os.P_PID, self._agent.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        self._stopped_for = self._stopped_for + 1 if stop else 0
        if stop and self._stopped_for == (_TURNS if stop.si_status == signal.SIGSTOP else 1):
            send(link, STOPPED)

    def _forward(self, link: socket.socket, fd: int) -> None:
        try:
            data = os.read(fd, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            del self._outputs[fd]
            return
        if self._spec["size"]:
            self._modes |= dict(_MODE.findall(data))
        send(link, self._outputs[fd], data)

    def _obey(self, link: socket.socket, kind: bytes, data: bytes) -> None:
        if self._input is None:
            return
        if kind == INPUT and self._spec["size"]:
            self._typed += data or b"\x04"
        elif kind == INPUT:
            self._typed += data
            self._ending = not data
        elif kind == CONTINUE:
            self._stopped_for = 0
            send(link, OUTPUT, self._mode_codes())
            self._signal(signal.SIGCONT)
            self._signal(signal.SIGWINCH)
        elif kind == SIZE and self._spec["size"]:
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, data)
            self._signal(signal.SIGWINCH)  # Even for the same size: a revived agent has a blank screen to draw on.

    def _type(self, fd: int) -> None:
        try:
            del self._typed[: os.write(fd, self._typed)]
        except BlockingIOError:
            return
        except OSError:
            self._typed.clear()
        if self._ending and not self._typed:
            os.close(fd)
            self._input = None


def main() -> None:
    """Start the agent in the background. If it cannot start, say why and fail."""
    spec = json.load(sys.stdin)
    if not shutil.which(spec["argv"][0]):
        sys.exit("there is no such program in the sandbox")
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        sys.exit(os.read(reader, 1000).decode() or 0)
    try:
        relay = _Relay(spec)
    except (OSError, subprocess.SubprocessError) as error:
        os.write(writer, (getattr(error, "strerror", None) or str(error)).encode())
        return
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    for fd in (null, reader, writer):
        os.close(fd)
    relay.run()


if __name__ == "__main__":
    main()
