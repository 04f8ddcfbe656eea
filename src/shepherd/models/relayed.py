"""A request that someone else's agent made, as a `ModelCall`, and the model that sends it on as it was."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from shepherd import models
from shepherd.errors import Invalid
from shepherd.models import chat, serving
from shepherd.models.remote import PROTOCOLS, Remote
from shepherd.models.settings import Settings
from shepherd.models.wire import Json
from shepherd.trace.effects import ModelCall
from shepherd.trace.objects import canonical
from shepherd.trace.outcomes import Reply

_IN_THE_CALL = ("model", "messages", "input", "system", "instructions", "tools", "stream", "stream_options")
_SETTINGS = {"temperature": "temperature", "top_p": "top_p"} | dict.fromkeys(
    ("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"
)
_MEDIA = ("image", "image_url", "input_image", "file", "input_file", "document", "input_audio")


class Relayed:
    """`call` is the request as handlers and the trace have it. Its own settings are laid over the task's."""

    def __init__(self, provider: str, body: Json, headers: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        self._provider, self._body, self._headers = provider, body, dict(headers)
        try:
            self.call = _read(provider, body, settings)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"The request is not in the protocol's form ({type(error).__name__}: {error})."
            raise Invalid(cause, "Check its model, messages and tools.") from None

    @property
    def name(self) -> str:
        return self.call.model

    def complete(self, call: ModelCall) -> Reply:
        remote = Remote(models.name_of(self.name))
        if call != self.call:  # A handler has changed it.
            return remote.complete(call)
        body, tokens = self._body, Settings.of(call.settings).tokens
        if self._provider == chat.PROVIDER:
            # The joining of a stream keeps one choice and no log probabilities.
            streams = body.get("stream") and not (tokens or body.get("logprobs") or (body.get("n") or 1) > 1)
            body = {key: value for key, value in body.items() if not key.startswith("stream")}
            body |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
            body |= chat.TOKEN_FLAGS if tokens else {}
        reply, response = remote.send(call, body, self._headers)
        if response is None or (tokens and not self._body.get("logprobs")):
            return reply
        kept = {key: value for key, value in response.items() if key not in serving.ECHOED}
        return replace(reply, details=reply.details | {"response": json.dumps(kept)})


def _read(provider: str, body: Json, settings: Mapping[str, Any]) -> ModelCall:
    if not models.is_remote(f"{provider}:" + body["model"]):
        raise ValueError(f"{body['model']!r:.60} is not a model's name")
    call: ModelCall = PROTOCOLS[provider].call(body)
    given = {key: value for key, value in body.items() if value is not None and key not in _IN_THE_CALL}
    own = {_SETTINGS[key]: given.pop(key) for key in list(given) if key in _SETTINGS}
    chosen = {**settings, **own, "extra": {provider: given}}
    Settings.of(chosen)
    messages = call.messages
    if media := list(_media([body.get("messages"), body.get("input")])):
        # A message only names its images. With their digest, a replay still sees that one has changed.
        digest = hashlib.sha256(canonical(media).encode()).hexdigest()
        messages = [*messages[:-1], replace(messages[-1], native={"media": digest})]
    canonical([chosen, [vars(tool) for tool in call.tools]])  # Raises for what the store cannot hold.
    return replace(call, messages=messages, settings=chosen)


def _media(value: Any) -> Iterator[Json]:
    if isinstance(value, dict) and value.get("type") in _MEDIA:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _media(inner)
