"""Trees of rollouts, and the credit that each of their turns gets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev

import shepherd as sp


@dataclass(frozen=True)
class Problem:
    """`start` is a paused run, as from `ws.prepare`. `verify` scores a throwaway fork of each leaf."""

    name: str
    start: sp.Run
    verify: Callable[[sp.Run], float | tuple[float, str]]


@dataclass
class Rollout:
    """One run to its end. A sibling shares its root's first `fork` turns.

    `turns` are the policy's replies that this rollout paid for, `tokens` their length, and `advantages` their
    credit. `reward` is `None` where the model's server or the verifier failed, and `error` says how. `feedback` is
    what the verifier said.
    """

    run: sp.Run
    fork: int = 0
    reward: float | None = None
    error: str | None = None
    turns: list[sp.Commit] = field(default_factory=list, repr=False)
    tokens: int | None = 0
    advantages: list[float] = field(default_factory=list)
    siblings: list[Rollout] = field(default_factory=list)
    feedback: str = field(default="", repr=False)


@dataclass
class Tree:
    """All the rollouts of one problem."""

    problem: Problem
    roots: list[Rollout]

    @property
    def leaves(self) -> list[Rollout]:
        """Each root, and after it its siblings."""
        return [leaf for root in self.roots for leaf in (root, *root.siblings)]

    @property
    def tokens(self) -> int | None:
        """How many were generated. A shared prefix counts once."""
        return total(leaf.tokens for leaf in self.leaves)

    def discard(self) -> None:
        """Drop the tree's runs, so that `shepherd gc` can free their steps."""
        for leaf in self.leaves:
            leaf.run.discard()


def total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))


def avg_at_k(trees: Iterable[Tree]) -> float:
    """The mean, over problems, of the mean reward of the roots. One with no score counts as 0."""
    means = [fmean(root.reward or 0.0 for root in tree.roots) for tree in trees]
    if not means:
        raise sp.ShepherdError("There are no trees to average.", "Give what rollouts() returned.")
    return fmean(means)


def credit(roots: Sequence[Rollout], normalize: bool = True) -> None:
    """Set the advantages, from the last fork point back to the start.

    At a fork point, the siblings and the root's own continuation are one group. The group's mean is then what
    that point is worth: it stands for the root in the group before, and at last in the group of roots.
    """
    worth = []
    for root in roots:
        value, end = root.reward, len(root.turns)
        root.advantages = [] if value is None else [0.0] * end
        for turn in sorted({sibling.fork for sibling in root.siblings}, reverse=True):
            group = [sibling for sibling in root.siblings if sibling.fork == turn]
            values = [value, *(sibling.reward for sibling in group)]
            own, *theirs = _compared(values, normalize)
            if own is not None:
                root.advantages[turn:end] = [own] * (end - turn)
                value = fmean(one for one in values if one is not None)
            for sibling, advantage in zip(group, theirs, strict=True):
                sibling.advantages = [] if advantage is None else [advantage] * len(sibling.turns)
            end = turn
        worth.append((value, end))
    for root, (_, end), advantage in zip(roots, worth, _compared([value for value, _ in worth], normalize), strict=True):
        if advantage is not None:
            root.advantages[:end] = [advantage] * end


def _compared(values: Sequence[float | None], normalize: bool) -> list[float | None]:
    """Each value against the mean of those that are known."""
    known = [value for value in values if value is not None] or [0.0]
    mean, spread = fmean(known), pstdev(known)
    if spread <= 1e-12 * max(map(abs, known)):  # A tie, but for rounding.
        return [None if value is None else 0.0 for value in values]
    return [None if value is None else (value - mean) / (spread if normalize else 1) for value in values]
