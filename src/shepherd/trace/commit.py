"""A commit: one effect, its outcome, and the state that the run was in after it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from shepherd.errors import Damaged
from shepherd.trace import changes, codec
from shepherd.trace.changes import Change
from shepherd.trace.effects import Effect, Start
from shepherd.trace.messages import Usage
from shepherd.trace.objects import Links, Sink, Source, encode_record, load_record
from shepherd.trace.outcomes import Outcome, Reply
from shepherd.trace.workdir import Workdir

_FEW = 100


class State(NamedTuple):
    """All that a sandbox needs to come back: a tree of volumes, a shell blob, a record of processes."""

    tree: str
    shell: str | None = None
    processes: str | None = None


class Origin(NamedTuple):
    """Who made a step, and what replay needs to hand it back to them.

    `actor` is `"hand"`, `"agent"` or `"body"`. `frame` tells apart the calls of tasks in a run: the
    top task's is `""`, and a nested one's extends its caller's. `call` numbers the model's tool call that
    the step answers, and `child` the frame that a `TaskCall` ran. `before` is the tree with a body's
    own writes, if it made any, and `clock` the times that it read since its last effect. A note that
    `waited` for the next model call cancels no tool call. A `handled` outcome is a handler's, and not
    the effect's own. A `reused` one came from the run that an edited replay follows. `reached`
    has the hosts of a command whose own outcome a handler vetoed or replaced. A `relayed` model call is
    one that an SDK in a body, or a task's program, made through the gateway.
    """

    actor: str = "hand"
    task: str | None = None
    frame: str | None = None
    call: int | None = None
    child: str | None = None
    before: str | None = None
    clock: Sequence[int] | None = None
    waited: bool | None = None
    handled: bool | None = None
    reused: bool | None = None
    reached: Sequence[str] | None = None
    relayed: bool | None = None


class Commit:
    """One step of a run. Commits never change, and forks share them."""

    def __init__(self, source: Source, oid: str, data: dict[str, Any] | None = None) -> None:
        self.id = oid
        self._source = source
        self._data: dict[str, Any] = data or load_record(source, oid)

    @property
    def step(self) -> int:
        return int(self._data["step"])

    @property
    def parent(self) -> Commit | None:
        return Commit(self._source, self._data["parent"]) if self._data["parent"] else None

    @property
    def time(self) -> float:
        """When the step ended, in seconds since the epoch."""
        return float(self._data["time"])

    @property
    def duration(self) -> float:
        """How long its effect took, in seconds."""
        return float(self._data["duration"])

    @property
    def task(self) -> str | None:
        """The name of the task that made this step, or `None` if it was made by hand."""
        return origin(self).task

    @property
    def reused(self) -> bool:
        """Whether an edited replay took this step's outcome from the record, and so paid nothing for it."""
        return bool(origin(self).reused)

    @cached_property
    def effect(self) -> Effect:
        return codec.decode_effect(self._data["effect"], self._source)

    @property
    def outcome(self) -> Any:
        return codec.decode_outcome(self._data["outcome"], self._source)._bound(lambda: self.changes, self)

    @cached_property
    def changes(self) -> Sequence[Change]:
        """What this step changed under the workspace root, ignored files too."""
        parent = self.parent
        return list(changes.changes(self._source, work_tree(parent), work_tree(self))) if parent else []

    @property
    def usage(self) -> Usage:
        outcome = self._data["outcome"]
        return Usage(**outcome["usage"]) if outcome["kind"] == Reply.kind else Usage()

    def read(self, path: str | os.PathLike[str]) -> bytes:
        """A file as it was after this step."""
        own = workdir(self)
        return changes.read(self._source, work_tree(self), os.fspath(path).removeprefix(f"{own.path}/") if own else path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Commit) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Commit {self.id[:8]} step {self.step}: {str(self.effect)[:60]!r}>"


# The rest is for Shepherd's own use, so it is kept off the public class.


def state(commit: Commit) -> State:
    return State(**commit._data["state"])


def origin(commit: Commit) -> Origin:
    return Origin(**commit._data["origin"])


def kind(commit: Commit) -> str:
    """The kind of a commit's effect, without the cost of decoding it."""
    return str(commit._data["effect"]["kind"])


def is_turn(commit: Commit, frame: str | None = None) -> bool:
    """Whether a commit is a model's reply: to `frame`, if one is given."""
    return commit._data["outcome"]["kind"] == Reply.kind and frame in (None, origin(commit).frame)


def objects(commit: Commit) -> Source:
    return commit._source


def data(commit: Commit) -> dict[str, Any]:
    return commit._data


def workdir(commit: Commit) -> Workdir | None:
    """Set if the run's files are its image's, and not the user's."""
    return Workdir(**commit._data["workdir"]) if "workdir" in commit._data else None


def work_tree(commit: Commit) -> str:
    """The files that paths are relative to."""
    own = workdir(commit)
    return own.tree if own else changes.work(commit._source, commit._data["state"]["tree"])


def work_tree_near(sink: Sink, commit: Commit, world: str) -> str:
    """The same, in another tree of volumes of that commit's run."""
    own = workdir(commit)
    return own.moved(sink, state(commit).tree, world).tree if own else changes.work(sink, world)


def few_changes(commit: Commit, parent: Commit) -> list[str] | None:
    """The paths that a step changed, unless they are many or cannot be read."""
    if state(commit).tree == state(parent).tree:
        return []
    try:
        found = list(islice(changes.changes(commit._source, work_tree(parent), work_tree(commit)), _FEW + 1))
    except Damaged:
        return None
    return [change.path for change in found] if len(found) <= _FEW else None


def workdir_after(sink: Sink, parent: Commit | None, effect: Effect, world: str) -> Workdir | None:
    if isinstance(effect, Start):
        return Workdir.of(sink, effect, world)
    assert parent
    own = workdir(parent)
    return own and own.moved(sink, state(parent).tree, world)


def asked(commit: Commit) -> Effect:
    """The effect as its task issued it, before any handler put another in its place."""
    return codec.decode_effect(commit._data["asked"], commit._source) if "asked" in commit._data else commit.effect


def write_commit(
    sink: Sink,
    parent: Commit | None,
    effect: Effect,
    outcome: Outcome,
    after: State,
    by: Origin,
    *,
    time: float,
    duration: float = 0.0,
    issued: Effect | None = None,
    keeps: Sequence[str] = (),
) -> tuple[str, dict[str, Any]]:
    """Put a commit in `sink`, and give its id and data. It `keeps` other records from `gc`."""
    links = Links(
        blobs=filter(None, [after.shell]),
        records=filter(None, [parent.id if parent else None, after.processes, *keeps]),
        trees=filter(None, [after.tree, by.before]),
    )
    record = {
        "parent": parent.id if parent else None,
        "step": parent.step + 1 if parent else 0,
        "time": round(time, 6),
        "duration": round(duration, 6),
        "effect": codec.encode(effect, sink, links),
        "outcome": codec.encode(outcome, sink, links),
        "state": {key: value for key, value in after._asdict().items() if value},
        "origin": {key: value for key, value in by._asdict().items() if value is not None},
    }
    if own := workdir_after(sink, parent, effect, after.tree):
        record["workdir"] = own._asdict()
        links.trees.append(own.tree)
    if issued is not None and issued != effect:
        record["asked"] = codec.encode(issued, sink, links)
    return sink.put(encode_record(record, links)), record
