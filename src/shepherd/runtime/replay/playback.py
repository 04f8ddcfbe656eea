"""Recorded steps, given back to a task that runs again.

There is no second interpreter: a task runs as it always does, and asks the playback before each effect.

| Mode     | The steps are                   | At the first difference           | When they run out |
|----------|---------------------------------|-----------------------------------|-------------------|
| `resume` | the run's own, already on it    | `Diverged`                        | it goes live      |
| `replay` | another run's, taken one by one | `Diverged`                        | it ends           |
| `edit`   | the same                        | it goes live, reusing what it can | it goes live      |
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from shepherd.errors import Diverged
from shepherd.history.trace import Trace
from shepherd.runtime.replay.reuse import Reuse
from shepherd.runtime.step.recorder import Recorder
from shepherd.runtime.tasks import handles
from shepherd.trace import changes
from shepherd.trace.commit import Commit, asked, kind, origin, state
from shepherd.trace.effects import Effect, Finish, ModelCall, TaskCall
from shepherd.trace.grants import Policy
from shepherd.trace.outcomes import Failed, Outcome

# How long effects that were issued side by side wait for the one that the record has next.
PATIENCE = 10.0


class Ended(BaseException):
    """The task in `frame` goes no further: its budget is spent, or its record ends here."""

    def __init__(self, frame: str, outcome: Failed | None) -> None:
        self.frame, self.outcome = frame, outcome


def inside(frame: str | None, outer: str) -> bool:
    return frame is not None and (frame == outer or frame.startswith(outer + "/"))


class Playback:
    """Make one with `resuming` or `replaying`. Callers hold the recorder's turn, which waiting gives up."""

    def __init__(self, recorder: Recorder, mode: Literal["resume", "replay", "edit"]) -> None:
        self.recorder, self.mode = recorder, mode
        self.live = False  # Whether effects are really being done.
        self.moved = threading.Condition(recorder.turn)
        self.untold: dict[str, deque[str]] = defaultdict(deque)  # For each body, its commits that it is yet to be told of.
        self.dropped: list[Commit] = []  # Steps by hand that an edit left out.
        self.reuse: Reuse | None = None
        self.source_finished = False
        self._steps: deque[Commit] = deque()  # Those that are yet to be given back, in order.
        self._window: list[Commit] = []  # For a resume: the steps from where the top task picks up.
        self._begun: set[str | None] = set()  # Their frames.
        self.calls: dict[str, Commit] = {}  # For a replay: the call that made each nested frame.
        self._models: Collection[str] | None = None  # Names that count as one model. With `None`, all do.
        self._in_body = bool((recorder.start.task or {}).get("body"))  # Whether the latest task to act has a body.

    @classmethod
    def resuming(cls, recorder: Recorder, picks_up_at: Callable[[Commit], bool]) -> Playback:
        """No step is read from before the last one at which the top task can pick up."""
        playback = cls(recorder, "resume")
        for commit in reversed(recorder.trace):
            playback._window.append(commit)
            if picks_up_at(commit):
                break
        playback._window.reverse()
        playback._begun = {origin(commit).frame for commit in playback._window}
        return playback

    @classmethod
    def replaying(
        cls, recorder: Recorder, source: Trace, models: Collection[str], *, edited: bool, finished: bool
    ) -> Playback:
        playback = cls(recorder, "edit" if edited else "replay")
        playback._steps, playback._models, playback.source_finished = deque(source[1:]), models, finished
        playback.calls = {child: commit for commit in playback._steps if (child := origin(commit).child)}
        playback._pass_steps_by_hand(all_of_them=False)
        return playback

    @property
    def is_replaying(self) -> bool:
        """Whether the run is still following another."""
        return self.mode != "resume" and not self.live

    @property
    def first(self) -> Commit:
        """Where a resume picks up."""
        return self._window[0]

    # What the record says

    def began(self, frame: str) -> bool:
        """Whether the run already has steps of this call of a task, or of one that it made."""
        return any(inside(other, frame) for other in self._begun)

    def _steps_of(self, frame: str) -> Iterator[Commit]:
        return (commit for commit in self._steps if origin(commit).frame == frame)

    def next_of(self, frame: str) -> Commit | None:
        return next(self._steps_of(frame), None)

    def _due(self, frame: str) -> Commit | None:
        """The step that must come next. A replay builds its trace in order, while resumed tasks go each at its own pace."""
        return self.next_of(frame) if self.mode == "resume" else next(iter(self._steps), None)

    def before_next(self, frame: str) -> Trace:
        """The steps that came before a frame's next one."""
        step = self.next_of(frame) if self.mode == "resume" else None
        return self.recorder.trace.to(step.parent or step) if step else self.recorder.trace

    def clock(self, frame: str) -> Sequence[int]:
        step = self.next_of(frame)
        return (origin(step).clock or ()) if step else ()

    def granted(self, frame: str) -> Policy | None:
        """What a call of a task was allowed in the record, if the record tells."""
        start = self.recorder.start
        if not frame:
            return start.policy
        commit, outer = self.calls.get(frame), self.granted(frame.rpartition("/")[0])
        if commit is None or outer is None or not isinstance(commit.effect, TaskCall):
            return None
        return outer & handles.policy_of(handles.recorded(value, start.root) for value in commit.effect.arguments.values())

    def _same(self, recorded: Effect, effect: Effect) -> bool:
        if isinstance(recorded, ModelCall) and isinstance(effect, ModelCall):
            if self._models is None or (recorded.model in self._models and effect.model in self._models):
                effect = replace(effect, model=recorded.model)
        return recorded == effect

    # A task begins, makes effects, and ends

    def enter(self, frame: str, policy: Policy) -> None:
        """A task is about to run. An edit of its grants is a difference, whatever effects it goes on to make."""
        if self.mode == "edit" and not self.live and self.granted(frame) not in (None, policy):
            self._differ(frame, None)

    def open_body(self, frame: str, is_parked: Callable[[Commit], bool]) -> Commit | None:
        """Get ready to resume a body. Gives the latest commit at which it is parked, if there is one."""
        if self.mode != "resume":
            return None
        window = self._window if self.began(frame) else []
        parked = next(filter(is_parked, reversed(window)), None)
        own = [
            commit for commit in window if commit.step >= (parked.step if parked else 0) and origin(commit).frame == frame
        ]
        self._forget(frame)
        self._steps += own
        if parked is None and frame == "":
            self._show(self.first)
        elif parked and parked.parent and origin(parked).frame != frame and not self.live:
            self.recorder.show(parked.parent, origin(parked).before)
        return parked

    def take(
        self, frame: str, effect: Effect, alone: bool, check: Callable[[], None], outcome: Outcome | None = None
    ) -> Commit | None:
        """The recorded step for an effect, or `None` if it is to be done now.

        Unless the effect is `alone`, it waits for its turn. In a replay a nested task runs again: it asks before it runs,
        and again with its `outcome`.
        """
        about_to_nest = isinstance(effect, TaskCall) and outcome is None
        while self._steps or not self.live:
            self._pass_steps_by_hand(all_of_them=True)
            due = self._due(frame)
            if due and origin(due).frame == frame and self._same(asked(due), effect):
                runs_again = self.mode != "resume" and origin(due).child is not None
                if runs_again and about_to_nest:
                    return None
                same_end = not (runs_again and self.mode == "edit") or _bare(due.outcome) == _bare(outcome)
                if same_end and self._wrote_the_same(due):
                    return self._give_back(due)
            elif about_to_nest and not (due and self.mode == "resume"):
                return None
            elif self._may_yet_fit(frame, effect, due, alone):
                # Going live early costs an edit little, as later steps are reused.
                moved = self.moved.wait(PATIENCE / 10 if self.mode == "edit" else PATIENCE)
                check()
                if moved:
                    continue
            self._differ(frame, effect)
            break
        return None

    def _may_yet_fit(self, frame: str, effect: Effect, due: Commit | None, alone: bool) -> bool:
        """Whether other effects may come first. Raises `Ended` where the replayed run was cut off."""
        if self.mode == "resume":
            return not alone if due else bool(self._steps)
        if self.mode == "edit":
            return not alone and any(self._same(asked(commit), effect) for commit in self._steps_of(frame))
        child = origin(due).child if due else None
        if due and child and inside(frame, child) and _ran_out(due):
            raise Ended(child, due.outcome)
        if due is None and not self.source_finished:
            raise Ended("", None)
        return due is not None and not alone

    def end(self, frame: str) -> bool:
        """A task has returned. Tells whether its last writes are in the record already."""
        self._pass_steps_by_hand(all_of_them=True)
        due = self._due(frame)
        finishes = due and kind(due) == Finish.kind and origin(due).frame == frame and self._wrote_the_same(due)
        if due and finishes:
            self._give_back(due)
        elif due if self.mode == "resume" else frame == "" and not self.live and (due or not self._wrote_the_same(None)):
            self._differ(frame, None)
        if self.mode != "resume":
            return self.end(frame) if finishes else not self.live
        self._forget(frame)
        return bool(finishes)

    def _forget(self, frame: str) -> None:
        self._steps = deque(commit for commit in self._steps if origin(commit).frame != frame)
        self.moved.notify_all()

    def _give_back(self, step: Commit) -> Commit:
        if self.mode == "resume":
            self._steps.remove(step)
            self._show(step)
            self.untold[str(origin(step).frame)].append(step.id)
            self.moved.notify_all()
        else:
            self._adopt_next()
            self._pass_steps_by_hand(all_of_them=False)
        return step

    def _adopt_next(self) -> None:
        self.recorder.adopt(commit := self._steps.popleft())
        self._in_body = {"body": True, "agent": False}.get(origin(commit).actor, self._in_body)
        self.recorder.show(commit)
        self.moved.notify_all()

    def _pass_steps_by_hand(self, *, all_of_them: bool) -> None:
        """They recur in place. One that took in a body's writes waits until it has made them."""
        while self._steps and (by := origin(self._steps[0])).actor == "hand":
            by_processes = not self._in_body and state(self.recorder.trace.head).processes
            if by.before and not (all_of_them or by_processes):
                return
            self._adopt_next()

    def _show(self, commit: Commit) -> None:
        """Show a resumed body the files after `commit`, and after the steps by hand that it would have found there."""
        if self.live:
            return
        for later in self._window[commit.step - self.first.step + 1 :]:
            if origin(later).actor != "hand" or origin(later).before:
                self.recorder.show(commit)
                return
            commit = later
        self.recorder.come_back()

    def _wrote_the_same(self, commit: Commit | None) -> bool:
        recorder, head = self.recorder, state(self.recorder.trace.head)
        if self.mode != "edit" or head.processes:  # Background processes write too, and they do not run in a replay.
            return True
        trees = recorder.settle().tree, (commit and origin(commit).before) or head.tree
        return changes.same_content(recorder.batch, *(changes.work(recorder.batch, tree) for tree in trees))

    def _differ(self, frame: str, actual: Effect | None) -> None:
        """The task has left the record: raise, or go live."""
        recorder, due = self.recorder, self._due(frame)
        if self.mode == "replay" or (self.mode == "resume" and due):
            raise Diverged(due.step if due else len(recorder.trace), due and asked(due), actual)
        self.live = True
        if self.mode == "edit":
            self.dropped = [commit for commit in self._steps if origin(commit).actor == "hand"]
            self.reuse = Reuse(recorder, self._steps, self._same, self.granted)
            self._steps.clear()
            recorder.behind = False
            if processes := state(recorder.trace.head).processes:
                recorder.sandbox.restore(
                    recorder.batch, recorder.settle()._replace(processes=processes), recorder.sandbox.anchor
                )
            self.moved.notify_all()


def _ran_out(commit: Commit) -> bool:
    return isinstance(commit.outcome, Failed) and commit.outcome.error == "shepherd.errors:Exhausted"


def _bare(outcome: Outcome | None) -> object:
    """An outcome, less the line of code that a failure names."""
    return (outcome.error, outcome.message) if isinstance(outcome, Failed) else outcome
