"""The driver's end of the relay: it joins the agent to this process's terminal, or to its pipes."""

import fcntl
import hmac
import os
import select
import signal
import socket
import struct
import termios
import threading
import time
import tty
from contextlib import suppress
from typing import Any

from shepherd.integrations.wrap import relay

# Undoes what an agent that was cut off may have set: screen, cursor, paste, mouse, focus, keyboard and colours.
_RESET = (
    b"\x1b7\x1b[?1049l\x1b8\x1b[?25h\x1b[?2004l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l\x1b[<u\x1b[0m\r\n"
)


class Console:
    """The agent's standard output goes to the descriptor `stdout`."""

    def __init__(self, token: str, stdout: int) -> None:
        self._token, self._stdout = token.encode(), stdout
        self.seen, self.joined = threading.Event(), False  # Whether the relay has ever been connected, and is now.
        self.exit_code: int | None = None
        self.interactive = False
        self._saved: list[Any] | None = None
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._closed = False
        # Some agents redraw only for a size that is new, so a revived one is told of a narrower terminal for a moment.
        self.narrow_until = 0.0

    def size(self) -> bytes:
        """The terminal's size, as the kernel has it. Empty unless both input and output are a terminal."""
        if not (os.isatty(0) and os.isatty(self._stdout)):
            return b""
        rows, columns, *pixels = struct.unpack("4H", fcntl.ioctl(self._stdout, termios.TIOCGWINSZ, bytes(8)))
        return struct.pack("4H", rows, max(columns - (time.monotonic() <= self.narrow_until), 0), *pixels)

    def serve(self, link: socket.socket) -> None:
        kind, hello = relay.receive(link)
        with self._lock:
            if kind != relay.HELLO or not hmac.compare_digest(hello[1:], self._token) or self._closed:
                return
            self.interactive = hello[:1] == b"t"
            if self.interactive and self.size() and self._saved is None:
                self._saved = termios.tcgetattr(0)
                tty.setraw(0, termios.TCSANOW)
        gone = threading.Event()
        threading.Thread(target=self._type, args=(link, gone), daemon=True).start()
        self.joined = True
        self.seen.set()
        try:
            while (frame := relay.receive(link))[0] != relay.EXIT:
                if frame[0] == relay.STOPPED:
                    self._suspend()
                    self._send(link, relay.CONTINUE, b"")
                else:
                    _write(self._stdout if frame[0] == relay.OUTPUT else 2, frame[1])
            gone.set()
            link.shutdown(socket.SHUT_WR)
            link.recv(1)  # Until the relay has ended too, so that the last commit does not hold it.
            self.exit_code = int(frame[1]) if frame[1].isdigit() and len(frame[1]) < 4 else 1
        finally:
            gone.set()
            self.joined = False

    def _send(self, link: socket.socket, kind: bytes, data: bytes) -> None:
        with self._sending:
            relay.send(link, kind, data)

    def _suspend(self) -> None:
        """Stop as the agent has, so that the user's shell comes back. Returns after `fg`, or at once with no shell."""
        with self._lock, suppress(OSError, termios.error):
            if self._saved and os.tcgetpgrp(0) == os.getpgrp():
                _write(self._stdout, _RESET)
                termios.tcsetattr(0, termios.TCSADRAIN, self._saved)
                # This thread must not run on before the others have stopped. SIGCONT discards its own signal.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
                signal.raise_signal(signal.SIGTSTP)
                os.killpg(0, signal.SIGTSTP)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
                tty.setraw(0, termios.TCSANOW)

    def _type(self, link: socket.socket, gone: threading.Event) -> None:
        size, readers = b"", [0]
        with suppress(OSError):
            while not (gone.is_set() or self._closed):
                if size != (size := self.size()):
                    self._send(link, relay.SIZE, size)
                data = None
                try:
                    if select.select(readers, [], [], 0.1)[0] and not (gone.is_set() or self._closed):
                        data = os.read(0, 1 << 16)
                except OSError:
                    data = b""
                if data is not None:
                    self._send(link, relay.INPUT, data)
                    readers = readers if data else []

    def close(self) -> None:
        """Give the terminal back as it was."""
        with self._lock, suppress(termios.error):
            self._closed, saved, self._saved = True, self._saved, None
            if saved:
                _write(self._stdout, _RESET if self.exit_code is None else b"")
                termios.tcsetattr(0, termios.TCSADRAIN, saved)


def lend_terminal(directory: str) -> str:
    """Hand a new terminal to the relay, through a socket in `directory`. Landlock cannot grant one not yet made."""
    server, place = socket.socket(socket.AF_UNIX), os.open(directory, os.O_RDONLY)
    server.bind(f"/proc/self/fd/{place}/{relay.LENDER}")
    server.listen()

    def lend() -> None:
        with server, server.accept()[0] as link:
            os.unlink(relay.LENDER, dir_fd=place)
            socket.send_fds(link, [b"."], ends := os.openpty())
        for fd in (*ends, place):
            os.close(fd)

    threading.Thread(target=lend, daemon=True).start()
    return directory


def _write(fd: int, data: bytes) -> None:
    with suppress(OSError):  # The agent continues when nobody reads.
        while data:
            select.select([], [fd], [])
            with suppress(BlockingIOError):
                data = data[os.write(fd, data) :]
