"""A provider's responses on their way to a client, read as outcomes."""

import json
import re
from contextlib import suppress
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.models import wire
from shepherd.models.gateway.requests import MALFORMED, require_text
from shepherd.models.remote import PROTOCOLS
from shepherd.trace.objects import canonical
from shepherd.trace.outcomes import Failed, Reply

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


def failed(cause: str, hint: str = "") -> Failed:
    return Failed.of(ShepherdError(cause, hint))


def reply(provider: str, response: bytes | list[wire.Json]) -> Reply | Failed:
    """`response` is a whole body, or the events of a stream."""
    protocol = PROTOCOLS[provider]
    try:
        found: Reply = protocol.reply(json.loads(response) if isinstance(response, bytes) else protocol.gather(response))
        require_text(found.message)
        canonical(found.native)
        return found
    except wire.Broken as error:
        return failed(f"The reply broke off: {error.cause}")
    except MALFORMED:
        return failed("The reply is not in the protocol's form.", "The agent got it as it was.")


class Stream:
    """Server-sent events, from pieces of any size. It is `ended` once the protocol's last event is in."""

    def __init__(self) -> None:
        self.events: list[wire.Json] = []
        self.ended = False
        self._rest = bytearray()
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> None:
        self._rest += piece
        if b"\n" in piece:
            *lines, rest = re.split(rb"\r?\n", bytes(self._rest))
            self._rest = bytearray(rest)
            for line in lines:
                if line.startswith(b"data:"):
                    self._data.append(line[5:].strip())
                elif not line and self._data:
                    self._take(b"\n".join(self._data))
                    self._data = []

    def _take(self, data: bytes) -> None:
        self.ended |= data == b"[DONE]"
        with suppress(ValueError, RecursionError):
            event: Any = json.loads(data)
            if isinstance(event, dict):
                self.events.append(event)
                self.ended |= event.get("type") in _LAST_EVENTS
