"""The one way out of a run: an HTTP proxy in the driver, which listens on the run's loopback.

Each set of granted hosts has its own password, so a nested task reaches only what it was granted, and
another user of a shared loopback nothing. A name is resolved once, and the checked address is dialled.
"""

from __future__ import annotations

import hmac
import socket
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import h11

from shepherd.sandbox.net import addresses
from shepherd.trace.effects import Start

if TYPE_CHECKING:
    from shepherd.sandbox.base import Sandbox

PORT = 61080  # The same in every fork that has a network of its own, as restored processes remember it.
_PATIENCE, _MAX_CONNECTIONS, _MAX_NOTES = 30.0, 128, 200
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NOT_PASSED = {b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade"}


class _Refused(Exception):
    """An HTTP status, and the reason."""


class Proxy:
    """A `Service`. `port` is known while it is attached."""

    def __init__(self, start: Start) -> None:
        self.port = PORT
        self._start = start
        self._grants: dict[bytes, tuple[str, ...]] = {}
        self._notes: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._listener: socket.socket | None = None
        self._open: set[socket.socket] = set()
        self.environment(start.policy.hosts)

    def environment(self, hosts: tuple[str, ...]) -> dict[str, str]:
        """The variables that lead programs to `hosts`. Loopback is the run's own, but for the names that are granted."""
        if not hosts:
            return {}
        user = "run:" + hmac.new(str(self._start.seed).encode(), repr(hosts).encode(), "sha256").hexdigest()[:24]
        self._grants[_basic(user)] = hosts
        named = {*hosts, *(found[0] for host in hosts if (found := addresses.split(host, 1)))}
        url, direct = f"http://{user}@127.0.0.1:{self.port}", [name for name in _LOOPBACK if name not in named]
        values = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join([*direct, "127.0.0.2"])}
        return values | {name.upper(): value for name, value in values.items()} | {"NODE_USE_ENV_PROXY": "1"}

    def take(self) -> list[dict[str, Any]]:
        """Notes on each host that was reached or refused since the last call."""
        with self._lock:
            notes, self._notes = self._notes, {}
        return list(notes.values())

    def _note(self, kind: str, host: str, text: str) -> None:
        with self._lock:
            if kind == "contact" or len(self._notes) < _MAX_NOTES:
                self._notes[text] = {"kind": kind, "host": host, "text": text}

    def attach(self, sandbox: Sandbox) -> None:
        listener = self._listener = sandbox.tcp_socket()
        try:
            listener.bind(("127.0.0.1", PORT))
        except OSError:  # The loopback is the host's, and another run has that port.
            listener.bind(("127.0.0.1", 0))
        listener.listen(1024)
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def detach(self) -> None:
        with self._lock:
            listener, self._listener = self._listener, None
            for connection in (*self._open, *filter(None, [listener])):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        room = threading.Semaphore(_MAX_CONNECTIONS)  # The descriptors are the driver's, which needs some too.

        def serve(client: socket.socket) -> None:
            try:
                with suppress(OSError, h11.ProtocolError), self._held(client):
                    self._serve(client)
            finally:
                room.release()

        listener.settimeout(2)  # On macOS a shutdown does not wake `accept`.
        with listener:
            while self._listener is listener and room.acquire():
                try:
                    threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()
                except (OSError, RuntimeError) as error:
                    room.release()
                    if self._listener is listener and not isinstance(error, TimeoutError):
                        time.sleep(0.1)

    @contextmanager
    def _held(self, connection: socket.socket) -> Iterator[socket.socket]:
        with connection:
            with self._lock:
                if self._listener is None:
                    raise ConnectionAbortedError
                self._open.add(connection)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                yield connection
            finally:
                with self._lock:
                    self._open.discard(connection)

    def _serve(self, client: socket.socket) -> None:
        """One request or one tunnel. Nothing after it is passed on, since nothing after it was checked."""
        client.settimeout(_PATIENCE)
        incoming = h11.Connection(h11.SERVER)
        with ExitStack() as stack:
            try:
                request = _next(incoming, client)
                if not isinstance(request, h11.Request):
                    return
                hosts = self._grants.get(dict(request.headers).get(b"proxy-authorization", b""))
                if hosts is None:
                    raise _Refused(407, "use the address in $http_proxy, with its password")
                name, port, path = _target(request)
                server, via = self._dial(hosts, name, port, tunnel=path is None)
                stack.enter_context(self._held(server))
            except h11.RemoteProtocolError:
                return _answer(client, 400, "this is not an HTTP request")
            except _Refused as refused:
                return _answer(client, *refused.args)
            client.settimeout(None)
            server.settimeout(None)
            if path is None:
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                server.sendall(incoming.trailing_data[0])
                _relay(client, server, lambda: _pump(client, server))
            else:
                authority = addresses.join(name, port).removesuffix(":80")
                headers = [(b"Host", authority.encode()), (b"Connection", b"close"), *_credentials(via)]
                headers += [pair for pair in request.headers.raw_items() if pair[0].lower() not in _NOT_PASSED]
                head = h11.Request(
                    method=request.method, target=f"http://{authority}{path}" if via else path, headers=headers
                )
                _relay(client, server, lambda: _forward(head, incoming, client, server))

    def _dial(
        self, hosts: tuple[str, ...], name: str, port: int, *, tunnel: bool
    ) -> tuple[socket.socket, SplitResult | None]:
        """A connection to the host, or to the user's own proxy, which is then given too."""
        host = addresses.join(name, port)

        def refusal(address: str | None) -> str | None:
            return addresses.refusal(hosts, name, port, address) or addresses.refusal(
                self._start.policy.hosts, name, port, address
            )

        try:
            if not (reason := refusal(None)):
                via = _upstream(name, port, "https" if tunnel else "http")
                found = _resolve(name, port, must=not via)
                allowed = [address for address in found if not refusal(address)]
                if via and not any(addresses.kind(address) == "loopback" for address in found):
                    if not (reason := next(filter(None, map(refusal, found)), None)):
                        return self._reached(host, _through(via, host if tunnel else None)), via
                elif allowed:
                    return self._reached(host, _connect(allowed, port)), None
                else:
                    reason = refusal(found[0])
        except (OSError, ValueError) as error:
            text = f"could not reach {host}: {getattr(error, 'strerror', None) or error}"
            self._note("unreachable", host, text)
            raise _Refused(502, text) from None
        self._note("refused", host, text := f"refused {host}: {reason}")
        raise _Refused(403, text)

    def _reached(self, host: str, server: socket.socket) -> socket.socket:
        self._note("contact", host, f"reached {host}")
        return server


def _basic(user: str) -> bytes:
    return b"Basic " + b64encode(user.encode())


def _next(connection: h11.Connection, source: socket.socket) -> Any:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(source.recv(1 << 16))
    return event


def _target(request: h11.Request) -> tuple[str, int, str | None]:
    """The name, the port and, unless it is a tunnel, the path."""
    target = request.target.decode("ascii", "replace")
    if request.method == b"CONNECT":
        if found := addresses.split(target):
            return *found, None
    elif target.lower().startswith("http://"):
        end = next((at for at in range(7, len(target)) if target[at] in "/?"), len(target))
        if found := addresses.split(target[7:end], 80):
            return *found, "/" + target[end:].removeprefix("/")
    raise _Refused(400, "ask for an http:// URL, or CONNECT to a host and port")


def _resolve(name: str, port: int, *, must: bool) -> list[str]:
    """Behind a proxy, outside names often resolve only there."""
    if name.endswith(".localhost"):
        name = "localhost"
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        if must:
            raise
        return []


def _connect(candidates: list[str], port: int) -> socket.socket:
    for address in candidates[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), 5)
    return socket.create_connection((candidates[-1], port), _PATIENCE)


def _upstream(name: str, port: int, scheme: str) -> SplitResult | None:
    proxies = getproxies()
    url = proxies.get(scheme) or proxies.get("all")
    return (
        urlsplit(url if "://" in url else f"http://{url}") if url and not proxy_bypass(addresses.join(name, port)) else None
    )


def _credentials(via: SplitResult | None) -> list[tuple[bytes, bytes]]:
    if via is None or via.username is None:
        return []
    return [(b"Proxy-Authorization", _basic(f"{unquote(via.username)}:{unquote(via.password or '')}"))]


def _through(via: SplitResult, tunnel: str | None) -> socket.socket:
    if via.scheme != "http":
        raise OSError("only an http:// proxy can be chained to, and yours is of another kind")
    try:
        port = via.port or 80
    except ValueError:  # Its message would quote a part of the address, which may be the password.
        raise OSError("the address of your own proxy is malformed") from None
    server = socket.create_connection((via.hostname, port), _PATIENCE)
    try:
        if tunnel:
            request = h11.Request(method="CONNECT", target=tunnel, headers=[(b"Host", tunnel.encode()), *_credentials(via)])
            server.sendall(h11.Connection(h11.CLIENT).send(request))
            reply = b""
            while not reply.endswith((b"\n\r\n", b"\n\n")) and len(reply) < 1 << 16 and (byte := server.recv(1)):
                reply += byte  # One at a time, as what follows is the host's.
            if not (status := reply[9:12].decode(errors="replace")).startswith("2"):
                raise OSError(f"your own proxy answered {status or 'nothing'}")
    except BaseException:
        server.close()
        raise
    return server


def _answer(client: socket.socket, status: int, reason: str) -> None:
    """The reason is in the status line too, which is all that most programs print."""
    text = f"Shepherd: {reason}".encode("ascii", "replace")
    challenge = b'Proxy-Authenticate: Basic realm="shepherd"\r\n' if status == 407 else b""
    head = b"HTTP/1.1 %d %s\r\n%sConnection: close\r\nContent-Length: %d\r\n\r\n" % (status, text, challenge, len(text) + 1)
    client.sendall(head + text + b"\n")
    client.shutdown(socket.SHUT_WR)
    while client.recv(1 << 16):  # Closing on unread data would reset the connection, and lose the answer.
        pass


def _forward(head: h11.Request, incoming: h11.Connection, client: socket.socket, server: socket.socket) -> None:
    outgoing = h11.Connection(h11.CLIENT)
    server.sendall(outgoing.send(head))
    while isinstance(event := _next(incoming, client), h11.Data):
        server.sendall(outgoing.send(event))
    server.sendall(outgoing.send(h11.EndOfMessage()))


def _pump(source: socket.socket, sink: socket.socket) -> None:
    while data := source.recv(1 << 18):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)


def _relay(client: socket.socket, server: socket.socket, upward: Callable[[], None]) -> None:
    """Both directions at once. A failure in one ends the other."""

    def run(work: Callable[[], None]) -> None:
        try:
            work()
        except (OSError, h11.ProtocolError):
            for connection in (client, server):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    (thread := threading.Thread(target=run, args=(upward,), daemon=True)).start()
    run(lambda: _pump(server, client))
    thread.join()
