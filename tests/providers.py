"""A scripted HTTP server on loopback that speaks all three protocols, for tests through the real SDKs.

    with providers.serve([call("bash", command="ls"), "Done."], monkeypatch) as server:
        run = ws.run(job.options(model="anthropic:scripted"))       # or any of providers.MODELS
    server.requests                                                  # each with .provider, .body, .headers, .raw, .time

The script is that of `shepherd.testing.Scripted`, and `server.model.calls` has each request as a `ModelCall`. A
`Reply` in it may give `stop`, and `details={"thinking": TEXT}`. Each of `server.faults` spoils one request, in order.
A subprocess wants `server.environment`. Token counts are made up, at four bytes to a token.
"""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from shepherd.models.remote import PROTOCOLS
from shepherd.testing import Scripted

MODELS = [f"{provider}:scripted" for provider in PROTOCOLS]
KEY = "key-of-the-scripted-server"
_ROUTES = {"/v1/messages": "anthropic", "/v1/responses": "openai", "/v1/chat/completions": "openai-chat"}


@dataclass
class Request:
    provider: str
    body: dict
    headers: dict
    raw: bytes
    time: float


@dataclass
class Status(Exception):
    """A fault: an HTTP error. A script may also raise one."""

    code: int
    message: str = "scripted fault"
    type: str = "api_error"
    headers: dict = field(default_factory=dict)


@dataclass
class Cut:
    """A fault: the stream stops just before its end. `how` is "reset", "quietly", "error", "garbage" or "stall"."""

    how: str = "reset"
    error: dict = field(default_factory=dict)


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = script if hasattr(script, "complete") else Scripted(script)
        self.requests, self.faults = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        urls = {"ANTHROPIC_BASE_URL": self.url, "OPENAI_BASE_URL": f"{self.url}/v1"}
        self.environment = urls | {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}

    def answer(self, request):
        """The whole response to a request."""
        reply = self.model.complete(PROTOCOLS[request.provider].call(request.body))
        used = reply.usage
        written = len(reply.text + "".join(call.arguments for call in reply.tool_calls))
        counts = used.input_tokens or len(request.raw) // 4, used.cached_tokens or 0, used.output_tokens or written // 4 + 1
        return _BODIES[request.provider](reply, *counts) | {"id": f"id_{len(self.requests)}", "model": request.body["model"]}

    def error_body(self, body):
        return body

    def handle_error(self, request, address):
        with suppress(ConnectionError):  # A client may hang up.
            raise


@contextmanager
def serve(script, monkeypatch=None, kind=Server):
    with kind(script) as server:
        for name, value in server.environment.items() if monkeypatch else ():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            if not (provider := _ROUTES.get(self.path.partition("?")[0])):
                raise Status(404, f"no route {self.path}", "not_found_error")
            headers = {name.lower(): value for name, value in self.headers.items()}
            self.server.requests.append(request := Request(provider, json.loads(raw), headers, raw, time.monotonic()))
            fault = self.server.faults.pop(0) if self.server.faults else None
            if isinstance(fault, Status):
                raise fault
            body = self.server.answer(request)
        except Exception as error:
            status = error if isinstance(error, Status) else Status(400, repr(error), "invalid_request_error")
            body = {"type": "error", "error": {"type": status.type, "code": status.type, "message": status.message}}
            return self._send(status.code, self.server.error_body(body), status.headers)
        if request.body.get("stream"):
            return self._stream(provider, list(_EVENTS[provider](body)), fault)
        self._send(200, body, {})

    def _send(self, code, body, headers):
        data = json.dumps(body).encode()
        self._begin(code, {"Content-Type": "application/json", "Content-Length": len(data)} | headers)
        self.wfile.write(data)

    def _begin(self, code, headers):
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream(self, provider, events, fault):
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        how = fault and fault.how
        events = events[:-2] if fault else events
        if how == "error":
            error = fault.error or {"type": "overloaded_error", "code": "server_error", "message": "Overloaded"}
            events.append(
                {"anthropic": {"type": "error", "error": error}, "openai": error | {"type": "error"}}.get(provider)
            )
            events[-1] = events[-1] or {"error": error}
        lines = [(f"event: {one['type']}\n" if "type" in one else "") + f"data: {json.dumps(one)}\n\n" for one in events]
        lines += ['event: message_delta\ndata: {"ty\n\n'] * (how == "garbage")
        lines += ["data: [DONE]\n\n"] * (provider == "openai-chat" and not fault)
        for line in lines:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line.encode()))
        if how == "stall":
            self.rfile.read(1)
        if how in ("reset", "stall"):
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _message(reply, read, cached, written):
    thought = reply.details.get("thinking")
    content = [{"type": "thinking", "thinking": thought, "signature": f"signed {thought}"}] if thought else []
    content += [{"type": "text", "text": reply.text}] if reply.text else []
    for call in reply.tool_calls:
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        with suppress(ValueError):
            content[-1]["input"] = json.loads(call.arguments)
    stop = {"length": "max_tokens", "refusal": "refusal"}.get(reply.stop, "tool_use" if reply.tool_calls else "end_turn")
    usage = {"input_tokens": read - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    body = {"type": "message", "role": "assistant", "content": content, "stop_reason": stop, "stop_sequence": None}
    return body | {"usage": usage | {"output_tokens": written}}


def _message_events(body):
    begun = body | {"content": [], "stop_reason": None, "usage": body["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": begun}
    yield {"type": "ping"}
    for index, block in enumerate(body["content"]):
        if block["type"] == "tool_use":
            text = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": part} for part in _halves(text)]
        else:
            kind = block["type"]
            empty, deltas = {kind: ""}, [{"type": f"{kind}_delta", kind: part} for part in _halves(block[kind])]
        if "signature" in block:
            empty["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": body["usage"]["output_tokens"]}}
    yield {"type": "message_stop"}


def _response(reply, read, cached, written):
    thought = reply.details.get("thinking")
    output = (
        [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": f"signed {thought}"}] if thought else []
    )
    said = {"type": "output_text", "text": reply.text, "annotations": []}
    if reply.text or reply.stop == "refusal":
        part = {"type": "refusal", "refusal": reply.text} if reply.stop == "refusal" else said
        output.append({"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]})
        output[-1] |= {"phase": reply.details["phase"]} if "phase" in reply.details else {}
    for call in reply.tool_calls:
        names = {"id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
        output.append({"type": "function_call", **names, "arguments": call.arguments, "status": "completed"})
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    body = {"object": "response", "created_at": 0, "status": "completed", "output": output, "usage": usage}
    body |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return body | cut if reply.stop == "length" else body


def _response_events(body):
    events = [{"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}}]
    for index, item in enumerate(body["output"]):
        where = {"output_index": index, "item_id": item["id"]}
        empty = {key: type(item[key])() for key in ("content", "arguments") if key in item}
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        for part in item.get("content", ()):
            key, inner = "text" if "text" in part else "refusal", where | {"content_index": 0, "logprobs": []}
            events.append({"type": "response.content_part.added", **inner, "part": part | {key: ""}})
            events += [{"type": f"response.{part['type']}.delta", **inner, "delta": half} for half in _halves(part[key])]
        for half in _halves(item["arguments"]) if "arguments" in item else ():
            events.append({"type": "response.function_call_arguments.delta", **where, "delta": half})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": f"response.{body['status']}", "response": body})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _completion(reply, read, cached, written):
    message = {"role": "assistant", "content": None, "refusal" if reply.stop == "refusal" else "content": reply.text or None}
    if (thought := reply.details.get("thinking")) is not None:
        message["reasoning_content"] = thought and f"signed {thought}"
    if reply.tool_calls:
        asked = [(call.id, {"name": call.name, "arguments": call.arguments}) for call in reply.tool_calls]
        message["tool_calls"] = [{"id": name, "type": "function", "function": function} for name, function in asked]
    stop = {"length": "length", "refusal": "content_filter"}.get(reply.stop, "tool_calls" if reply.tool_calls else "stop")
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    choices = [{"index": 0, "message": message, "finish_reason": stop}]
    return {"object": "chat.completion", "created": 0, "choices": choices, "usage": usage}


def _completion_events(body):
    choice = body["choices"][0]
    message = choice["message"]
    deltas = [{"role": "assistant"} | {key: "" for key in message if key == "reasoning_content"}]
    for key in ("reasoning_content", "content", "refusal"):
        deltas += [{key: half} for half in _halves(message.get(key) or "") if half]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        for half in _halves(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    chunk = body | {"object": "chat.completion.chunk", "usage": None}
    yield from (chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas)
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield chunk | {"choices": [], "usage": body["usage"]}


_BODIES = {"anthropic": _message, "openai": _response, "openai-chat": _completion}
_EVENTS = {"anthropic": _message_events, "openai": _response_events, "openai-chat": _completion_events}
