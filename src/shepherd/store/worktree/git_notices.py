"""What a user should know about Git's state, in a run and in their own directory, before the run's work is moved."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from shepherd.errors import Conflict
from shepherd.store import repository
from shepherd.store.worktree import git_state
from shepherd.store.worktree.git_state import Disk, GitState, Recorded
from shepherd.trace import tree
from shepherd.trace.changes import changes
from shepherd.trace.patch import listed


def users_state(root: Path) -> GitState:
    found = repository.around(root)
    return GitState(Disk(), str(found.top if found else root))


def _states(first: Recorded, last: Recorded) -> Iterator[tuple[str, GitState, GitState]]:
    """For each repository: its path from the root, and its state at the run's start and now."""
    for top in git_state.tops(first, last):
        if (now := GitState(last, top)).exists:
            yield os.path.relpath(top, first.start.root), GitState(first, top), now


def _in(path: str) -> str:
    return "" if path.split("/")[0] in (".", "..") else f" in {path}"


def require_finished(first: Recorded, last: Recorded) -> None:
    """The files of an unfinished merge hold conflict markers, and those of a rebase or a bisect are from the past."""
    for path, then, now in _states(first, last):
        if now.operation and now.operation != then.operation:
            cause = f"The run is in the middle of a Git {now.operation}{_in(path)}, so nothing was changed."
            raise Conflict(cause, "Finish or abort that in the run. To take its files as they are, pass force=True.")


def left_behind(first: Recorded, last: Recorded, ref: str, *, current: bool) -> Iterator[str]:
    """The commits and stashes that the run made. `ref` names the run. With `current`, those of its branch too."""
    for path, then, now in _states(first, last):
        known = {*then.branches().values(), then.head}
        made = {new for _, new, why in now.moves[len(then.moves) :] if not why.startswith(("checkout", "reset"))} - known
        found = {name: oid for name, oid in now.branches().items() if oid in made or (oid not in known and not now.moves)}
        if now.branch is None and now.head in made:
            found["HEAD"] = str(now.head)
        if not current:
            found.pop(now.branch or "HEAD", None)
        what = {name: f"commits on {name}" for name in found}
        what |= {f"stash@{{{n}}}": "a stash" for n, oid in enumerate(now.stashes) if oid not in then.stashes}
        for name, thing in what.items():
            command = f"shepherd export {ref} --git NEW_BRANCH --ref {shlex.quote(name)}"
            command += f" --repo {shlex.quote(path)}" if _in(path) else ""
            yield f"The run made {thing}{_in(path)}, which your repository may not have. To fetch: {command}"


def surprises(first: Recorded, last: Recorded, root: Path) -> Iterator[str]:
    """How the user's repository, or the run's, has moved since the run began."""
    for path, then, now in _states(first, last):
        users = GitState(Disk(), os.path.normpath(root / path))
        if users.exists and users.branch != then.branch:
            yield f"The run began on {then.place}{_in(path)}, and you are now on {users.place}."
        if now.branch != then.branch:
            yield f"The run has switched from {then.place} to {now.place}{_in(path)}. Your branch stays as it is."
    if operation := users_state(root).operation:
        yield f"Your repository is in the middle of a {operation}. The run's changes are now among its files."
    for top in first.start.outside:
        if first.start.root.startswith(top + "/"):
            found = changes(first.source, tree.inside(first.entry(top)), tree.inside(last.entry(top)))
            paths = [one.path for one in found if not {".git", "node_modules", "__pycache__"} & set(one.path.split("/"))]
            if paths:
                yield f"The run also changed {listed(paths)} in {top}. Nothing outside the workspace is applied."
