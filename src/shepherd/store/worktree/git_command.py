"""Running the user's Git in their repository. It gets an index of our own, so their index and files stay as they are."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.store.worktree.git_state import GitState, Recorded
from shepherd.trace import tree
from shepherd.trace.objects import Source
from shepherd.trace.tree import Entry

_QUIET = ("core.fsmonitor=false", "core.splitIndex=false", "core.sparseCheckout=false", "core.safecrlf=false")
_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # Set inside a hook, for the hook's own repository.


class Git:
    def __init__(self, directory: Path, scratch: Path) -> None:
        if not shutil.which("git"):
            raise ShepherdError("There is no `git` on PATH.", "Install Git, or export with --bundle or --jsonl.")
        self.directory, self.scratch = directory, scratch
        self.variables = {name: value for name, value in os.environ.items() if name not in _ELSEWHERE}
        if not directory.is_dir() or self.maybe("rev-parse", "--is-inside-work-tree") != "true":
            hint = "Make one with `git init`, or export with --bundle."
            raise ShepherdError(f"{directory} is not in a Git repository.", hint)
        self.own_index = self.path("index")
        self.variables |= {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_LFS_SKIP_DOWNLOAD_ERRORS": "1"}

    def __call__(self, *words: str, given: str = "", cwd: str | None = None, **variables: str) -> str:
        command = ["git", *(word for setting in _QUIET for word in ("-c", setting)), *words]
        done = subprocess.run(
            command, cwd=cwd or self.directory, env=self.variables | variables, input=os.fsencode(given), capture_output=True
        )
        if done.returncode:
            raise ShepherdError(f"`git {words[0]}` failed: {os.fsdecode(done.stderr).strip()}", "Nothing was changed.")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def maybe(self, *words: str) -> str | None:
        with suppress(ShepherdError):
            return self(*words)
        return None

    def path(self, name: str) -> Path:
        """Where one of the repository's own files is."""
        return self.directory / self("rev-parse", "--git-path", name)

    def borrow_objects(self, state: GitState, first: Recorded) -> None:
        """From now on, Git also finds the objects that a run made since `first`."""
        assert isinstance(state.files, Recorded)
        (objects := self.scratch / "objects").mkdir()
        for name, entry in state.files.under(f"{state.common}/objects", first):
            if not name.startswith("info/"):  # That could point Git at any directory.
                write(first.source, entry, objects / name)
        self.variables["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = f'"{objects}"'

    def take_objects(self, state: GitState, first: Recorded, oid: str) -> None:
        """Copy to the user's repository what a run's commit needs, large files too."""
        assert isinstance(state.files, Recorded)
        had = self("for-each-ref", "--format=^%(objectname)")
        self.borrow_objects(state, first)
        self("pack-objects", "-q", "--revs", str(self.path("objects/pack") / "pack"), given=f"{oid}\n{had}".strip() + "\n")
        del self.variables["GIT_ALTERNATE_OBJECT_DIRECTORIES"]
        large = self.directory / self("rev-parse", "--git-common-dir") / "lfs/objects"
        for path, entry in state.files.under(f"{state.common}/lfs/objects", first):
            if re.fullmatch(f"../../{entry.id}", path) and not (large / path).exists():
                write(first.source, entry, large / path)


@contextmanager
def git_in(directory: Path, near: Path) -> Iterator[Git]:
    """Its temporary files go in `near`, if that is writable."""
    with tempfile.TemporaryDirectory(dir=near if os.access(near, os.W_OK) else None) as scratch:
        yield Git(directory, Path(scratch))


def write(source: Source, entry: Entry, path: Path) -> None:
    """Write a file or a link, with the mode that Git would give it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.kind == tree.LINK:
        path.symlink_to(os.fsdecode(source.get(entry.id)))
    else:
        with path.open("xb") as file:
            file.writelines(source.stream(entry.id))
        path.chmod(0o755 if entry.mode & 0o100 else 0o644)
