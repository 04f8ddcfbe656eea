"""Merkle trees of directories.

A directory of up to `LEAF` entries is one node. A larger one fans out 16 ways on the hash of each
name, so that changing one file costs the same in a directory of any size. The shape depends on the
entries alone: equal directories have equal ids, however they were reached.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple

from shepherd.errors import Damaged
from shepherd.trace.objects import Sink, Source, object_id

FILE, DIR, LINK, FIFO = "f", "d", "l", "p"
# Only in volumes that lie over the host's files: a name that is hidden, and a directory that hides.
WHITEOUT, OPAQUE = "w", "o"

LEAF = 64
NO_ID = "0" * 64
EMPTY = object_id(b"L")
_HEADER = struct.Struct(">cHIIqQ32sH")
_CACHE_NODES = 4096


class Entry(NamedTuple):
    """One name in a directory. `id` is a file's content, a link's target or a directory's node."""

    kind: str
    mode: int
    id: str = NO_ID
    size: int = 0
    mtime: int = 0
    uid: int = 0
    gid: int = 0

    @property
    def is_dir(self) -> bool:
        return self.kind in (DIR, OPAQUE)


class _Fan(NamedTuple):
    total: int
    children: tuple[str, ...]


_Node = dict[bytes, Entry] | _Fan
_nodes: dict[str, _Node] = {}
Pair = tuple[bytes, Entry | None, Entry | None]


def _remember(oid: str, node: _Node) -> None:
    if len(_nodes) >= _CACHE_NODES:
        _nodes.clear()
    _nodes[oid] = node


def _decode(oid: str, data: bytes) -> _Node:
    if data[:1] == b"F" and len(data) == 9 + 16 * 32:
        return _Fan(int.from_bytes(data[1:9]), tuple(data[i : i + 32].hex() for i in range(9, len(data), 32)))
    leaf, at = {}, 1
    while data[:1] == b"L" and at + _HEADER.size <= len(data):
        kind, mode, uid, gid, mtime, size, digest, length = _HEADER.unpack_from(data, at)
        at += _HEADER.size + length
        name = data[at - length : at]
        if kind not in b"fdlpwo" or name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
            raise Damaged(f"tree {oid} holds the impossible entry {name!r}")
        leaf[name] = Entry(kind.decode(), mode, digest.hex(), size, mtime, uid, gid)
    if at != len(data) or data[:1] != b"L":
        raise Damaged(f"object {oid} is not a tree")
    return leaf


def _load(source: Source, oid: str) -> _Node:
    if oid == EMPTY:
        return {}
    node = _nodes.get(oid)
    if node is None:
        _remember(oid, node := _decode(oid, source.get(oid)))
    return node


def node_links(source: Source, oid: str) -> tuple[list[str], list[str]]:
    """The nodes and the blobs that one stored node refers to. `EMPTY` is never stored."""
    node = _decode(oid, source.get(oid))
    if isinstance(node, _Fan):
        return [child for child in node.children if child != EMPTY], []
    return (
        [e.id for e in node.values() if e.is_dir and e.id != EMPTY],
        [e.id for e in node.values() if e.kind in (FILE, LINK)],
    )


def _slot(name: bytes, depth: int) -> int:
    byte = sha256(name).digest()[depth // 2]
    return byte & 15 if depth % 2 else byte >> 4


def _build(sink: Sink, leaf: dict[bytes, Entry], depth: int) -> str:
    if not leaf:
        return EMPTY
    if len(leaf) > LEAF:
        groups: list[dict[bytes, Entry]] = [{} for _ in range(16)]
        for name, entry in leaf.items():
            groups[_slot(name, depth)][name] = entry
        return _put_fan(sink, _Fan(len(leaf), tuple(_build(sink, group, depth + 1) for group in groups)))
    pack = _HEADER.pack
    rows = [
        pack(kind.encode(), mode, uid, gid, mtime, size, bytes.fromhex(oid), len(name)) + name
        for name, (kind, mode, oid, size, mtime, uid, gid) in sorted(leaf.items())
    ]
    _remember(oid := sink.put(b"L" + b"".join(rows)), leaf)
    return oid


def _put_fan(sink: Sink, fan: _Fan) -> str:
    _remember(oid := sink.put(b"F" + fan.total.to_bytes(8) + bytes.fromhex("".join(fan.children))), fan)
    return oid


def _count(source: Source, oid: str) -> int:
    node = _load(source, oid)
    return node.total if isinstance(node, _Fan) else len(node)


def entries(source: Source, oid: str) -> dict[bytes, Entry]:
    """All that one directory holds."""
    node = _load(source, oid)
    if isinstance(node, _Fan):
        return {name: entry for child in node.children for name, entry in entries(source, child).items()}
    return dict(node)


def child(source: Source, oid: str, name: bytes) -> Entry | None:
    node, depth = _load(source, oid), 0
    while isinstance(node, _Fan):
        node, depth = _load(source, node.children[_slot(name, depth)]), depth + 1
    return node.get(name)


def update(sink: Sink, oid: str, edits: Mapping[bytes, Entry | None], depth: int = 0) -> str:
    """The directory `oid` with some names set, or removed where the value is `None`."""
    if not edits:
        return oid
    node = _load(sink, oid)
    if not isinstance(node, _Fan):
        leaf = {name: entry for name, entry in {**node, **edits}.items() if entry}
        return oid if leaf == node else _build(sink, leaf, depth)
    groups: dict[int, dict[bytes, Entry | None]] = {}
    for name, entry in edits.items():
        groups.setdefault(_slot(name, depth), {})[name] = entry
    total, children = node.total, list(node.children)
    for slot, group in groups.items():
        total -= _count(sink, children[slot])
        children[slot] = update(sink, children[slot], group, depth + 1)
        total += _count(sink, children[slot])
    if total <= LEAF:
        return _build(sink, {name: e for part in children for name, e in entries(sink, part).items()}, depth)
    return _put_fan(sink, _Fan(total, tuple(children)))


def inside(entry: Entry | None) -> str:
    """The node of a directory entry. Anything else holds nothing."""
    return entry.id if entry and entry.is_dir else EMPTY


def lookup(source: Source, oid: str, path: bytes | str) -> Entry | None:
    """The entry at a relative path. Symbolic links are not followed."""
    entry: Entry | None = Entry(DIR, 0o755, oid)
    for name in os.fsencode(path).split(b"/"):
        if name not in (b"", b"."):
            entry = child(source, inside(entry), name)
    return entry


def graft(sink: Sink, oid: str, edits: Mapping[bytes, Entry | None]) -> str:
    """Like `update`, for paths of any depth. Missing parents are made."""
    here = {path: entry for path, entry in edits.items() if b"/" not in path}
    below: dict[bytes, dict[bytes, Entry | None]] = {}
    for path, entry in edits.items():
        name, _, rest = path.partition(b"/")
        if rest:
            below.setdefault(name, {})[rest] = entry
    for name, group in below.items():
        parent = here[name] if name in here else child(sink, oid, name)
        if parent and parent.is_dir:
            here[name] = parent._replace(id=graft(sink, parent.id, group))
        elif any(group.values()):
            here[name] = Entry(DIR, 0o755, graft(sink, EMPTY, group))
    return update(sink, oid, here)


def compare(source: Source, old: str, new: str) -> Iterator[Pair]:
    """The names whose entries differ between two directories, in no order."""
    if old == new:
        return
    left, right = _load(source, old), _load(source, new)
    if isinstance(left, _Fan) and isinstance(right, _Fan):
        for a, b in zip(left.children, right.children, strict=True):
            yield from compare(source, a, b)
        return
    before = entries(source, old) if isinstance(left, _Fan) else left
    after = entries(source, new) if isinstance(right, _Fan) else right
    yield from [(name, was, entry) for name, entry in after.items() if (was := before.get(name)) != entry]
    yield from [(name, before[name], None) for name in before.keys() - after.keys()]


def differences(source: Source, old: str, new: str, prefix: bytes = b"") -> Iterator[Pair]:
    """Every path whose entry differs in any way, sorted, each directory before what it holds."""
    for name, before, after in sorted(compare(source, old, new), key=lambda pair: pair[0]):
        yield prefix + name, before, after
        if (left := inside(before)) != (right := inside(after)):
            yield from differences(source, left, right, prefix + name + b"/")
