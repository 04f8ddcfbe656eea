"""Contact with the outside, which no fork or revert takes back."""

import logging
from collections.abc import Sequence

from shepherd.trace.commit import Commit
from shepherd.trace.patch import listed
from shepherd.trace.summary import outside


def left_behind(trace: Sequence[Commit], to: Commit) -> list[str]:
    """The hosts that `trace` reached in the steps that going to `to` leaves behind."""
    shared: Commit | None = to
    while shared and (shared.step >= len(trace) or trace[shared.step] != shared):
        shared = shared.parent
    return sorted({host for step in range(shared.step + 1 if shared else 0, len(trace)) for host in outside(trace[step])})


def warn(trace: Sequence[Commit], to: Commit) -> None:
    if found := left_behind(trace, to):
        logging.getLogger("shepherd").warning("Steps after %d reached %s. That cannot be undone.", to.step, listed(found))
