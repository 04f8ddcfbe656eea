"""A run's work as a whole: its changes, their diff, and merging them into another run."""

from collections.abc import Iterable, Iterator

from shepherd.history.trace import Trace
from shepherd.store.files.merge import Clash, refusal
from shepherd.store.files.renames import merge
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.store.worktree import syncs
from shepherd.store.worktree.merge_base import common_tree, first_commit, sparing_git
from shepherd.store.worktree.selection import Selection, require_users_files
from shepherd.trace import patch as patches
from shepherd.trace import tree
from shepherd.trace.changes import WORK, Change, work
from shepherd.trace.changes import changes as tree_changes
from shepherd.trace.commit import Commit, state, work_tree, work_tree_near, workdir
from shepherd.trace.effects import EARLIER_FILES, USERS_CHANGES, Merge, Start
from shepherd.trace.objects import Scratch, Sink, Source


def between(store: Store, old: Commit, new: Commit, all: bool = False) -> list[Change]:
    """What differs between any two commits. The user's changes that only `new` has synced are left out."""
    sink = Scratch(store.objects)
    earlier, later = (syncs.Since(Trace(store, commit)) for commit in (old, new))
    base = syncs.carry(sink, work_tree(old), syncs.missing(sink, earlier.syncs, later.syncs))[0]
    first = later[0] if later.syncs else earlier[0]
    found = list(tree_changes(sink, base, Selection(sink, first, all).between(base, work_tree(new))))
    store.objects.lend(sink.made(one.before.id for one in found if one.before))
    return found


def staged(source: Source, head: Commit, old: str, new: str) -> list[Change]:
    """What differs between two trees of volumes of the run that is at `head`."""
    sink = Scratch(source)
    return list(tree_changes(sink, work_tree_near(sink, head, old), work_tree_near(sink, head, new)))


def left_out(store: Store, old: Commit, new: Commit) -> int:
    """How many changes are to Git-ignored files."""
    return len({c.path for c in between(store, old, new, True)} - {c.path for c in between(store, old, new)})


def patch(store: Store, changes: Iterable[Change], binary: bool = True) -> Iterator[str]:
    """A diff for each change that Git could hold. Without `binary`, binary files are only named."""
    return filter(None, (patches.patch(store.objects, change, binary) for change in changes))


def changes(store: Store, trace: Trace, all: bool) -> list[Change]:
    return between(store, trace[0], trace.head, all)


# Merging


def _merge(store: Store, sink: Sink, trace: Trace, world: str, theirs: Commit, all: bool) -> tuple[str, list[Clash]]:
    """The workspace tree of `world`, the files of `trace`, with the changes of `theirs`."""
    first, ours, start = first_commit(store, theirs), work_tree_near(sink, trace.head, world), trace[0].effect
    assert isinstance(start, Start)
    base = common_tree(store, sink, [trace.head.id], theirs, first)
    wanted = sparing_git(sink, base, Selection(sink, first, all).between(base, work_tree(theirs)), work_tree(trace[0]))
    result, clashes = merge(sink, base, ours, wanted)
    closed = [change.path for change in tree_changes(sink, ours, result) if not start.policy.access(change.path)]
    reason = "a merge cannot write in an image" if workdir(trace.head) else "not writable here"
    return result, clashes + [Clash(path, f"changed there, and {reason}") for path in closed]


def conflicts(store: Store, ours: Trace, theirs: Trace, all: bool, staged: tuple[Source, str] | None = None) -> list[Clash]:
    """`staged` is a tree of volumes that is ahead of our head, and where to read it."""
    source, world = staged or (store.objects, state(ours.head).tree)
    return _merge(store, Scratch(source), ours, world, theirs.head, all)[1]


def require_none(clashes: list[Clash]) -> None:
    if clashes:
        raise refusal("The two runs conflict", clashes, "Make these agree in either run, and merge again.")


def files_of(sink: Sink, trace: Trace, other: Commit) -> str:
    """The files of another step of a run, with the `.git` of its head and all that the user has synced."""
    require_users_files(trace.head, "Leave out --files-only.")
    lacks = syncs.missing(sink, syncs.Since(trace.to(other)).syncs, syncs.Since(trace).syncs)
    files, clashes = syncs.carry(sink, work_tree(other), lacks, "keep")
    if clashes:
        raise refusal("You have since changed what the prompt wrote", clashes, "Undo your own changes to these lines.")
    return sparing_git(sink, work_tree(trace.head), files, work_tree(trace.head))


def merged(store: Store, batch: Batch, trace: Trace, world: str, effect: Merge) -> str:
    """The tree of volumes `world` after a merge."""
    batch.hold_gc()  # The other run may be discarded before this step is published.
    other = store.commit(effect.commit)
    if effect.other == USERS_CHANGES:
        before, after = syncs.move(other)
        result, clashes = merge(batch, before, world, after)
        if clashes:
            raise refusal("A process in the run changed these just now", clashes, "Sync again.")
        return result
    if effect.other == EARLIER_FILES:
        result, clashes = merge(batch, work_tree(trace.head), work(batch, world), files_of(batch, trace, other))
    else:
        result, clashes = _merge(store, batch, trace, world, other, effect.all)
    require_none(clashes)
    if workdir(trace.head):  # Any change would have been a conflict.
        return world
    top = tree.child(batch, world, WORK)
    assert top
    return tree.update(batch, world, {WORK: top._replace(id=result)})
