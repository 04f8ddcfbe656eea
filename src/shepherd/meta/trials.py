"""The optimizer's trials: each is one workflow on one example, paid from a budget and kept in a journal."""

import inspect
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import shepherd as sp
from shepherd.meta import scores
from shepherd.meta.edits import AnyTask, Trial
from shepherd.meta.journal import Journal, Layout, fingerprint
from shepherd.meta.meter import Meter, cost

Metric = Callable[[Mapping[str, Any], sp.Run], float | tuple[float, str] | Mapping[str, Any]]
WAVE = 8  # Trials that run side by side.
_COST: dict[str, Any] = {"calls": int, "tokens": int | None}
LAYOUT: Layout = {
    "trial": {"run": str, "score": int | float, "feedback": str | None, **_COST},
    "proposal": {"edit": dict | str, **_COST},
    "lost": _COST,
}


class Spent(Exception):
    """The budget pays for no more."""


@dataclass(eq=False)
class Variant:
    """A workflow, the edits that led to it, and its trials by the number of their example."""

    task: AnyTask
    edits: list[dict[str, Any]] = field(default_factory=list)
    trials: dict[int, list[Trial]] = field(default_factory=dict)

    def score(self, number: int) -> float:
        return fmean(trial.score for trial in self.trials[number])

    def mean(self, numbers: Sequence[int]) -> float:
        return fmean(map(self.score, numbers))

    def cost(self, numbers: Sequence[int]) -> dict[str, Any]:
        """Of running these examples once from the start."""
        return cost(commit for number in numbers for commit in self.trials[number][0].run.trace)


class Ledger:
    """What the search has spent. `reserved` is held back for the last trials, on the held-out examples."""

    def __init__(self, journal: Journal, budget: Mapping[str, int | None]) -> None:
        self.journal, self._budget = journal, budget
        self.calls = 0
        self.tokens: int | None = 0
        self.reserved: dict[str, float] = {}
        self._paid: set[str] = set()
        for key in journal.entries:
            if key.startswith("lost "):
                self.pay(key)

    def record(self, key: str, entry: Mapping[str, Any]) -> None:
        self.journal.add(key, entry)
        self.pay(key)

    def pay(self, key: str) -> None:
        if key not in self._paid:
            self._paid.add(key)
            entry = self.journal.entries[key]
            self.calls += entry["calls"]
            self.tokens = None if self.tokens is None or entry.get("tokens") is None else self.tokens + entry["tokens"]

    def left(self, expected: Mapping[str, Any]) -> dict[str, float]:
        """The rest of the budget. Raises `Spent` unless that covers `expected`."""
        if self.tokens is None and self._budget["tokens"]:
            raise sp.ShepherdError("The model does not report its tokens.", "Use max_calls instead of max_tokens.")
        spent = {"calls": self.calls, "tokens": self.tokens or 0}
        left = {name: (limit or math.inf) - spent[name] - self.reserved.get(name, 0) for name, limit in self._budget.items()}
        if any(left[name] < max(expected[name] or 0, 1) for name in left):
            raise Spent
        return left


@dataclass
class Trials:
    """Examples go by their number. `labels` says where each came from."""

    ws: sp.Workspace
    examples: Sequence[Mapping[str, Any]]
    labels: Sequence[str]
    metric: Metric
    fixed: Mapping[str, Any]
    ledger: Ledger
    pool: Executor

    def ensure(self, variant: Variant, numbers: Sequence[int], count: int = 1, parent: Variant | None = None) -> None:
        """See that each example has `count` trials.

        The first is an edited replay of the parent's. Later ones start anew, since a replay would reuse its replies.
        """
        for repeat in range(count):
            missing = [number for number in numbers if len(variant.trials.get(number, ())) <= repeat]
            suffix = fingerprint(variant.edits) + f" {repeat}" * bool(repeat)
            for first in range(0, len(missing), WAVE):
                keys = {number: f"trial {number} {suffix}" for number in missing[first : first + WAVE]}
                known = self.ledger.journal.entries.keys() & keys.values()
                for key in known:
                    self.ledger.pay(key)
                new = {number: key for number, key in keys.items() if key not in known}
                done = self._run(variant, new, None if repeat else parent) if new else {}
                for number, key in keys.items():
                    variant.trials.setdefault(number, []).append(done.get(number) or self._recorded(number, key))

    def _recorded(self, number: int, key: str) -> Trial:
        entry = self.ledger.journal.entries[key]
        try:
            run = self.ws.get(entry["run"])
        except sp.ShepherdError:
            cause = f"{self.ledger.journal.path} has {entry['run']!r} for `run`, which is not in this workspace."
            raise sp.ShepherdError(cause, "Delete that line to run its trial again, or start another journal.") from None
        return Trial(self.examples[number], run, scores.Score(entry["score"], entry.get("feedback") or ""))

    def _run(self, variant: Variant, keys: Mapping[int, str], parent: Variant | None) -> dict[int, Trial]:
        """A trial that the budget or a model's failure ended leaves only its cost in the journal, to be run again."""
        like = parent or variant
        left = self.ledger.left(like.cost([number for number in keys if number in like.trials]))
        sources = {one: parent.trials[one][0].run if parent else self._prepare(variant.task, one) for one in keys}
        task = variant.task if parent else None
        jobs = {
            self.pool.submit(_try, sources[one], task, self.examples[one], self.metric, Meter(left)): one for one in keys
        }
        trials, errors = {}, []
        for job in as_completed(jobs):
            if error := job.exception():
                errors.append(error)
                continue
            run, score, paid, meter = job.result()
            trials[jobs[job]] = Trial(self.examples[jobs[job]], self.ws.get(run.id), score)
            failure = run.error if meter.failed or (len(run.trace) == 1 and not variant.edits) else None
            if not (failure or meter.cut):
                self.ledger.record(keys[jobs[job]], {"run": run.id, "score": score, "feedback": score.feedback, **paid})
                continue
            self.ledger.record(f"lost {run.id}", paid)
            if failure and variant.edits and not meter.cut:  # The edit may be the cause, as with a refused setting.
                logging.getLogger("shepherd").warning("The trial %s scores 0: %s", run.name, failure.cause)
            else:  # As a zero, an unedited run that never reached its model would make any edit look good.
                errors.append(failure or Spent())
        if errors:
            raise min(errors, key=lambda error: isinstance(error, Spent))
        return trials

    def _prepare(self, task: AnyTask, number: int) -> sp.Run:
        example = self.examples[number]
        try:
            return self.ws.prepare(task, **_arguments(task, example) | dict(self.fixed))
        except sp.ShepherdError as error:
            raise sp.ShepherdError(f"{error.cause} {self.labels[number]} is {dict(example)!r:.200}.", error.hint) from None


def _arguments(workflow: AnyTask, example: Mapping[str, Any]) -> dict[str, Any]:
    """A table holds only text: where that is not wanted, an empty cell is the default, and a list is JSON."""
    found = {}
    for name, parameter in inspect.signature(workflow).parameters.items():
        value = example.get(name, "")
        is_cell = isinstance(value, str) and parameter.annotation not in (str, "str", parameter.empty)
        if name in example and not (is_cell and not value and parameter.default is not parameter.empty):
            found[name] = value
            with suppress(ValueError):
                found[name] = json.loads(value) if is_cell and value.startswith(("[", "{")) else value
    return found


def _try(
    source: sp.Run, task: AnyTask | None, example: Mapping[str, Any], metric: Metric, meter: Meter
) -> tuple[sp.Run, scores.Score, dict[str, Any], Meter]:
    """One trial, perhaps on another machine: a run from the start, or an edited replay."""
    shared = set(source.trace)
    with meter.on(shared):
        run = source.replay(task) if task else source.resume().wait()
    if run.status in ("stopped", "interrupted", "paused"):
        raise sp.ShepherdError(f"The trial {run.name} was {run.status}.", "With a journal, the search resumes here.")
    paid = cost(commit for commit in run.trace if commit not in shared and not commit.reused)
    given = metric(example, run) if run.status == "finished" and not meter.cut else 0.0
    if (score := scores.read(given)) is None:
        hint = "Return a number, with 1 for a pass, or (number, feedback)."
        raise sp.ShepherdError(f"The metric gave {given!r:.60} for {run.name}.", hint)
    run.close()
    return run, score, paid, meter
