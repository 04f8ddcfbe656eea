"""Find the steps that a successful run did not need, by doing it again in forks without them."""

import shlex
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import shepherd as sp
from shepherd.meta import scores

_FILE_EFFECTS = (sp.Shell, sp.ReadFile, sp.WriteFile, sp.EditFile)


class Shortened(NamedTuple):
    """`run` passes the check. `removed` has the commits of the original that it does without."""

    run: sp.Run
    removed: list[sp.Commit]


class _Action(NamedTuple):
    """A step that may be left out. An agent's has the `call` that asked for it, and the reply's commit as its `turn`."""

    commit: sp.Commit
    turn: sp.Commit
    call: sp.ToolCall | None = None


def shorten(run: sp.Run, check: scores.Check, *, max_tries: int = 200) -> Shortened:
    """A new run that passes `check` as `run` does, and from which no single step can be removed. No model is called.

    `check` is a command, or a function from a run to a score, with 1 for a pass. After `max_tries` forks, it gives the
    shortest run so far.
    """
    scores.require_check(check)
    if not isinstance(run, sp.Run) or run.status == "running":
        raise sp.ShepherdError(f"{run!r:.60} is not a run that has ended.", "Give one, after its wait().")
    if not isinstance(max_tries, int) or max_tries < 1:
        raise sp.ShepherdError(f"max_tries={max_tries!r} is not a count.", "Give a whole number, 1 or more.")
    if (score := scores.checked(run, check)) < 1:
        raise sp.ShepherdError(f"{run.name} does not pass the check. {score.feedback}".strip(), "Give a run that does.")
    calls = _tool_calls(run)
    actions = _steps(run) if calls is None else calls
    search = _Search(run, check, is_agent=calls is not None)
    if not search.attempt(actions):
        cause = f"The steps of {run.name} do not pass the check when they are done again."
        raise sp.ShepherdError(cause, "They may depend on the time, on chance, or on what a body wrote between commands.")
    try:
        search.reduce(max_tries)
    except BaseException:
        search.best.discard()
        raise
    search.best.close()
    return Shortened(search.best, [action.commit for action in actions if action not in search.kept])


def _replies(run: sp.Run) -> list[sp.Commit]:
    return [commit for commit in run.trace if isinstance(commit.outcome, sp.Reply)]


def _tool_calls(run: sp.Run) -> list[_Action] | None:
    """The calls of a finished task that has no body. `None` for any other run, or if other tasks or a hand took part."""
    replies = _replies(run)
    if run.status != "finished" or not replies:
        return None
    turns: dict[sp.Commit, list[sp.Commit]] = {}
    for commit in run.trace[replies[0].step :]:
        effect = commit.effect
        if isinstance(effect, sp.Say):
            continue
        if commit.task != replies[0].task or isinstance(effect, sp.TaskCall | sp.Finish | sp.Merge):
            return None
        if not isinstance(effect, sp.ModelCall):
            turns[next(reversed(turns))].append(commit)
        elif effect.purpose == "ask":
            return None
        elif effect.purpose == "turn" and isinstance(commit.outcome, sp.Reply):
            turns[commit] = []
    actions = []
    for turn, commits in turns.items():
        waiting = [call for call in turn.outcome.tool_calls if call.name != "finish"]
        for commit in commits:  # A call that was refused, or that a note came before, left no step.
            call = next((call for call in waiting if _asked_for(call, commit.effect)), None)
            if call is None:
                return None
            waiting = waiting[waiting.index(call) + 1 :]
            actions.append(_Action(commit, turn, call))
    return actions


def _asked_for(call: sp.ToolCall, effect: sp.Effect) -> bool:
    if isinstance(effect, sp.FunctionCall):
        return call.name == effect.name
    return call.name == ("bash" if isinstance(effect, sp.Shell) else effect.kind)


def _steps(run: sp.Run) -> list[_Action]:
    acts = [commit for commit in run.trace[1:] if commit.changes or isinstance(commit.effect, _FILE_EFFECTS)]
    return [_Action(commit, commit) for commit in acts if not isinstance(commit.outcome, sp.Failed)]


def _by_turn(actions: Sequence[_Action]) -> list[list[_Action]]:
    return [list(group) for _, group in groupby(actions, lambda action: action.turn)]


class _Script:
    """A model that repeats an agent's replies, with only some of their tool calls."""

    name = "shortened"

    def __init__(self, turns: Sequence[Sequence[_Action]], last: sp.Reply) -> None:
        said = [(turn[0].turn.outcome.text, [action.call for action in turn if action.call]) for turn in turns]
        said.append((last.text, [call for call in last.tool_calls if call.name == "finish"]))
        self._replies = [sp.Reply(text, calls, sp.Usage()) for text, calls in said]

    def complete(self, call: sp.ModelCall) -> sp.Reply:
        number = sum(message.role == "assistant" for message in call.messages)
        if number >= len(self._replies):
            raise sp.ShepherdError("A shortened run has no more replies.", "Resume it with model=...")
        return self._replies[number]


class _Search:
    """`best` does the actions `kept`, and passes. Each attempt forks it at the first turn that differs."""

    def __init__(self, source: sp.Run, check: scores.Check, is_agent: bool) -> None:
        self._source, self._check, self._is_agent = source, check, is_agent
        self.best = source
        self.kept: list[_Action] = []
        self._command: sp.Shell | None = None
        self._before = [_replies(source)[0].step - 1 if is_agent else 0]  # The step of `best` before each of its turns.

    def reduce(self, tries: int) -> None:
        """Drop halves, then quarters, and so on, from the end. Dropping one step can free another, so singles repeat."""
        size = max(len(self.kept) // 2, 1)
        while True:
            count = len(self.kept)
            for end in range(count, 0, -size):
                if not tries:
                    return
                tries -= 1
                self.attempt(self.kept[: max(end - size, 0)] + self.kept[end:])
            if size == 1 and len(self.kept) == count:
                return
            size = max(size // 2, 1)

    def attempt(self, actions: list[_Action]) -> bool:
        turns, shared = _by_turn(actions), 0
        for new, old in zip(turns, _by_turn(self.kept), strict=False):
            if new != old:
                break
            shared += 1
        with sp.handle(sp.Shell, self._as_recorded, required=False):
            fork = self.best.fork(self._before[shared])
        try:
            before = self._as_agent(fork, turns) if self._is_agent else self._by_hand(fork, turns, shared)
            if before is None or scores.checked(fork, self._check) < 1:
                return False
            self.best, self.kept, self._before, fork = fork, actions, before, self.best
            return True
        finally:
            if fork != self._source:
                fork.discard()

    def _as_agent(self, fork: sp.Run, turns: list[list[_Action]]) -> list[int] | None:
        recorded = [action.commit for turn in turns for action in turn]

        def from_the_record(effect: sp.FunctionCall, proceed: Callable[[sp.Effect], Any]) -> Any:
            """A function may reach outside the run, so it is never called a second time."""
            commit = next((commit for commit in recorded if commit.effect == effect), None)
            return commit.outcome if commit else proceed(effect)

        with sp.handle(sp.FunctionCall, from_the_record, required=False):
            fork.resume(model=_Script(turns, _replies(self._source)[-1].outcome)).wait()
        recorded.clear()  # The run keeps the handler.
        return [commit.step - 1 for commit in _replies(fork)] if fork.status == "finished" else None

    def _as_recorded(self, effect: sp.Shell, proceed: Callable[[sp.Effect], Any]) -> Any:
        """A body's command has a directory of its own, which `sh` cannot give it."""
        command, self._command = self._command, None
        return proceed(command or effect)

    def _by_hand(self, fork: sp.Run, turns: list[list[_Action]], shared: int) -> list[int] | None:
        before = self._before[: shared + 1]
        for (action,) in turns[shared:]:
            effect = action.commit.effect
            self._command = effect if isinstance(effect, sp.Shell) else None
            if not _do(fork, action.commit):
                return None
            before.append(fork.head.step)
        return before


def _do(run: sp.Run, commit: sp.Commit) -> bool:
    """Take a step again, by hand. Tells whether that was possible."""
    effect = commit.effect
    if isinstance(effect, sp.Shell):
        run.sh(effect.command, effect.timeout)
    elif isinstance(effect, sp.WriteFile):
        run.write(effect.path, effect.content)
    elif isinstance(effect, sp.EditFile):
        try:
            data = run.read(effect.path)
        except sp.ShepherdError:
            return False
        if data.count(effect.old.encode()) != 1:
            return False
        run.write(effect.path, data.replace(effect.old.encode(), effect.new.encode()))
    else:  # A merge, or a body's own writes.
        for change in commit.changes:
            if change.kind == "deleted":
                run.sh(f"rm -f -- {shlex.quote(change.path)}")
            else:
                run.write(change.path, commit.read(change.path))
    return True
