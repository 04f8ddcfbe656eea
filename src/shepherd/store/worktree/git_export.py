"""A run as a Git branch. Git writes it, so the user's filters apply."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.store import repository
from shepherd.store.files.merge import refusal
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.store.worktree import git_notices, git_state
from shepherd.store.worktree.git_command import Git, git_in, write
from shepherd.store.worktree.git_edits import EditFinder, Edits, recorded
from shepherd.store.worktree.git_state import GitState, Recorded
from shepherd.store.worktree.selection import PATCH, Selection, require_users_files
from shepherd.trace import changes, tree
from shepherd.trace.commit import Commit, work_tree
from shepherd.trace.objects import Source
from shepherd.trace.patch import git_id, git_mode, is_in_git, listed
from shepherd.trace.tree import Entry

_AUTHOR = ("Shepherd", "shepherd@localhost")
_Edits = dict[str, Entry | None]


class _Index:
    """Our own index, in which each step's tree is built."""

    def __init__(self, git: Git, base: str | None) -> None:
        self._git = git
        self._prefix, self._directory = git("rev-parse", "--show-prefix"), git("rev-parse", "--absolute-git-dir")
        rows = (row.partition("\t") for row in (git("ls-tree", "-rz", base) if base else "").split("\0") if row)
        self.tracked = {path: about.split() for about, _, path in rows}
        # What a sparse checkout leaves out, and what a submodule holds, are not the run's to delete or add.
        flagged = git("ls-files", "-tz", GIT_INDEX_FILE=str(git.own_index)).split("\0")
        self.absent = {row[2:] for row in flagged if row.startswith("S")}
        self._submodules = tuple(f"{path}/" for path, (_, kind, _) in self.tracked.items() if kind == "commit")
        git("read-tree", base or "--empty")
        # A branch is made to be pushed, so what the user ignores everywhere stays out of it too.
        usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
        self.excludes = repository.read(Path(git.maybe("config", "--path", "core.excludesFile") or usual))

    def stage(self, source: Source, edits: Mapping[str, Entry | None]) -> str:
        """Set or remove some paths, and give the tree."""
        edits = {path: entry for path, entry in edits.items() if not path.startswith(self._submodules)}
        kept = {path: entry for path, entry in edits.items() if entry and entry.kind in (tree.FILE, tree.LINK)}
        with tempfile.TemporaryDirectory(dir=self._git.scratch) as top:
            for path, entry in kept.items():
                write(source, entry, Path(top, self._prefix, path))
            for flags, paths in ((["--force-remove"], edits.keys() - kept.keys()), (["--add", "--replace"], kept.keys())):
                if names := "".join(f"{self._prefix}{path}\0" for path in paths):
                    words = "update-index", *flags, "-z", "--stdin"
                    self._git(*words, given=names, cwd=top, GIT_DIR=self._directory, GIT_WORK_TREE=top)
        return self._git("write-tree")


def _new_ref(git: Git, branch: str) -> str:
    ref = f"refs/heads/{branch}"
    if branch.startswith("-") or branch == "HEAD" or git.maybe("check-ref-format", ref) is None:
        raise ShepherdError(f"{branch!r} cannot name a Git branch.", "Choose a name such as agent/fix-login.")
    if git.maybe("rev-parse", "--verify", ref) or git.maybe("symbolic-ref", "HEAD") == ref:
        raise ShepherdError(f"The branch {branch} exists.", f"Choose another name, or run `git branch -D {branch}`.")
    for role in ("AUTHOR", "COMMITTER"):
        if not git.maybe("var", f"GIT_{role}_IDENT"):
            git.variables |= {f"GIT_{role}_NAME": _AUTHOR[0], f"GIT_{role}_EMAIL": _AUTHOR[1]}
    return ref


def export(
    store: Store, root: Path, trace: Sequence[Commit], branch: str, message: Callable[[Commit], str], all: bool, force: bool
) -> dict[int, str]:
    """Gives the Git commit of each step that has one. Step 0 has one if the user had uncommitted changes."""
    require_users_files(trace[-1], PATCH)
    with git_in(root, store.directory) as git, store.batch() as batch:
        ref, first = _new_ref(git, branch), recorded(batch, trace[0], trace[0])
        if not force:
            git_notices.require_finished(first, recorded(batch, trace[0], trace[-1]))
        index = _Index(git, tip := _head_then(git, first, trace[0].time))
        finder = None if force else EditFinder(store, batch, root, trace)
        selection = Selection(batch, trace[0], all, root, index.excludes)
        made, last = {}, git("write-tree")
        for commit, edits in [
            (trace[0], _uncommitted(batch, index, trace[0], first)),
            *_steps(batch, trace, finder, selection),
        ]:
            if edits and (now := index.stage(batch, edits)) != last:
                parent, when = ["-p", tip] if tip else [], f"@{int(commit.time)} +0000"
                tip = git("commit-tree", now, *parent, given=message(commit), GIT_AUTHOR_DATE=when)
                made[commit.step], last = tip, now
        if tip is None or not made.keys() - {0}:
            raise ShepherdError("No step of the run changed a file that Git would hold.", "--all takes ignored ones too.")
        git("update-ref", "-m", "shepherd export", ref, tip, "")
    return made


def _steps(
    batch: Batch, trace: Sequence[Commit], finder: EditFinder | None, selection: Selection
) -> Iterator[tuple[Commit, _Edits]]:
    # Each step is taken against step 0, so that a file comes and goes as the run's own `.gitignore` has it.
    start = work_tree(trace[0])
    before, edits = start, Edits(start, [], [])
    for parent, commit in pairwise(trace):
        if work_tree(parent) != work_tree(commit):
            edits = finder.at(commit.step) if finder else Edits(work_tree(commit), [], [])
            after = selection.between(start, edits.tree)
            yield commit, _edits(changes.changes(batch, before, after))
            before = after
    if edits.clashes:
        raise refusal("The run's files are not safe to export", edits.clashes, "To take them as they are, pass force=True.")
    edits.warn_of_spared()


def _edits(found: Iterable[changes.Change]) -> _Edits:
    return {one.path: one.after for one in found if not is_in_git(one.path)}


def _uncommitted(batch: Batch, index: _Index, first: Commit, files: Recorded) -> _Edits:
    """What takes the index to the files of step 0, as far as the run could see them."""
    visible = Selection(batch, first, False, excludes=index.excludes).between(tree.EMPTY, work_tree(first))
    edits = _edits(changes.changes(batch, tree.EMPTY, visible))
    for path, (mode, kind, oid) in index.tracked.items():
        edits[path] = entry = tree.lookup(batch, work_tree(first), path)
        unseen = files.start.policy.access(path) is None or kind == "commit" or path in index.absent
        if unseen or (entry and _is(batch, entry, mode, oid)):
            del edits[path]
    return edits


def _is(source: Source, entry: Entry, mode: str, oid: str) -> bool:
    if entry.kind not in (tree.FILE, tree.LINK) or git_mode(entry) != mode:
        return False
    return git_id(source, entry, "sha1" if len(oid) == 40 else "sha256") == oid


def _head_then(git: Git, first: Recorded, time: float) -> str | None:
    """The commit that the user was at when the run began: as the run holds it, or else by their reflog."""
    top = git_state.main_top(first)
    for name in filter(None, [top and GitState(first, top).head, f"HEAD@{{{int(time)} +0000}}", "HEAD"]):
        if found := git.maybe("rev-parse", "--verify", f"{name}^{{commit}}"):
            return found
    return None


def fetch(store: Store, root: Path, trace: Sequence[Commit], branch: str, name: str, repository: str) -> str:
    """Copy a branch or a stash that Git made in the run to the user's repository, as `branch`. Gives its commit."""
    with git_in(root / repository, store.directory) as git, store.batch() as batch:
        ref, first, last = _new_ref(git, branch), recorded(batch, trace[0], trace[0]), recorded(batch, trace[0], trace[-1])
        top = git_state.main_top(last) if repository == "." else os.path.normpath(f"{first.start.root}/{repository}")
        state = GitState(last, top or first.start.root)
        refs = state.branches() | {f"stash@{{{number}}}": oid for number, oid in enumerate(state.stashes)}
        if not (oid := state.head if name == "HEAD" else refs.get(name)):
            raise ShepherdError(f"The run has no branch or stash {name}.", f"It has: {listed(list(refs), 20) or 'none'}.")
        git.take_objects(state, first, oid)
        git("update-ref", "-m", "shepherd export", ref, oid, "")
    return oid
