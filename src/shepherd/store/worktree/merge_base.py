"""What a merge of runs starts from."""

from collections.abc import Iterable, Sequence

from shepherd.store.files.merge import merge
from shepherd.store.store import Store
from shepherd.store.worktree.selection import GIT
from shepherd.trace import tree
from shepherd.trace.commit import Commit, data, kind, work_tree
from shepherd.trace.effects import Merge
from shepherd.trace.objects import Sink
from shepherd.trace.outcomes import Failed
from shepherd.trace.tree import Entry


def first_commit(store: Store, commit: Commit) -> Commit:
    return store.commit(store.ancestry(commit.id)[0])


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
        start = first_commit(store, commit)
        if number == 0 and start == first:
            base = work_tree(commit)
        else:  # Only its changes count, as it may have begun from other files.
            shared = common_tree(store, sink, [earlier.id for earlier in common[:number]], commit, start)
            base = merge(sink, shared, base, work_tree(commit))[0]
    return base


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
