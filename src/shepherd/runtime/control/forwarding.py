"""A run's port on the host's loopback."""

from __future__ import annotations

import logging
import os
import socket
import sys
import tempfile
import threading
from contextlib import suppress

from shepherd.errors import ShepherdError
from shepherd.runtime.control import inspecting
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.sandbox import wire


class Forward:
    """Listens at `port` on the host's loopback until it is closed, and passes each connection into a run.

    It follows the run through reverts and from one driver to the next, and wakes its processes if they are down.
    """

    def __init__(self, dispatcher: Dispatcher, run: str, inside: int, local: int = 0) -> None:
        for port, least in ((inside, 1), (local, 0)):
            if type(port) is not int or not least <= port < 65536:
                raise ShepherdError(f"{port!r} is not a port.", "Give a number from 1 to 65535.")
        self._dispatcher, self._run, self._inside = dispatcher, run, inside
        with self._socket():  # So that a run which cannot come up fails here.
            pass
        try:
            self._listener = socket.create_server(("127.0.0.1", local))
        except OSError as error:
            cause = f"Cannot listen on port {local} here: {os.strerror(error.errno or 0)}."
            raise ShepherdError(cause, "Choose another local port, or 0 for any free one.") from error
        self.port: int = self._listener.getsockname()[1]
        self._open: set[socket.socket] = {self._listener}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                self._open.add(outer := self._listener.accept()[0])
                threading.Thread(target=self._serve, args=(outer,), daemon=True).start()

    def _socket(self) -> socket.socket:
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
            receiver.bind(f"{directory}/socket")
            self._dispatcher.call(self._run, inspecting.dial, directory)
            made = socket.socket(fileno=socket.recv_fds(receiver, 1, 1)[1][0])
        if sys.platform != "darwin":
            return made
        made.close()  # macOS can empty a socket whose sender closed it in flight. Runs there have the host's network.
        return wire.dialer()

    def _connect(self) -> socket.socket:
        """To the port on IPv4's loopback, or else on IPv6's, where alone a server for `localhost` may listen."""
        try:
            return self._connected("::ffff:127.0.0.1")
        except ConnectionRefusedError as refused:
            try:
                return self._connected("::1")
            except OSError:
                raise refused from None

    def _connected(self, address: str) -> socket.socket:
        inner = self._socket()
        try:
            inner.connect((address if inner.family == socket.AF_INET6 else "127.0.0.1", self._inside))
        except OSError:
            inner.close()
            raise
        return inner

    def _serve(self, outer: socket.socket) -> None:
        try:
            with outer, self._connect() as inner:
                self._open.add(inner)
                (upward := threading.Thread(target=_pump, args=(outer, inner), daemon=True)).start()
                _pump(inner, outer)
                upward.join()
                self._open.discard(inner)
        except (OSError, ShepherdError) as error:
            logging.getLogger("shepherd").warning("Cannot reach port %d of the run: %s", self._inside, error)
        self._open.discard(outer)

    def close(self) -> None:
        for one in list(self._open):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _pump(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
