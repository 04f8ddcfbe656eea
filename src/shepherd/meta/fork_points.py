"""Where to fork a root. A chooser gives up to `count` turns; siblings sample that turn anew, and all after it."""

import logging
from collections.abc import Callable, Sequence
from random import Random
from statistics import fmean

import shepherd as sp
from shepherd.meta.trees import Rollout

Chooser = Callable[[Rollout, int, Random], Sequence[int]]


def _candidates(root: Rollout) -> range:
    """A fork at turn 0 would share nothing, and be just one more root."""
    return range(1, len(root.turns))


def at_random(root: Rollout, count: int, random: Random) -> list[int]:
    turns = _candidates(root)
    return random.sample(turns, min(count, len(turns)))


def by_entropy(root: Rollout, count: int, random: Random) -> list[int]:
    """The turns where the model was least sure, by mean entropy per token."""
    return sorted(_candidates(root), key=lambda turn: -_entropy(root.turns[turn].outcome))[:count]


def _entropy(reply: sp.Reply) -> float:
    """Where a server gives no entropies, the surprise of the sampled tokens is an unbiased estimate."""
    if not reply.details.keys() & {"logprobs", "tokens_missing"} and reply.usage.output_tokens != 0:
        hint = 'Give the task settings={"tokens": True}, on a server that has them.'
        raise sp.ShepherdError("by_entropy needs log-probabilities, and the model gave none.", hint)
    return fmean(reply.details.get("entropies") or [-one for one in reply.details.get("logprobs", ())] or [0.0])


@sp.task(max_steps=20)
def choose_fork_points(run: sp.May[sp.Run, sp.ReadOnly], reward: float, steps: list[int], count: int) -> list[int]:  # type: ignore[empty-body]
    """Read the trace of `run`, which earned `reward`. Each of `steps` is a reply of its model.
    Give the `count` of those where another reply would most likely have changed the reward."""


def by_agent(ws: sp.Workspace, model: sp.Model | str | None = None) -> Chooser:
    """A meta-agent reads each root's trace and chooses. Its own runs are kept in `ws`.

    Where it fails, that root goes without siblings, with a warning: one bad reply must not cost all the trees.
    """
    task = choose_fork_points.options(model=model)

    def choose(root: Rollout, count: int, random: Random) -> list[int]:
        turns = {root.turns[turn].step: turn for turn in _candidates(root)}
        if len(turns) <= count:
            return list(turns.values())
        judge = ws.run(task, root.run, root.reward or 0.0, list(turns), count)
        if not (chosen := [turns[step] for step in dict.fromkeys(judge.result or ()) if step in turns][:count]):
            why = judge.error.cause if judge.error else f"It chose {judge.result}, and the replies are {list(turns)}."
            logging.getLogger("shepherd").warning("%s gets no siblings from %s. %s", root.run.name, judge.name, why)
        return chosen

    return choose
