"""Anthropic's Messages protocol."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from shepherd.models import wire
from shepherd.models.settings import Settings, left_out
from shepherd.models.wire import Json
from shepherd.trace import images
from shepherd.trace.effects import ModelCall
from shepherd.trace.images import Image
from shepherd.trace.messages import Message, Tool, ToolCall, Usage
from shepherd.trace.outcomes import Reply

PROVIDER = "anthropic"
PATH = "/v1/messages"
_MAX_TOKENS = 32_000  # The protocol has no default.
_STOPS = {"max_tokens": "length", "model_context_window_exceeded": "length", "pause_turn": "length", "refusal": "refusal"}


def request(call: ModelCall, model: str) -> Json:
    settings = Settings.of(call.settings)
    if settings.seed is not None:
        left_out(PROVIDER, "a seed")
    turns: list[Json] = []
    for message, own in wire.history(call, PROVIDER, model):
        # A note gets a turn of its own. Anthropic joins the two, but llama.cpp would move it before the results.
        if not (message.role == "tool" and turns and turns[-1]["content"][-1]["type"] == "tool_result"):
            turns.append({"role": "assistant" if message.role == "assistant" else "user", "content": []})
        turns[-1]["content"] += own or _blocks(message)
    tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in call.tools]
    system = [{"type": "text", "text": call.system}] if call.system.strip() else []
    if settings.cache:
        for block in _breakpoints([*tools, *system], turns):
            block["cache_control"] = settings.cache_control
    body = {
        "model": model,
        "tools": tools or None,
        "system": system or None,
        "messages": turns,
        "max_tokens": settings.max_tokens or _MAX_TOKENS + (settings.thinking if type(settings.thinking) is int else 0),
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "stream": settings.stream,
    }
    return wire.completed(body | _thinking(settings.thinking), settings, PROVIDER)


def _blocks(message: Message) -> list[Json]:
    text = message.text if message.text.strip() else wire.NOTHING
    shown = [*map(_image, message.images), *[{"type": "text", "text": text}] * bool(message.text.strip())]
    if message.role == "tool":
        content = shown if message.images else text
        return [{"type": "tool_result", "tool_use_id": message.call_id, "content": content, "is_error": message.is_error}]
    uses = [{"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(c.arguments)} for c in message.tool_calls]
    return [*shown, *uses] or [{"type": "text", "text": text}]


def _image(image: Image) -> Json:
    media_type, data = images.to_base64(image)
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _breakpoints(head: list[Json], turns: list[Json]) -> list[Json]:
    """The four blocks to mark. A read lands only where a request wrote, and looks back only 20 blocks from a mark.

    They end the system prompt, which all tasks share; the request before this one, however many tool calls
    lie between; this one less its notes, which siblings share; and this one.
    """
    runs = (run for role, run in groupby(turns, lambda turn: turn["role"]) if role == "user")
    ours = [[block for turn in run for block in turn["content"]] for run in runs]
    if not ours:
        return head[-1:]
    results = [block for block in ours[-1] if block["type"] == "tool_result"]
    opening = next((block for block in ours[-1] if block["type"] != "image"), ours[-1][-1])  # Text follows its images.
    return [*head[-1:], *(blocks[-1] for blocks in ours[-2:]), results[-1] if results else opening]


def _thinking(thinking: bool | int | str | None) -> Json:
    if thinking is None:
        return {}
    if isinstance(thinking, bool):
        return {"thinking": {"type": "adaptive" if thinking else "disabled"}}
    if isinstance(thinking, int):
        return {"thinking": {"type": "enabled", "budget_tokens": thinking}}
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low" if thinking == "minimal" else thinking}}


def gather(events: Iterable[Json]) -> Json:
    """A tool's `input` stays text if it is not JSON, as when the reply was cut short."""
    body: Json = {}
    blocks: dict[int, Json] = {}
    inputs: dict[int, str] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                body = dict(event["message"])
            case "content_block_start":
                blocks[event["index"]] = dict(event["content_block"])
            case "content_block_delta" if "partial_json" in event["delta"]:
                inputs[event["index"]] = inputs.get(event["index"], "") + event["delta"]["partial_json"]
            case "content_block_delta":
                block, delta = blocks[event["index"]], event["delta"]
                for key in delta.keys() & {"text", "thinking", "signature"}:
                    block[key] = (block.get(key) or "") + delta[key]
                if "citation" in delta:
                    block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            case "message_delta":
                counts = {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
                body |= event["delta"] | {"usage": (body.get("usage") or {}) | counts}
            case "error":
                raise wire.Broken(event.get("error"))
    if not body.get("stop_reason"):
        raise wire.Broken
    for index, text in inputs.items():
        blocks[index]["input"] = text or {}
        with suppress(ValueError, RecursionError):
            blocks[index]["input"] = data if isinstance(data := json.loads(text), dict) else text
    return body | {"content": [blocks[index] for index in sorted(blocks)]}


def reply(body: Json, model: str = "") -> Reply:
    if body.get("type") == "error":
        raise wire.Broken(body.get("error"))
    stop = _STOPS.get(body.get("stop_reason") or "", "end")
    said, kept = _assistant(body["content"]), []
    for block in body["content"]:
        if block["type"] == "tool_use":
            arguments = json.loads(wire.valid_arguments(wire.as_text(block.get("input"))))
            kept.append(block | {"name": wire.tool_name(block["name"]), "input": arguments})
        elif block["type"] != "text" or block["text"].strip():
            kept.append(block)
    while kept and kept[-1]["type"] in ("thinking", "redacted_thinking"):  # Cut short: no turn may end in one.
        kept.pop()
    own = wire.native(PROVIDER, model or body.get("model", ""), kept) if kept else None
    why = (body.get("stop_details") or {}).get("explanation") or ""
    return Reply(said.text or why, said.tool_calls, usage(body.get("usage")), stop, own)


def usage(data: Json | None) -> Usage:
    """This protocol's `input_tokens` leaves out what was read from the cache or written to it."""
    fresh, read, written = (wire.count(data, f"{kind}input_tokens") for kind in ("", "cache_read_", "cache_creation_"))
    whole = None if fresh is None else fresh + (read or 0) + (written or 0)
    return Usage(whole, read, wire.count(data, "output_tokens"), written, None)


def _assistant(blocks: list[Json]) -> Message:
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    calls = [ToolCall(b["id"], b["name"], wire.as_text(b.get("input"))) for b in blocks if b["type"] == "tool_use"]
    return Message("assistant", text, tuple(calls))


def call(body: Json) -> ModelCall:
    """Any client's request, less its settings and its thinking."""
    found = []
    for turn in body.get("messages") or ():
        content: Any = turn["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if turn["role"] == "assistant":
            found.append(_assistant(blocks))
            continue
        shown: tuple[Image, ...] = ()  # They go with the text that follows them.
        for block in blocks:
            if block["type"] == "tool_result":
                content, failed = block.get("content"), bool(block.get("is_error"))
                said = Message("tool", wire.text_of(content), call_id=block["tool_use_id"], is_error=failed)
                found.append(replace(said, images=wire.images_of(content)))
            elif more := wire.images_of([block]):
                shown += more
            else:
                found.append(Message("user", wire.text_of([block]), images=shown))
                shown = ()
        found += [Message("user", images=shown)] if shown else []
    tools = [Tool(t.get("name", ""), t.get("description", ""), t.get("input_schema", {})) for t in body.get("tools") or ()]
    return ModelCall(f"{PROVIDER}:{body.get('model', '')}", found, wire.text_of(body.get("system")), tools)
