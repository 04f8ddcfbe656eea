"""What a supervisor is asked, what it may answer, and two policies: rules, and a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import shepherd as sp
from shepherd.meta import reading


@dataclass(frozen=True)
class Situation:
    """`other` is the worker that a conflict is with, and `earlier` counts this worker's interventions so far."""

    kind: Literal["conflict", "stuck", "progress", "check"]
    worker: sp.Run
    detail: str
    other: sp.Run | None
    earlier: int
    workers: Sequence[sp.Run]


@dataclass(frozen=True)
class Decision:
    """allow: let it be. note: tell the worker `note`, and refuse a write that conflicts.
    handoff: hold the worker until the worker named `source` is done, then have it build on that one's result.
    restart: take the worker back to `step`, and tell it `note`. discard: end the worker, and leave its work out.
    """

    action: Literal["allow", "note", "handoff", "restart", "discard"]
    note: str = ""
    source: str | None = None
    step: int | None = None


Policy = Callable[[Situation], Decision]


def rules(situation: Situation) -> Decision:
    """The second writer builds on the first. A stuck worker is restarted twice, from its last write, and then dropped.

    Work that fails the check is sent back twice, and then dropped too.
    """
    if situation.kind == "progress":
        return Decision("allow")
    if situation.kind == "conflict":
        return Decision("handoff")
    if situation.earlier >= 2:
        return Decision("discard")
    if situation.kind == "check":
        return Decision("note", f"{situation.detail}\nFix that.")
    return Decision("restart", f"You were taken back to this point, so try another way. {situation.detail}")


@sp.task(instruction="You supervise agents that work side by side on one repository. All their work must merge in the end.")
def decide(report: str) -> Decision:
    return sp.ask(f"{report}\n\nChoose an action.\n{Decision.__doc__}", Decision)


def by_model(ws: sp.Workspace, model: sp.Model | str) -> Policy:
    """Each decision is a run of `decide`, so it is on record too."""
    task = decide.options(model=model)

    def policy(situation: Situation) -> Decision:
        parts = [f"{situation.kind} of {situation.worker.name}, after {situation.earlier} interventions: {situation.detail}"]
        for run in filter(None, (situation.worker, situation.other)):
            parts += [f"Steps of {run.name}:\n{reading.steps(run)}", f"Its changes:\n{reading.cut(run.diff(), 6000)}"]
        parts.append("Workers: " + ", ".join(f"{run.name} ({run.status})" for run in situation.workers))
        asked = ws.run(task, "\n\n".join(parts))
        if asked.error:
            raise asked.error
        decision: Decision = asked.result
        return decision

    return policy
