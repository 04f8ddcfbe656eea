"""A run's record in the index, and the changes of status that are allowed."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from shepherd.trace.outcomes import Failed, as_list

APPLYING = "applying"  # The root of the journal of an apply in progress.
APPLIED = "applied:"  # With a run's id, the root that says how to take its last apply back.

Status = Literal["open", "running", "paused", "finished", "failed", "exhausted", "stopped", "interrupted"]
_REVERTED: set[Status] = {"open", "paused"}  # A run with a task is paused by a revert, and any other is open.
_ENDED: set[Status] = {"finished", "failed", "exhausted"}
# `Store.set_status` is the only code that changes a status, and its caller holds the run's lock. The exception is a run
# that comes back from another machine. It has no driver here, and goes through "open" and "running" to its status there.
TRANSITIONS: dict[Status, set[Status]] = {
    "open": {"running"},  # A wrapped agent starts.
    "running": {*_REVERTED, *_ENDED, "stopped", "interrupted"},
    "paused": {"running", "open", *_ENDED, "stopped", "interrupted"},  # It can end during its last step.
    "finished": _REVERTED,  # A note pauses a finished agent too.
    "failed": {"running", *_REVERTED},
    "exhausted": {"running", *_REVERTED},
    "stopped": {"running", *_REVERTED},
    "interrupted": {"running", *_REVERTED},
}

How = Literal["fork", "replay"]
TaskSpec = dict[str, Any]  # A call of a task as plain data: see "task" in docs/format.md.


class Source(NamedTuple):
    """The run and the commit that a run branched from."""

    run: str
    commit: str
    how: How


class Restoration(NamedTuple):
    """How a run's task and processes came back, as far as that has happened, and `why` not with their memory."""

    task: Any = None
    processes: Any = None
    why: str | None = None
    each: list[dict[str, Any]] | None = None  # For each process: its `pid`, `command`, `how` and `why`.

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}


class Import(NamedTuple):
    """A run's id and head in the store that it came from. `asks` is what the user has yet to trust it with."""

    id: str
    head: str
    time: float
    asks: list[str]


class Undone(NamedTuple):
    """An undo that `redo` can take back: the heads before and after it, and the record of what it did to the user's files.

    `kept` is how many prompts it left, if it took back only files.
    """

    before: str
    after: str
    applied: str | None
    kept: int | None


THROWAWAY = "throwaway-"  # Begins the name of such a fork, which is also that of a lock that its process holds.


class RunInfo(NamedTuple):
    """A run's metadata. docs/format.md describes each field."""

    start: str
    created: float | None = None
    source: Source | None = None
    result: Any = None
    error: Failed | None = None
    task: TaskSpec | None = None
    model: str | None = None
    models: tuple[str, ...] = ()
    handlers: tuple[str, ...] = ()
    enforced: Mapping[str, Any] = {}
    restored: Restoration = Restoration()
    dropped: tuple[str, ...] = ()
    undoable: Mapping[str, list[str]] = {}
    compensated: Mapping[str, str] = {}
    left: Mapping[str, list[str]] = {}
    maker: tuple[str, ...] = ()
    depth: int = 0
    imported: Import | None = None
    live: bool = False
    held: tuple[str, ...] = ()
    undone: tuple[Undone, ...] = ()
    granted: Mapping[str, Any] = {}
    agent: tuple[str, ...] = ()
    direct: bool = False
    throwaway: bool = False
    tags: Mapping[str, str | int | float | bool] = {}
    unknown: Mapping[str, Any] = {}  # Keys that a later release wrote, which are kept.

    def without_end(self) -> RunInfo:
        return self._replace(result=None, error=None)

    def has_tags(self, wanted: Mapping[str, object]) -> bool:
        return all(key in self.tags and _is_same_tag(self.tags[key], value) for key, value in wanted.items())

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> RunInfo:
        fields: dict[str, Any] = {"start": "", "unknown": {}}
        for key, value in data.items():
            name = "source" if key == "from" else key
            if name not in cls._fields:
                fields["unknown"][key] = value
            elif value is not None:
                fields[name] = _READERS[name](value) if name in _READERS else value
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = self._asdict() | {
            "from": self.source and self.source._asdict(),
            "error": self.error and as_list(self.error),
            "restored": self.restored.to_json(),
            "imported": self.imported and self.imported._asdict(),
        }
        del data["source"]
        data |= data.pop("unknown")
        return {key: value for key, value in data.items() if value or (key == "result" and value is not None)}


def _reader(kind: Any) -> Any:
    return lambda data: kind(*map(data.get, kind._fields))


_READERS = {
    "source": _reader(Source),
    "restored": _reader(Restoration),
    "imported": _reader(Import),
    "error": lambda data: Failed(*data),
    "undone": lambda rows: tuple(Undone(*row) for row in rows),
    **dict.fromkeys(("models", "handlers", "dropped", "maker", "held", "agent"), tuple),
}


InfoChange = Callable[[RunInfo], RunInfo]


class RunRecord(NamedTuple):
    id: str
    name: str
    head: str
    status: Status
    info: RunInfo


def tag_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _is_same_tag(own: object, wanted: object) -> bool:
    """By their text, since a command line has no other type. A number may be spelled in any way."""
    if tag_text(own) == tag_text(wanted):
        return True
    try:
        return type(own) in (int, float) and own == float(tag_text(wanted))
    except ValueError:
        return False


def new_run_id() -> str:
    return os.urandom(6).hex()
