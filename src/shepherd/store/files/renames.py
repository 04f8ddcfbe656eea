"""Finding renamed files by their content, as Git does, and a merge that follows them."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from shepherd.store.files import merge as plain
from shepherd.store.files.merge import Clash, Resolution
from shepherd.trace import lines, tree
from shepherd.trace.changes import changes
from shepherd.trace.objects import Sink, Source
from shepherd.trace.tree import Entry

_COMPARED, _LARGEST = 200, 4 << 20  # Candidates for one file, and bytes of each, that are read.


def files(source: Source, old: str, new: str) -> dict[str, Entry]:
    """The files that `new` has and `old` lacks, outside any `.git`."""
    added = (one for one in changes(source, old, new) if not one.before and ".git" not in one.path.split("/"))
    return {one.path: one.after for one in added if one.after and one.after.kind == tree.FILE}


def closest(source: Source, path: str, entry: Entry, candidates: Mapping[str, Entry]) -> str | None:
    """The candidate that has the file's content, or else shares the most with it, and at least half."""
    ranked = sorted(candidates, key=lambda other: (os.path.basename(other) != os.path.basename(path), other))
    if not entry.size:
        return None
    if equal := next((other for other in ranked if candidates[other].id == entry.id), None):
        return equal
    if entry.size > _LARGEST:
        return None
    ours, best, most = Counter(lines.split(source.get(entry.id))), None, 0.0
    for other in [other for other in ranked if entry.size <= 2 * candidates[other].size <= 4 * entry.size][:_COMPARED]:
        shared = ours & Counter(lines.split(source.get(candidates[other].id)))
        score = sum(len(line) * count for line, count in shared.items()) / max(entry.size, candidates[other].size)
        if score >= 0.5 and score > most:
            best, most = other, score
    return best


def find(source: Source, base: str, mover: str, paths: Iterable[str]) -> dict[str, str]:
    """Where each of `paths` went, of those files that `base` has and `mover` lacks."""
    gone = {path: tree.lookup(source, base, path) for path in paths if not tree.lookup(source, mover, path)}
    added, found = files(source, base, mover) if any(gone.values()) else {}, {}
    for path, entry in gone.items():
        if entry and entry.kind == tree.FILE and (target := closest(source, path, entry, added)):
            found[path] = target
            del added[target]
    return found


def _is_free(source: Source, top: str, path: str) -> bool:
    parents = (tree.lookup(source, top, path[:at]) for at, letter in enumerate(path) if letter == "/")
    return not tree.lookup(source, top, path) and all(entry.is_dir for entry in parents if entry)


def _moved(sink: Sink, top: str, moves: Mapping[str, str], like: str) -> str:
    """New directories get the modes that they have in `like`."""
    edits: dict[bytes, Entry | None] = {}
    for old, new in moves.items():
        edits |= {os.fsencode(old): None, os.fsencode(new): tree.lookup(sink, top, old)}
        while (new := os.path.dirname(new)) and not tree.lookup(sink, top, new):
            parent = tree.lookup(sink, like, new)
            edits[os.fsencode(new)] = parent and parent._replace(id=tree.EMPTY)
    return tree.graft(sink, top, edits)


def merge(
    sink: Sink,
    base: str,
    ours: str,
    theirs: str,
    since: float = 0.0,
    sides: tuple[str, str] = ("here", "there"),
    resolution: Resolution = "keep",
) -> tuple[str, list[Clash]]:
    """As `merge.merge`. A change to a file that the other side renamed goes to its new path."""
    result, clashes = plain.merge(sink, base, ours, theirs, since, sides, resolution)
    paths, sources = [clash.path for clash in clashes], dict[str, str]()
    for mover, other in ((ours, theirs), (theirs, ours)):
        edited = [path for path in paths if (entry := tree.lookup(sink, other, path)) and entry.kind == tree.FILE]
        moves = {old: new for old, new in find(sink, base, mover, edited).items() if _is_free(sink, other, new)}
        sources |= {new: old for old, new in moves.items()}
        if moves:
            base, moved = _moved(sink, base, moves, mover), _moved(sink, other, moves, mover)
            ours, theirs = (ours, moved) if mover == ours else (moved, theirs)
            break
    if not sources:
        return result, clashes
    result, clashes = merge(sink, base, ours, theirs, since, sides, resolution)  # The other side may have renames too.
    return result, [replace(clash, moved_from=sources.get(clash.path, clash.moved_from)) for clash in clashes]
