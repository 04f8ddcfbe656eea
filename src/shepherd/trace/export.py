"""Steps as self-contained JSON, for other programs. docs/events.schema.json is the contract."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields, is_dataclass, replace
from typing import Any

from shepherd.trace import images, summary
from shepherd.trace.commit import Commit, asked, data, kind, origin
from shepherd.trace.effects import Effect
from shepherd.trace.grants import Policy
from shepherd.trace.messages import Conversation, Message
from shepherd.trace.objects import Blob
from shepherd.trace.outcomes import Outcome

SCHEMA = 1


def outline(commit: Commit) -> dict[str, Any]:
    """A step without its bulk."""
    brief = summary.brief(commit)
    return {
        "id": commit.id,
        "parent": data(commit)["parent"],
        "step": commit.step,
        "time": commit.time,
        "duration": commit.duration,
        "actor": origin(commit).actor,
        "task": commit.task,
        "kind": kind(commit),
        "summary": f"{brief.label} {brief.title}".strip(),
        "trouble": brief.trouble or None,
        "changes": [{"path": change.path, "kind": change.kind} for change in commit.changes],
        "usage": vars(commit.usage),
        "outside": brief.outside,
    }


def whole(commit: Commit) -> dict[str, Any]:
    return outline(commit) | {"effect": encode(commit.effect, set()), "outcome": encode(commit.outcome, set())}


def events(commits: Iterable[Commit]) -> Iterator[dict[str, Any]]:
    """An intent and an outcome for each step. A request lists only the messages that no earlier one had."""
    sent: set[str] = set()
    for commit in commits:
        yield {"event": "intent", "step": commit.step, "effect": encode(asked(commit), sent)}
        replaced = {"effect": encode(commit.effect, sent)} if "asked" in data(commit) else {}
        yield {"event": "outcome", **outline(commit), **replaced, "outcome": encode(commit.outcome, sent)}


def encode(item: Effect | Outcome, sent: set[str]) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": item.kind}
    for field in fields(item):
        name, value = field.name, vars(item)[field.name]
        if isinstance(value, Blob | bytes):
            found |= exact(name, value if isinstance(value, bytes) else value.read())
        elif isinstance(value, Conversation):
            found |= _conversation(value, sent)
        else:
            found[name] = _plain(value)
    return found | _images(images.by_id(found).values())


def _images(held: Iterable[images.Image]) -> dict[str, Any]:
    found = [dict(zip(("id", "media_type", "base64"), (one.id, *images.to_base64(one)), strict=True)) for one in held]
    return {"images": found} if found else {}


def _message(message: Message) -> dict[str, Any]:
    plain = asdict(replace(message, images=()))
    del plain["images"]
    return plain | _images(message.images)


def exact(name: str, content: bytes) -> dict[str, str]:
    """Bytes as text, and as Base64 too unless they are UTF-8."""
    text = content.decode(errors="replace")
    return {name: text} if text.encode() == content else {name: text, f"{name}_base64": b64encode(content).decode()}


def _conversation(conversation: Conversation, sent: set[str]) -> dict[str, Any]:
    new: list[Message] = []
    tip, links = conversation, conversation._links()
    while tip.id and tip.id not in sent:
        tip, message = next(links)
        new.append(message)
    sent.add(conversation.id or "")
    return {"conversation": conversation.id, "extends": tip.id, "messages": [_message(one) for one in reversed(new)]}


def _plain(value: Any) -> Any:
    if isinstance(value, Policy):
        return value.to_json()
    if isinstance(value, tuple | list):
        return [_plain(one) for one in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
