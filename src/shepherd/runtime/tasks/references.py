"""Runs and tasks as values: how annotations check them, and how the record names them."""

from __future__ import annotations

import copy
import operator
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import TYPE_CHECKING, Annotated, Any, Self

from shepherd.errors import ShepherdError
from shepherd.runtime.tasks import ambient
from shepherd.trace.grants import Access, Hosts, ReadOnly, ReadWrite

if TYPE_CHECKING:
    from pydantic import ValidationInfo


class RunRef:
    """What declarations know of a `Run`. `_writable` is its grant, or `None` for a handle of the user's own."""

    id: str
    _name: str | None = None
    _writable: bool | None = None

    @property
    def name(self) -> str:
        raise NotImplementedError

    def _granted(self, writable: bool, name: str | None = None) -> Self:
        """A handle for a task, with no more rights than this one."""
        other = copy.copy(self)
        other._name, other._writable = name or self.name, writable and self._writable is not False
        return other


class TaskRef:
    """What annotations know of a `Task`."""

    name: str

    def _reference(self) -> dict[str, Any]:
        """The task as an argument of another."""
        raise NotImplementedError


def _is(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


@dataclass(frozen=True)
class Named:
    """A run or a task that came as JSON. It grants nothing until whoever knows its source looks it up."""

    data: str | dict[str, Any]
    is_run: bool
    writable: bool = False

    @property
    def name(self) -> str:
        data = self.data.get("$task", self.data) if isinstance(self.data, dict) else self.data
        return str(data.get("name") if isinstance(data, dict) else data)


def checked(kind: Any, where: str, *, tasks: bool = True) -> Any:
    """An annotation in which each `Run` and `Task`, at any depth, can be validated and recorded."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated and any(isinstance(extra, Access | Hosts) for extra in parts[1:]) and _is(parts[0], RunRef):
        if parts[1:] not in ((ReadOnly,), (ReadWrite,)):
            hint = "Write May[Run, ReadOnly] or May[Run, ReadWrite]."
            raise ShepherdError(f"{where} has a grant that does not fit its type.", hint)
        return _annotation(True, parts[1] == ReadWrite)
    if _is(kind, RunRef):
        return _annotation(True, True)
    if tasks and _is(origin or kind, TaskRef):
        return _annotation(False, False)
    inner = tuple(checked(part, where, tasks=tasks) for part in parts)
    if all(map(operator.is_, inner, parts)):
        return kind
    return reduce(operator.or_, inner) if origin is types.UnionType else origin[inner]


@cache
def _annotation(is_run: bool, writable: bool) -> Any:
    from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

    schema = WithJsonSchema({"type": "string", "description": f"the name of a {'run' if is_run else 'task'}"})
    return Annotated[Any, PlainValidator(_Check(is_run, writable).check), PlainSerializer(to_json), schema]


@dataclass(frozen=True)
class _Check:
    is_run: bool
    writable: bool

    def check(self, value: Any, info: ValidationInfo) -> Any:
        if info.mode == "json" and isinstance(value, str | dict):
            if ambient.link and self.is_run and isinstance(value, dict):
                return ambient.link.handle(value["$run"], value["name"], value["writable"] and self.writable)
            return Named(value, self.is_run, self.writable)
        if isinstance(value, Named) and value.is_run == self.is_run:
            return replace(value, writable=value.writable and self.writable)
        if self.is_run and isinstance(value, RunRef):
            return value._granted(self.writable)
        if not self.is_run and isinstance(value, TaskRef):
            return value
        raise ValueError(f"it must be a {'Run' if self.is_run else 'Task'}, not {value!r:.60}")


def to_json(value: Any) -> Any:
    if isinstance(value, Named):
        return value.data
    if isinstance(value, RunRef):  # One that no annotation grants, as in a bare `list`, can only be watched.
        return {"$run": value.id, "name": value.name, "writable": bool(value._writable)}
    return {"$task": value._reference()}


def replaced(value: Any, kind: type | types.UnionType, other: Callable[[Any], Any]) -> Any:
    """`value` with `other(part)` for each part of that kind, in lists, tuples, sets and dicts too."""
    if isinstance(value, kind):
        return other(value)
    if type(value) not in (list, tuple, set, frozenset, dict):
        return value
    parts = list(value.values() if isinstance(value, dict) else value)
    new = [replaced(part, kind, other) for part in parts]
    if all(map(operator.is_, new, parts)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def holdings(arguments: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The `runs` and the `tasks` among a call's arguments, each by its own name and by its parameter's.

    This is kept beside the recorded arguments, in which plain data could pass for a run.
    """
    held: dict[str, dict[str, Any]] = {}
    for name, value in arguments.items():
        for kind, key in ((RunRef, "runs"), (TaskRef, "tasks")):
            parts: list[Any] = []
            replaced(value, kind, parts.append)
            for index, part in enumerate(parts):
                held.setdefault(key, {}).setdefault(part.name, to_json(part))
                held[key][name if part is value else f"{name}[{index}]"] = to_json(part)
    return held


def placeless(data: Any) -> Any:
    """Recorded arguments for an effect. Where a task's file lies is left out, as that may differ in a replay."""
    if isinstance(data, dict) and data.keys() == {"$task"} and isinstance(task := data["$task"], dict):
        kept = {key: value for key, value in task.items() if value and key not in ("import", "file", "body", "takes")}
        if isinstance(inner := kept.get("subtasks"), dict):
            kept["subtasks"] = {name: placeless({"$task": one})["$task"] for name, one in inner.items()}
        return {"$task": kept}
    if isinstance(data, dict):
        return {key: placeless(value) for key, value in data.items()}
    return list(map(placeless, data)) if isinstance(data, list) else data
