"""What `say` adds to a wrapped agent's requests.

The agent never learns of a note, so the gateway adds it to every later request of that conversation, and always
at the same place, which keeps the provider's cache.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from shepherd.history.trace import Trace
from shepherd.trace.commit import Commit, kind
from shepherd.trace.effects import ModelCall, Say
from shepherd.trace.outcomes import Failed, Reply


class Notes:
    def __init__(self, trace: Trace) -> None:
        self._texts: dict[str, str] = {}  # By the step that said each.
        # For each note that was sent: how many messages came before it, and a digest of the last of those.
        self.places: dict[str, list[Any]] = {}
        self._has_tools = False
        for commit in trace:
            if kind(commit) == Say.kind:
                self.record(commit)
            elif kind(commit) == ModelCall.kind and isinstance(reply := commit.outcome, Reply):
                self.places |= reply.details.get("said", {})
                self._has_tools = self._has_tools or bool(getattr(commit.effect, "tools", ()))

    def add(self, step: int, text: str) -> None:
        self._texts[str(step)] = text

    def record(self, commit: Commit) -> None:
        if isinstance(commit.effect, Say) and not isinstance(commit.outcome, Failed):
            self.add(commit.step, commit.effect.text)

    def is_aside(self, body: dict[str, Any]) -> bool:
        """Whether a request is apart from the agent's work, as one for a title is."""
        return self._has_tools and not body.get("tools")

    def insert(self, body: dict[str, Any], field: str) -> dict[str, Any]:
        """`body` with the notes among its messages, which are `body[field]`. With none to add, `body` itself."""
        messages = body.get(field)
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
            return body
        aside = self.is_aside(body)
        self._has_tools |= bool(body.get("tools"))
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
        return body | {field: merged} if due else body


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
