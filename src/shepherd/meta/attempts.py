"""Two small meta-agents: the best of N attempts, and retrying from the last green step."""

from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import shepherd as sp
from shepherd.meta.scores import Check, checked, require_check


class Attempt(NamedTuple):
    run: sp.Run
    score: float


def _score(run: sp.Run, check: Check, at: int | None = None) -> tuple[float, str]:
    """A check's score, and what it printed. A command, or a look at an earlier step, gets a throwaway fork."""
    if callable(check) and at is None:
        return float(check(run)), ""
    score = checked(run, check, at)
    return float(score), score.feedback


def _require(count: int, check: Check) -> None:
    if not isinstance(count, int) or count < 1:
        raise sp.ShepherdError(f"{count!r} is not a number of attempts.", "Give a whole number, 1 or more.")
    require_check(check)


def _attempt(run: sp.Run, check: Check) -> Attempt:
    run.resume().wait()
    score = _score(run, check)[0] if run.status == "finished" else float("-inf")
    run.close()
    return Attempt(run, score)


def best_of(start: sp.Run, n: int, check: Check, *, executor: Executor | None = None) -> list[Attempt]:
    """Finish `n` forks of a run side by side, and give them best first.

    `check` is a command, which scores 1 if it passes, or a function of the run. One that does not finish scores -inf.
    """
    _require(n, check)
    if start.status in ("open", "finished"):
        hint = "Give ws.prepare(task, ...), or a fork of an earlier step."
        raise sp.ShepherdError(f"The run {start.name} has nothing left to do.", hint)
    head = start.head
    with nullcontext(executor) if executor else ThreadPoolExecutor(n) as pool:
        futures = [pool.submit(_attempt, start.fork(head), check) for _ in range(n)]
        return sorted((future.result() for future in futures), key=lambda attempt: -attempt.score)


def retry(run: sp.Run, check: Check, *, tries: int = 3) -> Attempt:
    """Finish a run. While it fails `check`, revert it to the last step that passed, say why, and continue.

    A step is green if its score is 1 or more. With no green step, the run starts over. `tries` counts the first too.
    """
    _require(tries, check)
    known: dict[sp.Commit, bool] = {}

    def is_green(commit: sp.Commit) -> bool:
        if commit not in known:
            known[commit] = _score(run, check, commit.step)[0] >= 1
        return known[commit]

    while True:
        run.resume().wait()
        score, output = _score(run, check) if run.status == "finished" else (float("-inf"), "")
        if score >= 1 or (tries := tries - 1) == 0 or run.status in ("paused", "stopped"):
            return Attempt(run, score)
        why = run.error.cause if run.error else f"The check failed.\n{output}".strip()
        green = next((commit for commit in reversed(run.trace) if commit.changes and is_green(commit)), run.trace[0])
        run.revert(green).say(f"An attempt from this point was undone, so try another way. {why}")
