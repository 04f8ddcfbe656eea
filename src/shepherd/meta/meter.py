"""What a search pays for its model calls, and a handler that holds it to its budget."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import shepherd as sp

_counting = threading.Lock()


def cost(commits: Iterable[sp.Commit]) -> dict[str, Any]:
    paid = [commit for commit in commits if isinstance(commit.outcome, sp.Reply)]
    usage = sum((commit.usage for commit in paid), sp.Usage())
    known = usage.input_tokens is not None and usage.output_tokens is not None
    return {"calls": len(paid), "tokens": (usage.input_tokens or 0) + (usage.output_tokens or 0) if known else None}


class Meter:
    """A handler for one run. `left` is the calls and tokens that remain, which runs side by side share.

    Afterwards, `cut` tells whether it denied a call, and `failed` whether the model gave no answer to one.
    """

    def __init__(self, left: dict[str, float]) -> None:
        self._left = left
        self._free: list[sp.Effect] | None = None
        self.cut = self.failed = False

    @contextmanager
    def on(self, source: Iterable[sp.Commit] = ()) -> Iterator[None]:
        """The calls of `source` are free, since a replay reuses them. The run keeps the handler, so it is off outside."""
        self._free = [commit.effect for commit in source if isinstance(commit.outcome, sp.Reply)]
        try:
            with sp.handle(sp.ModelCall, self, required=False):
                yield
        finally:
            self._free = None

    def __call__(self, effect: sp.ModelCall, proceed: Callable[[sp.Effect], Any]) -> Any:
        if (free := self._free) is None:
            return proceed(effect)
        with _counting:
            if reused := effect in free:
                free.remove(effect)
            elif min(self._left.values()) < 1:
                self.cut = True
                raise sp.Denied("The search has spent its budget.")
            else:
                self._left["calls"] -= 1
        try:
            outcome = proceed(effect)
        except Exception as error:
            self.failed |= not isinstance(error, sp.Denied)
            raise
        if isinstance(outcome, sp.Reply) and not reused:
            with _counting:
                self._left["tokens"] -= (outcome.usage.input_tokens or 0) + (outcome.usage.output_tokens or 0)
        return outcome
