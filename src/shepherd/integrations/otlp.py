"""A run as OpenTelemetry spans, by the semantic conventions for generative AI."""

import json
from base64 import b64decode
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import shepherd as sp
from shepherd.history.history import History
from shepherd.integrations import atif
from shepherd.runtime.agent.transcript import render
from shepherd.store.runs import RunRecord
from shepherd.trace import export
from shepherd.trace.commit import origin

try:
    from google.protobuf.json_format import MessageToDict
    from opentelemetry import trace as api
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.id_generator import IdGenerator
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON
except ImportError:
    raise sp.ShepherdError("Spans need OpenTelemetry's SDK.", "Install Shepherd's `otlp` extra.") from None

_BATCH = 256
_SETTINGS = ("temperature", "top_p", "max_tokens", "seed")
_FINISH = {"end": "stop", "refusal": "content_filter", "full": "error"}


class _Ids(IdGenerator):  # type: ignore[misc]
    """From the run and its commits, so that a second export gives the same spans and not copies."""

    def __init__(self, run: str) -> None:
        self.run = self.commit = run

    def generate_trace_id(self) -> int:
        return int.from_bytes(sha256(self.run.encode()).digest()[:16])

    def generate_span_id(self) -> int:
        return int.from_bytes(sha256(self.commit.encode()).digest()[:8])


def spans(history: History, record: RunRecord) -> Sequence[Any]:
    """One for the run, and within it one for each step. Those of a nested task are within its own."""
    ids, finished, commits = _Ids(record.id), InMemorySpanExporter(), list(history.trace(record))
    provider = TracerProvider(
        ALWAYS_ON, Resource.create({"service.name": "shepherd"}), id_generator=ids, shutdown_on_exit=False
    )
    provider.add_span_processor(SimpleSpanProcessor(finished))
    tracer, name = provider.get_tracer("shepherd", atif.version()), (history.task(record) or {}).get("name", record.name)
    shared = {"gen_ai.conversation.id": record.id, "shepherd.run": record.name}
    about = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": name,
        "shepherd.status": history.status(record.id),
    }
    root = tracer.start_span(
        f"invoke_agent {name}",
        api.set_span_in_context(api.INVALID_SPAN),
        attributes=shared | about,
        start_time=_ns(commits[0].time),
    )
    sent: set[str] = set()
    described = [(commit, _describe(commit, sent)) for commit in commits[1:]]
    frames: dict[str | None, Any] = {}
    for commit, (title, attributes) in reversed(described):  # A nested task commits after its steps.
        ids.commit, by = commit.id, origin(commit)
        attributes |= shared | {"shepherd.commit": commit.id, "shepherd.step": commit.step}
        span = tracer.start_span(
            title,
            api.set_span_in_context(frames.get(by.frame, root)),
            api.SpanKind.CLIENT if isinstance(commit.effect, sp.ModelCall) else api.SpanKind.INTERNAL,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=_ns(commit.time - commit.duration),
        )
        frames |= {by.child: span} if by.child else {}
        _end(span, commit.outcome, commit.time)
    _end(root, record.info.error, commits[-1].time)
    if not (made := finished.get_finished_spans()):
        raise sp.ShepherdError("OpenTelemetry's SDK made no spans.", "Unset OTEL_SDK_DISABLED.")
    return list(reversed(made))


def _ns(seconds: float) -> int:
    return round(seconds * 1e6) * 1000


def _end(span: Any, outcome: object, time: float) -> None:
    if isinstance(outcome, sp.Failed):
        span.set_attribute("error.type", outcome.error)
        span.set_status(api.StatusCode.ERROR, _text(str(outcome)))
    elif isinstance(outcome, sp.ShellResult):
        span.set_attribute("process.exit.code", outcome.exit_code)
    span.end(_ns(time))


def _text(text: str) -> str:
    """Protocol Buffers take only valid UTF-8, and a file's name may be none."""
    return text.encode(errors="replace").decode()


def _describe(commit: sp.Commit, sent: set[str]) -> tuple[str, dict[str, Any]]:
    effect = commit.effect
    if isinstance(effect, sp.ModelCall):
        return _chat(effect, commit.outcome, sent)
    name, arguments = atif.arguments_of(effect)
    if isinstance(effect, sp.TaskCall):
        return f"invoke_agent {name}", {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    if isinstance(effect, sp.Say | sp.Merge | sp.Finish):
        return name, {"shepherd.effect": json.dumps(arguments)}
    return f"execute_tool {name}", {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.arguments": json.dumps(arguments),
        "gen_ai.tool.call.result": _text(render(commit.outcome)),
    }


def _chat(call: sp.ModelCall, reply: object, sent: set[str]) -> tuple[str, dict[str, Any]]:
    """A span has only the messages that no earlier one had, or a run's spans would grow with the square of its length."""
    provider, _, model = call.model.partition(":") if ":" in call.model else ("custom", "", call.model)
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider.partition("-")[0],
        "gen_ai.request.model": model,
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": call.system}]) if call.system else None,
        "gen_ai.input.messages": json.dumps(list(map(_message, export.encode(call, sent)["messages"]))),
        **{f"gen_ai.request.{name}": call.settings.get(name) for name in _SETTINGS},
    }
    if isinstance(reply, sp.Reply):
        reason = "tool_call" if reply.tool_calls and reply.stop == "end" else _FINISH.get(reply.stop, reply.stop)
        said = _message({"role": "assistant", "text": reply.text, "tool_calls": map(vars, reply.tool_calls)})
        attributes |= {
            "gen_ai.output.messages": json.dumps([said | {"finish_reason": reason}]),
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.usage.input_tokens": reply.usage.input_tokens,
            "gen_ai.usage.output_tokens": reply.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": reply.usage.cache_write_tokens,
        }
    return f"chat {model}", attributes


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": message["call_id"], "response": message["text"]}],
        }
    parts = [{"type": "text", "content": message["text"]}] if message["text"] else []
    return {"role": message["role"], "parts": parts + [{"type": "tool_call", **call} for call in message["tool_calls"]]}


def as_json(made: Sequence[Any]) -> dict[str, Any]:
    """OTLP's JSON differs from that of Protocol Buffers: ids are hexadecimal, and enumerations are numbers."""
    request: dict[str, Any] = MessageToDict(encode_spans(made), use_integers_for_enums=True)
    for span in (
        span for resource in request["resourceSpans"] for scope in resource["scopeSpans"] for span in scope["spans"]
    ):
        span |= {key: b64decode(span[key]).hex() for key in ("traceId", "spanId", "parentSpanId") if key in span}
    return request


def send(made: Sequence[Any], endpoint: str) -> None:
    if not endpoint.startswith(("http://", "https://")):
        raise sp.ShepherdError(f"{endpoint!r:.80} is not a URL.", "Give one such as http://localhost:4318/v1/traces.")
    exporter = OTLPSpanExporter(endpoint)
    try:
        for first in range(0, len(made), _BATCH):
            if exporter.export(made[first : first + _BATCH]) != SpanExportResult.SUCCESS:
                cause = f"{endpoint} took {first} of the {len(made)} spans."
                raise sp.ShepherdError(cause, "See that a collector listens there. Its path is usually /v1/traces.")
    finally:
        exporter.shutdown()
