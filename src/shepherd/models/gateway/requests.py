"""What a client may ask of the gateway, and its request read as a `ModelCall`."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shepherd.models import responses
from shepherd.models.remote import PROTOCOLS
from shepherd.models.wire import Json
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message
from shepherd.trace.objects import canonical

MAX_BODY = 32 << 20
MAX_DEPTH = 100  # Of a request's JSON.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)  # From reading JSON of the wrong shape.
_CALLS = {"POST /v1/messages": "anthropic", "POST /v1/responses": "openai", "POST /v1/chat/completions": "openai-chat"}
# Passed on, and no step. The key opens nothing else: no stored files, batches or account settings.
_PASSED = (
    "POST /v1/messages/count_tokens",
    "POST /v1/responses/input_tokens",
    "POST /v1/responses/compact",
    "GET /v1/models",
)
FEATURES = ("anthropic-beta", "openai-beta", "x-openai-internal-codex-responses-lite")
_CODES = {400: "invalid_request", 403: "denied", 404: "not_found"}
_MEDIA = ("image", "image_url", "input_image", "file", "input_file", "document", "input_audio")


class Response(NamedTuple):
    status: int
    content_type: str
    content: bytes

    @classmethod
    def error(cls, status: int, text: str, code: str | None = None) -> "Response":
        """In a form that both vendors' SDKs show."""
        error = {"type": "invalid_request_error", "code": code or _CODES.get(status, "shepherd_gateway"), "message": text}
        return cls(status, "application/json", json.dumps({"type": "error", "error": error}).encode())


class Refusal(Exception):
    """A request that goes no further, and is no step."""

    def __init__(self, status: int, reason: str) -> None:
        self.response = Response.error(status, f"Shepherd's gateway: {reason}.")


def route(method: str, path: str) -> str | None:
    """The protocol of a model call, or `None` for a request that is only passed on."""
    if (line := f"{method} {path}") not in _CALLS and line not in _PASSED:
        raise Refusal(404, f"only model calls are served: {', '.join(_CALLS)}")
    return _CALLS.get(line)


def require_size(size: int) -> None:
    if size > MAX_BODY:
        raise Refusal(413, f"a request may hold {MAX_BODY >> 20} MiB")


@dataclass(frozen=True)
class Request:
    """A model call as its client sent it. `headers` are those that choose a provider's features."""

    provider: str
    body: Json
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, provider: str, data: bytes, headers: Mapping[str, str]) -> "Request":
        require_size(len(data))
        with suppress(ValueError, RecursionError):
            level = [body := json.loads(data)]
            for _ in range(MAX_DEPTH):
                inner = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
                level = [value for values in inner for value in values]
            if isinstance(body, dict) and not level:
                return cls(provider, body, {name: headers[name] for name in FEATURES if name in headers})
        raise Refusal(400, f"the body must be a JSON object, at most {MAX_DEPTH} levels deep")

    @property
    def messages_key(self) -> str:
        return "input" if self.provider == "openai" else "messages"

    @property
    def offers_tools(self) -> bool:
        with suppress(*MALFORMED):
            return bool(responses.offered(self.body))
        return bool(self.body.get("tools"))

    def call(self) -> ModelCall:
        """The request less its settings. Raises a `Refusal` if it is not in the protocol's form."""
        try:
            found: ModelCall = PROTOCOLS[self.provider].call(self.body)
            require_text(*found.messages, *(Message("user", tool.name + tool.description) for tool in found.tools))
            canonical([tool.parameters for tool in found.tools])  # Raises for what the store cannot hold.
            if not (media := list(_media(self.body.get(self.messages_key)))):
                return found
            # A message only names a file. With the digest, a replay still sees that one has changed.
            digest = hashlib.sha256(canonical(media).encode()).hexdigest()
            return replace(found, messages=[*found.messages[:-1], replace(found.messages[-1], native={"media": digest})])
        except MALFORMED as error:
            raise malformed(error) from None

    def as_recorded(self) -> ModelCall:
        """For one that is passed on whatever it holds: a shape that is not known here is recorded as it stands."""
        with suppress(Refusal):
            return self.call()
        return ModelCall(f"{self.provider}:{self.body.get('model', '')}", [Message("user", json.dumps(self.body))])


def malformed(error: Exception) -> Refusal:
    why = f"{type(error).__name__}: {error!s:.200}"
    return Refusal(400, f"the request is not in the protocol's form ({why}). Check its model, messages and tools")


def require_text(*messages: Message) -> None:
    for message in messages:
        texts = [message.text, message.call_id or "", *(one for call in message.tool_calls for one in vars(call).values())]
        "".join(texts)  # Raises `TypeError` for any that is not a string.


def _media(value: Any) -> Iterator[Json]:
    if isinstance(value, dict) and value.get("type") in _MEDIA:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _media(inner)
