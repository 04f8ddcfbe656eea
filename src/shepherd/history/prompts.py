"""A run's steps, grouped by what the user asked."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from shepherd.history import diffs
from shepherd.history.history import History
from shepherd.history.trace import Trace
from shepherd.store.runs import RunRecord
from shepherd.store.store import Store
from shepherd.store.worktree.syncs import is_sync
from shepherd.trace import summary
from shepherd.trace.changes import Change, same_content
from shepherd.trace.commit import Commit, data, is_turn, kind, objects, work_tree
from shepherd.trace.effects import EARLIER_FILES, NOTICE, Merge, Say, Start
from shepherd.trace.outcomes import Failed


@dataclass(frozen=True)
class Prompt:
    """One thing that the user asked, with the steps that came of it: those after `before`, up to and with `after`."""

    text: str
    before: Commit
    after: Commit
    _store: Store = field(repr=False, compare=False)

    @cached_property
    def changes(self) -> list[Change]:
        """What those steps changed, less Git-ignored files and the user's own changes."""
        return diffs.between(self._store, self.before, self.after)


def mark(commit: Commit) -> dict[str, Any]:
    """What `wrap` noted of the prompt that a step is the first of, if it is one: see docs/format.md."""
    found = (data(commit)["outcome"].get("details") or {}).get("prompt")
    return found if isinstance(found, dict) and isinstance(found.get("before"), int) else {}


def is_ours(commit: Commit) -> bool:
    """Whether a step is a sync, an undo of files, or Shepherd's note about either."""
    if kind(commit) == Say.kind:
        return isinstance(commit.effect, Say) and commit.effect.text.startswith(NOTICE)
    return is_sync(commit) or (kind(commit) == Merge.kind and data(commit)["effect"]["other"] == EARLIER_FILES)


def _beginnings(trace: Sequence[Commit]) -> Iterator[tuple[str, int]]:
    """The text of each prompt, and the step before it."""
    start = trace[0].effect
    assert isinstance(start, Start)
    if start.task:
        yield _of_task(start.task), 0
    for parent, commit in pairwise(trace):
        if data(commit)["outcome"]["kind"] == Failed.kind or is_ours(commit):
            continue
        if found := mark(commit):
            yield str(found.get("text")), max(0, min(found["before"], parent.step))
        elif kind(commit) == Say.kind:
            yield str(commit.effect).removeprefix("say "), parent.step
        elif not (start.task or start.agent) and not same_content(objects(commit), work_tree(parent), work_tree(commit)):
            yield str(commit.effect), parent.step


def _of_task(task: dict[str, Any]) -> str:
    if task.get("agent") and (prompt := task["arguments"].get("prompt")):
        return str(prompt)
    arguments = summary.plain_arguments(task["arguments"])
    return "\n".join(filter(None, [task.get("instruction") or task["name"], arguments]))


def of(store: Store, trace: Trace, steps: Sequence[Commit] = ()) -> list[Prompt]:
    """`steps` are the trace's commits, if the caller has read them."""
    steps, start = steps or list(trace), trace[0].effect
    assert isinstance(start, Start)
    found: list[tuple[str, int]] = []
    for text, step in _beginnings(steps):
        found.append((text, max(step, found[-1][1]) if found else step))
    if start.agent and not found and any(is_turn(commit) or commit.changes for commit in steps):
        found = [(shlex.join(start.agent), 0)]  # An agent whose prompts are not known.
    ends = [*(step for _, step in found[1:]), trace.head.step] if found else []
    pairs = zip(found, ends, strict=True)
    return [Prompt(text, steps[step], steps[end], store) for (text, step), end in pairs if end > step]


def holds_undone_prompt(history: History, record: RunRecord) -> bool:
    """Whether an undo has left a wrapped agent's process at a moment when it had been asked already."""
    last = record.info.undone[-1] if record.info.undone else None
    if not (last and last.after == record.head and last.kept is None and history.store.objects.has(last.before)):
        return False
    trace = history.trace(record)
    marks = map(mark, trace.to(history.store.commit(last.before))[len(trace) :])
    return any(found.get("before") == trace.head.step and not found.get("rest") for found in marks)


def first_text(history: History, record: RunRecord) -> str | None:
    """Only the first steps are read."""
    trace = history.trace(record)
    steps = [history.first(record)] if history.start(record).task else trace[:12]
    return next((text for text, _ in _beginnings(steps)), None)
