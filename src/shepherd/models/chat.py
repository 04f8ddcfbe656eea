"""The Chat Completions protocol: OpenAI's, and that of vLLM, SGLang, llama.cpp, Ollama and OpenRouter."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from shepherd.models import dialects, responses, wire
from shepherd.models.settings import Settings
from shepherd.models.wire import Json
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message, Tool, ToolCall, Usage
from shepherd.trace.outcomes import Reply

PROVIDER = "openai-chat"
PATH = "/chat/completions"
# Where servers put a turn's reasoning, which they want back.
_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks", "extra_content")
# The fields that a stream sends in pieces. Any other comes whole.
_JOINED = {"content", "refusal", "reasoning_content", "reasoning", "arguments", "text", "summary", "thinking"}
# One server's flags are ignored by the others: the second is vLLM's, and the last two are SGLang's.
TOKEN_FLAGS = dict.fromkeys(("logprobs", "return_token_ids", "return_prompt_token_ids", "return_meta_info"), True)


def request(call: ModelCall, model: str, url: str = "") -> Json:
    """Services differ on this protocol, and are known by their `url`."""
    settings = Settings.of(call.settings)
    turns = list(_turns(call, model))
    tools = [{"type": "function", "function": vars(t)} for t in call.tools]
    stream = settings.stream and not settings.tokens
    body = {
        "model": model,
        "tools": tools or None,
        "messages": [{"role": "system", "content": call.system}] * bool(call.system) + turns,
        "reasoning_effort": settings.effort(PROVIDER),
        "max_completion_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "seed": settings.seed,
        "stream": stream,
        "stream_options": {"include_usage": True} if stream else None,
    }
    body |= responses.caching(call, settings, "30m") | (TOKEN_FLAGS if settings.tokens else {})
    return wire.completed(dialects.adapted(body, settings, url), settings, PROVIDER)


def _turns(call: ModelCall, model: str) -> Iterator[Json]:
    """A tool's message holds only text, and nothing may part one turn's results. So their images follow, as the user's."""
    for is_result, group in groupby(wire.history(call, PROVIDER, model), lambda pair: pair[0].role == "tool"):
        pairs = list(group)
        yield from (own or _turn(message) for message, own in pairs)
        for message, _ in pairs:
            if is_result and message.images:
                yield _turn(Message("user", f"The images in the result of {message.call_id}.", images=message.images))


def _turn(message: Message) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if message.images:
        parts: list[Json] = [{"type": "image_url", "image_url": {"url": wire.data_url(one)}} for one in message.images]
        return {"role": "user", "content": parts + [{"type": "text", "text": message.text}] * bool(message.text)}
    if not message.tool_calls:
        return {"role": message.role, "content": message.text or wire.NOTHING}
    calls = [
        {
            "id": one.id,
            "type": "function",
            "function": {"name": wire.tool_name(one.name), "arguments": wire.valid_arguments(one.arguments)},
        }
        for one in message.tool_calls
    ]
    return {"role": "assistant", "content": message.text or None, "tool_calls": calls}


def gather(events: Iterable[Json]) -> Json:
    body: Json = {}
    message: Json = {}
    finish = None
    for event in events:
        if event.get("error"):
            raise wire.Broken(event["error"])
        body |= {key: value for key, value in event.items() if value}
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                _join(message, choice.get("delta") or {})
                finish = choice.get("finish_reason") or finish
    if finish is None:
        raise wire.Broken
    return body | {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": finish}]}


def _join(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _join(whole[key], value)
        elif isinstance(value, list):
            items = whole.setdefault(key, [])
            for piece in value:
                if item := next((item for item in reversed(items) if _continues(item, piece)), None):
                    _join(item, piece)
                else:
                    items.append(piece)
        elif isinstance(value, str) and key in _JOINED:
            whole[key] = (whole.get(key) or "") + value
        elif value not in (None, ""):
            whole[key] = value


def _continues(item: Any, piece: Any) -> bool:
    """Some servers give every tool call the index 0, or none. A new id tells them apart."""
    if not (isinstance(item, dict) and isinstance(piece, dict)) or item.get("index") != piece.get("index"):
        return False
    return all(not (item.get(key) and piece.get(key)) or item[key] == piece[key] for key in ("id", "type"))


def reply(body: Json, model: str = "") -> Reply:
    if body.get("error") or body["choices"][0].get("finish_reason") in ("error", "abort"):
        raise wire.Broken(body.get("error"))
    message, finish = body["choices"][0]["message"], body["choices"][0].get("finish_reason")
    said = _assistant(message)
    # DeepSeek, through any gateway, wants even an empty `reasoning_content` back.
    kept = _turn(said) | {key: message[key] for key in _REASONING if message.get(key) or message.get(key) == ""}
    for ours, theirs in zip(kept.get("tool_calls", ()), message.get("tool_calls") or (), strict=True):
        ours |= {key: theirs[key] for key in _REASONING if theirs.get(key)}
    stop = "refusal" if message.get("refusal") or finish == "content_filter" else "length" if finish == "length" else "end"
    own = wire.native(PROVIDER, model or body.get("model", ""), kept)
    return Reply(said.text or message.get("refusal") or "", said.tool_calls, usage(body.get("usage")), stop, own)


def usage(data: Json | None) -> Usage:
    read, written = (wire.count(data, "prompt_tokens_details", key) for key in ("cached_tokens", "cache_write_tokens"))
    return Usage(wire.count(data, "prompt_tokens"), read, wire.count(data, "completion_tokens"), written, None)


def _assistant(message: Json) -> Message:
    calls = []
    for index, one in enumerate(message.get("tool_calls") or ()):
        asked = one.get("function") or one.get("custom") or {}
        arguments = wire.as_text(asked.get("arguments", asked.get("input")))
        calls.append(ToolCall(one.get("id") or f"call_{index}", asked.get("name") or "", arguments))
    return Message("assistant", wire.text_of(message.get("content")), tuple(calls))


def call(body: Json) -> ModelCall:
    """Any client's request, less its settings and its reasoning."""
    system, found = [], list[Message]()
    for turn in body.get("messages") or ():
        text, shown = wire.text_of(turn.get("content")), wire.images_of(turn.get("content"))
        if turn["role"] == "assistant":
            found.append(_assistant(turn))
        elif turn["role"] == "tool":
            found.append(Message("tool", text, call_id=turn.get("tool_call_id"), images=shown))
        elif turn["role"] in ("system", "developer") and not found:
            system.append(text)
        else:
            found.append(Message("user", text, images=shown))
    offered = [tool.get("function") or tool.get("custom") or {} for tool in body.get("tools") or ()]
    tools = [Tool(t.get("name", ""), t.get("description") or "", t.get("parameters") or {}) for t in offered]
    return ModelCall(f"{PROVIDER}:{body.get('model', '')}", found, "\n\n".join(system), tools)
