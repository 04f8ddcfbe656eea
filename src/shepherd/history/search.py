"""Finding the steps that changed a path, or that mention a text."""

import operator
from collections.abc import Sequence

from shepherd.history import prompts
from shepherd.history.trace import Trace
from shepherd.store.files.merge import same
from shepherd.store.store import Store
from shepherd.trace import summary, tree
from shepherd.trace.commit import Commit, work_tree

_READ = 1 << 20  # Bytes of a step's output.


def changing(store: Store, trace: Trace, paths: Sequence[str]) -> list[Commit]:
    """Those of a trace's steps that changed one of `paths`, or something under it."""
    ids, found = trace.ids[1 : len(trace)], []
    indexed = store.changed_paths(ids)
    for oid in ids:
        if oid in indexed and not any(_overlap(changed, path) for changed in indexed[oid] for path in paths):
            continue
        commit = store.commit(oid)
        trees = work_tree(commit.parent or commit), work_tree(commit)
        if not all(same(store.objects, *(tree.lookup(store.objects, one, path) for one in trees)) for path in paths):
            found.append(commit)
    return found


def _overlap(one: str, other: str) -> bool:
    """Whether two paths are the same, or one is under the other."""
    names = ([name for name in path.split("/") if name not in ("", ".")] for path in (one, other))
    return all(map(operator.eq, *names))


def mentions(commit: Commit, text: str) -> bool:
    """Whether a step's prompt, effect, reply or output has `text`, in either case."""
    parts = [summary.heading(commit.effect)[1], str(prompts.mark(commit).get("text", ""))]
    return any(
        text.casefold() in part.casefold() for part in [*parts, *(part for _, part in summary.sections(commit, _READ))]
    )
