"""Telling the user's part of a request from ours, so that a release which rewords ours still replays stored runs.

The user's part is the instruction, the arguments, the result's type, the choice of tools, the settings and a `system`.
All else in a request is our wording of the steps before it, and until a replay goes live those are the recorded ones.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from shepherd.runtime.agent import tools
from shepherd.runtime.agent.transcript import Transcript
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.tasks import references
from shepherd.trace.commit import asked
from shepherd.trace.effects import Effect, ModelCall, TaskCall
from shepherd.trace.messages import Message, Tool


def same_tools(frame: Frame, offered: Sequence[Tool], sent: Sequence[Tool]) -> bool:
    """Whether the tools that were `sent` differ from those `offered` now in our part alone."""
    ours = {tool.name for tool in offered} - set(frame.task._tools if frame.task else ()) - {"finish"}
    if "mcp" in frame.spec:  # The servers' tools are the user's too.
        ours &= tools.built_in(frame.spec).keys()
    if "builtin" in frame.spec and [tool.name for tool in offered] != [tool.name for tool in sent]:
        return False
    return _theirs(offered, ours) == _theirs(sent, ours)


def as_recorded(frame: Frame, transcript: Transcript, request: ModelCall, offered: Sequence[Tool]) -> ModelCall:
    """In a replay, the request that the record has next, unless the user's part of it has changed."""
    recorded, edited = _next(frame), frame.execution.playback.mode == "edit"
    if not isinstance(recorded, ModelCall) or recorded == request:
        return request
    # In a plain replay the top task's options come from the record, but are those that it was last resumed with.
    editable = edited or frame.parent
    if editable and recorded.settings != request.settings:
        return request
    if editable and recorded.purpose == "turn" and not _same_shape(frame, recorded, request):
        return request
    if recorded.tools and not same_tools(frame, offered, recorded.tools):
        return request
    if editable and transcript.request is None and not _same_opening(frame, recorded.messages[0]):
        return request
    # The user's validators word these too, and an edit may be about just that.
    if edited and not transcript.refused <= {message.text for message in recorded.messages}:
        return request
    return replace(recorded, model=request.model)


def was_refused(frame: Frame) -> bool:
    """Whether a result that fits its schema did not end the recorded run. Without the task, its validators cannot say."""
    playback = frame.execution.playback
    if frame.task or frame.spec["plain"] or not playback.is_replaying:
        return False
    return _next(frame) is not None or not playback.source_finished


def _theirs(offered: Sequence[Tool], ours: Collection[str]) -> list[object]:
    return [tool.parameters if tool.name == "finish" else tool for tool in offered if tool.name not in ours]


def _same_shape(frame: Frame, recorded: ModelCall, request: ModelCall) -> bool:
    """Where the task has or had a `system` or a `builtin`, that part of a request is the user's."""
    began = {} if frame.parent else frame.execution.recorder.start.task or {}
    chosen = frame.spec.keys() | began.keys()
    names = [[tool.name for tool in call.tools] for call in (recorded, request)]
    return ("system" not in chosen or recorded.system == request.system) and (
        "builtin" not in chosen or names[0] == names[1]
    )


def _same_opening(frame: Frame, opening: Message) -> bool:
    spec = frame.spec
    if opening == tools.opening(spec):
        return True
    if not frame.parent:
        began = frame.execution.recorder.start.task or {}
        return all(began.get(key) == spec[key] for key in ("instruction", "arguments"))
    # A nested task's instruction is recorded nowhere else, so an opening must always begin with it and a parameter.
    commit = frame.execution.playback.calls.get(frame.name)
    if not (commit and isinstance(call := commit.effect, TaskCall) and call.arguments):
        return False
    head = tools.opening({**spec, "arguments": {next(iter(spec["arguments"]), ""): ""}})
    return opening.text.startswith(head.text) and call.arguments == references.placeless(spec["arguments"])


def _next(frame: Frame) -> Effect | None:
    """In a replay, the frame's next recorded effect."""
    playback = frame.execution.playback
    with playback.recorder.turn:
        step = playback.next_of(frame.name) if playback.is_replaying else None
    return asked(step) if step else None
