"""A wrapped agent's steps that are not committed yet.

A step is a model call, its reply, and all that the agent did about it. So it is committed when the next request
comes, while that is held: the agent is at rest then, and if it is revived there, it only asks again.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from shepherd.runtime.engine.driver import Driver
from shepherd.trace.commit import Origin, state
from shepherd.trace.effects import Effect, Finish, ModelCall, Shell
from shepherd.trace.outcomes import Outcome, Reply, Returned, ShellResult

AGENT = Origin("agent")


class Open(NamedTuple):
    """`key` is its intent's."""

    effect: Effect
    outcome: Outcome
    key: str | None = None
    took: float = 0.0


class Steps:
    """Callers hold the turn. `provider` has the hosts that an agent under --direct reaches for its model, if it is one."""

    def __init__(self, driver: Driver, provider: Collection[str] | None) -> None:
        self._driver, self._recorder, self._provider = driver, driver.recorder, provider
        self.open: list[Open] = []
        self.asking: set[str] = set()  # The intents of calls that have no outcome yet.

    def commit(self) -> None:
        # Of calls that overlapped, the first takes the files. One that asked for a title did not change them.
        self.open.sort(key=lambda step: not getattr(step.outcome, "tool_calls", ()))
        while self.open:
            effect, outcome, key, took = self.open.pop(0)
            if isinstance(outcome, Reply) and (hosts := self._contacts()):
                outcome = replace(outcome, details=outcome.details | {"notes": hosts})
            elif isinstance(outcome, ShellResult) and self._provider is not None:
                outcome = replace(outcome, notes=self._contacts())
            self._recorder.perform(effect, AGENT, self._driver, lambda _: Returned(), outcome, key, took)

    def _contacts(self) -> list[dict[str, Any]]:
        """The notes of the proxy, but for those on an agent's own provider."""
        proxy = self._recorder.sandbox.proxy
        return [note for note in (proxy.take() if proxy else ()) if note["host"] not in (self._provider or ())]

    def wind_up(self, exit_code: int | None) -> None:
        """The agent has ended, or is let go. See that a step is open for what it did last."""
        recorder = self._recorder
        if self.open and isinstance(self.open[0].effect, Shell):
            self.open[0] = self.open[0]._replace(outcome=ShellResult(exit_code or 0))
        recorder.sandbox.dirty = True
        if not self.open and (exit_code is not None or recorder.settle().tree != state(recorder.trace.head).tree):
            self.open.append(Open(Finish(), Returned()))

    @property
    def are_only_titles(self) -> bool:
        return all(isinstance(one.effect, ModelCall) and not one.effect.tools for one in self.open)

    def end_at_a_prompt(self, was_asked: bool) -> bool:
        """Whether an interactive agent waits for its user after them."""
        if not self.open or self.asking:
            return False
        if replies := [step.outcome for step in self.open if isinstance(step.outcome, Reply)]:
            return not any(one.tool_calls for one in replies)
        return not was_asked or isinstance(self.open[-1].effect, Finish)
