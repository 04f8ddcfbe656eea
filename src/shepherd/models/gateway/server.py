"""The gateway's HTTP server, for an agent that is a program of its own."""

import hmac
import select
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

import h11

from shepherd.errors import ShepherdError
from shepherd.models.gateway import requests
from shepherd.models.gateway.requests import Refusal, Request, Response

_MAX_HEAD = 64 << 10
Headers = Iterable[tuple[bytes, bytes]]


class Client:
    """One connection of the agent's."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self.http = link, h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)

    def next(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.http.they_are_waiting_for_100_continue:
                self.send(h11.InformationalResponse(status_code=100, headers=[]))
            self.http.receive_data(self._link.recv(1 << 16))
        return event

    def body(self) -> bytes:
        data = bytearray()
        while isinstance(event := self.next(), h11.Data):
            data += event.data
            requests.require_size(len(data))
        return bytes(data)

    def is_there(self) -> bool:
        with suppress(OSError, ValueError):
            poll = select.poll()
            poll.register(self._link, select.POLLIN)
            return not poll.poll(0) or bool(self._link.recv(1, socket.MSG_PEEK))
        return False

    def send(self, *events: h11.Event) -> None:
        self._link.sendall(b"".join(self.http.send(event) or b"" for event in events))

    def respond(self, status: int, headers: Headers, data: bytes) -> None:
        head = h11.Response(status_code=status, headers=[*headers, (b"content-length", b"%d" % len(data))])
        self.send(head, h11.Data(data), h11.EndOfMessage())

    def answer(self, response: Response, *headers: tuple[bytes, bytes]) -> None:
        self.respond(response.status, [(b"content-type", response.content_type.encode()), *headers], response.content)

    def refuse(self, refusal: Refusal) -> None:
        """The rest of the request is read, or the client would see a reset."""
        with suppress(h11.LocalProtocolError):  # A response has begun, or this one is to have no body.
            self.answer(refusal.response, (b"connection", b"close"))
        self._link.shutdown(socket.SHUT_WR)
        self._link.settimeout(2)
        while self._link.recv(1 << 20):
            pass


class Incoming:
    """A request that may be served. `request` is `None` unless it is a model call."""

    def __init__(self, client: Client, head: h11.Request, key: str | None) -> None:
        self.client, self.method, self.headers, target = client, head.method.decode(), head.headers, head.target.decode()
        # Some SDKs take `/v1` for a part of Anthropic's base URL.
        self.target, headers = f"/v1{target}" if target.startswith("/messages") else target, dict(head.headers)
        given = [headers.get(b"x-api-key", b""), headers.get(b"authorization", b"").removeprefix(b"Bearer ")]
        if key and not any(hmac.compare_digest(one, key.encode()) for one in given):
            raise Refusal(401, "use the key in ANTHROPIC_API_KEY or OPENAI_API_KEY")
        if headers.get(b"upgrade", b"").lower() == b"websocket":
            raise Refusal(426, "WebSockets are not served, so use plain HTTP")
        provider = requests.route(self.method, self.target.partition("?")[0])
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal(415, "a request may not be compressed")
        anthropics = self.target.startswith("/v1/messages") or (self.method == "GET" and b"anthropic-version" in headers)
        self.vendor, self.data = "anthropic" if anthropics else "openai", client.body()
        named = {name.decode(): value.decode("latin-1") for name, value in headers.items()}
        self.request = Request.parse(provider, self.data, named) if provider else None


def serve(link: socket.socket, handle: Callable[[Incoming], None], key: str | None) -> None:
    """Give each request on a connection to `handle`, which responds. With a `key`, only one that has it is served."""
    client = Client(link)
    try:
        while isinstance(head := client.next(), h11.Request):
            handle(Incoming(client, head, key))
            if client.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            client.http.start_next_cycle()
    except h11.RemoteProtocolError as error:
        client.refuse(Refusal(error.error_status_hint, "this is not valid HTTP, or its head is too long"))
    except Refusal as refusal:
        client.refuse(refusal)
    except ShepherdError as error:
        client.refuse(Refusal(503, error.cause.rstrip(".")))
