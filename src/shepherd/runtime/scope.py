"""A run's work as a whole: its changes, their diff, and merging them into another run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from shepherd.runtime.line import Line
from shepherd.store.merge import Clash, merge, refusal
from shepherd.store.objects import Batch
from shepherd.store.selection import GIT, Scratch, Selection
from shepherd.store.store import Store
from shepherd.trace import patch as patches
from shepherd.trace import tree
from shepherd.trace.changes import WORK, Change, work
from shepherd.trace.changes import changes as tree_changes
from shepherd.trace.commit import Commit, data, kind, state, work_tree
from shepherd.trace.effects import Merge, Start
from shepherd.trace.objects import Sink, Source
from shepherd.trace.outcomes import Failed
from shepherd.trace.tree import Entry

# Changes


def _first(store: Store, commit: Commit) -> Commit:
    return Line(store, commit)[0]


def between(store: Store, old: Commit, new: Commit, all: bool = False) -> list[Change]:
    """What differs between any two commits."""
    sink, base = Scratch(store.objects), work_tree(old)
    first = old if old.step == 0 else _first(store, old)
    return list(tree_changes(sink, base, Selection(sink, first, all).between(base, work_tree(new))))


def left_out(store: Store, old: Commit, new: Commit) -> int:
    """How many changes are to Git-ignored files."""
    return len({c.path for c in between(store, old, new, True)} - {c.path for c in between(store, old, new)})


def patch(store: Store, changes: Iterable[Change], binary: bool = True) -> Iterator[str]:
    """A diff for each change that Git could hold. Without `binary`, binary files are only named."""
    return filter(None, (patches.patch(store.objects, change, binary) for change in changes))


def line_counts(store: Store, change: Change) -> tuple[int, int] | None:
    return patches.line_counts(store.objects, change)


def changes(store: Store, line: Line, all: bool) -> list[Change]:
    return between(store, line[0], line.head, all)


def diff(store: Store, line: Line, all: bool) -> str:
    return "".join(patch(store, changes(store, line, all)))


# Merging


def _history(store: Store, heads: Iterable[str], stop: Iterable[str] = ()) -> dict[str, Commit]:
    """The commits behind `heads`, those merged in too. It goes no further back from any in `stop`."""
    found: dict[str, Commit] = {}
    todo, ends = list(heads), set(stop)
    while todo:
        if (oid := todo.pop()) not in found:
            found[oid] = commit = store.commit(oid)
            todo += () if oid in ends else _parents(store, commit)
    return found


def _parents(store: Store, commit: Commit) -> list[str]:
    record = data(commit)
    parents = [record["parent"]] if record["parent"] else []
    if kind(commit) == Merge.kind and record["outcome"]["kind"] != Failed.kind:
        parents += filter(store.objects.has, [record["effect"]["commit"]])
    return parents


def common_tree(store: Store, sink: Sink, ours: Sequence[str], theirs: Commit, first: Commit) -> str:
    """The tree that `theirs`, whose step 0 is `first`, has in common with `ours`: the nearest commits, merged."""
    known = _history(store, ours)
    common = [commit for oid, commit in _history(store, [theirs.id], known).items() if oid in known]
    if len(common) > 1:
        older = _history(store, [parent for commit in common for parent in _parents(store, commit)])
        common = sorted((commit for commit in common if commit.id not in older), key=lambda commit: commit.id)
    base = work_tree(first)
    for number, commit in enumerate(common):
        start = _first(store, commit)
        if number == 0 and start == first:
            base = work_tree(commit)
        else:  # Only its changes count, as it may have begun from other files.
            shared = common_tree(store, sink, [earlier.id for earlier in common[:number]], commit, start)
            base = merge(sink, shared, base, work_tree(commit))[0]
    return base


def _merge(store: Store, sink: Sink, line: Line, world: str, theirs: Commit, all: bool) -> tuple[str, list[Clash]]:
    """The workspace tree of `world`, the files of `line`, with the changes of `theirs`."""
    first, ours, start = _first(store, theirs), work(sink, world), line[0].effect
    assert isinstance(start, Start)
    base = common_tree(store, sink, [line.head.id], theirs, first)
    wanted = sparing_git(sink, base, Selection(sink, first, all).between(base, work_tree(theirs)), work_tree(line[0]))
    result, clashes = merge(sink, base, ours, wanted)
    closed = [change.path for change in tree_changes(sink, ours, result) if not start.policy.access(change.path)]
    return result, clashes + [Clash(path, "changed there, and not writable here") for path in closed]


def sparing_git(sink: Sink, base: str, theirs: str, ours: str) -> str:
    """`theirs`, without its changes to any `.git` that `ours` has."""
    edits: dict[bytes, Entry | None] = {}
    for name, before, after in tree.compare(sink, base, theirs):
        mine = tree.child(sink, ours, name)
        if mine and name == GIT:
            edits[name] = before
        elif mine and mine.is_dir and (either := after or before) and either.is_dir:
            inner = sparing_git(sink, tree.inside(before), tree.inside(after), mine.id)
            if inner != tree.inside(after):
                edits[name] = either._replace(id=inner)
    return tree.update(sink, theirs, edits)


def conflicts(store: Store, ours: Line, theirs: Line, all: bool, staged: tuple[Source, str] | None = None) -> list[Clash]:
    """`staged` is a tree of volumes that is ahead of our head, and where to read it."""
    source, world = staged or (store.objects, state(ours.head).tree)
    return _merge(store, Scratch(source), ours, world, theirs.head, all)[1]


def _require(clashes: list[Clash]) -> None:
    if clashes:
        raise refusal("The two runs conflict", clashes, "Make these agree in either run, and merge again.")


def require_mergeable(store: Store, ours: Line, theirs: Line, all: bool) -> None:
    _require(conflicts(store, ours, theirs, all))


def merged(store: Store, batch: Batch, line: Line, world: str, effect: Merge) -> str:
    """The tree of volumes `world` after a merge."""
    batch.hold_gc()  # The other run may be discarded before this step is published.
    result, clashes = _merge(store, batch, line, world, store.commit(effect.commit), effect.all)
    _require(clashes)
    top = tree.child(batch, world, WORK)
    assert top
    return tree.update(batch, world, {WORK: top._replace(id=result)})
