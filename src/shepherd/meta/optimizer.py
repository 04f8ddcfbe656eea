"""Improve a workflow by edits, each judged by a replay that pays only for what the edit reaches."""

import inspect
import logging
import math
import os
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import shepherd as sp
from shepherd.meta import edits, scores
from shepherd.meta import examples as files
from shepherd.meta.edits import AnyTask, Brief, Candidate, Choice, Edit
from shepherd.meta.journal import Journal, fingerprint
from shepherd.meta.search import Search
from shepherd.meta.trials import LAYOUT, WAVE, Ledger, Metric, Spent, Trials, Variant

Examples = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Proposer = Callable[[Brief], Edit | None]


@dataclass(frozen=True)
class Optimized:
    """`task` is the best workflow and `diff` its edits.

    `before` and `after` are mean scores on the held-out examples, by which nothing was chosen. `interval` holds the
    true gain with 95% confidence.
    """

    task: AnyTask
    diff: str
    before: float
    after: float
    candidates: Sequence[Candidate]  # The first is the workflow as it was given.
    calls: int
    tokens: int | None
    interval: tuple[float, float] = (-math.inf, math.inf)

    @property
    def gain(self) -> float:
        return self.after - self.before

    @property
    def improved(self) -> bool:
        """Whether the gain is more than chance would give."""
        return self.interval[0] > 0

    def __str__(self) -> str:
        low, high = self.interval
        verdict = "a gain" if self.improved else "a loss" if high < 0 else "no gain is shown"
        means = f"Held out: {self.before:.2f} before, {self.after:.2f} after."
        return f"{means} {self.gain:+.2f} (95%: {low:+.2f} to {high:+.2f}): {verdict}."

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the scores against cost: tokens, or model calls where the tokens are unknown."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise sp.ShepherdError("A plot needs Matplotlib.", "Install Shepherd with its `plot` extra.") from None
        total = self.tokens or self.calls
        kept = [(one, one.score) for one in self.candidates if one.score is not None]
        spent, found = [(one.tokens if self.tokens else one.calls) or 0 for one, _ in kept], [score for _, score in kept]
        axes = (figure := Figure(figsize=(6, 4), layout="constrained")).subplots()
        axes.step([*spent, total], [*accumulate(found, max), max(found)], where="post", label="best in the search")
        axes.plot(spent, found, "o", label="candidate")
        axes.plot([spent[0], total], [self.before, self.after], "s", label="held-out score")
        axes.set(xlabel="tokens" if self.tokens else "model calls", ylabel="score", title=self.task.name)
        axes.legend()
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise sp.ShepherdError(f"Cannot write {path}: {error}.", "Give a path such as score.png.") from None


def optimize(
    ws: sp.Workspace,
    workflow: AnyTask,
    examples: Examples,
    metric: Metric,
    *,
    proposer: Proposer | sp.Model | str | None = None,
    held_out: float | Examples = 0.3,
    arguments: Mapping[str, Any] | None = None,
    choices: Sequence[Choice] = (),
    rounds: int = 10,
    sample: int = 4,
    repeats: int = 3,
    max_calls: int | None = None,
    max_tokens: int | None = None,
    journal: str | os.PathLike[str] | None = None,
    seed: int = 0,
    executor: Executor | None = None,
) -> Optimized:
    """Search for edits that raise `metric(example, run)`, which is 1 for a pass. See docs/optimizer.md."""
    if not isinstance(workflow, sp.Task):
        raise sp.ShepherdError(f"{workflow!r} is not a task.", "Mark the function with @task.")
    if not (isinstance(sample, int) and isinstance(rounds, int) and sample > 0 and rounds >= 0):
        raise sp.ShepherdError(f"rounds={rounds!r} and sample={sample!r} will not do.", "Give whole numbers above 0.")
    if not isinstance(repeats, int) or repeats < 1:
        raise sp.ShepherdError(f"repeats={repeats!r} is not a count.", "Give a whole number, 1 or more.")
    budget = {"calls": max_calls, "tokens": max_tokens}
    for name, limit in budget.items():
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise sp.ShepherdError(f"max_{name}={limit!r} is not a budget.", "Give a number above 0, or None for no limit.")
    if not callable(metric):
        raise sp.ShepherdError(f"{metric!r:.60} is not a metric.", "Give a function of (example, run), with 1 for a pass.")
    if not (proposer is None or callable(proposer) or isinstance(proposer, str | sp.Model)):
        raise sp.ShepherdError(
            f"{proposer!r:.60} is not a proposer.", "Give a model, or a function from a Brief to an Edit."
        )
    fixed = dict(arguments or {})
    train = _load(examples, workflow, fixed)
    if isinstance(held_out, int | float):
        random.Random(seed).shuffle(train)
        count = max(1, round(len(train) * held_out)) if 0 < held_out < 1 else 0
        train, held = train[count:], train[:count]
    else:
        held = _load(held_out, workflow, fixed)
    if not (train and held):
        cause = f"There are {len(train)} examples to learn from and {len(held)} held out."
        raise sp.ShepherdError(cause, "Give at least one of each: `held_out` is a share below 1, or examples of its own.")
    prompts = {name: edits.lines(name, task) for name, task in edits.parts(workflow).items()}
    labels, rows = zip(*train, *held, strict=True)
    identity = fingerprint([prompts, rows[: len(train)], rows[len(train) :], seed])
    ledger = Ledger(Journal(journal, identity, LAYOUT, "the workflow, the examples, their split or the seed"), budget)
    offered, first, unseen = {edits.name_of(one): one for one in choices}, Variant(workflow), range(len(train), len(rows))
    with nullcontext(executor) if executor else ThreadPoolExecutor(WAVE) as pool:
        trials = Trials(ws, rows, labels, metric, fixed, ledger, pool)
        try:
            trials.ensure(first, range(len(rows)))
        except Spent:
            raise sp.Exhausted("The budget does not pay for one run of each example.", "Raise it, or give fewer.") from None
        search = Search(trials, first, range(len(train)), len(held), repeats)
        with suppress(Spent):
            for number in range(rounds):
                if not search.round(number, proposer, offered, sample, random.Random(f"{seed} {number}")):
                    break
        best = search.pool[search.best]
        after, interval = _test(trials, first, best, unseen, search.repeats)
    before, tried = first.mean(unseen), search.tried
    for place, score in ((0, before), (search.best, after)):
        tried[place] = tried[place].tested(score)
    return Optimized(best.task, edits.diff(workflow, best.task), before, after, tried, ledger.calls, ledger.tokens, interval)


def _test(
    trials: Trials, first: Variant, best: Variant, held_out: Sequence[int], repeats: int
) -> tuple[float, tuple[float, float]]:
    """The winner's mean on the held-out examples, and the interval of its gain. Only now does an edit meet them."""
    if best is first:
        return first.mean(held_out), (0.0, 0.0)
    trials.ledger.reserved = {}
    with suppress(Spent):
        for count in range(1, repeats + 1):
            trials.ensure(first, held_out, count)
            trials.ensure(best, held_out, count, parent=first)
    if not best.trials.keys() >= set(held_out):
        say = "The budget ended before the winner was tried on the held-out examples, so its gain is unknown. Raise it."
        logging.getLogger("shepherd").warning(say)
        return math.nan, (-math.inf, math.inf)
    seen = [trial.score for variant in (first, best) for some in variant.trials.values() for trial in some]
    gains = [best.score(one) - first.score(one) for one in held_out]
    return best.mean(held_out), scores.interval(gains, max(seen) - min(seen))


def _load(examples: Examples, workflow: AnyTask, fixed: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Each example, after the words that name it in an error."""
    free = {name: one for name, one in inspect.signature(workflow).parameters.items() if name not in fixed}
    needed = [name for name, one in free.items() if one.default is one.empty and one.kind.name[:3] != "VAR"]
    rows = list(files.load(examples, needed, free) if isinstance(examples, str | os.PathLike) else examples)
    source = f" of {examples}" if isinstance(examples, str | os.PathLike) else ""
    labelled = [(f"Example {number}{source}", row) for number, row in enumerate(rows, 1)]
    for label, row in labelled:
        if missing := next((name for name in needed if not isinstance(row, Mapping) or name not in row), None):
            hint = f'Give each example a value for it, or give one for all: arguments={{"{missing}": ...}}.'
            raise sp.ShepherdError(f"{label} has no `{missing}`.", hint)
        for name, parameter in free.items():
            cell = row.get(name) if isinstance(row, Mapping) else None
            is_int = parameter.annotation in (int, int | None, "int", "int | None")
            if is_int and isinstance(cell, str) and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", cell):
                cause = f"{label} has {cell} for `{name}`, and the dot may mark thousands or decimals."
                raise sp.ShepherdError(cause, "Write whole numbers with digits alone, as in 1000.")
    return labelled
