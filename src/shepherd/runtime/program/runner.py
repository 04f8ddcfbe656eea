"""Running an `sp.agent` task. Its steps alternate: a `ModelCall`, then a `Shell` for all that the program did next.

Every step ends with the program waiting for a reply. So one that is revived there has only to ask again, and the trace
alone says what comes next. A replay takes the `Shell` steps from the record, as it does any command.
"""

from collections.abc import Callable
from dataclasses import replace

from shepherd.errors import ShepherdError
from shepherd.models.settings import Settings
from shepherd.runtime.engine import relaying
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.program import rerun
from shepherd.runtime.program.inbox import Held
from shepherd.runtime.program.process import Process
from shepherd.runtime.replay.playback import Ended
from shepherd.trace.commit import Commit, asked, is_turn, kind, origin
from shepherd.trace.effects import NOTICE, Effect, ModelCall, Say, Shell
from shepherd.trace.outcomes import Failed, Outcome, Returned, ShellResult

_WAITING = {"kind": "waiting", "text": "the agent waits for its model"}
_RESULT = 100_000  # Characters, from the end of what the program prints.
_ASKS_AGAIN = 120.0  # Seconds for a revived program to do so.


def run(frame: Frame) -> Returned | Failed:
    Settings.of(frame.spec["settings"])
    return _Runner(frame).run()


class _Runner:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._execution, self._recorder = frame, frame.execution, frame.execution.recorder
        self._relay = relaying.Relay(frame, _refusal)
        self._steps: list[Commit] = []  # Since the program was last started.
        with self._recorder.turn:
            frame.check()
            self._process = Process(frame)
            for commit in self._recorder.trace if self._execution.playback.began(frame.name) else ():
                if origin(commit).frame == frame.name:
                    self._add(commit)

    def _add(self, commit: Commit) -> None:
        if self._is_over():
            self._steps = []
        self._steps.append(commit)

    def _is_over(self) -> bool:
        """Whether the program has ended, or has not begun."""
        outcome = self._steps[-1].outcome if self._steps else None
        if isinstance(outcome, ShellResult):
            return _WAITING not in outcome.notes
        return len(self._steps) <= 1

    def run(self) -> Returned | Failed:
        resumed_at = self._steps[-1] if self._steps else None
        while True:
            with self._execution.step():
                last = self._steps[-1] if self._steps else None
                if not self._is_over():
                    # The program has not seen a reply that a note has overtaken, so the model is asked again.
                    commit = self._act(last) if last and is_turn(last) and not self._has_a_note_after(last) else self._ask()
                elif last is None or self._starts_again(last, resumed=last is resumed_at):
                    commit = self._perform(self._process.command, self._process.start)
                else:
                    break
                self._add(commit)
                ends = kind(commit) == ModelCall.kind or self._is_over()
                if isinstance(failure := commit.outcome, Failed) and ends and not self._has_more_on_record():
                    return failure
        with self._recorder.turn:
            self._frame.check()
            self._process.close()
        self._execution.finish(self._frame, [])
        return self._result()

    def _has_more_on_record(self) -> bool:
        with self._recorder.turn:
            return self._execution.playback.next_of(self._frame.name) is not None

    def _starts_again(self, last: Commit, *, resumed: bool) -> bool:
        """A program that has ended does, for a note, and when its run is resumed after it failed."""
        if not isinstance(last.outcome, ShellResult) or (resumed and last.outcome.exit_code):
            return True
        return self._has_more_on_record() or self._has_a_note_after(last)

    def _has_a_note_after(self, last: Commit) -> bool:
        later = self._recorder.trace[last.step + 1 :]
        return any(kind(commit) == Say.kind and not isinstance(commit.outcome, Failed) for commit in later)

    def _result(self) -> Returned | Failed:
        outcomes = [step.outcome for step in self._steps if isinstance(step.outcome, ShellResult)]
        if code := outcomes[-1].exit_code:
            said = (outcomes[-1].stderr.strip() or outcomes[-1].stdout.strip())[-500:]
            cause = f"{self._frame.spec['name']} exited with code {code}" + (f": {said}" if said else ".")
            return Failed.of(ShepherdError(cause, "Fork an earlier step, or resume the run to start it again."))
        printed = "".join(outcome.stdout for outcome in outcomes)[-_RESULT:].rstrip("\n")
        return Returned(None if self._frame.spec["plain"] == "none" else printed)

    def _ask(self) -> Commit:
        frame = self._frame
        with self._recorder.turn:
            due = self._execution.playback.next_of(frame.name)
        call = asked(due) if due else None  # Only the program could tell what it would ask, so the record is believed.
        expected = relaying.imposed(frame, call if isinstance(call, ModelCall) else ModelCall("", []))
        if commit := self._execution.recorded(frame, expected):
            return commit
        while not (held := self._request(None)):
            pass  # It gave up on one, and asks again.
        return self._relay.call(held.request)

    def _act(self, turn: Commit) -> Commit:
        """Give the program a reply, and let it do what it will about that."""
        call, calls = asked(turn), [f"{one.name} {one.arguments}" for one in turn.outcome.tool_calls]
        assert isinstance(call, ModelCall)
        lines = [f"# {self._frame.spec['name']}: {' '.join(one.splitlines())}" for one in calls or ["reads the reply"]]

        def deliver() -> None:
            if held := self._request(call):
                self._recorder.sandbox.look()  # Waits for the image, which would hold a reply that came during the dump.
                self._process.inbox.answer(held, relaying.response(held.request, turn))

        return self._perform(Shell("\n".join(lines)), deliver, lambda: self._request(call))

    def _perform(self, effect: Shell, begin: Callable[[], None], prepare: Callable[[], object] = lambda: None) -> Commit:
        """A step that lasts from `begin` until the program asks its model, or ends."""

        def work(chosen: Effect) -> Outcome:
            if chosen != effect:
                return Failed.of(ShepherdError("A handler cannot change what a program does.", "Allow it, or deny it."))
            begin()
            self._recorder.sandbox.dirty = True
            waits = self._wait()
            result = self._process.output(ended=not waits)
            return replace(result, notes=(*result.notes, _WAITING)) if waits else result

        if commit := self._execution.recorded(self._frame, effect):
            return commit
        prepare()
        return self._execution.perform(self._frame, effect, work)

    def _wait(self) -> bool:
        """Whether the program asks again. A step that runs out of time is not kept, so the error has what it printed."""
        try:
            return self._process.wait() is not None
        except Ended as ended:
            output = self._process.output(ended=False)
            said = " ".join(filter(None, (text.strip()[-500:] for text in (output.stdout, output.stderr))))
            if ended.outcome and said:
                ended.outcome = replace(ended.outcome, message=f"{ended.outcome.message} It last printed: {said}")
            raise

    def _request(self, like: ModelCall | None) -> Held | None:
        """What the program is waiting for. If it is not there, it is revived, or failing that run again."""
        process, recorder = self._process, self._recorder
        self._frame.check_budgets()
        with recorder.turn:
            self._frame.check()
            recorder.come_back()
            if held := process.inbox.find(like):
                return held
            try:
                recorder.sandbox.up()
                recorder.sandbox.dirty = True
                if not (process.wait(like, _ASKS_AGAIN) or process.inbox):
                    rerun.catch_up(self._frame, process, self._steps)
            except BaseException:
                recorder.reset()
                raise
            return process.inbox.find(like)


def _refusal(commit: Commit) -> str | None:
    """The program never learns that one of its steps was undone. It asks again, and its model is told."""
    if kind(commit) != Shell.kind or not isinstance(failure := commit.outcome, Failed):
        return None
    what = str(getattr(commit.effect, "command", "")).replace("# ", "")[:2000]
    return f"{NOTICE}A reply of yours to this was not carried out ({what}). {failure.message} {failure.hint}".strip()
