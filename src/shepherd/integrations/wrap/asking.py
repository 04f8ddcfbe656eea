"""Telling, from a wrapped agent's requests, when its user has asked something new."""

import re
from itertools import takewhile

from shepherd.models.wire import Json
from shepherd.trace.effects import ModelCall

_ADDED = re.compile(r"<([a-z]+[-_][\w-]+)>.*?</\1>|\[Request interrupted[^]]*\]", re.S)  # By the agent itself.
_CUT_OFF = re.compile(r"\[Request interrupted|<turn_aborted>|Tool execution (was interrupted|aborted)")


def without_instructions(body: Json) -> Json:
    """A request less the system messages among its conversation, which the record has as the user's."""
    lists = {key: body[key] for key in ("messages", "input") if isinstance(body.get(key), list)}
    return body | {key: [one for one in messages if not _is_system(one)] for key, messages in lists.items()}


def _is_system(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer") and "tools" not in message


class Asking:
    """`at_work` is whether the last reply called a tool. A user message then is the agent's own, as to a subagent."""

    def __init__(self) -> None:
        self.at_work = False
        self._last: tuple[int, str] | None = None

    def new_prompt(self, call: ModelCall) -> str | None:
        tail = list(takewhile(lambda message: message.role != "assistant", reversed(call.messages)))
        texts = (_ADDED.sub("", message.text).strip() for message in tail if message.role == "user")
        if not (text := next(filter(None, texts), None)) or self._last == (len(call.messages), text):
            return None
        continues = self.at_work or any(message.role == "tool" for message in tail)
        if continues and not any(_CUT_OFF.search(message.text) for message in tail):
            return None
        self._last = len(call.messages), text
        return text
