"""The host's own services, at the same address in a run's network. A grant of `localhost:PORT` asks for one."""

from __future__ import annotations

import socket
import threading
from typing import TYPE_CHECKING

from shepherd.sandbox.net import addresses, proxy
from shepherd.trace.effects import Start

if TYPE_CHECKING:
    from shepherd.sandbox.base import Sandbox


def services(start: Start, main: proxy.Proxy) -> list[Local]:
    """For a run that has a network of its own."""
    granted = (addresses.split(host) for host in start.policy.hosts)
    names = {found[1]: found[0] for found in granted if found and found[0] in ("localhost", "127.0.0.1")}
    return [Local(start, name, port, main) for port, name in names.items() if port != proxy.PORT]


class Local(proxy.Proxy):
    """A proxy that has one target, and so speaks plain TCP. Each connection is noted with those of the run's proxy."""

    def __init__(self, start: Start, name: str, port: int, main: proxy.Proxy) -> None:
        super().__init__(start)
        self._name, self.port, self._main = name, port, main

    def attach(self, sandbox: Sandbox) -> None:
        listener = sandbox.tcp_socket()
        try:
            listener.bind(("127.0.0.1", self.port))
            listener.listen(1024)
        except OSError as error:
            listener.close()
            host = addresses.join(self._name, self.port)
            self._main._note("unreachable", host, f"{host} is served only through the proxy: {error.strerror}")
            return
        self._listener = listener
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        host = addresses.join(self._name, self.port)
        try:
            server = socket.create_connection((self._name, self.port), 30)
        except OSError as error:
            self._main._note("unreachable", host, f"could not reach {host}: {error.strerror or error}")
            return
        with self._held(self._main._reached(host, server)):
            server.settimeout(None)
            client.settimeout(None)
            proxy._relay(client, server, lambda: proxy._pump(client, server))
