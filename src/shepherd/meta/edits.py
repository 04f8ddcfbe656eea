"""Edits of a workflow: what a proposer reads, what it answers, and what comes of it."""

import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import shepherd as sp
from shepherd.meta import reading

AnyTask = sp.Task[..., Any]
Choice = AnyTask | sp.Model | str


@dataclass(frozen=True)
class Edit:
    """A change to the task named `task`: a new `instruction`, some model `settings`, another `model`,
    or a `replacement` for the whole of it. The last two are names from the choices."""

    task: str
    instruction: str | None = None
    settings: dict[str, Any] | None = None
    model: str | None = None
    replacement: str | None = None


class Trial(NamedTuple):
    example: Mapping[str, Any]
    run: sp.Run
    score: float


class Candidate(NamedTuple):
    """An edit of the best workflow of its time. `calls` and `tokens` are all that had been spent once it was judged."""

    edit: Edit | None
    verdict: str
    held_out: float | None
    calls: int
    tokens: int | None


class Brief(NamedTuple):
    """`tasks` is the workflow as it stands and its sub-tasks, by name. No held-out example is among the `failures`."""

    tasks: Mapping[str, AnyTask]
    failures: Sequence[Trial]
    tried: Sequence[Candidate]
    choices: Mapping[str, Choice]


def name_of(choice: Choice) -> str:
    return choice if isinstance(choice, str) else choice.name


def parts(workflow: AnyTask) -> dict[str, AnyTask]:
    return {workflow.name: workflow} | workflow.subtasks


def edited(workflow: AnyTask, edit: Edit, choices: Mapping[str, Choice]) -> AnyTask:
    tasks = parts(workflow)
    if edit.task not in tasks:
        raise sp.ShepherdError(f"The workflow has no task {edit.task}.", f"It has: {', '.join(tasks)}.")
    task: Any = choices.get(edit.replacement) if edit.replacement else tasks[edit.task]
    model: Any = choices.get(edit.model) if edit.model else None
    if not isinstance(task, sp.Task) or (edit.model and not isinstance(model, str | sp.Model)):
        raise sp.ShepherdError("The edit names what is not on offer.", f"The choices are: {', '.join(choices) or 'none'}.")
    if edit.replacement and edit.task == workflow.name:
        raise sp.ShepherdError("Only a sub-task can be replaced.", f"There are: {', '.join(workflow.subtasks) or 'none'}.")
    task = task.options(
        instruction=edit.instruction or task.instruction,
        settings=task.settings | (edit.settings or {}),
        model=model or task.model,
    )
    after = task if edit.task == workflow.name else workflow.options(subtasks={edit.task: task})
    if not diff(workflow, after):
        raise sp.ShepherdError("The edit changes nothing.", "Propose another.")
    return after


def lines(name: str, task: AnyTask | None) -> list[str]:
    if task is None:
        return []
    head = [f"task: {task.name}"] * (task.name != name) + ([f"model: {name_of(task.model)}"] if task.model else [])
    head += [f"{key}: {json.dumps(value)}" for key, value in sorted(task.settings.items())]
    return [f"{line}\n" for line in (*head, *task.instruction.splitlines())]


def diff(before: AnyTask, after: AnyTask) -> str:
    """A unified diff, with a file for each task."""
    old, new = parts(before), parts(after)
    return "".join(
        line
        for name in old | new
        for line in difflib.unified_diff(lines(name, old.get(name)), lines(name, new.get(name)), f"a/{name}", f"b/{name}")
    )


@sp.task(instruction="You improve a workflow of language-model tasks. Find the task at fault, and make one general edit.")
def propose(brief: str) -> Edit:
    return sp.ask(f"{brief}\n\nPropose one edit. {Edit.__doc__}", Edit)


def as_text(brief: Brief) -> str:
    sections = [f"Task {name}:\n{''.join(lines(name, task))}".strip() for name, task in brief.tasks.items()]
    for trial in brief.failures:
        example = reading.cut(json.dumps(trial.example, default=str, ensure_ascii=False), 2000)
        sections.append(f"This scored {trial.score:g}: {example}\n{reading.steps(trial.run)}")
    sections += [f"Tried before: {one.edit}: {one.verdict}" for one in brief.tried[-10:] if one.edit]
    for name, choice in brief.choices.items():
        sections.append(
            f"Choice of task {name}: {choice.instruction}" if isinstance(choice, sp.Task) else f"Choice of model {name}"
        )
    return "\n\n".join(sections)
