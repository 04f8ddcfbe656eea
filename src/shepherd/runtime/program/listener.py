"""A port of the driver's, in a run's network."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from shepherd.sandbox.base import Sandbox

MAX_CONNECTIONS = 64
# In a network of the run's own, these never change, so a revived agent finds them. No grant sends this host through
# the proxy.
HOST, KEY = "127.0.0.2", "shepherd-keeps-the-real-key"


def address(port: int, *, private: bool) -> tuple[str, int]:
    return (HOST, port) if private else ("127.0.0.1", 0)


def dummy_key(*, private: bool) -> str:
    """Anyone on the host can reach the ports of a run that has no network of its own."""
    return KEY if private else f"shepherd-{secrets.token_hex(16)}"


class Listener:
    """A `Service` that gives each connection to `serve`, in a thread. With port 0, the system chooses one."""

    def __init__(self, address: tuple[str, int], serve: Callable[[socket.socket], None]) -> None:
        self.address, self._serve = address, serve
        self._sockets: set[socket.socket] = set()

    @property
    def port(self) -> int:
        return self.address[1]

    def attach(self, sandbox: Sandbox) -> None:
        self.listen(sandbox.tcp_socket())

    def listen(self, server: socket.socket) -> None:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(self.address)
        server.listen(128)
        server.settimeout(0.5)  # Not every system wakes an `accept` on shutdown.
        self.address = server.getsockname()
        self._sockets.add(server)
        threading.Thread(target=self._accept, args=(server,), daemon=True).start()

    def detach(self) -> None:
        sockets, self._sockets = self._sockets, set()
        for one in list(sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def _accept(self, server: socket.socket) -> None:
        with server:
            while server in self._sockets:
                with suppress(OSError):
                    client, _ = server.accept()
                    if len(self._sockets) > MAX_CONNECTIONS:
                        client.close()
                        continue
                    self._sockets.add(client)
                    threading.Thread(target=self._work, args=(client,), daemon=True).start()

    def _work(self, client: socket.socket) -> None:
        try:
            with client, suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._serve(client)
        finally:
            self._sockets.discard(client)
