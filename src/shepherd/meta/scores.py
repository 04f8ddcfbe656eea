"""What a metric, a verifier or a check gives, and how sure a difference between two sets of scores is."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import NormalDist, fmean, stdev
from typing import Any, Self, SupportsFloat

import shepherd as sp

Check = str | Callable[[sp.Run], float]


class Score(float):
    """A number, with words that say why."""

    feedback: str

    def __new__(cls, value: SupportsFloat, feedback: str = "") -> Self:
        score = super().__new__(cls, value)
        score.feedback = feedback
        return score


def read(given: Any) -> Score | None:
    """A finite number, `(number, feedback)`, or a dict or an object with `score` and `feedback`. Otherwise `None`."""
    if isinstance(given, tuple) and len(given) == 2:
        value, feedback = given
    elif isinstance(given, Mapping):
        value, feedback = given.get("score"), given.get("feedback")
    else:
        value, feedback = getattr(given, "score", given), getattr(given, "feedback", None)
    try:
        valid = isinstance(value, SupportsFloat) and math.isfinite(value) and isinstance(feedback, str | None)
    except (TypeError, ValueError):  # An array.
        return None
    return Score(value, feedback or "") if valid else None


def require_check(check: Check) -> None:
    if not (callable(check) or isinstance(check, str)):
        raise sp.ShepherdError(f"{check!r:.60} is not a check.", "Give a command, or a function from a run to a score.")


def throwaway(run: sp.Run, at: int | None = None) -> sp.Run:
    """A fork to judge a run by. A fork is born paused, so that of a finished run is finished too, to have its result."""
    fork = run.fork(at)
    if at is not None or run.status != "finished":
        return fork
    with suppress(sp.ShepherdError):
        fork.resume().wait()  # Every step is on record, so no model is called.
    if fork.status == "finished" and fork.head == run.head:
        return fork
    fork.discard()
    logging.getLogger("shepherd").warning("A fork of %s does not end as that did, so it is judged with no result.", run.name)
    return run.fork()


def checked(run: sp.Run, check: Check, at: int | None = None) -> Score:
    """A check's score, from a throwaway fork. A command scores 1 if it passes, and its output is the feedback."""
    fork = throwaway(run, at) if callable(check) else run.fork(at)
    try:
        if isinstance(check, str):
            done = fork.sh(check, timeout=600)
            return Score(done.exit_code == 0, (done.stdout + done.stderr)[-2000:])
        given = check(fork)
    finally:
        fork.discard()
    if (score := Score(given) if isinstance(given, float) and math.isinf(given) else read(given)) is None:
        raise sp.ShepherdError(f"The check gave {given!r:.60}.", "Return a number, with 1 for a pass.")
    return score


def interval(differences: Sequence[float], span: float) -> tuple[float, float]:
    """A 95% interval for the mean of paired differences, between scores that lie within `span` of each other.

    It is Student's, after adding one largest gain and one largest loss. Without those, three lucky examples would
    give an interval of no width. With them it takes five gains in a row to exclude 0, as in a sign test.
    """
    padded = [*differences, span, -span]
    margin = _student(len(padded) - 1) * stdev(padded) / math.sqrt(len(padded))
    return max(fmean(padded) - margin, -span), min(max(fmean(padded) + margin, fmean(differences)), span)


def _student(degrees: int) -> float:
    """The 97.5th percentile of Student's t, by Fisher's expansion: within 1% from 2 degrees of freedom on."""
    z = NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / degrees**power for power, term in enumerate(terms)))
