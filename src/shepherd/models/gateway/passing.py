"""Passing a request on to its provider byte for byte, with the real key, and the response back as it arrives."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace

import h11
import httpx2

from shepherd.models import addresses
from shepherd.models.gateway import replies, upstream
from shepherd.models.gateway.requests import Refusal, Request
from shepherd.models.gateway.server import Client, Headers, Incoming
from shepherd.models.prices import priced
from shepherd.models.wire import Json
from shepherd.trace.outcomes import Failed, Reply

_MAX_REPLY = 256 << 20
_OWN_HEADERS = set(
    b"host connection keep-alive upgrade te trailer expect transfer-encoding content-length content-encoding "
    b"accept-encoding authorization x-api-key proxy-authorization cookie set-cookie".split()
)
Answer = Callable[[Reply | Failed], None]
# Holds a model call for as long as need be, and can test whether it is still wanted. It gives what to send in its place,
# and whom to tell the outcome.
Ask = Callable[[Request, Callable[[], bool]], tuple[Request, Answer]]


class Passing:
    """`wait` returns once the client may be sent something. The provider is at work meanwhile."""

    def __init__(
        self, vendors: dict[str, upstream.Upstream], ask: Ask | None = None, wait: Callable[[], object] = lambda: None
    ) -> None:
        self._vendors, self._ask, self._wait = vendors, ask, wait
        direct = {pattern: None for vendor in vendors.values() for pattern in addresses.direct(vendor.base)}
        self._http = httpx2.Client(timeout=httpx2.Timeout(3600, connect=15), mounts=direct)

    def close(self) -> None:
        self._http.close()

    def send(self, incoming: Incoming) -> None:
        if not (vendor := self._vendors.get(name := incoming.vendor)):
            raise Refusal(401, f"set {name.upper()}_API_KEY or {name.upper()}_BASE_URL where shepherd runs")
        ours = {name.encode(): value.encode() for name, value in vendor.credentials.items()}
        # Betas add up. Any other header of the user's takes the place of the agent's.
        theirs = [pair for pair in _theirs(incoming.headers) if pair[0] not in ours or pair[0] == b"anthropic-beta"]
        url, request, data = vendor.base + incoming.target.removeprefix("/v1"), incoming.request, incoming.data
        answer: Answer | None = None
        if request and self._ask:
            sent, answer = self._ask(request, incoming.client.is_there)
            data = data if sent is request else json.dumps(sent.body, separators=(",", ":")).encode()

        def settle(outcome: Reply | Failed) -> None:
            """The run hears of an outcome once, and before the agent can act on the whole of it."""
            nonlocal answer
            tell, answer = answer, None
            if tell and request:
                model = str(request.body.get("model"))
                tell(priced(outcome, model, vendor.base) if isinstance(outcome, Reply) else _without_keys(outcome))

        def read(response: bytes | list[Json]) -> None:
            if answer and request:
                settle(replies.reply(request.provider, response))

        try:
            with self._http.stream(incoming.method, url, headers=[*theirs, *ours.items()], content=data) as response:
                self._wait()
                _relay(response, incoming.client, read, settle)
        except (httpx2.HTTPError, httpx2.InvalidURL, h11.LocalProtocolError, RuntimeError) as error:
            self._wait()
            reason = f"the connection to the provider failed ({type(error).__name__})"
            settle(replies.failed(f"{reason[0].upper()}{reason[1:]}.", "Check the network, and the base URL."))
            raise Refusal(502, reason) from error
        finally:
            settle(replies.failed("The call was given up before its reply ended."))


def _relay(response: httpx2.Response, client: Client, read: Callable[[bytes | list[Json]], None], settle: Answer) -> None:
    status, headers = response.status_code, _theirs(response.headers.raw)
    if response.is_success and "text/event-stream" in response.headers.get("content-type", ""):
        stream = replies.Stream()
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
        settle(replies.failed(f"The provider answered {status}: {data[:1000].decode(errors='replace')}"))
    client.respond(status, headers, data)


def _pieces(response: httpx2.Response) -> Iterable[bytes]:
    size = 0
    for piece in response.iter_bytes():
        if (size := size + len(piece)) > _MAX_REPLY:
            raise Refusal(502, f"a reply may hold {_MAX_REPLY >> 20} MiB")
        yield piece


def _theirs(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _OWN_HEADERS]


def _without_keys(outcome: Failed) -> Failed:
    return replace(outcome, message=upstream.without_keys(outcome.message.encode(errors="replace")).decode())
