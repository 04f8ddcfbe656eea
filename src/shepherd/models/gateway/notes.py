"""What `say` adds to the requests of someone else's agent.

The agent never learns of a note, so the gateway adds it to every later request of that conversation, and always
at the same place, which keeps the provider's cache.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shepherd.models.gateway.requests import Request
from shepherd.trace.commit import Commit, kind
from shepherd.trace.effects import ModelCall, Say
from shepherd.trace.outcomes import Failed, Reply


class Notes:
    def __init__(self, trace: Iterable[Commit] = ()) -> None:
        self._texts: dict[str, str] = {}  # By the step that said each.
        # For each note that was sent: how many messages came before it, and a digest of the last of those.
        self.places: dict[str, list[Any]] = {}
        self.has_tools = False  # Whether any request so far has offered one.
        for commit in trace:
            if kind(commit) == Say.kind:
                self.record(commit)
            elif kind(commit) == ModelCall.kind and isinstance(reply := commit.outcome, Reply):
                self.places |= reply.details.get("said", {})
                self.has_tools = self.has_tools or bool(getattr(commit.effect, "tools", ()))

    def __bool__(self) -> bool:
        return bool(self._texts)

    def drop_unsent(self) -> None:
        self._texts = {step: text for step, text in self._texts.items() if step in self.places}

    def add(self, step: int, text: str) -> None:
        self._texts[str(step)] = text

    def record(self, commit: Commit) -> None:
        if isinstance(commit.effect, Say) and not isinstance(commit.outcome, Failed):
            self.add(commit.step, commit.effect.text)

    def is_aside(self, request: Request) -> bool:
        """Whether a request is apart from the agent's work, as one for a title is."""
        return self.has_tools and not request.offers_tools

    def insert(self, request: Request) -> Request:
        """The request with the notes among its messages. With none to add, the request itself."""
        messages = request.body.get(request.messages_key)
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
            return request
        aside = self.is_aside(request)
        self.has_tools |= request.offers_tools
        due, end = [], _end_of_conversation(messages)
        for step, text in self._texts.items():
            if step not in self.places and not aside and end and _role(messages[end - 1]) != "assistant":
                self.places[step] = [end, _digest(messages[end - 1])]
            at, digest = self.places.get(step, (0, None))
            if 0 < at <= len(messages) and _digest(messages[at - 1]) == digest:
                due.append((at, int(step), text))
        merged = list(messages)
        for at, _, text in sorted(due, reverse=True):
            merged.insert(at, {"role": "user", "content": text})
        return replace(request, body=request.body | {request.messages_key: merged}) if due else request


def _role(message: Any) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _end_of_conversation(messages: list[Any]) -> int:
    """An agent may end a request with a reminder, which its next request no longer has. A note goes before that."""
    end = len(messages)
    while end and _role(messages[end - 1]) in ("system", "developer"):
        end -= 1
    return end


def _digest(message: Any) -> str:
    """Agents move their cache marks, and turn text into blocks to carry them. Neither changes this."""

    def words(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            value = [value[key] for key in sorted(value) if key not in ("cache_control", "type")]
        if isinstance(value, list):
            for item in value:
                yield from words(item)
        elif isinstance(value, str):
            yield value

    return hashlib.sha256(json.dumps(list(words(message))).encode()).hexdigest()[:16]
