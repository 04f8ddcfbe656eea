"""Checks on a stranger's runs, before a store takes them. A right hash says nothing about what was hashed.

A fault is a `ValueError` with its cause, or whatever error the malformed part led to.
"""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache
from hashlib import sha256
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from shepherd.errors import Damaged, ShepherdError
from shepherd.store.files.scan import MAX_DEPTH
from shepherd.store.objects import Batch
from shepherd.store.runs import TRANSITIONS, RunInfo, RunRecord
from shepherd.store.store import Store
from shepherd.trace import changes, codec, tree
from shepherd.trace.commit import Commit, Origin, State, asked, data, origin, state, work_tree, workdir_after
from shepherd.trace.effects import ModelCall, Start
from shepherd.trace.grants import within
from shepherd.trace.messages import Conversation, Message, decode_message
from shepherd.trace.objects import Blob, Links, Scratch, is_id, load_record, record_links

MAX_ENTRIES = 20_000_000  # In one commit. A few nodes can name each other into a tree of any size.
_MAX_RECORD = 64 << 20
_RESERVED = ("/proc", "/sys", "/dev", "/etc", "/run/shepherd", "/.shepherd")
# All that is kept of a run's entry. The rest speaks of the store that it left.
_INFO: dict[str, Any] = {
    "created": float,
    "task": dict[str, Any],
    "model": str,
    "models": Sequence[str],
    "handlers": Sequence[str],
    "enforced": dict[str, Any],
    "tags": dict[str, Any],
    "result": Any,
    "error": Sequence[str],
}
_SPEC: dict[str, Any] = {"name": str, "import": str, "file": str | None, "body": bool, "arguments": dict[str, Any]}
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class _Weight(NamedTuple):
    names: int = 0  # In this directory alone.
    entries: int = 0
    size: int = 0
    depth: int = 0
    hides: bool = False


def _require(sound: object, otherwise: str) -> None:
    if not sound:
        raise ValueError(otherwise)


def _fits(value: Any, hint: Any) -> bool:
    """Whether a decoded value is of the type that it is annotated with."""
    outer, inner = get_origin(hint), get_args(hint)
    if hint is Any or isinstance(value, Conversation):  # Messages are checked once each, as records.
        return True
    if outer in (Union, UnionType):
        return any(_fits(value, one) for one in inner)
    if outer is Literal:
        return value in inner
    if outer is tuple and inner[-1] is not ...:
        return isinstance(value, tuple) and len(value) == len(inner) and all(map(_fits, value, inner))
    if outer in (Sequence, tuple, list):
        return isinstance(value, list | tuple) and all(_fits(item, inner[0]) for item in value)
    if is_dataclass(hint):
        return type(value) is hint and all(_fits(vars(value)[f.name], _hints(hint)[f.name]) for f in fields(hint))
    if hint is float:
        return isinstance(value, int | float) and abs(value) < 1e11
    return isinstance(value, Blob if hint.__name__ == "_Text" else outer or hint)


class Vetting:
    def __init__(self, store: Store, batch: Batch, limit: int) -> None:
        self._store, self._batch, self._limit = store, batch, limit
        self._seen: set[str] = set()
        self._messages: set[str] = set()
        self._weights: dict[tuple[str, str], _Weight] = {}

    def run(self, given: dict[str, Any]) -> tuple[RunRecord, list[str]]:
        """A run's row as it may be stored, and what continuing from the run would take the user's trust for."""
        row = RunRecord(**given)
        _require(all(isinstance(text, str) for text in row[:4]) and row.id.isalnum(), "a run's entry is malformed")
        status = "interrupted" if row.status == "running" else row.status
        _require(status in TRANSITIONS, "a run has no known status")
        info = {key: given["info"][key] for key in _INFO if given["info"].get(key) is not None}
        _require(all(_fits(value, _INFO[key]) for key, value in info.items()), "a run's entry is malformed")
        _require(len(info.get("error", "...")) == 3, "a run's error is malformed")
        self._reach(row.head)
        processes = False
        for commit in self._line(row.head):
            processes |= bool(state(commit).processes)
        start = commit.effect
        assert isinstance(start, Start)
        for spec in (start.task, info.get("task")):
            _require(spec is None or all(_fits(spec[key], hint) for key, hint in _SPEC.items()), "a task is malformed")
        programs = [spec["agent"] for spec in (start.task, info.get("task")) if spec and spec.get("agent")]
        _require(all(one["argv"] and _fits(one["argv"] + one["home"], list[str]) for one in programs), "a task is malformed")
        _require(all(_fits([*one["env"], *one["env"].values()], list[str]) for one in programs), "a task is malformed")
        asks = [f"network access to {ascii(', '.join(start.policy.hosts))[1:-1]}"] if start.policy.hosts else []
        # A wrapped agent's installation on this machine is shown to the run, and its model calls use the user's key.
        asks += [f"running the agent {program!a}" for program in start.agent[:1]]
        asks += [f"running the agent {one['argv'][0]!a}" for one in programs]
        asks += [f"copying {path!a} from your home" for one in programs for path in one["home"]]
        asks += ["starting the processes that it recorded"] * processes
        return row._replace(status=status, info=RunInfo.from_json(info | {"start": commit.id})), asks

    def _line(self, head: str) -> Iterator[Commit]:
        commit: Commit | None = Commit(self._batch, head)
        while commit:
            if not self._store.commits_like(commit.id):
                try:
                    self._commit(commit)
                except Damaged:
                    raise
                except ShepherdError as error:
                    raise ValueError(error.cause) from error
            yield commit
            commit = commit.parent

    def _commit(self, commit: Commit) -> None:
        record, parent, by, after = data(commit), commit.parent, origin(commit), state(commit)
        name = f"commit {commit.id[:8]}"
        _require(type(record["step"]) is int and commit.step == (parent.step + 1 if parent else 0), f"{name} is out of step")
        _require(parent or record["parent"] is None, f"{name} is malformed")
        _require(isinstance(commit.effect, Start) == (parent is None), f"{name} starts a run in the wrong place")
        _require(_fits([record["time"], record["duration"]], Sequence[float]), f"{name} has no real time")
        for value, shape in ((by, Origin), (after, State)):
            _require(all(map(_fits, value, _hints(shape).values())), f"{name} is malformed")
        records = [record["parent"], after.processes]
        needs = Links(filter(None, [after.shell]), filter(None, records), filter(None, [after.tree, by.before]))
        for part in (commit.effect, asked(commit), commit.outcome):
            _require(_fits(part, type(part)), f"{name} holds a value of the wrong type")
            if isinstance(part, ModelCall):
                self._conversation(Conversation.of(part.messages).id)
                part = replace(part, system="")  # Format 1 has even a long one in place, so it is not encoded anew.
            for blob in vars(part).values():
                if isinstance(blob, Blob) and blob.id:
                    _require(self._size(blob.id) == blob.size, f"{name} gives a wrong size")
            codec.encode(part, Scratch(self._batch), needs)  # Only to learn what it refers to.
        prompts = (record[key].get("system") for key in ("effect", "asked") if key in record)
        needs.records += [prompt["record"] for prompt in prompts if isinstance(prompt, dict)]
        # What a record uses but does not list, `gc` would free from under it.
        listed = vars(record_links(self._batch, commit.id))
        _require(all(set(ids) <= set(listed[kind]) for kind, ids in vars(needs).items()), f"{name} hides an object")
        for top in filter(None, (after.tree, by.before)):
            self._volumes(top)
        _require(after.tree, f"{name} has no files")
        if "workdir" in record or (parent and "workdir" in data(parent)):  # Or `diff` would show what the run does not hold.
            own = workdir_after(Scratch(self._batch), parent, commit.effect, after.tree)
            is_true = own and record.get("workdir") == own._asdict() and own.tree in listed["trees"]
            _require(is_true and not self._weigh(work_tree(commit)).hides, f"{name} misstates its files")
        if isinstance(start := commit.effect, Start):
            for path in (start.root, *start.outside):  # These become mount points.
                plain = path == posixpath.normpath(path) and path.startswith("/") and path[1:2] != "/" and "\0" not in path
                _require(plain and not any(within(path, top) or within(top, path) for top in _RESERVED), f"it names {path}")

    def _conversation(self, oid: str | None) -> None:
        while oid is not None and oid not in self._messages:
            self._messages.add(oid)
            link = load_record(self._batch, oid)
            message, listed = decode_message(link["message"], self._batch), record_links(self._batch, oid)
            _require(_fits(message, Message), "a message is malformed")
            shown = link["before"] in (None, *listed.records) and all(one.id in listed.blobs for one in message.images)
            _require(shown, "a message hides an object")
            oid = link["before"]

    def _volumes(self, top: str) -> None:
        """Volumes are mounted by name, so a link in the place of one would lead onto the host."""
        volumes = tree.entries(self._batch, top)
        repositories = tree.entries(self._batch, tree.inside(volumes.get(changes.GIT)))
        _require(all(entry.is_dir for entry in (*volumes.values(), *repositories.values())), "a volume is no directory")
        _require(not self._weigh(tree.inside(volumes.get(changes.WORK))).hides, "its files hold an impossible entry")

    def _size(self, oid: str) -> int:
        _require(is_id(oid), "an id is malformed")
        self._batch.require(oid)
        return (self._batch.row(oid) or [0])[0]

    def _reach(self, head: str) -> None:
        """All that a record lists, and all that those list, must be there."""
        todo = [head]
        while todo:
            if (oid := todo.pop()) in self._seen:
                continue
            self._seen.add(oid)
            _require(self._size(oid) <= _MAX_RECORD, "a record is too large")
            links = record_links(self._batch, oid)
            todo += links.records
            for blob in links.blobs:
                self._size(blob)
            for top in links.trees:
                weight = self._weigh(top)
                _require(weight.entries <= MAX_ENTRIES, f"a step holds over {MAX_ENTRIES:,} files")
                # The volume above them and a file below them are levels too.
                _require(weight.depth <= MAX_DEPTH + 2, f"its directories nest over {MAX_DEPTH} deep")
                if weight.size > 4 * self._limit:
                    cause = f"A step of the bundle holds {weight.size:,} bytes of files."
                    raise ShepherdError(cause, "If you expect that, raise --max-size.")

    def _weigh(self, oid: str, slots: str = "") -> _Weight:
        """`slots` is the way to this node within a large directory: how its names' hashes must begin."""
        if oid == tree.EMPTY:
            return _Weight()
        if known := self._weights.get((oid, slots)):
            return known
        _require(self._size(oid) <= 1 << 20, f"object {oid} is not a tree")
        tree.node_links(self._batch, oid)
        node = self._batch.get(oid)
        if node[:1] == b"F":
            parts = [self._weigh(node[9 + 32 * n : 41 + 32 * n].hex(), f"{slots}{n:x}") for n in range(16)]
            _require(tree.LEAF < sum(p.names for p in parts) == int.from_bytes(node[1:9]), f"tree {oid} is miscounted")
        else:
            parts = [self._entry(name, entry, slots) for name, entry in tree.entries(self._batch, oid).items()]
        names, entries, sizes, depths, hides = zip(*parts, strict=True)
        weight = self._weights[oid, slots] = _Weight(sum(names), sum(entries), sum(sizes), max(depths), any(hides))
        return weight

    def _entry(self, name: bytes, entry: tree.Entry, slots: str) -> _Weight:
        sound = len(name) < 256 and entry.mode <= 0o7777 and sha256(name).hexdigest().startswith(slots)
        if entry.kind == tree.FILE:
            sound &= self._size(entry.id) == entry.size
        elif entry.kind == tree.LINK:
            sound &= 0 < self._size(entry.id) < 4096 and b"\0" not in self._batch.get(entry.id)
        _require(sound, f"it holds the impossible entry {name!r}")
        below = self._weigh(tree.inside(entry))
        size = entry.size if entry.kind == tree.FILE else below.size
        return _Weight(
            1, below.entries + 1, size, below.depth + 1, below.hides or entry.kind in (tree.WHITEOUT, tree.OPAQUE)
        )
