"""Improve a workflow by edits, each judged by a replay that pays only for what the edit reaches."""

import inspect
import json
import logging
import math
import os
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, SupportsFloat

import shepherd as sp
from shepherd.meta import edits
from shepherd.meta import examples as files
from shepherd.meta.edits import AnyTask, Brief, Candidate, Choice, Edit, Trial
from shepherd.meta.journal import Journal, fingerprint
from shepherd.meta.meter import Meter, cost

Examples = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Metric = Callable[[Mapping[str, Any], sp.Run], float]
Proposer = Callable[[Brief], Edit | None]
_WAVE = 8  # Trials that run side by side.


@dataclass(frozen=True)
class Optimized:
    """`task` is the best workflow and `diff` its edits. `before` and `after` are mean scores on the held-out examples."""

    task: AnyTask
    diff: str
    before: float
    after: float
    candidates: Sequence[Candidate]  # The first is the workflow as it was given.
    calls: int
    tokens: int | None

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the held-out score against cost: tokens, or model calls where the tokens are unknown."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise sp.ShepherdError("A plot needs Matplotlib.", "Install Shepherd with its `plot` extra.") from None
        scored = [(one, (one.tokens if self.tokens else one.calls) or 0, one.held_out) for one in self.candidates]
        kept = [(spent, score) for one, spent, score in scored if one.verdict in ("baseline", "kept")]
        axes = (figure := Figure(figsize=(6, 4), layout="constrained")).subplots()
        axes.step(*zip(*kept, (self.tokens or self.calls, self.after), strict=True), where="post", label="best so far")
        axes.plot(
            *zip(*((spent, score) for _, spent, score in scored if score is not None), strict=True), "o", label="candidate"
        )
        axes.set(xlabel="tokens" if self.tokens else "model calls", ylabel="held-out score", title=self.task.name)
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
    record = Journal(journal, fingerprint([prompts, train, held, seed]))
    with nullcontext(executor) if executor else ThreadPoolExecutor(_WAVE) as pool:
        search = _Search(ws, workflow, [*train, *held], len(train), metric, fixed, record, pool, budget)
        before = search.baseline()
        offered = {edits.name_of(choice): choice for choice in choices}
        with suppress(_Spent):
            for number in range(rounds):
                if not search.round(number, proposer, offered, sample, random.Random(f"{seed} {number}")):
                    break
    best = search.workflow
    return Optimized(best, edits.diff(workflow, best), before, search.score, search.tried, search.calls, search.tokens)


def _load(examples: Examples, workflow: AnyTask, fixed: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    free = {name: one for name, one in inspect.signature(workflow).parameters.items() if name not in fixed}
    needed = [name for name, one in free.items() if one.default is one.empty and one.kind.name[:3] != "VAR"]
    rows = list(files.load(examples, needed, free) if isinstance(examples, str | os.PathLike) else examples)
    for number, row in enumerate(rows, 1):
        if missing := next((name for name in needed if not isinstance(row, Mapping) or name not in row), None):
            hint = f'Give each example a value for it, or give one for all: arguments={{"{missing}": ...}}.'
            raise sp.ShepherdError(f"Example {number} has no `{missing}`.", hint)
        for name, parameter in free.items():
            cell = row.get(name) if isinstance(row, Mapping) else None
            is_int = parameter.annotation in (int, int | None, "int", "int | None")
            if is_int and isinstance(cell, str) and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", cell):
                cause = f"Example {number} has {cell} for `{name}`, and the dot may mark thousands or decimals."
                raise sp.ShepherdError(cause, "Write whole numbers with digits alone, as in 1000.")
    return rows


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
) -> tuple[sp.Run, float, dict[str, Any], Meter]:
    """One trial, perhaps on another machine: the first run of an example, or an edited replay of its best."""
    shared = set(source.trace)
    with meter.on(shared):
        run = source.replay(task) if task else source.resume().wait()
    if run.status in ("stopped", "interrupted", "paused"):
        raise sp.ShepherdError(f"The trial {run.name} was {run.status}.", "With a journal, the search resumes here.")
    paid = cost(commit for commit in run.trace if commit not in shared and not commit.reused)
    score = metric(example, run) if run.status == "finished" and not meter.cut else 0.0
    if not isinstance(score, SupportsFloat) or not math.isfinite(score):
        raise sp.ShepherdError(f"The metric gave {score!r:.60} for {run.name}.", "Return a number, with 1 for a pass.")
    run.close()
    return run, float(score), paid, meter


class _Spent(Exception):
    """The budget pays for no more."""


class _Search:
    """Examples go by their number. Those from `split` on are held out."""

    def __init__(
        self,
        ws: sp.Workspace,
        workflow: AnyTask,
        examples: Sequence[Mapping[str, Any]],
        split: int,
        metric: Metric,
        fixed: Mapping[str, Any],
        journal: Journal,
        pool: Executor,
        budget: Mapping[str, int | None],
    ) -> None:
        self._ws, self._examples, self._metric, self._fixed = ws, examples, metric, fixed
        self._journal, self._pool, self._budget = journal, pool, budget
        self._train, self._held = range(split), range(split, len(examples))
        self.workflow = workflow
        self._edits: list[dict[str, Any]] = []
        self._best: dict[int, Trial] = {}
        self.tried: list[Candidate] = []
        self.calls = 0
        self.tokens: int | None = 0
        self._paid: set[str] = set()
        for key in journal.entries:
            if key.startswith("lost "):
                self._pay(key)

    @property
    def score(self) -> float:
        return fmean(self._best[number].score for number in self._held)

    def baseline(self) -> float:
        try:
            self._best = self._trials(None, [], [*self._train, *self._held])
        except _Spent:
            raise sp.Exhausted("The budget does not pay for one run of each example.", "Raise it, or give fewer.") from None
        self._note(None, "baseline", self.score)
        return self.score

    def round(self, number: int, proposer: Any, choices: Mapping[str, Choice], sample: int, rng: random.Random) -> bool:
        """Propose an edit and judge it. Tells whether there is more to try."""
        failed = [one for one in self._train if self._best[one].score < 1]
        to_fix = rng.sample(failed, min(sample, len(failed)))
        brief = Brief(edits.parts(self.workflow), [self._best[one] for one in to_fix], list(self.tried), choices)
        if not to_fix or (edit := self._propose(number, proposer, brief)) is None:
            return False
        try:
            if isinstance(edit, str):
                raise sp.ShepherdError(edit)
            task, history = edits.edited(self.workflow, edit, choices), [*self._edits, asdict(edit)]
        except sp.ShepherdError as error:
            return self._note(None if isinstance(edit, str) else edit, f"invalid: {error.cause} {error.hint}".strip())
        passed = [one for one in self._train if one not in failed]
        rng.shuffle(passed)
        at_fault = brief.tasks[edit.task].name
        passed.sort(key=lambda one: all(commit.task != at_fault for commit in self._best[one].run.trace))
        trials = self._trials(task, history, [*to_fix, *passed[:sample]])
        gains = [trial.score - self._best[one].score for one, trial in trials.items()]
        if sum(gains) <= 0:
            return self._note(edit, f"mended {sum(gain > 0 for gain in gains)}, broke {sum(gain < 0 for gain in gains)}")
        trials |= self._trials(task, history, self._held)
        if (score := fmean(trials[one].score for one in self._held)) < self.score:
            return self._note(edit, "worse on the held-out examples", score)
        self.workflow, self._edits, self._best = task, history, self._best | trials
        self._note(edit, "kept", score)
        self._best |= self._trials(task, history, [one for one in self._train if one not in trials])
        return True

    def _note(self, edit: Edit | None, verdict: str, score: float | None = None) -> bool:
        self.tried.append(Candidate(edit, verdict, score, self.calls, self.tokens))
        return True

    def _propose(self, number: int, proposer: Any, brief: Brief) -> Edit | str | None:
        """An edit, or why a model gave none, or `None` to end the search."""
        key = f"proposal {number} {fingerprint(self._edits)}"
        if key not in self._journal.entries:
            if proposer is None or isinstance(proposer, str | sp.Model):
                with (meter := Meter(self._left(cost([])))).on():
                    run = self._ws.run(edits.propose.options(model=proposer), edits.as_text(brief))
                edit, paid = run.error.cause if run.error else run.result, cost(run.trace)
                if run.error and (meter.cut or meter.failed or not paid["calls"]):
                    self._record(f"lost {run.id}", paid)
                    raise _Spent if meter.cut else run.error
            else:
                edit, paid = proposer(brief), cost([])
                if not isinstance(edit, Edit | None):
                    raise sp.ShepherdError(f"The proposer gave {edit!r:.60}.", "Return an Edit, or None to stop.")
            if edit is None:
                return None
            self._record(key, {"edit": asdict(edit) if isinstance(edit, Edit) else edit, **paid})
        self._pay(key)
        kept = self._journal.entries[key]["edit"]
        return Edit(**kept) if isinstance(kept, dict) else str(kept)

    def _trials(self, task: AnyTask | None, history: Sequence[Any], numbers: Sequence[int]) -> dict[int, Trial]:
        trials: dict[int, Trial] = {}
        entries = self._journal.entries
        for first in range(0, len(numbers), _WAVE):
            keys = {one: f"trial {one} {fingerprint(history)}" for one in numbers[first : first + _WAVE]}
            for key in entries.keys() & keys.values():
                self._pay(key)
            if new := {one: key for one, key in keys.items() if key not in entries}:
                trials |= self._run(task, new)
            for one in keys.keys() - new.keys():
                trials[one] = Trial(
                    self._examples[one], self._ws.get(entries[keys[one]]["run"]), entries[keys[one]]["score"]
                )
        return trials

    def _run(self, task: AnyTask | None, keys: Mapping[int, str]) -> dict[int, Trial]:
        """A trial that the budget or a model's failure ended leaves only its cost in the journal, to be run again."""
        left = self._left(cost(commit for one in keys if task for commit in self._best[one].run.trace))
        sources = {one: self._best[one].run if task else self._prepare(self._examples[one]) for one in keys}
        jobs = {
            self._pool.submit(_try, sources[one], task, self._examples[one], self._metric, Meter(left)): one for one in keys
        }
        trials, errors = {}, []
        for job in as_completed(jobs):
            if error := job.exception():
                errors.append(error)
                continue
            run, score, paid, meter = job.result()
            trials[jobs[job]] = Trial(self._examples[jobs[job]], self._ws.get(run.id), score)
            failure = run.error if meter.failed or (len(run.trace) == 1 and not task) else None
            if not (failure or meter.cut):
                self._record(keys[jobs[job]], {"run": run.id, "score": score, **paid})
                continue
            self._record(f"lost {run.id}", paid)
            if failure and task and not meter.cut:  # The edit may be the cause, as with a setting that the provider refuses.
                logging.getLogger("shepherd").warning("The trial %s scores 0: %s", run.name, failure.cause)
            else:  # As a zero, a first run that never reached its model would make any edit look good.
                errors.append(failure or _Spent())
        if errors:
            raise min(errors, key=lambda error: isinstance(error, _Spent))
        return trials

    def _prepare(self, example: Mapping[str, Any]) -> sp.Run:
        try:
            return self._ws.prepare(self.workflow, **_arguments(self.workflow, example) | dict(self._fixed))
        except sp.ShepherdError as error:
            raise sp.ShepherdError(f"{error.cause} The example is {dict(example)!r:.200}.", error.hint) from None

    def _record(self, key: str, entry: Mapping[str, Any]) -> None:
        self._journal.add(key, entry)
        self._pay(key)

    def _pay(self, key: str) -> None:
        if key not in self._paid:
            self._paid.add(key)
            entry = self._journal.entries[key]
            self.calls += entry["calls"]
            self.tokens = None if self.tokens is None or entry["tokens"] is None else self.tokens + entry["tokens"]

    def _left(self, expected: Mapping[str, Any]) -> dict[str, float]:
        """The rest of the budget. Stops the search unless that covers `expected`: for trials, what their sources cost."""
        if self.tokens is None and self._budget["tokens"]:
            raise sp.ShepherdError("The model does not report its tokens.", "Use max_calls instead of max_tokens.")
        spent = {"calls": self.calls, "tokens": self.tokens or 0}
        left = {name: (limit or math.inf) - spent[name] for name, limit in self._budget.items()}
        if any(left[name] < max(expected[name] or 0, 1) for name in left):
            raise _Spent
        return left
