"""A model behind one of the three protocols."""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.models import chat, faults, messages, prices, responses, tokens, warming, wire
from shepherd.models.client import Client, connect
from shepherd.models.interface import wanted
from shepherd.models.settings import Settings, warn_once
from shepherd.models.wire import Json
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message, Usage
from shepherd.trace.outcomes import Reply

PROTOCOLS: dict[str, Any] = {module.PROVIDER: module for module in (messages, responses, chat)}
FIRST_WAIT = 0.5
PATIENCE = 60  # Seconds of silence, after which the user is told what the run waits for.
_LONGEST_BACKOFF = 30
_LONGEST_WAIT = 300  # A server that asks for more ends the run, which can be resumed then.
_BEFORE_READING = ("response.created", "response.queued", "response.in_progress", "ping")


class _ImagesRefused(ShepherdError):
    _recorded_as = "shepherd.errors:ShepherdError"


class Remote:
    """The SDKs' own retries are off, as they do not cover a stream that breaks. Nothing of a broken reply is used."""

    def __init__(self, name: str) -> None:
        self.name = str(name)
        self._provider, _, self._model = name.partition(":")

    def complete(self, call: ModelCall) -> Reply:
        """A model that cannot see may still read a picture. That must not end its run, or every resume of it."""
        try:
            return self.send(call, self._request(call), {})[0]
        except _ImagesRefused as error:
            if not any(message.role == "tool" and message.images for message in call.messages):
                raise
            blind = replace(call, messages=list(map(_without_images, call.messages)))
            reply = self.send(blind, self._request(blind), {})[0]
            warn_once(f"{error.cause} The images in tools' results are left out, and the model is told so.")
            return replace(reply, details=reply.details | {"images_refused": True})

    def _request(self, call: ModelCall) -> Json:
        if self._provider == chat.PROVIDER:
            return chat.request(call, self._model, connect(self._provider).url)
        request = messages.request if self._provider == messages.PROVIDER else responses.request
        return request(call, self._model)

    def send(self, call: ModelCall, body: Json, headers: dict[str, str]) -> tuple[Reply, Json | None]:
        """The reply to a request, and the response that it was read from."""
        settings = Settings.of(call.settings)
        if settings.tokens and self._provider != chat.PROVIDER:
            raise ShepherdError(f"{self.name} cannot give token ids.", f"Use openai-chat:{self._model}.")
        client = connect(self._provider)
        keys = warming.prefixes(call, client.url) if settings.cache else []
        for attempt in itertools.count():
            with warming.turn(keys, min(settings.lifetime, 3600)) as warmed, self._patience(client) as answered:
                try:
                    return self._ask(client, body, headers, settings, (warmed, answered))
                except Exception as error:
                    if isinstance(error, ShepherdError) and not isinstance(error, wire.Broken):
                        raise
                    fault = faults.of(error, client, has_images=any(message.images for message in call.messages))
                    client.reached |= not isinstance(error, client.sdk.APIConnectionError)
            cause = client.without_keys(fault.cause)[:500].rstrip(".")
            if fault.full and call.purpose != "ask":  # The agent loop records this, and compacts.
                return Reply(usage=Usage(), stop="full", details={"error": cause}), None
            if fault.images:
                raise _ImagesRefused(f"{self.name} refused an image: {cause}.", fault.hint)
            if fault.stale and not attempt:
                continue
            if (fault.wait or 0) > _LONGEST_WAIT:
                raise ShepherdError(f"{self.name} failed: {cause}.", f"Resume the run in {fault.wait:.0f} s, as it asks.")
            # A server that has never answered is more likely mistyped than down.
            if not fault.passing or attempt >= (settings.retries if client.reached else min(settings.retries, 2)):
                raise ShepherdError(f"{self.name} failed{f' {attempt + 1} times' * bool(attempt)}: {cause}.", fault.hint)
            backoff = min(FIRST_WAIT * 2 ** min(attempt, 10), _LONGEST_BACKOFF)
            wait = (fault.wait or backoff) * random.SystemRandom().uniform(1, 1.25)
            logging.getLogger("shepherd").warning("%s: %s. Trying again in %.1f s.", self.name, cause, wait)
            _sleep(wait)
        raise AssertionError

    @contextmanager
    def _patience(self, client: Client) -> Iterator[Callable[[], None]]:
        """Say what is waited for, unless what this gives is called in time."""
        text = f"{self.name}: no answer from {client.route} after {PATIENCE} s. Still waiting."
        timer = threading.Timer(PATIENCE, logging.getLogger("shepherd").warning, ("%s", text))
        timer.daemon = True
        timer.start()
        try:
            yield timer.cancel
        finally:
            timer.cancel()

    def _ask(
        self, client: Client, body: Json, headers: dict[str, str], settings: Settings, on_begin: Sequence[Callable[[], None]]
    ) -> tuple[Reply, Json]:
        protocol = PROTOCOLS[self._provider]
        wanted.get()()
        if body.get("stream"):
            with client.stream(protocol.PATH, body, settings.timeout, headers) as events:
                client.reached = True
                response = protocol.gather(_watched(events, on_begin))
        else:
            response = client.post(protocol.PATH, body, settings.timeout, headers)
            client.reached = True
            for tell in on_begin:
                tell()
        reply: Reply = protocol.reply(response, self._model)
        limit = body.get("max_output_tokens")
        if reply.stop == "end" and limit and (reply.usage.output_tokens or 0) >= limit:
            reply = replace(reply, stop="length")  # llama.cpp calls every response complete.
        if settings.tokens:
            root = client.url.removesuffix("/v1")
            exact = tokens.exact(body, response, lambda path, data: client.post(root + path, data, settings.timeout, {}))
            reply = replace(reply, details=exact)
        long_lived = self._provider == messages.PROVIDER and settings.lifetime > 300
        return prices.priced(reply, self._model, client.url + "/", long_lived=long_lived), response


def _without_images(message: Message) -> Message:
    if message.role != "tool" or not message.images:
        return message
    return replace(message, text=f"{message.text}\n[You cannot be shown this result's images.]", images=())


def _watched(events: Iterator[Json], on_begin: Sequence[Callable[[], None]]) -> Iterator[Json]:
    cold, check = True, wanted.get()
    for event in events:
        check()
        if cold and event.get("type") not in _BEFORE_READING:
            cold = False
            for tell in on_begin:
                tell()
        yield event


def _sleep(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        wanted.get()()
