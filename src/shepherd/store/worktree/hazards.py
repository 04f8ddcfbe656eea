"""Changes that are sound in a run, and would do harm if they were copied to the user's directory as they are."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from shepherd.store.files.merge import Clash
from shepherd.store.worktree.git_state import GitState, Recorded
from shepherd.trace import tree
from shepherd.trace.changes import changes
from shepherd.trace.commit import Commit
from shepherd.trace.objects import Sink
from shepherd.trace.tree import Entry

_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid sha256:([0-9a-f]{64})\s+size (\d+)\s*")
# Lines of a submodule's settings that name no program to run, and no place outside it.
_PLAIN_SETTING = re.compile(
    rb"\s*(?:\[[^]]*\]|(?:repositoryformatversion|objectformat|filemode|bare|url|fetch|remote|merge|active) *=.*)\s*"
)


def moves(steps: Sequence[Commit], deleted: Iterable[str]) -> set[str]:
    """Where the files went that a run no longer has at the paths `deleted`.

    One has moved if the step that removed it added one of the same content, or else a single one of the same name.
    """
    followed = set(deleted)
    for step in steps[1:] if followed else ():
        if gone := [one for one in step.changes if one.path in followed and not one.after]:
            by_content, by_name = defaultdict(list), defaultdict(list)
            for one in step.changes:
                if one.after and not one.after.is_dir and ".git" not in one.path.split("/"):
                    by_content[one.after.id, one.after.size].append(one.path)
                    by_name[os.path.basename(one.path)].append(one.path)
            for one in gone:
                same = by_content[one.before.id, one.before.size] if one.before and one.before.size else []
                named = by_name[os.path.basename(one.path)]
                followed.update(
                    [path for path in named if path in same][:1] or same[:1] or (named if len(named) == 1 else [])
                )
    return followed


def with_moved_files(sink: Sink, steps: Sequence[Commit], start: str, selected: str, whole: str) -> str:
    """`selected`, with the files that the run moved to an ignored place, since they leave the place that they had."""
    deleted = {change.path for change in changes(sink, start, selected) if not change.after}
    places = {os.fsencode(path): tree.lookup(sink, whole, path) for path in moves(steps, deleted) - deleted}
    return tree.graft(sink, selected, {path: entry for path, entry in places.items() if entry and not entry.is_dir})


def without_pointers(sink: Sink, start: str, files: str) -> tuple[str, list[Clash]]:
    """`files`, with the content in place of each Git LFS pointer that stands where a real file was, or was moved to."""

    def pointer(entry: Entry | None) -> re.Match[bytes] | None:
        return (
            _POINTER.fullmatch(sink.get(entry.id)) if entry and entry.kind == tree.FILE and 120 < entry.size < 200 else None
        )

    edits: dict[bytes, Entry | None] = {}
    clashes = []
    for change in changes(sink, start, files):
        if change.after and (found := pointer(change.after)) and not pointer(change.before):
            if sink.has(oid := found[1].decode()):  # LFS names content by its SHA-256, as the store does.
                edits[os.fsencode(change.path)] = change.after._replace(id=oid, size=int(found[2]))
            elif change.before:
                clashes.append(
                    Clash(change.path, "only a Git LFS pointer in the run, where `git lfs pull` fetches the file")
                )
    return tree.graft(sink, files, edits), clashes


def with_own_repositories(sink: Sink, first: Recorded, last: Recorded, start: str, files: str) -> str:
    """`files`, with no new `.git` file that points into a Git directory of the user's, as that is never applied.

    A submodule gets its repository inside it instead. A linked worktree becomes a plain directory.
    """
    edits: dict[bytes, Entry | None] = {}
    for path, before, after in tree.differences(sink, start, files):
        if os.path.basename(path) == b".git" and after and after.kind == tree.FILE and not before:
            state = GitState(last, f"{first.start.root}/{os.fsdecode(os.path.dirname(path))}".rstrip("/"))
            owner = re.sub(r"/(?:modules|worktrees)/.*", "", state.git[len(os.path.commonpath([state.git, state.top])) :])
            if state.exists and first.entry(os.path.commonpath([state.git, state.top]) + owner):
                edits[path] = _embedded(sink, last, state) if state.git == state.common else None
    return tree.graft(sink, files, edits)


def _embedded(sink: Sink, files: Recorded, state: GitState) -> Entry:
    directory = files.entry(state.git)
    assert directory
    config = b"".join(filter(_PLAIN_SETTING.fullmatch, files.read(f"{state.git}/config").splitlines(keepends=True)))
    edits = {b"config": Entry(tree.FILE, 0o644, sink.put(config), len(config), directory.mtime), b"hooks": None}
    return directory._replace(id=tree.update(sink, directory.id, edits))


def open_databases(sink: Sink, root: Path, before: str, after: str) -> list[Clash]:
    """SQLite files that would be replaced while a journal of theirs is there, which would then corrupt them."""
    clashes = []
    for change in changes(sink, before, after):
        if change.before and any(os.path.lexists(f"{root}/{change.path}{end}") for end in ("-wal", "-journal")):
            with suppress(OSError), open(root / change.path, "rb") as file:
                if file.read(16) == b"SQLite format 3\0":
                    clashes.append(Clash(change.path, "a database that is open here; close the program that uses it"))
    return clashes


def half_databases(sink: Sink, start: str, selected: str, whole: str) -> list[Clash]:
    """SQLite files that would come without the log that has their latest rows."""
    clashes = []
    for change in changes(sink, start, selected):
        log = tree.lookup(sink, whole, f"{change.path}-wal")
        if change.after and log and log.size and log != tree.lookup(sink, selected, f"{change.path}-wal"):
            clashes.append(Clash(change.path, "a database that is open in the run, whose log is ignored; close it there"))
    return clashes
