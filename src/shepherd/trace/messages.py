"""A conversation with a model, in a form that belongs to no provider."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal, overload

from shepherd.errors import Invalid
from shepherd.trace import images
from shepherd.trace.images import Image
from shepherd.trace.objects import Links, Sink, Source, encode_record, load_record, object_id


@dataclass(frozen=True)
class Tool:
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is the JSON text that the model wrote, which may be malformed."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    """One turn. A `tool` message answers the call `call_id`.

    `native` is an assistant's turn as its provider sent it, with `protocol` and `model` keys that
    say who can take it back. Thinking and reasoning blocks live there.
    """

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    native: dict[str, Any] | None = None
    images: Sequence[Image] = ()

    def __post_init__(self) -> None:
        if self.images == ():
            return
        if not (isinstance(self.images, list | tuple) and all(isinstance(one, Image) for one in self.images)):
            raise Invalid(f"images={self.images!r:.60} is not a list of images.", "Write images=[sp.Image(PATH)].")
        if self.images and self.role == "assistant":
            raise Invalid("An assistant's message cannot hold an image.", "Put it in a user's message, or a tool's.")
        object.__setattr__(self, "images", tuple(self.images))


@dataclass(frozen=True)
class Usage:
    """Token counts and their cost in US dollars. `None` is unknown, and so is any sum with it.

    `input_tokens` is the whole prompt: it includes `cached_tokens` and `cache_write_tokens`.
    """

    input_tokens: int | None = 0
    cached_tokens: int | None = 0
    output_tokens: int | None = 0
    cache_write_tokens: int | None = 0
    cost: float | None = 0.0

    def __add__(self, other: Usage) -> Usage:
        pairs = {f.name: (getattr(self, f.name), getattr(other, f.name)) for f in fields(Usage)}
        sums: dict[str, Any] = {name: None if None in pair else sum(pair) for name, pair in pairs.items()}
        return Usage(**sums)

    @property
    def reuse(self) -> float | None:
        """The share of the input that came from the cache."""
        return self.cached_tokens / self.input_tokens if self.input_tokens and self.cached_tokens is not None else None


class Conversation(Sequence[Message]):
    """Messages as a hash chain, so that a request stores only what it adds to the one before.

    `id` names the whole sequence. A stored conversation is read only when a message is wanted.
    """

    def __init__(self, oid: str | None = None, source: Source | None = None) -> None:
        self.id = oid
        self._source = source
        self._link: tuple[Conversation, Message] | None = None

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Conversation:
        return messages if isinstance(messages, Conversation) else cls().plus(*messages)

    def plus(self, *messages: Message) -> Conversation:
        tip = self
        for message in messages:
            link, tip = (tip, message), Conversation()
            tip._link = link
            tip.id = object_id(_encode(*link))
        return tip

    def _links(self) -> Iterator[tuple[Conversation, Message]]:
        """Each message with all that came before it, from the last to the first."""
        tip = self
        while tip.id:
            if tip._link is None:
                assert tip._source
                data = load_record(tip._source, tip.id)
                tip._link = Conversation(data["before"], tip._source), decode_message(data["message"], tip._source)
            yield tip._link
            tip = tip._link[0]

    def unanswered(self) -> list[Message]:
        """The messages after the assistant's last. No earlier one is read."""
        return list(takewhile(lambda message: message.role != "assistant", (link[1] for link in self._links())))[::-1]

    def save(self, sink: Sink) -> None:
        tip, links, unsaved = self, self._links(), []
        while tip.id and not sink.has(tip.id):
            unsaved.append(link := next(links))
            tip = link[0]
        for link in reversed(unsaved):
            for image in link[1].images:
                images.save(image, sink)
            sink.put(_encode(*link))

    @cached_property
    def _messages(self) -> tuple[Message, ...]:
        return tuple(message for _, message in self._links())[::-1]

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Message, ...]: ...
    def __getitem__(self, index: int | slice) -> Message | tuple[Message, ...]:
        return self._messages[index]

    def __len__(self) -> int:
        return len(self._messages)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<{len(self)} messages>"

    def __reduce__(self) -> tuple[object, ...]:
        return Conversation.of, (self._messages,)


def _encode(before: Conversation, message: Message) -> bytes:
    links = Links(records=[before.id] if before.id else [])
    data = {f.name: value for f in fields(message) if (value := getattr(message, f.name))}
    if message.tool_calls:
        data["tool_calls"] = [vars(call) for call in message.tool_calls]
    if message.images:
        data["images"] = links.blobs = [image.id for image in message.images]
    return encode_record({"before": before.id, "message": data}, links)


def decode_message(data: dict[str, Any], source: Source) -> Message:
    calls = tuple(ToolCall(**call) for call in data.get("tool_calls", ()))
    whole: dict[str, Any] = {**data, "tool_calls": calls}
    whole["images"] = tuple(images.stored(source, oid) for oid in data.get("images", ()))
    return Message(**whole)
