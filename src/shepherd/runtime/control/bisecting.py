"""Finding the first step after which a check fails, in forks that are thrown away."""

from collections.abc import Callable
from itertools import pairwise

from shepherd.errors import ShepherdError
from shepherd.history.trace import Trace
from shepherd.trace.commit import Commit, state

SKIP = 125  # The exit code, as for `git bisect run`.
Verdict = Callable[[Commit], bool | None]  # Whether the check passes after a step, or `None` if it cannot tell.


def verdict(result: object) -> bool | None:
    """From what a check gave: a truth value, an exit code, or the result of a command."""
    code = getattr(result, "exit_code", result)
    if not isinstance(code, int):
        raise ShepherdError(f"The check gave {result!r}.", "Return True if all is well, an exit code, or a ShellResult.")
    return code if isinstance(code, bool) else None if code == SKIP else code == 0


def first_failure(trace: Trace, passes: Verdict) -> Commit:
    """Steps that changed nothing are not checked. Step 0 is, only if no other step passes."""
    steps = [trace[0], *(commit for parent, commit in pairwise(trace) if state(parent) != state(commit))]
    if (at_head := passes(steps[-1])) is not False:
        what = "passes" if at_head else "is skipped"
        raise ShepherdError(f"The check {what} at the run's last step.", "Give one that fails there.")
    good, bad, skipped = -1, len(steps) - 1, set()
    while left := [at for at in range(good + 1, bad) if at not in skipped]:
        at = min(left, key=lambda one: (one == 0, abs(2 * one - max(good, 0) - bad)))
        found = passes(steps[at])
        if found is None:
            skipped.add(at)
        good, bad = (at if found else good), (at if found is False else bad)
    if bad == 0:
        raise ShepherdError("The check fails at step 0 too.", f"Have it exit with {SKIP} where it cannot tell.")
    if bad - good > 1:
        suspects = ", ".join(str(commit.step) for commit in steps[good + 1 : bad + 1][-20:])
        raise ShepherdError(f"It first fails at one of the steps {suspects}.", "The check skipped all but the last.")
    return steps[bad]
