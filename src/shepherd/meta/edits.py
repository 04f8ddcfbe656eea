"""Edits of a workflow: what a proposer reads, what it answers, and what comes of it."""

import difflib
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

import shepherd as sp
from shepherd.meta import reading

AnyTask = sp.Task[..., Any]
Choice = AnyTask | sp.Model | str | Callable[..., Any]
_SCALARS = {"str": str, "int": int, "float": float, "bool": bool}
_RESULTS: dict[str, Any] = _SCALARS | {"list": list, "dict": dict, "None": type(None)}
_RESULTS |= {f"list[{name}]": list[kind] for name, kind in _SCALARS.items()}  # type: ignore[valid-type]


@dataclass(frozen=True)
class NewTask:
    """An agent that is given `prompt`, the replaced task's arguments, and `tools` named from the choices.
    `returns` is a type such as "int" or "list[str]", which the replaced task's must allow, and is by default."""

    prompt: str
    tools: list[str] = field(default_factory=list)
    returns: str | None = None


@dataclass(frozen=True)
class Edit:
    """A change to the task named `task`: a new `instruction`, some model `settings`, another `model`,
    or a `replacement` for the whole of it. The last two are names from the choices.
    Or `new`, a sub-task that you write to take its place."""

    task: str
    instruction: str | None = None
    settings: dict[str, Any] | None = None
    model: str | None = None
    replacement: str | None = None
    new: NewTask | None = None


class Trial(NamedTuple):
    example: Mapping[str, Any]
    run: sp.Run
    score: float

    @property
    def feedback(self) -> str:
        """What the metric said. It is no field, since programs unpack a trial as three."""
        return getattr(self.score, "feedback", "")


class _Judged(NamedTuple):
    edit: Edit | None
    verdict: str
    held_out: float | None
    calls: int
    tokens: int | None


class Candidate(_Judged):
    """An edit of the candidate at the place `parent`. `calls` and `tokens` are all that had been spent once it was judged.

    One that was kept has a `score` on the search's examples. Only the first and the winner get a `held_out` score.
    `score` and `parent` are no fields, since programs unpack a candidate as five.
    """

    score: float | None = None
    parent: int | None = None

    def tested(self, held_out: float) -> "Candidate":
        tested = self._replace(held_out=held_out)
        tested.score, tested.parent = self.score, self.parent
        return tested


class Brief(NamedTuple):
    """`tasks` is the workflow as it stands and its sub-tasks, by name. No held-out example is among the `failures`."""

    tasks: Mapping[str, AnyTask]
    failures: Sequence[Trial]
    tried: Sequence[Candidate]
    choices: Mapping[str, Choice]


def name_of(choice: Choice) -> str:
    if isinstance(choice, str):
        return choice
    return choice.name if isinstance(choice, sp.Task | sp.Model) else choice.__name__


def as_data(edit: Edit) -> dict[str, Any]:
    """An edit that writes no task is as it is in older journals."""
    return {key: value for key, value in asdict(edit).items() if value or key != "new"}


def from_data(data: Mapping[str, Any], source: object) -> Edit:
    try:
        return TypeAdapter(Edit).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{source} has an edit with a wrong `{'.'.join(map(str, first['loc']))}`."
        raise sp.ShepherdError(cause, f"{first['msg']}.") from None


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
    if (edit.replacement or edit.new) and edit.task == workflow.name:
        raise sp.ShepherdError("Only a sub-task can be replaced.", f"There are: {', '.join(workflow.subtasks) or 'none'}.")
    if edit.new:
        task = _written(edit.new, task, choices)
    task = task.options(
        instruction=edit.instruction or task.instruction,
        settings=task.settings | (edit.settings or {}),
        model=model or task.model,
    )
    after = task if edit.task == workflow.name else workflow.options(subtasks={edit.task: task})
    if not diff(workflow, after):
        raise sp.ShepherdError("The edit changes nothing.", "Propose another.")
    return after


def _written(new: NewTask, old: AnyTask, choices: Mapping[str, Choice]) -> AnyTask:
    """A task with no body and the parameters of `old`, and so with the same grants. No code of the proposer's runs."""
    tools = {name: choice for name, choice in choices.items() if callable(choice)}
    if unknown := [name for name in new.tools if name not in tools]:
        raise sp.ShepherdError(f"There is no tool {unknown[0]}.", f"The choices are: {', '.join(tools) or 'none'}.")
    if new.returns is not None and new.returns not in _RESULTS:
        raise sp.ShepherdError(f"There is no result type {new.returns}.", f"There are: {', '.join(_RESULTS)}.")
    shape = inspect.signature(old)
    shape = shape.replace(return_annotation=_RESULTS[new.returns]) if new.returns else shape
    hints = {name: one.annotation for name, one in shape.parameters.items()} | {"return": shape.return_annotation}

    def nothing() -> None: ...

    scope = vars(sys.modules.get(old.__module__, sp))  # For annotations that are strings.
    written = FunctionType(nothing.__code__, scope, f"new_{old.name.removeprefix('new_')}")
    written.__doc__ = new.prompt
    written.__annotations__ = {name: hint for name, hint in hints.items() if hint is not shape.empty}
    vars(written)["__signature__"] = shape
    task = sp.task(written).options(tools=[tools[name] for name in new.tools], model=old.model, settings=old.settings)
    vars(task)["written"] = new  # For its diff.
    return task


def lines(name: str, task: AnyTask | None) -> list[str]:
    if task is None:
        return []
    head = [f"task: {task.name}"] * (task.name != name) + ([f"model: {name_of(task.model)}"] if task.model else [])
    if isinstance(new := getattr(task, "written", None), NewTask):
        head += [f"tools: {', '.join(new.tools) or 'none'}"] + [f"returns: {new.returns}"] * bool(new.returns)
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
    return sp.ask(f"{brief}\n\nPropose one edit. {Edit.__doc__} {NewTask.__doc__}", Edit)


def as_text(brief: Brief) -> str:
    sections = [f"Task {name}:\n{''.join(lines(name, task))}".strip() for name, task in brief.tasks.items()]
    for trial in brief.failures:
        example = reading.cut(json.dumps(trial.example, default=str, ensure_ascii=False), 2000)
        feedback = f"\nFeedback: {reading.cut(trial.feedback, 2000)}" if trial.feedback else ""
        sections.append(f"This scored {trial.score:g}: {example}\n{reading.steps(trial.run)}{feedback}")
    sections += [f"Tried before: {one.edit}: {one.verdict}" for one in brief.tried[-10:] if one.edit]
    for name, choice in brief.choices.items():
        if isinstance(choice, sp.Task):
            sections.append(f"Choice of task or tool {name}: {choice.instruction}")
        else:
            sections.append(f"Choice of tool {name}: {choice.__doc__}" if callable(choice) else f"Choice of model {name}")
    return "\n\n".join(sections)
