"""A client's request with its settings, and the model that sends it on as it was."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.models import chat
from shepherd.models.gateway import serving
from shepherd.models.gateway.requests import MALFORMED, Request, malformed
from shepherd.models.remote import Remote
from shepherd.models.settings import Settings
from shepherd.models.wire import Json
from shepherd.trace.effects import ModelCall
from shepherd.trace.objects import canonical
from shepherd.trace.outcomes import Reply

_IN_THE_CALL = ("model", "messages", "input", "system", "instructions", "tools", "stream", "stream_options")
_LIMITS = {"anthropic": "max_tokens", "openai": "max_output_tokens", chat.PROVIDER: "max_tokens"}
# A request's fields, and the setting that each is.
_SETTINGS = {name: name for name in ("temperature", "top_p", "seed")} | dict.fromkeys(
    ("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"
)


class Relayed:
    """`call` is the request as handlers and the trace have it. Its own settings are laid over the task's.

    Raises a `Refusal` for a request that cannot be such a call.
    """

    def __init__(self, request: Request, settings: Mapping[str, Any]) -> None:
        self._request, call, theirs = request, request.call(), Settings.of(settings)
        given = {key: value for key, value in request.body.items() if value is not None and key not in _IN_THE_CALL}
        own = {_SETTINGS[key]: given.pop(key) for key in list(given) if key in _SETTINGS}
        chosen = {**settings, **own, "extra": {request.provider: theirs.extra_for(request.provider) | given}}
        try:
            if not models.is_remote(f"{request.provider}:" + request.body["model"]):
                raise ValueError(f"{request.body['model']!r:.60} is not a model's name")
            if not call.messages:
                raise ValueError("it has no messages")
            Settings.of(chosen)
            canonical(chosen)
        except ShepherdError as error:
            raise malformed(ValueError(error.cause)) from None
        except MALFORMED as error:
            raise malformed(error) from None
        self.call = replace(call, settings=chosen)

    @property
    def name(self) -> str:
        return self.call.model

    def complete(self, call: ModelCall) -> Reply:
        remote, request = Remote(models.name_of(self.name)), self._request
        if replace(call, settings=self.call.settings) != self.call:  # A handler has changed the conversation.
            return remote.complete(call)
        settings = Settings.of(call.settings)
        body, wants_logprobs = _with_settings(request, settings), request.body.get("logprobs")
        if request.provider == chat.PROVIDER:
            # The joining of a stream keeps one choice and no log probabilities.
            streams = body.get("stream") and not (settings.tokens or body.get("logprobs") or body.get("n", 1) != 1)
            body = {key: value for key, value in body.items() if not key.startswith("stream")}
            body |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
            body |= chat.TOKEN_FLAGS if settings.tokens else {}
        reply, response = remote.send(call, body, dict(request.headers))
        if response is None or (settings.tokens and not wants_logprobs):
            return reply
        kept = {key: value for key, value in response.items() if key not in serving.ECHOED}
        return replace(reply, details=reply.details | {"response": json.dumps(kept)})


def _with_settings(request: Request, settings: Settings) -> Json:
    """The body with what the task or a handler has set. Each setting goes in the field that the client used for it."""
    fields = {"temperature": "temperature", "top_p": "top_p", "max_tokens": _LIMITS[request.provider]}
    fields |= {"seed": "seed"} if request.provider == chat.PROVIDER else {}
    fields |= {_SETTINGS[key]: key for key, value in request.body.items() if key in _SETTINGS and value is not None}
    chosen = {field: getattr(settings, name) for name, field in fields.items()} | settings.extra_for(request.provider)
    return {key: value for key, value in (request.body | chosen).items() if value is not None}
