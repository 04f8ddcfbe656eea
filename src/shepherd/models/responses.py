"""OpenAI's Responses protocol. Nothing is stored with the provider: each request holds its whole history."""

from collections.abc import Iterable
from dataclasses import replace

from shepherd.models import wire
from shepherd.models.settings import LIFETIMES, Settings, left_out
from shepherd.models.wire import Json
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message, Tool, ToolCall, Usage
from shepherd.trace.outcomes import Reply

PROVIDER = "openai"
PATH = "/responses"


def request(call: ModelCall, model: str) -> Json:
    settings = Settings.of(call.settings)
    if settings.seed is not None:
        left_out(PROVIDER, "a seed")
    # Strict is the default, and would make every optional argument required.
    tools = [{"type": "function", **vars(t), "strict": False} for t in call.tools]
    effort = settings.effort(PROVIDER)
    body = {
        "model": model,
        "tools": tools or None,
        "instructions": call.system or None,
        "input": [item for message, own in wire.history(call, PROVIDER, model) for item in own or _items(message)],
        "store": False,
        "include": ["reasoning.encrypted_content"] if settings.thinking else None,  # Older servers must be asked.
        "reasoning": effort and {"effort": effort},
        "max_output_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "stream": settings.stream,
    }
    return wire.completed(body | caching(call, settings, "30m", "12h"), settings, PROVIDER)


def caching(call: ModelCall, settings: Settings, *offered: str) -> Json:
    """The family's key, and the shortest lifetime that is long enough. Past those `offered` there is a day's retention."""
    if not settings.cache:
        return {}
    fields: Json = {"prompt_cache_key": wire.family(call)}
    if settings.lifetime <= 300:
        return fields
    ttl = next((name for name in offered if LIFETIMES[name] >= settings.lifetime), None)
    return fields | ({"prompt_cache_options": {"ttl": ttl}} if ttl else {"prompt_cache_retention": "24h"})


def _items(message: Message) -> list[Json]:
    parts = [{"type": "input_image", "image_url": wire.data_url(image), "detail": "auto"} for image in message.images]
    parts += [{"type": "input_text", "text": message.text}] if parts and message.text else []
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.call_id, "output": parts or message.text}]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments} for c in message.tool_calls
    ]
    said = {"type": "message", "role": message.role, "content": parts or message.text or wire.NOTHING}
    return calls if calls and not message.text else [said, *calls]


def gather(events: Iterable[Json]) -> Json:
    body, items = None, []
    for event in events:
        match event.get("type"):
            case "response.output_item.done":
                items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                body = dict(event["response"])
            case "error":
                raise wire.Broken(event.get("error") or event)
    if body is None:
        raise wire.Broken
    return body | {"output": items if len(items) >= len(body.get("output") or ()) else body["output"]}


def reply(body: Json, model: str = "") -> Reply:
    if body.get("error") or body.get("status") in ("failed", "cancelled"):
        raise wire.Broken(body.get("error"))
    calls, parts, kept = [], [], []
    for item in body["output"]:
        if item["type"] == "function_call":
            calls.append(one := _tool_call(item))
            item = item | {"name": wire.tool_name(one.name), "arguments": wire.valid_arguments(one.arguments)}
        elif "call_id" in item and not item["type"].endswith("_output"):
            calls.append(_tool_call(item))
        elif item["type"] == "message":
            parts += item["content"]
        kept.append(item)
    while kept and kept[-1]["type"] == "reasoning":  # Cut short: it is refused without the item that it led to.
        kept.pop()
    # Reasoning that is only an id points at nothing stored, and the items that it led to are refused without it.
    if any(item["type"] == "reasoning" and not (item.get("encrypted_content") or item.get("content")) for item in kept):
        kept = []
    reason = (body.get("incomplete_details") or {}).get("reason")
    refused = reason == "content_filter" or any(part["type"] == "refusal" for part in parts)
    stop = "refusal" if refused else "length" if body.get("status") == "incomplete" else "end"
    own = wire.native(PROVIDER, model or body.get("model", ""), kept) if kept else None
    phases = [item.get("phase") for item in body["output"] if item["type"] == "message"]
    details = {"commentary": True} if phases[-1:] == ["commentary"] else {}
    return Reply("".join(wire.text_of([part]) for part in parts), calls, usage(body.get("usage")), stop, own, details)


def _tool_call(item: Json) -> ToolCall:
    """A function's call, or that of a custom or built-in tool, which other clients offer."""
    arguments = wire.as_text(item.get("arguments", item.get("input", item.get("action"))))
    return ToolCall(item["call_id"], item.get("name") or item["type"], arguments)


def usage(data: Json | None) -> Usage:
    read, written = (wire.count(data, "input_tokens_details", key) for key in ("cached_tokens", "cache_write_tokens"))
    return Usage(wire.count(data, "input_tokens"), read, wire.count(data, "output_tokens"), written, None)


def offered(body: Json) -> list[Json]:
    """A request's tools. Codex lists them in an item of the input, with the plain ones in a namespace."""
    items = body["input"] if isinstance(body.get("input"), list) else ()
    more = [tool for item in items if item.get("type") == "additional_tools" for tool in item["tools"]]
    more = [inner for tool in more for inner in (tool["tools"] if tool.get("name") == "functions" else [tool])]
    return [*(body.get("tools") or ()), *more]


def call(body: Json) -> ModelCall:
    """Any client's request, less its settings and its reasoning."""
    given = body.get("input") or []
    system, found = [body["instructions"]] if body.get("instructions") else [], list[Message]()
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        kind, text = item.get("type", "message"), wire.text_of(item.get("content"))
        if kind.endswith("_output"):
            output = item.get("output")
            found.append(Message("tool", wire.text_of(output), call_id=item.get("call_id"), images=wire.images_of(output)))
        elif "call_id" in item or item.get("role") == "assistant":
            turn = found.pop() if found and found[-1].role == "assistant" else Message("assistant")
            calls = [_tool_call(item)] if "call_id" in item else []
            found.append(replace(turn, text=turn.text + text, tool_calls=(*turn.tool_calls, *calls)))
        elif kind == "message" and item.get("role") in ("system", "developer") and not found:
            system.append(text)
        elif kind == "message":
            found.append(Message("user", text, images=wire.images_of(item.get("content"))))
    tools = [Tool(t.get("name") or t["type"], t.get("description") or "", t.get("parameters") or {}) for t in offered(body)]
    return ModelCall(f"{PROVIDER}:{body.get('model', '')}", found, "\n\n".join(system), tools)
