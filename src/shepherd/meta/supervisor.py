"""Workers side by side on one repository, with each write checked against the others' before it lands."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple, get_args, get_type_hints

import shepherd as sp
from shepherd.meta import scores
from shepherd.meta.policies import Decision, Policy, Situation, by_model, rules

_WRITES = (sp.Shell, sp.WriteFile, sp.EditFile, sp.Merge, sp.McpCall)
_ACTIONS = get_args(get_type_hints(Decision)["action"])
_REPEATS = 3  # The same effect with the same outcome this often in a row is a loop.
_POLLS = re.compile(r"\b(sleep|wait|curl|wget|nc|ping|pg_isready|redis-cli|ss|netstat|lsof|pgrep|localhost)\b|/dev/tcp/")
_LANDING = 5.0  # Seconds that a write waits for the one before it to be committed.


class Supervised(NamedTuple):
    """`merged` has the work of every worker but those `left_out`."""

    merged: sp.Run
    left_out: list[sp.Run]
    decisions: list[tuple[Situation, Decision]]


def supervise(
    ws: sp.Workspace,
    workers: Iterable[sp.Run],
    policy: Policy | sp.Model | str = rules,
    *,
    every: int | None = None,
    max_interventions: int = 6,
    check: scores.Check | None = None,
    patience: float = 120.0,
) -> Supervised:
    """Run workers, as `ws.prepare` gives them, to their end, and merge their work into one run.

    The policy is asked when a write would conflict, when a worker fails or goes round in circles,
    and after `every` so many steps of a worker. One that needs more than `max_interventions` is left out.
    It is also asked when the merged work fails `check`. A worker may poll for `patience` seconds before it counts as stuck.
    """
    workers = list(workers) if isinstance(workers, Iterable) else []
    if not workers or not all(isinstance(run, sp.Run) and run.status != "open" for run in workers):
        raise sp.ShepherdError("A supervisor needs runs of tasks.", "Give a list of ws.prepare(task, ...).")
    if len(set(workers)) < len(workers):
        raise sp.ShepherdError("The same run is given twice.", "Give forks of it instead.")
    chosen = by_model(ws, policy) if isinstance(policy, str | sp.Model) else policy
    if not callable(chosen):
        raise sp.ShepherdError(
            f"{policy!r:.60} is not a policy.", "Give a model, or a function from a Situation to a Decision."
        )
    if not (isinstance(max_interventions, int) and isinstance(every, int | None)):
        raise sp.ShepherdError("`every` and `max_interventions` are counts.", "Give whole numbers.")
    if not (isinstance(patience, int | float) and patience >= 0):
        raise sp.ShepherdError(f"patience={patience!r} is not a time.", "Give a number of seconds.")
    if check is not None:
        scores.require_check(check)
    base, team = ws.open(), _Team(workers, chosen, every, max_interventions, patience)
    try:
        team.start()
        team.work()
        while check is not None and team.send_back(base, check):
            team.work()
    except BaseException:
        base.discard()
        raise
    finally:
        team.stop()
    taken = _merge(base, team.finished())
    return Supervised(base, [worker.run for worker in team.workers if worker not in taken], team.decisions)


@dataclass(eq=False)
class _Worker:
    """A `held` one waits for its `order` to be carried out. Its writes yield to those of the others meanwhile."""

    run: sp.Run
    state: Literal["working", "held", "done", "out"] = "working"
    order: Decision = Decision("allow")
    interventions: int = 0
    sources: set[str | None] = field(default_factory=set)
    looked: int = 0  # The last step at which the policy was asked about it.
    seen: int = 0


def _merge(run: sp.Run, workers: Sequence[_Worker]) -> list[_Worker]:
    """Merge each worker that does not conflict with those before it, and give them."""
    taken = []
    for worker in workers:
        if not run.conflicts(worker.run):
            run.merge(worker.run)
            taken.append(worker)
    return taken


def _on_trial(base: sp.Run, workers: Sequence[_Worker], check: scores.Check) -> tuple[scores.Score, list[_Worker]]:
    trial = base.fork()
    try:
        taken = _merge(trial, workers)
        return scores.checked(trial, check), taken
    finally:
        trial.discard()


def _at_fault(base: sp.Run, workers: Sequence[_Worker], check: scores.Check) -> _Worker:
    """The last without whom the check passes, or else the first whose work breaks it. Failing both, each in turn."""
    for worker in reversed(workers):
        if _on_trial(base, [other for other in workers if other is not worker], check)[0] >= 1:
            return worker
    for count in reversed(range(len(workers) - 1)):
        if _on_trial(base, workers[:count], check)[0] >= 1:
            return workers[count]
    return min(reversed(workers), key=lambda worker: worker.interventions)


class _Team:
    def __init__(self, runs: Sequence[sp.Run], policy: Policy, every: int | None, most: int, patience: float) -> None:
        self.workers = [_Worker(run) for run in runs]
        self.decisions: list[tuple[Situation, Decision]] = []
        self._policy, self._every, self._most, self._patience = policy, every, most, patience
        self._turn = threading.Lock()  # One check at a time, or two staged writes could each miss the other.
        self._landing: tuple[sp.Run, sp.Commit] | None = None
        self._allowed: set[tuple[frozenset[sp.Run], str]] = set()
        self._fault: Exception | None = None

    def start(self) -> None:
        for worker in self.workers:
            with ExitStack() as handlers:
                for kind in _WRITES:
                    handlers.enter_context(sp.handle(kind, partial(self._guard, worker), required=False))
                worker.run.resume()

    def work(self) -> None:
        while busy := [worker for worker in self.workers if worker.state in ("working", "held")]:
            for worker in busy:
                self._watch(worker) if worker.state == "working" else self._carry_out(worker)
                if self._fault:
                    raise self._fault
            time.sleep(0.02)

    def stop(self) -> None:
        for worker in self.workers:
            if worker.state in ("working", "held"):
                worker.state = "out"
                worker.run.stop()

    def finished(self) -> list[_Worker]:
        return [worker for worker in self.workers if worker.state == "done"]

    def send_back(self, base: sp.Run, check: scores.Check) -> bool:
        """Check the merged work, and act on a failure. Tells whether it must be checked again."""
        score, taken = _on_trial(base, self.finished(), check)
        if score >= 1 or not taken:
            return False
        worker = _at_fault(base, taken, check)
        others = [other for other in taken if other is not worker]
        together = f"Merged with the work of {', '.join(other.run.name for other in others)}, this" if others else "This"
        detail = (
            f"{together} work fails the check{f' `{check}`' if isinstance(check, str) else ''}.\n{score.feedback}".strip()
        )
        _, decision = self._ask("check", worker, detail, others[-1].run if others else None)
        if decision.action == "note":
            _merge(worker.run, others)  # So that it can see the failure for itself.
            worker.state = "working"
            worker.run.say(decision.note or detail).resume()
        elif decision.action != "allow":
            self._hold(worker, decision, worker.run.head.step)
        return decision.action != "allow"

    def _guard(self, worker: _Worker, effect: sp.Effect, proceed: Callable[[sp.Effect], Any]) -> Any:
        outcome = proceed(effect)
        if not outcome.changes or worker.state != "working":
            return outcome
        with self._turn:
            try:
                found = self._check(worker)
            except Exception as error:
                self._fault = error
                raise
            if found is None:
                self._landing = worker.run, worker.run.head
                return outcome
            situation, decision = found
            if decision.action != "note":
                worker.run.pause()
                self._hold(worker, decision, worker.run.head.step)
        raise sp.Denied(f"{situation.detail} {decision.note}".strip())

    def _check(self, worker: _Worker) -> tuple[Situation, Decision] | None:
        """A conflict of the worker's, with a staged write too, that the policy does not allow."""
        if self._landing and self._landing[0] != worker.run:
            (run, head), deadline = self._landing, time.monotonic() + _LANDING
            while run.head == head and run.status in ("running", "paused") and time.monotonic() < deadline:
                time.sleep(0.001)
        self._landing = None
        for other in self.workers:
            if other is not worker and other.state in ("working", "done"):
                pair = frozenset((worker.run, other.run))
                if clashes := [one for one in worker.run.conflicts(other.run) if (pair, one.path) not in self._allowed]:
                    detail = f"This conflicts with the work of {other.run.name}: {'; '.join(map(str, clashes))}."
                    situation, decision = self._ask("conflict", worker, detail, other.run)
                    if decision.action != "allow":
                        return situation, decision
                    self._allowed |= {(pair, clash.path) for clash in clashes}
        return None

    def _ask(self, kind: Any, worker: _Worker, detail: str, other: sp.Run | None = None) -> tuple[Situation, Decision]:
        runs = [one.run for one in self.workers]
        situation = Situation(kind, worker.run, detail, other, worker.interventions, runs)
        decision = self._policy(situation)
        if not isinstance(decision, Decision) or decision.action not in _ACTIONS:
            raise sp.ShepherdError(f"The policy gave {decision!r:.80}.", f"Return a Decision to: {', '.join(_ACTIONS)}.")
        if decision.action == "handoff":
            decision = replace(decision, source=decision.source or (other.name if other else None))
            if decision.source not in [run.name for run in runs if run != worker.run]:
                raise sp.ShepherdError(f"The policy hands over {decision.source}.", "Name another worker as the source.")
        worker.looked = worker.run.head.step
        if decision.action == "handoff" and decision.source not in worker.sources:
            worker.sources.add(decision.source)  # Waiting its turn behind each other worker, once, is not its fault.
        elif decision.action != "allow" and (kind, decision.action) != ("progress", "note"):
            worker.interventions += 1
        if worker.interventions > self._most:
            decision = Decision("discard", f"It needed more than {self._most} interventions.")
        self.decisions.append((situation, decision))
        return situation, decision

    def _hold(self, worker: _Worker, order: Decision, step: int) -> None:
        """A handoff continues from `step`, and a restart from the last write up to there, unless the order names one."""
        if order.action == "restart":
            step = next((commit.step for commit in reversed(worker.run.trace) if commit.changes), 0)
        step = step if order.step is None else max(0, min(order.step, worker.run.head.step))
        worker.order, worker.state = replace(order, step=step), "held"

    def _watch(self, worker: _Worker) -> None:
        run = worker.run
        status, step = run.status, run.head.step
        if status == "running" and step == worker.seen:
            return
        worker.seen = step
        loops = status == "running" and _loops(run, worker.looked, self._patience)  # It may wait for a command to end.
        with self._turn:
            if worker.state != "working" or status == "paused":
                return
            if status == "finished":  # A body's own writes pass no handler, so they are checked now.
                found = self._check(worker)
            elif status in ("failed", "exhausted") or loops:
                found = self._ask("stuck", worker, run.error.cause if run.error else "It repeats the same step.")
            elif status == "running" and self._every and step >= worker.looked + self._every:
                found = self._ask("progress", worker, f"It is at step {step}.")
            else:
                found = None
            action = found[1].action if found else "allow"
            if found and action not in ("allow", "note"):
                return self._hold(worker, found[1], step)
            if action == "allow" and status != "running":
                worker.state = "done" if status == "finished" else "out"
        if found and action == "note":
            run.say(found[1].note or found[0].detail).resume()

    def _carry_out(self, worker: _Worker) -> None:
        run, order = worker.run, worker.order
        run.stop()
        if order.action == "discard":
            worker.state = "out"
            return
        source = next((one for one in self.workers if order.action == "handoff" and one.run.name == order.source), None)
        if source and source.state in ("working", "held") and not self._waits_for(source, worker):
            return
        run.revert(order.step or 0)
        note = order.note
        if source and source.state != "out":
            while run.conflicts(source.run):
                if not (write := next((commit for commit in reversed(run.trace) if commit.changes), None)):
                    worker.state = "out"  # It may not write where the source did.
                    return
                run.revert(write.step - 1)
            changed = ", ".join(change.path for change in run.merge(source.run).changes)
            note = f"Your files now hold the work of {source.run.name} ({changed}). Read them again and build on it. {note}"
        if note.strip():
            run.say(note.strip())
        worker.looked, worker.state = run.head.step, "working"
        run.resume()

    def _waits_for(self, worker: _Worker, other: _Worker) -> bool:
        """Whether a chain of handoffs leads from one to the other, so that waiting would never end."""
        for _ in self.workers:
            if worker.state != "held" or worker.order.action != "handoff":
                return False
            if (worker := next(one for one in self.workers if one.run.name == worker.order.source)) is other:
                return True
        return False


def _loops(run: sp.Run, since: int, patience: float) -> bool:
    """Whether it keeps doing one thing to no effect. Polling looks the same, and is given time."""
    streak: list[sp.Commit] = []
    for commit in takewhile(lambda commit: commit.step > since, reversed(run.trace)):
        if isinstance(commit.effect, sp.ModelCall):
            continue
        if commit.changes or (streak and (commit.effect, commit.outcome) != (streak[0].effect, streak[0].outcome)):
            break
        streak.append(commit)
    if len(streak) < _REPEATS:
        return False
    if streak[0].time - streak[-1].time >= patience:
        return True
    effect = streak[0].effect
    return not ((isinstance(effect, sp.Shell) and _POLLS.search(effect.command)) or run.processes())
