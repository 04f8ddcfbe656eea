"""Which step wrote each line of a file."""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shepherd.errors import ShepherdError
from shepherd.history import prompts
from shepherd.history.prompts import Prompt
from shepherd.history.trace import Trace
from shepherd.store.files import renames
from shepherd.store.store import Store
from shepherd.store.worktree.syncs import is_sync
from shepherd.trace import changes, lines, tree
from shepherd.trace.commit import Commit, work_tree
from shepherd.trace.grants import relative
from shepherd.trace.objects import Source


class Line(NamedTuple):
    """`commit` is step 0 or a sync for a line of the user's, which has no `prompt`."""

    number: int
    text: str
    commit: Commit
    prompt: Prompt | None

    @property
    def step(self) -> int:
        return self.commit.step


def _versions(source: Source, steps: Sequence[Commit], path: str) -> Iterator[tuple[Commit, str]]:
    """Each content that the file has had, newest first, with the step that wrote it. Renames are followed."""
    newer = work_tree(steps[-1])
    entry = tree.lookup(source, newer, path)
    assert entry
    for step in reversed(range(1, len(steps))):
        if (older := work_tree(steps[step - 1])) != newer:
            before = tree.lookup(source, older, path)
            if not before and (moved := renames.closest(source, path, entry, renames.files(source, newer, older))):
                path, before = moved, tree.lookup(source, older, moved)
            if not before or before.kind != tree.FILE:
                yield steps[step], entry.id
                return
            if before.id != entry.id:
                yield steps[step], entry.id
            entry, newer = before, older
    yield steps[0], entry.id


def _equal_ends(old: bytes, new: bytes) -> tuple[int, int]:
    """How many bytes of whole lines two texts share at their start, and at their end."""
    size, view = min(len(old), len(new)), memoryview(old)
    if not new.startswith(view[:size]):
        size = bisect_left(range(1, size + 1), True, key=lambda count: not new.startswith(view[:count]))
    head = old.rfind(b"\n", 0, size) + 1
    room = range(1, min(len(old), len(new)) - head + 1)
    tail = bisect_left(room, True, key=lambda count: not new.endswith(view[-count:]))
    cut = old.find(b"\n", len(old) - tail)
    return head, len(old) - cut - 1 if cut >= 0 else 0


def of(store: Store, trace: Trace, path: str | os.PathLike[str]) -> list[Line]:
    source, name = store.objects, relative(os.fspath(path))
    entry = changes.find_file(source, work_tree(trace.head), name)
    if tree.lookup(source, work_tree(trace.head), name) != entry:
        raise ShepherdError(f"{name} is reached through a link.", "Give the path of the file itself.")
    if entry.size > lines.MAX_TEXT or not lines.is_text(source.get(entry.id)):
        raise ShepherdError(f"{name} is not text.", f"`shepherd log RUN -- {name}` lists the steps that changed it.")
    steps = list(trace)
    old, writers = b"", list[Commit]()
    for commit, oid in reversed(list(_versions(source, steps, name))):
        new = source.get(oid)
        head, tail = _equal_ends(old, new)
        was, now = (lines.split(text[head : len(text) - tail]) for text in (old, new))
        at = len(writers) - len(was) - (old.count(b"\n", len(old) - tail) + (not old.endswith(b"\n")) if tail else 0)
        for hunk in reversed(lines.hunks(was, now)):
            writers[at + hunk.start : at + hunk.end] = [commit] * (hunk.new_end - hunk.new_start)
        old = new
    asked = prompts.of(store, trace, steps)
    ends = [prompt.after.step for prompt in asked]

    def prompt_of(commit: Commit) -> Prompt | None:
        at = bisect_left(ends, commit.step)
        return asked[at] if at < len(asked) and asked[at].before.step < commit.step and not is_sync(commit) else None

    texts = (line.decode(errors="replace").rstrip("\r\n") for line in lines.split(old))
    return [Line(n, text, by, prompt_of(by)) for n, (text, by) in enumerate(zip(texts, writers, strict=True), 1)]
