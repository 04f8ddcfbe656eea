"""The gateway's requests as a task's own model calls, whether they come from an SDK in its body or from its program."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from shepherd import models
from shepherd.models import Model
from shepherd.models.gateway import serving
from shepherd.models.gateway.notes import Notes
from shepherd.models.gateway.relayed import Relayed
from shepherd.models.gateway.requests import Request, Response
from shepherd.runtime.engine.frame import Frame
from shepherd.trace.commit import Commit, is_turn, kind, origin
from shepherd.trace.effects import ModelCall, Say
from shepherd.trace.outcomes import Reply


class Relay:
    """Makes one frame's calls, with the notes in them. `note_of` gives what else its model is to be told of a step."""

    def __init__(self, frame: Frame, note_of: Callable[[Commit], str | None] = lambda _: None) -> None:
        self._frame, self._note_of, self._notes, self._seen = frame, note_of, Notes(), 0

    def call(self, request: Request, **by: Any) -> Commit:
        """Raises a `Refusal`, and makes no step, for a request that cannot be read."""
        frame, execution = self._frame, self._frame.execution
        with execution.step():
            execution.deliver_notes()
            with execution.recorder.turn:
                self._follow()
                notes = deepcopy(self._notes)  # A note has its place only once a reply says so.
            request, own = notes.insert(request), self._own_model(request)
            provider, _, name = own.partition(":") if isinstance(own, str) else ("", "", "")
            if provider == request.provider:  # It can go as it is, with all that a `ModelCall` does not hold.
                request, own = replace(request, body=request.body | {"model": name}), None
            relayed = Relayed(request, frame.spec["settings"])
            model = own or relayed
            call = imposed(frame, replace(relayed.call, model=models.name_of(model)))
            return execution.call_model(frame, call, _Noting(model, notes) if notes else model, relayed=True, **by)

    def _own_model(self, request: Request) -> Model | str | None:
        """A program's task's model answers all its calls. Any other model of the run's answers to its name."""
        frame = self._frame
        if frame.spec.get("agent") and frame.model:
            return frame.model
        known = filter(None, [*(one.model for one in frame.chain()), frame.execution.session.model])
        return next((model for model in known if models.name_of(model) == request.body.get("model")), None)

    def _follow(self) -> None:
        trace, notes = self._frame.execution.playback.before_next(self._frame.name), self._notes
        if not self._seen:  # A fork need not read its whole history: a reply with no places had no notes before it.
            last = next((commit for commit in reversed(trace) if is_turn(commit, self._frame.name)), None)
            is_plain = last and not origin(last).handled and getattr(last.effect, "purpose", "") == "turn"
            self._seen = last.step - 1 if last and is_plain and "said" not in last.outcome.details else 0
        for commit in trace[self._seen + 1 :]:
            is_ours = origin(commit).frame == self._frame.name
            if kind(commit) == Say.kind:
                notes.record(commit)
            elif is_turn(commit):
                if is_ours and not self._frame.spec["body"]:  # Only programs make requests on the side.
                    notes.has_tools = notes.has_tools or bool(getattr(commit.effect, "tools", ()))
                if notes and is_ours and "said" in commit.outcome.details:
                    notes.places |= commit.outcome.details["said"]
                else:  # Another call has had them.
                    notes.drop_unsent()
            elif is_ours and (text := self._note_of(commit)):
                notes.add(commit.step, text)
        self._seen = max(self._seen, trace.head.step)


def imposed(frame: Frame, call: ModelCall) -> ModelCall:
    """A program's call, with its task's model and settings in place of its own. A body's code has the last word."""
    if not frame.spec.get("agent"):
        return call
    settings = {name: value for name, value in frame.spec["settings"].items() if name != "extra"}
    return replace(call, model=models.name_of(frame.model) if frame.model else call.model, settings=call.settings | settings)


def response(request: Request, commit: Commit) -> Response:
    return serving.response(request, commit.outcome, f"step_{commit.step}")


@dataclass
class _Noting:
    """A model whose reply tells where the request had its notes."""

    model: Model | str
    notes: Notes

    @property
    def name(self) -> str:
        return models.name_of(self.model)

    def complete(self, call: ModelCall) -> Reply:
        reply = models.resolve(self.model).complete(call)
        return replace(reply, details=reply.details | {"said": self.notes.places}) if isinstance(reply, Reply) else reply
