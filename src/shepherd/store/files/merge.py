"""The three-way merge of trees."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shepherd.errors import Conflict
from shepherd.trace import changes, lines, tree
from shepherd.trace.objects import Sink, Source
from shepherd.trace.patch import quoted
from shepherd.trace.tree import EMPTY, Entry

_KINDS = {tree.FILE: "a file", tree.DIR: "a directory", tree.LINK: "a symbolic link", tree.FIFO: "a FIFO"}
_SHOWN, _SHOWN_IN_FULL, _SHOWN_LINES = 20, 3, 6
# What a conflict becomes: our file as it was; our lines among those that did merge; or both versions.
Resolution = Literal["keep", "ours", "markers"]


@dataclass(frozen=True)
class Clash:
    """A path that cannot be merged. `lines` holds the first and last line of each conflict, on the side merged into.

    `ours` is that side's file and `theirs` the other's, or `None` where there is no file or it is too large.
    `hunks` has both versions of each of `lines`. `moved_from` is the path that one side renamed.
    """

    path: str
    reason: str
    lines: tuple[tuple[int, int], ...] = ()
    ours: bytes | None = field(default=None, repr=False, compare=False)
    theirs: bytes | None = field(default=None, repr=False, compare=False)
    hunks: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)
    moved_from: str | None = field(default=None, repr=False, compare=False)

    def swapped(self) -> "Clash":
        """As the other side sees it, where its lines are not known."""
        return replace(self, lines=(), ours=self.theirs, theirs=self.ours, hunks=tuple((b, a) for a, b in self.hunks))

    def __str__(self) -> str:
        spans = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in self.lines)
        where = "" if not spans else f", line {spans}" if spans.isdigit() else f", lines {spans}"
        return f"{quoted(self.path)}{where}: {self.reason}"


def _versions(clash: Clash) -> list[str]:
    """The first conflict of a file: our lines after `<`, and theirs after `>`."""
    shown = []
    for mark, text in zip("<>", clash.hunks[0], strict=True) if clash.hunks else ():
        found = text.splitlines() or ["(no lines)"]
        shown += [f"    {mark} {line[:200]}" for line in found[:_SHOWN_LINES]]
        shown += [f"    {mark} ..."] * (len(found) > _SHOWN_LINES)
    return shown


def describe(clashes: Sequence[Clash]) -> str:
    listed = []
    for number, clash in enumerate(clashes[:_SHOWN]):
        listed += [f"  {clash}", *(_versions(clash) if number < _SHOWN_IN_FULL else ())]
    return "\n".join(listed + [f"  and {len(clashes) - _SHOWN} more"] * (len(clashes) > _SHOWN))


def refusal(what: str, clashes: Sequence[Clash], hint: str) -> Conflict:
    return Conflict(f"{what}, so nothing was changed:\n{describe(clashes)}", hint, clashes)


def merge(
    sink: Sink,
    base: str,
    ours: str,
    theirs: str,
    since: float = 0.0,
    sides: tuple[str, str] = ("here", "there"),
    resolution: Resolution = "keep",
) -> tuple[str, list[Clash]]:
    """`ours` with the changes from `base` to `theirs`, and the conflicts.

    A rewritten file gets the present time, or a build would take it for older than its products.
    It keeps a time from before `since`, which can only have been set on purpose. `sides` name the two in conflicts.
    Where markers cannot show a conflict, their version goes beside ours, as `NAME~theirs`.
    """
    merger = _Merger(sink, int(since * 1e9), sides, resolution)
    return merger.directory(b"", base, ours, theirs), sorted(merger.clashes, key=lambda clash: clash.path)


def same(sink: Source, a: Entry | None, b: Entry | None) -> bool:
    """Whether two entries are equal but for times and owners."""
    if a is None or b is None:
        return a is b
    return a[:2] == b[:2] and (a.id == b.id or (a.is_dir and changes.same_content(sink, a.id, b.id)))


class _Merger:
    def __init__(self, sink: Sink, since: int, sides: tuple[str, str], resolution: Resolution) -> None:
        self.here, self.there = sides
        self.sink, self.since, self.now, self.resolution = sink, since, time.time_ns(), resolution
        self.clashes: list[Clash] = []
        self._unmarked: set[bytes] = set()

    def directory(self, prefix: bytes, base: str, ours: str, theirs: str) -> str:
        edits: dict[bytes, Entry | None] = {}
        for name, before, after in tree.compare(self.sink, base, theirs):
            edits[name] = kept = self._entry(prefix + name, before, tree.child(self.sink, ours, name), after)
            if self.resolution == "markers" and after and prefix + name in self._unmarked:
                while kept and (name in edits or any(tree.child(self.sink, side, name) for side in (ours, theirs))):
                    name += b"~theirs"
                edits[name] = after
        return tree.update(self.sink, ours, edits)

    def _clash(self, path: bytes, reason: str, ours: Entry | None, theirs: Entry | None, **more: Any) -> None:
        mine, other = (
            self.sink.get(one.id) if one and one.kind == tree.FILE and one.size <= lines.MAX_TEXT else None
            for one in (ours, theirs)
        )
        self.clashes.append(Clash(os.fsdecode(path), reason, ours=mine, theirs=other, **more))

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
            reason = ("deleted {}, and changed {}" if theirs else "changed {}, and deleted {}").format(self.here, self.there)
        elif ours.kind == theirs.kind:
            reason = "changed differently on both sides"
        else:
            reason = f"{_KINDS.get(ours.kind, 'a special file')} {self.here}, and {_KINDS[theirs.kind]} {self.there}"
        self._clash(path, reason, ours, theirs)
        self._unmarked.add(path)
        return ours

    def _mode(self, path: bytes, base: Entry | None, ours: Entry, theirs: Entry) -> int:
        if base and base.kind == ours.kind:
            return base.mode ^ ((base.mode ^ ours.mode) | (base.mode ^ theirs.mode))  # Each bit that either side flipped.
        if (ours.mode ^ theirs.mode) & 0o100:
            self._clash(path, "added on both sides, and executable on only one", ours, theirs)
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
            self._clash(
                path, f"changed on both sides, and {'binary' if small else 'too large to merge by lines'}", ours, theirs
            )
            self._unmarked.add(path)
            return ours
        hunks: list[tuple[str, str]] = []

        def resolve(mine: lines.Lines, other: lines.Lines) -> lines.Lines:
            hunks.append((b"".join(mine).decode(errors="replace"), b"".join(other).decode(errors="replace")))
            return self._marked(mine, other, b"\r\n" in texts[1]) if self.resolution == "markers" else mine

        merged, spans = lines.merge(lines.split(texts[0]), lines.split(texts[1]), lines.split(texts[2]), resolve)
        if spans:
            reason = f"{'changed' if base else 'added'} differently on both sides"
            self._clash(path, reason, ours, theirs, lines=tuple(spans), hunks=tuple(hunks))
            if self.resolution == "keep":
                return ours
        data = b"".join(merged)
        return ours._replace(id=self.sink.put(data), size=len(data), mtime=self.now)

    def _marked(self, mine: lines.Lines, other: lines.Lines, crlf: bool) -> lines.Lines:
        parts = [b"<<<<<<< " + self.here.encode(), *mine, b"=======", *other, b">>>>>>> " + self.there.encode()]
        return [line if line.endswith(b"\n") else line + (b"\r\n" if crlf else b"\n") for line in parts]
