"""Effects and outcomes as JSON: `{"kind": ..., field: value, ...}`, with bulky fields set apart."""

from dataclasses import fields
from typing import Any, TypeVar

from shepherd.errors import Damaged
from shepherd.trace import effects, images, outcomes
from shepherd.trace.effects import Effect
from shepherd.trace.grants import Policy
from shepherd.trace.messages import Conversation, Tool, ToolCall, Usage
from shepherd.trace.objects import Blob, Links, Sink, Source, encode_record, load_record
from shepherd.trace.outcomes import Outcome

_INLINE = 2048
_VALUES = ("task", "arguments", "value")  # The fields that may refer to images.
_T = TypeVar("_T", Effect, Outcome)


def _kinds(module: object, base: type[_T]) -> dict[str, type[_T]]:
    classes = [c for c in vars(module).values() if isinstance(c, type) and issubclass(c, base)]
    return {c.kind: c for c in classes if c.kind != base.kind}


EFFECTS = _kinds(effects, Effect)
OUTCOMES = _kinds(outcomes, Outcome)


def _encode_blob(blob: Blob, sink: Sink, links: Links) -> Any:
    """Short UTF-8 stands in place. Anything else is a blob of its own."""
    if blob.size <= _INLINE:
        try:
            return blob.read().decode()
        except UnicodeDecodeError:
            pass
    links.blobs.append(oid := blob.id if blob.id and sink.has(blob.id) else sink.put(blob.read()))
    return {"blob": oid, "size": blob.size}


def _decode_blob(data: Any, source: Source) -> Blob:
    return Blob(data) if isinstance(data, str) else Blob.stored(source, data["blob"], data["size"])


def encode(item: Effect | Outcome, sink: Sink, links: Links) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": item.kind}
    for field in fields(item):
        name, value = field.name, vars(item)[field.name]
        if isinstance(value, Blob):
            value = _encode_blob(value, sink, links)
        elif name == "content":
            value = {"text" if isinstance(value, str) else "bytes": _encode_blob(Blob(value), sink, links)}
        elif isinstance(value, Conversation):
            value.save(sink)
            links.records += [value.id] if value.id else []
            value = value.id
        elif name == "tools":
            links.records.append(value := sink.put(encode_record([vars(tool) for tool in value])))
        elif name == "system" and len(value) > _INLINE:  # Each call repeats it.
            links.records.append(oid := sink.put(encode_record(value)))
            value = {"record": oid}
        elif name == "tool_calls":
            value = [vars(call) for call in value]
        elif isinstance(value, Usage):
            value = vars(value)
        elif isinstance(value, Policy):
            value = value.to_json()
        elif isinstance(item, effects.Merge) and name == "commit" and sink.has(value):
            links.records.append(value)  # Later merges need it for their base, even once its run is gone.
        elif name == "image" and value and value.get("tree"):
            links.trees.append(value["tree"])
        data[name] = value
    if held := images.by_id([data[name] for name in _VALUES if name in data]):
        data = images.replaced(data, held, images.refer)
        data["images"] = [images.save(image, sink) for image in held.values()]
        links.blobs += data["images"]
    return data


def _decode_field(name: str, value: Any, source: Source) -> Any:
    match name:
        case "stdout" | "stderr":
            return _decode_blob(value, source)
        case "text" if isinstance(value, dict):
            return _decode_blob(value, source)
        case "content" if "bytes" in value:
            return _decode_blob(value["bytes"], source).read()
        case "content":
            return _decode_blob(value["text"], source).read().decode(errors="surrogateescape")
        case "messages":
            return Conversation(value, source)
        case "tools":
            return tuple(Tool(**tool) for tool in load_record(source, value))
        case "system" if isinstance(value, dict):
            return load_record(source, value["record"])
        case "tool_calls":
            return tuple(ToolCall(**call) for call in value)
        case "usage":
            return Usage(**value)
        case "policy":
            return Policy.from_json(value)
        case "notes" | "outside" | "agent":
            return tuple(value)
    return value


def _decode(kinds: dict[str, type[_T]], data: dict[str, Any], source: Source) -> _T:
    try:
        if "images" in data:
            held = {oid: images.stored(source, oid) for oid in data["images"]}
            data = {name: images.replaced(value, held) for name, value in data.items() if name != "images"}
        return kinds[data["kind"]](**{k: _decode_field(k, v, source) for k, v in data.items() if k != "kind"})
    except (KeyError, TypeError) as error:
        raise Damaged(f"a step cannot be read ({error!r})") from error


def decode_effect(data: dict[str, Any], source: Source) -> Effect:
    return _decode(EFFECTS, data, source)


def decode_outcome(data: dict[str, Any], source: Source) -> Outcome:
    return _decode(OUTCOMES, data, source)
