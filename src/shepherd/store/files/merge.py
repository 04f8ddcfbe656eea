"""The three-way merge of trees."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from shepherd.errors import Conflict
from shepherd.trace import changes, lines, tree
from shepherd.trace.objects import Sink
from shepherd.trace.patch import quoted
from shepherd.trace.tree import EMPTY, Entry

_KINDS = {tree.FILE: "a file", tree.DIR: "a directory", tree.LINK: "a symbolic link", tree.FIFO: "a FIFO"}
_SHOWN = 20


@dataclass(frozen=True)
class Clash:
    """A path that cannot be merged. `lines` holds the first and last line of each conflict, on the side merged into."""

    path: str
    reason: str
    lines: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        spans = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in self.lines)
        where = "" if not spans else f", line {spans}" if spans.isdigit() else f", lines {spans}"
        return f"{quoted(self.path)}{where}: {self.reason}"


def refusal(what: str, clashes: Sequence[Clash], hint: str) -> Conflict:
    listed = [f"  {clash}" for clash in clashes[:_SHOWN]] + [f"  and {len(clashes) - _SHOWN} more"] * (len(clashes) > _SHOWN)
    return Conflict("\n".join([f"{what}, so nothing was changed:", *listed]), hint, clashes)


def merge(
    sink: Sink, base: str, ours: str, theirs: str, since: float = 0.0, sides: tuple[str, str] = ("here", "there")
) -> tuple[str, list[Clash]]:
    """`ours` with the changes from `base` to `theirs`. Where they conflict, it keeps its own.

    A rewritten file gets the present time, or a build would take it for older than its products.
    It keeps a time from before `since`, which can only have been set on purpose. `sides` name the two in conflicts.
    """
    merger = _Merger(sink, int(since * 1e9), sides)
    return merger.directory(b"", base, ours, theirs), sorted(merger.clashes, key=lambda clash: clash.path)


def same(sink: Sink, a: Entry | None, b: Entry | None) -> bool:
    """Whether two entries are equal but for times and owners."""
    if a is None or b is None:
        return a is b
    return a[:2] == b[:2] and (a.id == b.id or (a.is_dir and changes.same_content(sink, a.id, b.id)))


class _Merger:
    def __init__(self, sink: Sink, since: int, sides: tuple[str, str]) -> None:
        self.here, self.there = sides
        self.sink, self.since, self.now = sink, since, time.time_ns()
        self.clashes: list[Clash] = []

    def directory(self, prefix: bytes, base: str, ours: str, theirs: str) -> str:
        edits = {
            name: self._entry(prefix + name, before, tree.child(self.sink, ours, name), after)
            for name, before, after in tree.compare(self.sink, base, theirs)
        }
        return tree.update(self.sink, ours, edits)

    def _clash(self, path: bytes, reason: str, spans: Sequence[tuple[int, int]] = ()) -> None:
        self.clashes.append(Clash(os.fsdecode(path), reason, tuple(spans)))

    def _entry(self, path: bytes, base: Entry | None, ours: Entry | None, theirs: Entry | None) -> Entry | None:
        if ours is None and base is None:
            return theirs
        if (either := ours or theirs) and all(entry.is_dir for entry in (ours, theirs) if entry):
            if (ours and theirs) or (base and base.is_dir):
                inner = self.directory(path + b"/", *map(tree.inside, (base, ours, theirs)))
                if ours and theirs:
                    return ours._replace(id=inner, mode=self._mode(path, base, ours, theirs))
                return None if inner == EMPTY else either._replace(id=inner)  # One side removed it.
        if same(self.sink, base, theirs) or same(self.sink, ours, theirs):
            return ours
        if ours and theirs and ours.kind == theirs.kind == tree.FILE:
            return self._file(path, base if base and base.kind == tree.FILE else None, ours, theirs)
        if same(self.sink, base, ours):
            return theirs
        if ours is None or theirs is None:
            self._clash(
                path,
                ("deleted {}, and changed {}" if theirs else "changed {}, and deleted {}").format(self.here, self.there),
            )
        elif ours.kind == theirs.kind:
            self._clash(path, "changed differently on both sides")
        else:
            self._clash(
                path, f"{_KINDS.get(ours.kind, 'a special file')} {self.here}, and {_KINDS[theirs.kind]} {self.there}"
            )
        return ours

    def _mode(self, path: bytes, base: Entry | None, ours: Entry, theirs: Entry) -> int:
        if base and base.kind == ours.kind:
            return base.mode ^ ((base.mode ^ ours.mode) | (base.mode ^ theirs.mode))  # Each bit that either side flipped.
        if (ours.mode ^ theirs.mode) & 0o100:
            self._clash(path, "added on both sides, and executable on only one")
        return ours.mode

    def _file(self, path: bytes, base: Entry | None, ours: Entry, theirs: Entry) -> Entry:
        ours = ours._replace(mode=self._mode(path, base, ours, theirs))
        if theirs.id == ours.id or (base and theirs.id == base.id):
            return ours
        if base and ours.id == base.id:
            return ours._replace(
                id=theirs.id, size=theirs.size, mtime=theirs.mtime if theirs.mtime < self.since else self.now
            )
        sides = (base, ours, theirs)
        small = all(entry.size <= lines.MAX_TEXT for entry in sides if entry)
        texts = [self.sink.get(entry.id) if entry else b"" for entry in sides] if small else []
        if not (texts and all(map(lines.is_text, texts))):
            self._clash(path, f"changed on both sides, and {'binary' if small else 'too large to merge by lines'}")
            return ours
        merged, spans = lines.merge(*map(lines.split, texts))
        if spans:
            self._clash(path, f"{'changed' if base else 'added'} differently on both sides", spans)
            return ours
        data = b"".join(merged)
        return ours._replace(id=self.sink.put(data), size=len(data), mtime=self.now)
