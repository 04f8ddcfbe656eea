"""The driver's side of a body's model calls: those of `sp.ask`, and those of the vendors' SDKs."""

from collections.abc import Sequence
from typing import Any

from shepherd.models import Model
from shepherd.models.gateway import requests
from shepherd.models.gateway.requests import Refusal, Request
from shepherd.runtime.agent.transcript import unread_notes
from shepherd.runtime.engine import relaying
from shepherd.runtime.engine.frame import Frame
from shepherd.trace.commit import Commit
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message, Tool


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
    through: relaying.Relay, method: str, path: str, headers: dict[str, str], content: bytes, *, clock: list[int] | None
) -> tuple[Commit | None, tuple[Any, ...]]:
    """The step, and the response. A request that cannot be read is answered with an error, and is no step."""
    try:
        if not (provider := requests.route(method, path)):
            raise Refusal(404, "a task's body can make only model calls, as a replay could not answer any other")
        commit = through.call(request := Request.parse(provider, content, headers), clock=clock)
    except Refusal as refusal:
        return None, tuple(refusal.response)
    return commit, tuple(relaying.response(request, commit))


def _notes(frame: Frame) -> list[str]:
    execution = frame.execution
    execution.deliver_notes()
    with execution.recorder.turn:
        return unread_notes(execution.playback.before_next(frame.name))
