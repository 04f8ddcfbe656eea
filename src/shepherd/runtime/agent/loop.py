"""The agent loop, which fills a task that has no body: ask the model, then do what it says."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.runtime.agent import compaction, run_tools, served, tools, wording
from shepherd.runtime.agent.served import Served
from shepherd.runtime.agent.transcript import Transcript
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.steering import Steering
from shepherd.runtime.tasks import values
from shepherd.runtime.tasks.calls import as_tool
from shepherd.runtime.tasks.signature import Function
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Conversation, Tool, ToolCall
from shepherd.trace.outcomes import Failed, Reply, Returned

_MAX_IDLE_TURNS = 8  # Replies in a row that lead to no step.
_NEXT_STEP = "Add a note with `say`, or choose another model, and resume."


def run(steering: Steering) -> Returned | Failed:
    frame = steering.frame
    execution, spec = frame.execution, frame.spec
    recorder = execution.recorder
    transcript = Transcript(recorder.trace, frame.name, execution.playback.began(frame.name), tools.opening(spec))
    own = run_tools.tools(steering) | frame.tools()
    theirs = served.tools(frame, {*tools.built_in(spec), *own, "finish"})
    offered = _offered(spec, own, theirs)
    idle = 0
    while True:
        action: Callable[[], object] | None = None
        with execution.step():
            transcript.follow(recorder.trace)
            if not transcript.pending():
                execution.deliver_notes()
                transcript.follow(recorder.trace)
            reply = transcript.reply
            if reply and (pending := transcript.pending()):
                index, call = pending[0]
                try:
                    if reply.stop == "length" and index == len(reply.tool_calls) - 1:  # It may parse, and yet be half.
                        raise ShepherdError("Not run.", tools.CUT_SHORT)
                    # A bad call leaves no step. So that replay answers it alike, that comes before any note.
                    if call.name == "finish":
                        result = _result(frame, tools.arguments(call))
                        if not (transcript.notes or execution.notes or wording.was_refused(frame)):
                            break
                    else:
                        valid = _action(frame, own, theirs, call, index, f"{transcript.step}.{index}")
                    if call.name == "finish" or index in transcript.cancelled:
                        raise ShepherdError("Not run:", "a note from the user came first.")
                    action, idle = valid, 0
                except ShepherdError as error:
                    transcript.refuse(index, f"{error.cause} {error.hint}")
            elif reply and _is_final(reply) and not transcript.notes and spec["plain"]:
                result = Returned(reply.text if spec["plain"] == "text" else None)
                break
            elif idle >= _MAX_IDLE_TURNS:
                raise _stuck(transcript)
            else:
                request = wording.as_recorded(frame, transcript, _request(frame, transcript, offered), offered)
                outcome = execution.call_model(frame, request).outcome
                if isinstance(outcome, Failed):
                    return outcome
                if not execution.playback.is_replaying:  # A replay goes past all that the run was resumed from.
                    idle += 1
                    _check(request, outcome)
        if action:  # Outside the step, since a nested task takes steps of its own.
            action()
    execution.finish(frame, [])
    return result


def _is_final(reply: Reply) -> bool:
    """Commentary is what a model says on its way, such as what it will do next."""
    return reply.stop == "end" and not reply.tool_calls and not reply.details.get("commentary")


def _check(request: ModelCall, reply: Reply) -> None:
    """Raise for a reply that asking again would not fix."""
    if reply.stop == "refusal":
        why = " ".join(reply.text.split())[:300] or "It gave no reason."
        raise ShepherdError(f"The model refused: {why}", _NEXT_STEP)
    if reply.stop == "full" and request.purpose == "turn" and not _may_compact(request):
        cause = f"The prompt does not fit the model's context window ({reply.details.get('error', 'it gave no figures')})."
        raise ShepherdError(cause, "Resume with a larger model or window, or start again with a shorter prompt.")


def _stuck(transcript: Transcript) -> ShepherdError:
    if transcript.failures:
        return ShepherdError("The conversation is too long, and the model gave no summary of it.", _NEXT_STEP)
    cause = f"The model replied {_MAX_IDLE_TURNS} times in a row with no valid tool call or result."
    if transcript.reply and transcript.reply.stop == "length":
        return ShepherdError(f"{cause} Its replies are cut off.", "Resume with a task whose settings raise `max_tokens`.")
    return ShepherdError(cause, _NEXT_STEP)


def _offered(spec: dict[str, Any], own: dict[str, Function], theirs: dict[str, Served]) -> list[Tool]:
    extra = [*(as_tool(function, name) for name, function in own.items()), *(one.tool for one in theirs.values())]
    return [*tools.built_in(spec).values(), *extra, *[tools.finish(spec)] * tools.has_finish(spec)]


def _request(frame: Frame, transcript: Transcript, offered: Sequence[Tool]) -> ModelCall:
    """The system prompt and our tools stay as they were first sent, whatever has been upgraded since."""
    last, messages = transcript.request, transcript.messages()
    if last and wording.same_tools(frame, offered, last.tools):
        offered = last.tools
    elif last:  # Thinking is signed together with all that came before it.
        messages = Conversation.of([replace(message, native=None) for message in messages])
    system = last.system if last else tools.system(frame.spec)
    turn = ModelCall(frame.model_name(), messages, system, offered, frame.spec["settings"])
    failures = transcript.failures + transcript.overflowed
    if (failures or (transcript.reply and compaction.is_due(turn, transcript.reply))) and _may_compact(turn):
        return compaction.request(replace(turn, messages=transcript.messages(notes=False)), failures)
    return turn


def _may_compact(request: ModelCall) -> bool:
    return request.settings.get("compact_at") is not False and compaction.last_reply(request.messages) > 0


def _result(frame: Frame, given: dict[str, Any]) -> Returned:
    """The schema judges first, so that the model gets the same words whether or not the task is loaded."""
    if frame.spec["plain"] == "none":
        return Returned()
    signature = frame.task._signature if frame.task else None
    takes_anything = signature and signature.returns is Any and "result" in given
    if not (takes_anything or (frame.spec["plain"] and isinstance(given.get("result"), str))):
        values.check_schema(frame.spec["returns"], given, "The result")
    return Returned(signature.dump_result(signature.load_result(given["result"])) if signature else given["result"])


def _action(
    frame: Frame, own: dict[str, Function], theirs: dict[str, Served], call: ToolCall, index: int, label: str
) -> Callable[[], object]:
    """What to do for a tool call. Raises what to tell the model instead."""
    if call.name in (built_in := tools.built_in(frame.spec)):
        return partial(frame.execution.perform, frame, tools.effect(call.name, tools.arguments(call)), call=index)
    if call.name in theirs:
        effect = replace(theirs[call.name].call, arguments=tools.arguments(call))
        return partial(frame.execution.perform, frame, effect, call=index)
    if call.name not in own:
        names = [*built_in, *own, *theirs, *["finish"] * tools.has_finish(frame.spec)]
        raise ShepherdError(f"There is no tool {call.name!r}.", f"There are: {', '.join(names) or 'none'}.")
    signature = own[call.name]._signature
    given = tools.arguments(call) | frame.handles_for(own[call.name])
    arguments = signature.load(given, frame.execution.recorder.start.root)
    return partial(frame.execution.call, frame, own[call.name], arguments, label, call=index)
