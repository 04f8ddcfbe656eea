"""`apply --commits`: putting the commits that Git made in a run on the user's branch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shepherd.errors import Conflict, ShepherdError
from shepherd.store.store import Store
from shepherd.store.worktree import git_notices, git_state
from shepherd.store.worktree.git_command import Git, git_in
from shepherd.store.worktree.git_state import GitState, Recorded

_WITHOUT = "Apply without commits=True."


class Commits:
    """Commits that the user's repository has, and that no branch leads to until `publish`.

    They are the run's own if the user's branch has not moved, and otherwise copies on top of it, as by a rebase.
    """

    def __init__(self, git: Git, then: GitState, now: GitState) -> None:
        assert isinstance(then.files, Recorded)
        self._git, self._old = git, git.maybe("rev-parse", "--verify", "HEAD^{commit}")
        self._new: str | None = None
        self.subjects: list[str] = []
        if not now.head:
            return
        git.take_objects(now, then.files, now.head)
        known = (oid for oid in {then.head, *then.branches().values()} if oid and git.maybe("cat-file", "-e", oid) == "")
        span = ["--cherry-pick", "--right-only", f"{self._old}...{now.head}"] if self._old else [now.head]
        made = git("rev-list", "--reverse", "--first-parent", *span, "--not", *known).split()
        if made:
            self.subjects = [git("log", "-1", "--format=%s", oid) for oid in made]
            self._new = now.head if git.maybe("rev-parse", "--verify", f"{made[0]}^") == self._old else self._copy(made)
            if not self._update_index("-n"):
                raise Conflict(
                    "You have staged changes to files in the run's commits.", f"Commit or unstage them. Or: {_WITHOUT}"
                )

    def _copy(self, commits: list[str]) -> str:
        git, tip = self._git, str(self._old)
        top = git("rev-parse", "--show-toplevel")
        git("read-tree", tip)
        for oid, subject in zip(commits, self.subjects, strict=True):
            parent = git.maybe("rev-parse", "--verify", f"{oid}^")
            patch = git("diff-tree", "-p", "--binary", "--full-index", *([parent] if parent else ["--root"]), oid, cwd=top)
            try:
                git("apply", "--cached", "--3way", "--whitespace=nowarn", given=patch + "\n", cwd=top) if patch else None
            except ShepherdError as error:
                cause = f"The run's commit {subject!r} conflicts with your commits, so nothing was changed."
                raise Conflict(cause, f"Sync, and have the run rebase onto your branch. Or: {_WITHOUT}") from error
            *author, message = git("log", "-1", "--format=%an%x00%ae%x00%aI%x00%B", oid).split("\0", 3)
            who = dict(zip(("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE"), author, strict=True))
            if (files := git("write-tree")) != git("rev-parse", f"{tip}^{{tree}}"):
                tip = git("commit-tree", files, "-p", tip, given=message, cwd=top, **who)
        return tip

    def _update_index(self, *flags: str) -> bool:
        """Take the user's index from the old commit to the new, and keep what they have staged."""
        old = self._old or self._git("hash-object", "-t", "tree", "--stdin")
        try:
            self._git("read-tree", "-m", "-i", *flags, old, str(self._new), GIT_INDEX_FILE=str(self._git.own_index))
        except ShepherdError:
            return False
        return True

    def publish(self) -> None:
        if self._new:
            self._git("update-ref", "-m", "shepherd apply", "HEAD", self._new, self._old or "")
            if not self._update_index():
                raise ShepherdError("The files and the commits are applied, but your index is behind.", "Run `git reset`.")


@contextmanager
def prepared(store: Store, root: Path, first: Recorded, last: Recorded) -> Iterator[Commits]:
    if not (top := git_state.main_top(first)):
        raise ShepherdError("The run did not begin in a Git repository.", _WITHOUT)
    if operation := git_notices.users_state(root).operation:
        raise ShepherdError(f"Your repository is in the middle of a {operation}.", f"Finish that. Or: {_WITHOUT}")
    with git_in(root, store.directory) as git:
        yield Commits(git, GitState(first, top), GitState(last, top))
