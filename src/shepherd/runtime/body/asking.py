"""The driver's side of a body's model calls: those of `sp.ask`, and those of the vendors' SDKs."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shepherd import models
from shepherd.errors import Invalid, ShepherdError
from shepherd.models import Model, serving
from shepherd.models.relayed import Relayed
from shepherd.runtime.agent.transcript import unread_notes
from shepherd.runtime.engine.frame import Frame
from shepherd.trace.commit import Commit
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message, Tool
from shepherd.trace.outcomes import Failed

_ROUTES = {"POST /v1/messages": "anthropic", "POST /v1/responses": "openai", "POST /v1/chat/completions": "openai-chat"}
Response = tuple[int, str, bytes]  # The status, the content type and the content.


def ask(
    frame: Frame,
    messages: Sequence[Message],
    schema: dict[str, Any] | None,
    model: Model | str | None,
    settings: dict[str, Any],
    tools: Sequence[Tool],
    *,
    clock: list[int] | None,
) -> Commit:
    tools = [*tools, Tool("finish", "Give your answer.", schema)] if schema else tools
    parts = [frame.spec.get("system"), frame.spec.get("instruction"), "Give your answer by calling `finish`." * bool(schema)]
    with frame.execution.step():
        messages = [*messages, *(Message("user", note) for note in _notes(frame))]
        system, chosen = "\n\n".join(filter(None, parts)), frame.spec["settings"] | settings
        call = ModelCall(frame.model_name(model), messages, system, tools, chosen, "ask")
        return frame.execution.call_model(frame, call, model, clock=clock)


def relay(
    frame: Frame, route: str, headers: dict[str, str], content: bytes, *, clock: list[int] | None
) -> tuple[Commit | None, Response]:
    """A request that cannot be read is answered with an error, and is no step."""
    if not (provider := _ROUTES.get(route)):
        return None, _error(404, "not_found", f"A task's body can make only model calls: {', '.join(_ROUTES)}.")
    with frame.execution.step():
        try:
            body = _with_notes(content, "input" if provider == "openai" else "messages", _notes(frame))
            relayed = Relayed(provider, body, headers, frame.spec["settings"])
        except ShepherdError as error:
            return None, _error(400, "invalid_request", f"{error.cause} {error.hint}")
        if frame.model and models.name_of(frame.model) == body["model"]:
            commit = frame.execution.call_model(frame, replace(relayed.call, model=body["model"]), clock=clock)
        else:
            commit = frame.execution.call_model(frame, relayed.call, relayed, clock=clock)
    if isinstance(outcome := commit.outcome, Failed):
        return commit, _error(403, "denied", f"{outcome.message} {outcome.hint}".strip())
    if outcome.stop == "full":
        return commit, _error(400, "context_length_exceeded", outcome.details.get("error") or "prompt is too long")
    whole = serving.response(provider, body, outcome, f"step_{commit.step}")
    if body.get("stream"):
        return commit, (200, "text/event-stream", serving.stream(provider, body, whole))
    return commit, (200, "application/json", json.dumps(whole).encode())


def _notes(frame: Frame) -> list[str]:
    execution = frame.execution
    execution.deliver_notes()
    with execution.recorder.turn:
        return unread_notes(execution.playback.before_next(frame.name))


def _with_notes(content: bytes, field: str, notes: list[str]) -> dict[str, Any]:
    try:
        body: dict[str, Any] = {**json.loads(content)}
        if notes:
            given = [{"role": "user", "content": body[field]}] if isinstance(body[field], str) else body[field]
            body[field] = [*given, *({"role": "user", "content": note} for note in notes)]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Invalid("The request is not a JSON object with messages.", "Check what the client sends.") from None
    return body


def _error(status: int, code: str, text: str) -> Response:
    return status, "application/json", json.dumps(serving.error(code, text)).encode()
