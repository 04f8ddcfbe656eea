"""A reply as a provider's server would send it, for a client of any of the three protocols."""

import json
from collections.abc import Iterator

from shepherd.models import wire
from shepherd.models.gateway.requests import Request, Response
from shepherd.models.remote import PROTOCOLS
from shepherd.models.wire import Json
from shepherd.trace.outcomes import Failed, Reply

ECHOED = ("instructions", "tools")  # The Responses protocol sends these back as they were asked.


def response(request: Request, outcome: Reply | Failed, name: str) -> Response:
    """What the client gets. `name` is the id of a response that no provider made."""
    if isinstance(outcome, Failed):
        return Response.error(403, f"{outcome.message} {outcome.hint}".strip())
    if outcome.stop == "full":
        return Response.error(400, outcome.details.get("error") or "prompt is too long", "context_length_exceeded")
    whole = _whole(request.provider, request.body, outcome, name)
    if request.body.get("stream"):
        return Response(200, "text/event-stream", _stream(request.provider, request.body, whole))
    return Response(200, "application/json", json.dumps(whole).encode())


def _whole(provider: str, request: Json, reply: Reply, name: str) -> Json:
    """The provider's own response if the reply has it and still says the same, or else one with the id `name`."""
    if "response" in reply.details and (reply.native or {}).get("protocol", provider) == provider:
        own: Json = json.loads(reply.details["response"])
        read = PROTOCOLS[provider].reply(own)
        if (read.text, read.tool_calls) == (reply.text, reply.tool_calls):
            return own | {key: request[key] for key in ECHOED if provider == "openai" and key in request}
    return _WHOLE[provider](reply, name) | {"id": name, "model": request["model"]}


def _stream(provider: str, request: Json, whole: Json) -> bytes:
    """Server-sent events that add up to `whole`. Each text comes in one piece."""
    if provider == "openai-chat":
        options = request.get("stream_options")
        chunks = _chunks(whole, isinstance(options, dict) and bool(options.get("include_usage")))
        return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")).encode()
    events = list(_message_events(whole) if provider == "anthropic" else _response_events(whole))
    if provider == "openai":
        events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def _counts(reply: Reply) -> tuple[int, int, int]:
    return reply.usage.input_tokens or 0, reply.usage.cached_tokens or 0, reply.usage.output_tokens or 0


def _message(reply: Reply, name: str) -> Json:
    read, cached, written = _counts(reply)
    content: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
    for call in reply.tool_calls:
        given = json.loads(wire.valid_arguments(call.arguments))
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": given})
    ends = {"length": "max_tokens", "refusal": "refusal", "end": "tool_use" if reply.tool_calls else "end_turn"}
    usage = {"input_tokens": read - cached, "cache_read_input_tokens": cached, "output_tokens": written}
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": ends[reply.stop], "usage": usage}


def _response(reply: Reply, name: str) -> Json:
    read, cached, written = _counts(reply)
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    part = {"type": "refusal", "refusal": reply.text} if reply.stop == "refusal" else text
    items: list[Json] = [{"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [part]}] * bool(reply.text)
    for call in reply.tool_calls:
        asked = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        items.append({"type": "function_call", "id": f"fc_{call.id}", **asked})
    usage: Json = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    usage |= {"input_tokens_details": {"cached_tokens": cached}, "output_tokens_details": {"reasoning_tokens": 0}}
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    output = [item | {"status": "completed"} for item in items]
    whole = {"object": "response", "created_at": 0, "status": "completed", "output": output, "usage": usage}
    return whole | (cut if reply.stop == "length" else {})


def _completion(reply: Reply, name: str) -> Json:
    read, cached, written = _counts(reply)
    message: Json = {"role": "assistant", "content": reply.text or None}
    for call in reply.tool_calls:
        asked = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        message.setdefault("tool_calls", []).append(asked)
    ends = {"length": "length", "refusal": "content_filter", "end": "tool_calls" if reply.tool_calls else "stop"}
    usage: Json = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    choice = {"index": 0, "message": message, "finish_reason": ends[reply.stop]}
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


_WHOLE = {"anthropic": _message, "openai": _response, "openai-chat": _completion}


def _chunks(whole: Json, with_usage: bool) -> Iterator[Json]:
    chunk = whole | {"object": "chat.completion.chunk", "usage": None}
    for choice in whole["choices"]:
        delta = dict(choice["message"])
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        yield chunk | {"choices": [{"index": choice["index"], "delta": delta, "logprobs": choice.get("logprobs")}]}
        yield chunk | {"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield chunk | {"choices": [], "usage": whole.get("usage")}


def _message_events(whole: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    for index, block in enumerate(whole["content"]):
        texts = [key for key in ("text", "thinking", "signature") if isinstance(block.get(key), str)]
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in texts]
        empty: Json = dict.fromkeys(texts, "")
        if "input" in block:
            empty["input"] = {}
            deltas.append({"type": "input_json_delta", "partial_json": wire.as_text(block["input"])})
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {key: value for key, value in whole.items() if key.startswith("stop_")}
    yield {"type": "message_delta", "delta": ending, "usage": whole.get("usage") or {}}
    yield {"type": "message_stop"}


def _response_events(whole: Json) -> Iterator[Json]:
    yield {"type": "response.created", "response": whole | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item.get("id")}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        for number, part in enumerate(item["content"] if item["type"] == "message" else ()):
            key, inner = "refusal" if part["type"] == "refusal" else "text", place | {"content_index": number}
            yield {"type": "response.content_part.added", **inner, "part": part | {key: ""}}
            yield {"type": f"response.{part['type']}.delta", **inner, "delta": part[key], "logprobs": []}
            yield {"type": f"response.{part['type']}.done", **inner, key: part[key], "logprobs": []}
            yield {"type": "response.content_part.done", **inner, "part": part}
        if item["type"] == "function_call":
            yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **place, "arguments": item["arguments"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{whole.get('status') or 'completed'}", "response": whole}
