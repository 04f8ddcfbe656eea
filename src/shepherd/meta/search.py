"""The optimizer's search: a pool of workflows, from which each round takes one to edit."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import shepherd as sp
from shepherd.meta import edits
from shepherd.meta.edits import AnyTask, Brief, Candidate, Choice, Edit
from shepherd.meta.journal import fingerprint
from shepherd.meta.meter import Meter, cost
from shepherd.meta.trials import Spent, Trials, Variant


class Search:
    """It sees only the examples `train`. Of the `held_out` ones it knows the number, to save budget for them."""

    def __init__(self, trials: Trials, first: Variant, train: Sequence[int], held_out: int, repeats: int) -> None:
        self._trials, self._ledger = trials, trials.ledger
        self._train, self._held_out, self._most_repeats = train, held_out, repeats
        self.pool = {0: first}  # By their place in `tried`.
        self.repeats = 1  # Until a second trial disagrees with its first.
        self.tried: list[Candidate] = []
        self._note(None, "baseline", None, first)

    @property
    def best(self) -> int:
        """The place of the workflow with the highest mean. Of equals, the earliest."""
        return max(self.pool, key=lambda place: self.pool[place].mean(self._train))

    def round(self, number: int, proposer: Any, choices: Mapping[str, Choice], sample: int, random: Random) -> bool:
        """Propose an edit and judge it. Tells whether there is more to try."""
        if not self._failures(self.pool[self.best]):
            return False
        self._reserve()
        place = self._choose_parent(random)
        parent = self.pool[place]
        failed = self._failures(parent)
        to_fix = random.sample(failed, min(sample, len(failed)))
        worst = [min(parent.trials[one], key=lambda trial: trial.score) for one in to_fix]
        brief = Brief(edits.parts(parent.task), worst, list(self.tried), choices)
        if (edit := self._propose(number, proposer, brief, parent)) is None:
            return False
        try:
            if isinstance(edit, str):
                raise sp.ShepherdError(edit)
            child = Variant(edits.edited(parent.task, edit, choices), [*parent.edits, edits.as_data(edit)])
        except sp.ShepherdError as error:
            self._note(None if isinstance(edit, str) else edit, f"invalid: {error.cause} {error.hint}".strip(), place)
            return True
        to_guard = self._guards(parent, brief.tasks[edit.task], random)[:sample]
        if objection := self._objection(parent, child, [*to_fix, *to_guard]):
            self._note(edit, objection, place)
            return True
        self._trials.ensure(child, self._train, parent=parent)
        self.pool[len(self.tried)] = child
        self._note(edit, "kept", place, child)
        return True

    def _failures(self, variant: Variant) -> list[int]:
        return [one for one in self._train if variant.score(one) < 1]

    def _guards(self, parent: Variant, edited: AnyTask, random: Random) -> list[int]:
        """The examples that pass, and first those that use the edited task."""
        passed = [one for one in self._train if parent.score(one) >= 1]
        random.shuffle(passed)
        return sorted(passed, key=lambda one: all(step.task != edited.name for step in parent.trials[one][0].run.trace))

    def _choose_parent(self, random: Random) -> int:
        """One that no other beats or equals on every example, the likelier for each example on which it leads."""
        rows = {place: [variant.score(one) for one in self._train] for place, variant in self.pool.items()}

        def is_dominated(row: list[float]) -> bool:
            return any(other != row and all(map(float.__ge__, other, row)) for other in rows.values())

        front = [place for place, row in rows.items() if not is_dominated(row) and min(row) < 1]
        tops = [max(column) for column in zip(*rows.values(), strict=True)]
        return random.choices(front, [1 + sum(map(float.__eq__, rows[place], tops)) for place in front])[0]

    def _objection(self, parent: Variant, child: Variant, examples: Sequence[int]) -> str | None:
        """Why the child is no better on these examples, if it is not."""
        self._trials.ensure(child, examples, parent=parent)
        gains = {one: child.score(one) - parent.score(one) for one in examples}
        if sum(gains.values()) <= 0:
            return f"mended {sum(gain > 0 for gain in gains.values())}, broke {sum(gain < 0 for gain in gains.values())}"
        if self._most_repeats == 1:
            return None
        moved = [one for one in examples if gains[one]]
        for variant in (parent, child):
            self._trials.ensure(variant, moved, 2)
        if any(len({trial.score for trial in variant.trials[one]}) > 1 for variant in (parent, child) for one in moved):
            self.repeats = self._most_repeats
            self._reserve()
        if self.repeats == 1:
            return None
        totals = []
        for variant in (parent, child):  # The first trials are left out: they were picked for showing a gain.
            self._trials.ensure(variant, examples, self.repeats)
            totals.append(sum(trial.score for one in examples for trial in variant.trials[one][1 : self.repeats]))
        return None if totals[1] > totals[0] else "no gain when repeated"

    def _reserve(self) -> None:
        """Enough to try the winner on the held-out examples, and to repeat that and the first workflow's trials."""
        runs = self._held_out * (2 * self.repeats - 1) / len(self._train)
        costs = [variant.cost(self._train) for variant in self.pool.values()]
        self._ledger.reserved = {name: runs * max(one[name] or 0 for one in costs) for name in ("calls", "tokens")}

    def _note(self, edit: Edit | None, verdict: str, parent: int | None, kept: Variant | None = None) -> None:
        candidate = Candidate(edit, verdict, None, self._ledger.calls, self._ledger.tokens)
        candidate.score, candidate.parent = kept.mean(self._train) if kept else None, parent
        self.tried.append(candidate)

    def _propose(self, number: int, proposer: Any, brief: Brief, parent: Variant) -> Edit | str | None:
        """An edit, or why a model gave none, or `None` to end the search."""
        key, ledger = f"proposal {number} {fingerprint(parent.edits)}", self._ledger
        if key not in ledger.journal.entries:
            if proposer is None or isinstance(proposer, str | sp.Model):
                with (meter := Meter(ledger.left(cost([])))).on():
                    run = self._trials.ws.run(edits.propose.options(model=proposer), edits.as_text(brief))
                edit, paid = run.error.cause if run.error else run.result, cost(run.trace)
                if run.error and (meter.cut or meter.failed or not paid["calls"]):
                    ledger.record(f"lost {run.id}", paid)
                    raise Spent if meter.cut else run.error
            else:
                edit, paid = proposer(brief), cost([])
                if not isinstance(edit, Edit | None):
                    raise sp.ShepherdError(f"The proposer gave {edit!r:.60}.", "Return an Edit, or None to stop.")
            if edit is None:
                return None
            ledger.record(key, {"edit": edits.as_data(edit) if isinstance(edit, Edit) else edit, **paid})
        ledger.pay(key)
        kept = ledger.journal.entries[key]["edit"]
        return edits.from_data(kept, ledger.journal.path or "The proposal") if isinstance(kept, dict) else str(kept)
