"""Putting a summary in the place of a conversation that has grown too long.

Each choice here is a function of the trace alone, so that a resume or a replay makes it again.
"""

from collections.abc import Sequence
from dataclasses import replace

from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message
from shepherd.trace.outcomes import Reply

ASK = (
    "The conversation is too long to go on. Write a summary from which you can carry on with the task: what the user "
    "has said, what is done, what was learned, which files matter, and what is left. Reply in text, with no tool call."
)
_SUMMARY = "The work so far has been summarized, to make room. Its files are still in place.\n\n{}\n\nGo on from there."
_SHARE = 0.85  # Of a known context window. The rest is for the summary.
_CHARACTERS_A_TOKEN = 3  # On the low side, as for code.
_TOKENS_AN_IMAGE = 1600  # Providers scale a large one down to about this.


def is_due(request: ModelCall, last: Reply) -> bool:
    """Whether `request`, which follows the reply `last`, is past the mark."""
    limit = request.settings.get("compact_at")
    if limit is None:
        limit = int(_SHARE * last.details.get("context_window", 0))
    if type(limit) is not int or limit <= 0:
        return False
    if last.usage.input_tokens is None:
        return _tokens(request.messages) > limit
    added = _tokens(request.messages[last_reply(request.messages) + 1 :])
    return last.usage.input_tokens + (last.usage.output_tokens or 0) + added > limit


def request(turn: ModelCall, failures: int) -> ModelCall:
    """At first the turn itself with a question added, which the cache holds.

    After that has not fitted or has got no summary: the conversation as plain text, cut to half as much each time.
    """
    if not failures:
        return replace(turn, messages=[*turn.messages, Message("user", ASK)], purpose="compact")
    fitted = _size(turn.messages[: last_reply(turn.messages)])
    room = max(max(fitted * 3 // 4, 4000) >> (failures - 1), 500)
    text = _cut("\n\n".join(_cut(_plain(message), room // 4) for message in turn.messages), room)
    question = Message("user", f"<conversation>\n{text}\n</conversation>\n\n{ASK}")
    return replace(turn, messages=[question], system="", tools=(), purpose="compact")


def summary(reply: Reply) -> Message | None:
    """No earlier turn is kept beside it, since thinking blocks are valid only after the messages that led to them."""
    usable = reply.text.strip() and not reply.tool_calls and reply.stop in ("end", "length")
    return Message("user", _SUMMARY.format(reply.text.strip())) if usable else None


def last_reply(messages: Sequence[Message]) -> int:
    """The position of the last assistant's message, or 0."""
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "assistant"), 0)


def _plain(message: Message) -> str:
    calls = "".join(f"\n{call.name}({call.arguments})" for call in message.tool_calls)
    return f"[{message.role}] {message.text}{calls}"


def _size(messages: Sequence[Message]) -> int:
    return sum(len(_plain(message)) for message in messages)


def _tokens(messages: Sequence[Message]) -> int:
    return _size(messages) // _CHARACTERS_A_TOKEN + _TOKENS_AN_IMAGE * sum(len(message.images) for message in messages)


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room // 3]}\n[...]\n{text[-(room - room // 3) :]}"
