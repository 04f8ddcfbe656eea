"""Tar layers, one over another, into a tree of the store. No name in them ever reaches a filesystem here."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from importlib import import_module
from typing import IO, Any

from shepherd.errors import ShepherdError
from shepherd.store.files.scan import MAX_DEPTH
from shepherd.store.objects import Batch
from shepherd.trace import tree
from shepherd.trace.tree import DIR, EMPTY, FIFO, FILE, LINK, Entry

Names = tuple[bytes, ...]
_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
MAX_FILE = 1 << 38  # A sparse member can claim any size.


class Malformed(ValueError):
    """What is wrong with an image, as a phrase."""


def resolve(names: Sequence[bytes], link: Callable[[Names], bytes | None]) -> Names:
    """Where a path leads for a process whose root this is. `link` gives a link's target, and `None` for all else."""
    done: Names = ()
    todo, hops = list(reversed(names)), 0
    while todo:
        name = todo.pop()
        done = done[:-1] if name == b".." else done if name in (b"", b".") else (*done, name)
        if len(done) >= MAX_DEPTH or len(name) > 255:
            raise Malformed(f"the path {_shown(names)} is too long")
        if done and (target := link(done)) is not None:
            if (hops := hops + 1) > 40:
                raise Malformed(f"the links on the way to {_shown(names)} loop")
            done = () if target.startswith(b"/") else done[:-1]
            todo += reversed(target.split(b"/"))
    return done


def _shown(names: Sequence[bytes]) -> str:
    return repr(os.fsdecode(b"/".join(names))[:100])


def _names(path: str) -> Names:
    names = tuple(name for name in os.fsencode(path).split(b"/") if name not in (b"", b"."))
    if b".." in names or "\0" in path or any(len(name) > 255 for name in names):
        raise Malformed(f"{_shown(names)} is not a path inside it")
    return names


def decompressed(file: IO[bytes]) -> Any:
    """By its first bytes, which are right more often than a name or a media type."""
    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        try:
            return import_module("zstandard").ZstdDecompressor().stream_reader(file, read_across_frames=True)
        except ImportError:
            raise ShepherdError("The image is compressed with zstd.", "To read it: pip install zstandard") from None
    readers: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
    return next((reader(file) for start, reader in readers.items() if magic.startswith(start)), file)


class _Hashed:
    def __init__(self, file: Any) -> None:
        self._file, self.digest = file, sha256()

    def read(self, count: int) -> bytes:
        self.digest.update(data := bytes(self._file.read(count)))
        return data


@dataclass
class _Node:
    entry: Entry = Entry(DIR, 0o755)
    inside: dict[bytes, _Node] = field(default_factory=dict)


class Root:
    """A root directory that grows by layers."""

    def __init__(self, batch: Batch, progress: Callable[[str, int], None] | None = None) -> None:
        self._batch, self._progress, self._top, self._count = batch, progress, _Node(), 0

    def add(self, file: IO[bytes]) -> str:
        """Put a layer on top. Gives the digest of its uncompressed bytes."""
        stream: Any = _Hashed(decompressed(file))
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            members = [(_names(member.name), self._read(archive, member)) for member in archive]
            end = archive.offset
            assert archive.fileobj
            # `tarfile` takes a damaged header for the end.
            if any(piece.strip(b"\0") for piece in iter(lambda: archive.fileobj.read(1 << 16), b"")):
                raise Malformed(f"a tar header at byte {end:,} is damaged")
        for names, _ in members:  # First, as they hide only what is in earlier layers.
            if names and names[-1].startswith(_WHITEOUT) and (parent := self._find(names[:-1])):
                parent.inside.clear() if names[-1] == _OPAQUE else parent.inside.pop(names[-1][len(_WHITEOUT) :], None)
        for names, entry in members:
            if entry and names and not any(name.startswith(_WHITEOUT) for name in names):
                self._place(names, entry)
        return f"sha256:{stream.digest.hexdigest()}"

    def _read(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Entry | Names | None:
        """A hard link gives the path that it shares. A device gives nothing: a run has its own /dev."""
        self._count += 1
        if self._progress and self._count % 100 == 0:
            self._progress("Reading the image", self._count)
        if not (0 <= member.uid < 2**32 - 1 and 0 <= member.gid < 2**32 - 1 and 0 <= member.size < MAX_FILE):
            raise Malformed(f"{member.name[:100]!r} has an impossible owner or size")
        time = int(member.mtime) * 10**9 if abs(member.mtime) < 2**33 else 0
        entry = Entry(DIR, member.mode & 0o7777, mtime=time, uid=member.uid, gid=member.gid)
        if member.islnk():
            return _names(member.linkname)
        if member.issym():
            if not 0 < len(target := os.fsencode(member.linkname)) < 4096 or b"\0" in target:
                raise Malformed(f"the link {member.name[:100]!r} has an impossible target")
            return entry._replace(kind=LINK, mode=0o777, id=self._batch.put(target), size=len(target))
        if member.isreg() and (content := archive.extractfile(member)):
            oid, size = self._batch.put_stream(lambda count: content.read(min(count, member.size + 1)))
            return entry._replace(kind=FILE, id=oid, size=size)
        return entry if member.isdir() else entry._replace(kind=FIFO) if member.isfifo() else None

    def _find(self, names: Names) -> _Node | None:
        node: _Node | None = self._top
        for name in names:
            node = node.inside.get(name) if node else None
        return node

    def _link(self, names: Names) -> bytes | None:
        node = self._find(names)
        return self._batch.get(node.entry.id) if node and node.entry.kind == LINK else None

    def _place(self, names: Names, entry: Entry | Names) -> None:
        if not isinstance(entry, Entry):
            shared = self._find((*resolve(entry[:-1], self._link), *entry[-1:]))
            if shared is None or shared.entry.is_dir:
                raise Malformed(f"{_shown(names)} is a hard link to {_shown(entry)}, which is no file in it")
            entry = shared.entry
        parent = self._top
        for name in resolve(names[:-1], self._link):
            if not (parent := parent.inside.setdefault(name, _Node())).entry.is_dir:
                raise Malformed(f"{_shown(names)} lies under a file")
        old = parent.inside.get(names[-1])
        parent.inside[names[-1]] = _Node(entry, old.inside if old and entry.is_dir else {})

    def tree(self) -> str:
        def store(node: _Node) -> Entry:
            if not node.entry.is_dir:
                return node.entry
            inside = {name: store(child) for name, child in node.inside.items()}
            return node.entry._replace(id=tree.update(self._batch, EMPTY, inside))

        return store(self._top).id
