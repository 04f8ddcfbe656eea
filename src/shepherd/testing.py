"""A scripted model, for tests and demos. It stands in for intelligence only: all that it asks for is really done."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from shepherd.errors import ShepherdError
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import ToolCall
from shepherd.trace.outcomes import Reply

__all__ = ["Scripted", "call"]

_Turn: TypeAlias = "str | ToolCall | Sequence[str | ToolCall] | Reply | Callable[[ModelCall], _Turn]"


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A tool call for a script: `call("bash", command="ls")`."""
    return ToolCall("", tool, json.dumps(arguments))


class Scripted:
    """Answers from a list of turns, or from a function of the request.

    A turn is text, a `call(...)`, a list of those, a `Reply`, or a function that gives one. The n-th
    turn answers a conversation that holds n replies, so forks continue from the right place. A run that is
    compacted needs a function, as its count starts again.
    `calls` keeps every request. Token counts are unknown unless a `Reply` gives them.
    """

    def __init__(self, script: Sequence[_Turn] | Callable[[ModelCall], _Turn], *, name: str = "scripted") -> None:
        self.name = name
        self.calls: list[ModelCall] = []
        self._script = [script] if isinstance(script, str) else script

    def complete(self, call: ModelCall) -> Reply:
        self.calls.append(call)
        number = sum(message.role == "assistant" for message in call.messages)
        if not callable(self._script) and number >= len(self._script):
            raise ShepherdError(f"The script has no turn {number + 1}.", 'Add turns, or end with call("finish", ...).')
        turn = self._script if callable(self._script) else self._script[number]
        while callable(turn):
            turn = turn(call)
        if isinstance(turn, Reply):
            return turn
        parts = [turn] if isinstance(turn, str | ToolCall) else turn
        calls = [part for part in parts if isinstance(part, ToolCall)]
        named = [replace(one, id=one.id or f"call_{number}_{index}") for index, one in enumerate(calls)]
        return Reply("".join(part for part in parts if isinstance(part, str)), named)
