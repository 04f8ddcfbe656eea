"""Finding the steps that changed a path, or that mention a text."""

from collections.abc import Sequence

from shepherd.history import prompts
from shepherd.store.files.merge import same
from shepherd.trace import summary, tree
from shepherd.trace.commit import Commit, objects, work_tree

_READ = 1 << 20  # Bytes of a step's output.


def changing(steps: Sequence[Commit], paths: Sequence[str]) -> list[Commit]:
    """Those of a trace's steps that changed one of `paths`, or something under it."""
    found, source, files = [], objects(steps[0]), work_tree(steps[0])
    before = [tree.lookup(source, files, path) for path in paths]
    for commit in steps[1:]:
        if files != (files := work_tree(commit)):
            after = [tree.lookup(source, files, path) for path in paths]
            if not all(same(source, old, new) for old, new in zip(before, after, strict=True)):
                found.append(commit)
            before = after
    return found


def mentions(commit: Commit, text: str) -> bool:
    """Whether a step's prompt, effect, reply or output has `text`, in either case."""
    parts = [summary.heading(commit.effect)[1], str(prompts.mark(commit).get("text", ""))]
    return any(
        text.casefold() in part.casefold() for part in [*parts, *(part for _, part in summary.sections(commit, _READ))]
    )
