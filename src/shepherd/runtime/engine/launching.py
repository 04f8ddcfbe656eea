"""What a task needs before it runs: its place in the record, its frame, and the effects that were cut off."""

import logging
from typing import Literal

from shepherd.history import events
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.engine.execution import Execution
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.engine.session import Session
from shepherd.runtime.replay.playback import Playback
from shepherd.runtime.step.recorder import Recorder, reaches_outside
from shepherd.runtime.tasks.handles import policy_of
from shepherd.store.runs import RunRecord, TaskSpec
from shepherd.trace.commit import Commit, is_turn
from shepherd.trace.effects import Say, TaskCall
from shepherd.trace.grants import Policy


def resuming(
    session: Session, recorder: Recorder, spec: TaskSpec, binding: Binding
) -> tuple[Playback, Literal["process", "replay", "transcript"]]:
    """The steps to catch up on, and how the task comes back."""

    def picks_up_at(commit: Commit) -> bool:
        return bool(session.parking.find((commit.id, "", binding.task))) if spec["body"] else is_turn(commit, "")

    playback = Playback.resuming(recorder, picks_up_at)
    return playback, "transcript" if not spec["body"] else "process" if picks_up_at(playback.first) else "replay"


def top_frame(execution: Execution, record: RunRecord, spec: TaskSpec, binding: Binding) -> Frame:
    start = execution.recorder.start
    arguments = binding.arguments or {}
    policy = policy_of(arguments.values()) & start.policy if binding.task else start.policy
    if granted := record.info.granted:
        policy |= Policy.from_json(dict(granted))
    return Frame(execution, "", spec, binding.task, arguments, policy, binding.model)


def take_up_intents(frame: Frame) -> None:
    execution, store, run = frame.execution, frame.execution.recorder.store, frame.execution.recorder.run
    for key, (name, effect) in events.intents(store, run).items():
        if isinstance(effect, Say):
            continue
        if outside := reaches_outside(effect, frame.policy):
            execution.unfinished[key] = name, effect
        else:
            store.remove_intent(run, key)
        if not isinstance(effect, TaskCall):
            fate = "It is not done again" if outside else "It left nothing behind, and is done again"
            logging.getLogger("shepherd").warning("`%s` was cut off before its outcome. %s.", effect, fate)
