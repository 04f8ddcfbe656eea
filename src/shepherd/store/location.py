"""Where a workspace's store is.

In a Git repository it is under the Git directory, which `git clean` and `git stash` leave alone. `ROOT/.shepherd` is
then only a pointer to it, made of empty directories, which Git neither lists nor stashes.
"""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from shepherd.store import repository
from shepherd.store.repository import Repository

NAME = ".shepherd"
_POINTER = "in-git"
_INODE = "root-inode"  # In the store: by this, a folder is known again under another name.


def has_store(directory: Path) -> bool:
    return os.path.exists(directory / "index.db")


def find(root: Path, chosen: str | os.PathLike[str] | None = None) -> Path:
    """The store's directory, which need not exist yet. `chosen` is the one that the user named, if any."""
    if chosen:
        path = Path(chosen).resolve()
        is_pointer = path == root / NAME or (path / _POINTER).is_dir()
        return find(path.parent) if is_pointer else path
    if has_store(root / NAME) or (root / NAME).is_symlink():
        return (root / NAME).resolve()
    return in_git(root) or root / NAME


def in_git(root: Path) -> Path | None:
    """The place for the store under the Git directory, if `root` has one that can hold it."""
    for top in (root, *root.parents):  # A store stays where it is, whatever the ignore rules have become.
        if (found := repository.at(top)) and not repository.is_copy(found):
            if has_store(place := _place(found, root)) or _follow_rename(found, root):
                return place
    found = repository.around(root)
    if found is None or repository.is_copy(found) or not os.access(found.git, os.W_OK):
        return None
    return _place(found, root)


def _place(found: Repository, root: Path) -> Path:
    if root == found.top:
        return found.git / NAME / "store"
    return found.git / NAME / f"store-{quote(os.fsencode(root.relative_to(found.top)), safe='')}"


def _follow_rename(found: Repository, root: Path) -> bool:
    """A folder that was renamed within its repository takes its store along. A copy of one does not."""
    with suppress(OSError):
        for store in orphans(found):
            if repository.read(store / _INODE) == b"%d" % root.stat().st_ino:
                os.rename(store, _place(found, root))
                return True
    return False


def orphans(found: Repository) -> list[Path]:
    """The stores of a repository's folders that are no longer there."""
    stores = (found.git / NAME).glob("store-*")
    return [one for one in stores if not (found.top / unquote(one.name[6:], errors="surrogateescape")).exists()]


def point(root: Path, store: Path) -> None:
    """Make the pointer, if the store is under the Git directory and the pointer is not there."""
    pointer = root / NAME / _POINTER
    if store.parent.name == NAME and not (pointer / store.name).is_dir() and store == in_git(root):
        with suppress(OSError):  # The store is found without it.
            (store / _INODE).write_bytes(b"%d" % root.stat().st_ino)
            pointer.mkdir(parents=True, exist_ok=True)
            for stale in pointer.iterdir():
                stale.rmdir()
            (pointer / store.name).mkdir()


def nearest_root(start: Path) -> Path:
    """The nearest directory that has a store, or else `start`. The search stops at the top of a Git repository."""
    for directory in (start, *start.parents):
        if has_store(find(directory)):
            return directory
        if os.path.lexists(directory / ".git"):
            break
    return start
