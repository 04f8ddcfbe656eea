"""The HTTP server that a wrapped agent takes for its provider. It adds the real key, and tells the run of each call."""

import hmac
import json
import select
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import h11
import httpx2

from shepherd.errors import ShepherdError
from shepherd.integrations.wrap import reading, upstream
from shepherd.models import addresses
from shepherd.models.prices import priced
from shepherd.models.wire import Json
from shepherd.trace.outcomes import Failed, Reply

MAX_BODY = 32 << 20
MAX_DEPTH = 100  # Of a request's JSON.
_MAX_HEAD = 64 << 10
_MAX_REPLY = 256 << 20
_RECORDED = {"/v1/messages": "anthropic", "/v1/responses": "openai", "/v1/chat/completions": "openai-chat"}
# Passed on, and no step. The key opens nothing else: no stored files, batches or account settings.
_PASSED = {
    ("POST", "/v1/messages/count_tokens"),
    ("POST", "/v1/responses/input_tokens"),
    ("POST", "/v1/responses/compact"),
    ("GET", "/v1/models"),
}
_OWN_HEADERS = set(
    b"host connection keep-alive upgrade te trailer expect transfer-encoding content-length content-encoding "
    b"accept-encoding authorization x-api-key proxy-authorization cookie set-cookie".split()
)
_Headers = Iterable[tuple[bytes, bytes]]
Answer = Callable[[Reply | Failed], None]


class Recording(Protocol):
    def ask(self, provider: str, body: Json, wanted: Callable[[], bool]) -> tuple[Json, Answer]:
        """Hold a request for as long as need be. Gives what to send in its place, and whom to tell the outcome."""


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class _Client:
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
            if len(data) > MAX_BODY:
                raise _Refusal(413, f"a request may hold {MAX_BODY >> 20} MiB")
        return bytes(data)

    def is_there(self) -> bool:
        poll = select.poll()
        poll.register(self._link, select.POLLIN)
        return not poll.poll(0) or bool(self._link.recv(1, socket.MSG_PEEK))

    def send(self, *events: h11.Event) -> None:
        self._link.sendall(b"".join(self.http.send(event) or b"" for event in events))

    def respond(self, status: int, headers: _Headers, data: bytes) -> None:
        head = h11.Response(status_code=status, headers=[*headers, (b"content-length", b"%d" % len(data))])
        self.send(head, h11.Data(data), h11.EndOfMessage())

    def refuse(self, status: int, reason: str) -> None:
        """An error in a form that both vendors' SDKs show. The rest of the request is read, or they would see a reset."""
        error = {"type": "error", "error": {"type": "shepherd_gateway", "message": f"Shepherd's gateway: {reason}."}}
        with suppress(h11.LocalProtocolError):  # A response has begun, or this one is to have no body.
            headers = [(b"content-type", b"application/json"), (b"connection", b"close")]
            self.respond(status, headers, json.dumps(error).encode())
        self._link.shutdown(socket.SHUT_WR)
        self._link.settimeout(2)
        while self._link.recv(1 << 20):
            pass


class Gateway:
    """With a `key`, only a request that has it is served."""

    def __init__(self, recording: Recording, vendors: dict[str, upstream.Upstream], key: str | None) -> None:
        self._recording, self._vendors, self._key = recording, vendors, key
        direct = {pattern: None for vendor in vendors.values() for pattern in addresses.direct(vendor.base)}
        self._http = httpx2.Client(timeout=httpx2.Timeout(3600, connect=15), mounts=direct)

    def close(self) -> None:
        self._http.close()

    def serve(self, link: socket.socket) -> None:
        client = _Client(link)
        try:
            while isinstance(request := client.next(), h11.Request):
                self._handle(client, request)
                if client.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                client.http.start_next_cycle()
        except h11.RemoteProtocolError as error:
            client.refuse(error.error_status_hint, "this is not valid HTTP, or its head is too long")
        except _Refusal as refusal:
            client.refuse(refusal.status, refusal.reason)
        except ShepherdError as error:
            client.refuse(503, error.cause.rstrip("."))

    def _route(self, request: h11.Request) -> tuple[str | None, upstream.Upstream]:
        """The protocol of a request that is to be recorded, and where it goes."""
        method, path, headers = request.method.decode(), _target(request).partition("?")[0], dict(request.headers)
        given = [headers.get(b"x-api-key", b""), headers.get(b"authorization", b"").removeprefix(b"Bearer ")]
        if self._key and not any(hmac.compare_digest(one, self._key.encode()) for one in given):
            raise _Refusal(401, "use the key in ANTHROPIC_API_KEY or OPENAI_API_KEY")
        if headers.get(b"upgrade", b"").lower() == b"websocket":
            raise _Refusal(426, "WebSockets are not served, so use plain HTTP")
        provider = _RECORDED.get(path) if method == "POST" else None
        if not provider and (method, path) not in _PASSED:
            raise _Refusal(404, f"only model calls are served: POST {', '.join(_RECORDED)}")
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise _Refusal(415, "a request may not be compressed")
        ours = path.startswith("/v1/messages") or (method == "GET" and b"anthropic-version" in headers)
        if (vendor := "anthropic" if ours else "openai") not in self._vendors:
            raise _Refusal(401, f"set {vendor.upper()}_API_KEY or {vendor.upper()}_BASE_URL where shepherd runs")
        return provider, self._vendors[vendor]

    def _handle(self, client: _Client, request: h11.Request) -> None:
        provider, vendor = self._route(request)
        data = client.body()
        ours = {name.encode(): value.encode() for name, value in vendor.credentials.items()}
        # Betas add up. Any other header of the user's takes the place of the agent's.
        theirs = [pair for pair in _theirs(request.headers) if pair[0] not in ours or pair[0] == b"anthropic-beta"]
        headers = [*theirs, *ours.items()]
        url = vendor.base + _target(request).removeprefix("/v1")
        outcomes: list[Reply | Failed] = []
        answer: Answer = lambda _: None  # noqa: E731
        if provider:
            body = _parse(data)
            sent, answer = self._recording.ask(provider, body, client.is_there)
            data = data if sent is body else json.dumps(sent, separators=(",", ":")).encode()

        def settle(outcome: Reply | Failed) -> None:
            """The run hears of an outcome once, and before the agent can act on the whole of it."""
            if provider and not outcomes:
                outcomes.append(outcome)
                model = str(body.get("model"))
                answer(priced(outcome, model, vendor.base) if isinstance(outcome, Reply) else _without_keys(outcome))

        try:
            with self._http.stream(request.method.decode(), url, headers=headers, content=data) as response:
                _relay(response, client, lambda got: settle(reading.reply(provider, got)) if provider else None, settle)
        except (httpx2.HTTPError, httpx2.InvalidURL, h11.LocalProtocolError, RuntimeError) as error:
            reason = f"the connection to the provider failed ({type(error).__name__})"
            settle(reading.failed(f"{reason[0].upper()}{reason[1:]}.", "Check the network, and the base URL."))
            raise _Refusal(502, reason) from error
        finally:
            settle(reading.failed("The call was given up before its reply ended."))


def _target(request: h11.Request) -> str:
    """Some SDKs take `/v1` for a part of Anthropic's base URL."""
    target = request.target.decode()
    return f"/v1{target}" if target.startswith("/messages") else target


def _relay(response: httpx2.Response, client: _Client, read: Callable[[bytes | list[Json]], None], settle: Answer) -> None:
    status, headers = response.status_code, _theirs(response.headers.raw)
    if response.is_success and "text/event-stream" in response.headers.get("content-type", ""):
        stream = reading.Stream()
        client.send(h11.Response(status_code=status, headers=headers))
        for piece in _pieces(response):
            stream.feed(piece)
            if stream.ended:
                read(stream.events)
            client.send(h11.Data(piece))
        stream.feed(b"\n\n")
        read(stream.events)
        client.send(h11.EndOfMessage())
        return
    data = b"".join(_pieces(response))
    if response.is_success:
        read(data)
    else:
        data = upstream.without_keys(data)
        settle(reading.failed(f"The provider answered {status}: {data[:1000].decode(errors='replace')}"))
    client.respond(status, headers, data)


def _pieces(response: httpx2.Response) -> Iterable[bytes]:
    size = 0
    for piece in response.iter_bytes():
        if (size := size + len(piece)) > _MAX_REPLY:
            raise _Refusal(502, f"a reply may hold {_MAX_REPLY >> 20} MiB")
        yield piece


def _theirs(headers: _Headers) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _OWN_HEADERS]


def _without_keys(outcome: Failed) -> Failed:
    return replace(outcome, message=upstream.without_keys(outcome.message.encode(errors="replace")).decode())


def _parse(data: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        level = [body := json.loads(data)]
        for _ in range(MAX_DEPTH):
            inner = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
            level = [value for values in inner for value in values]
        if isinstance(body, dict) and not level:
            return body
    raise _Refusal(400, f"the body must be a JSON object, at most {MAX_DEPTH} levels deep")
