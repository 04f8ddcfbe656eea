"""Where a store's caches are: in the user's cache directory, which no tool of the project reaches."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.store.locks import Lock

_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"  # Backup tools skip a directory whose CACHEDIR.TAG begins so.
_OWNER = "store"
PULLED = "images"  # Beside the caches, the folder of the images from registries.


def shared() -> Path:
    """The directory that holds the caches of all projects. A user with no home gets one among the temporary files."""
    named, home = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~")
    parent = Path(named) if os.path.isabs(named) else Path(home, ".cache")
    if os.path.isabs(named) or os.path.isdir(home):
        with suppress(OSError):
            parent.mkdir(0o700, parents=True, exist_ok=True)
            if os.stat(parent).st_uid != os.geteuid() and os.path.exists(parent / "shepherd"):
                return _private(parent / f"shepherd-{os.geteuid()}")  # As under `sudo -E`.
            return _private(parent / "shepherd")
    try:
        return _private(Path(os.environ.get("TMPDIR") or "/tmp", f"shepherd-{os.geteuid()}"))
    except OSError as error:
        cause = f"There is no place for caches: {error.filename}: {error.strerror}."
        raise ShepherdError(cause, "Set XDG_CACHE_HOME to a directory that you can write in.") from error


def _private(path: Path) -> Path:
    path.mkdir(0o700, exist_ok=True)
    found = os.stat(path)
    if found.st_uid != os.geteuid() or found.st_mode & stat.S_IWOTH or not os.access(path, os.W_OK):
        raise PermissionError(0, "not a writable directory of this user alone", str(path))
    return path.resolve() / "caches"


def beside(store: Path) -> Path:
    """For a host whose cache directory cannot hold an overlay. Test runners, linters and watchers all skip this name."""
    return store / "cache" / "node_modules"


@cache
def overlay_name() -> str:
    """The overlay backend's folder in a cache. Its files are never synced, so each boot has its own."""
    with suppress(OSError):
        return f"overlay-{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}"
    return "overlay-none"


def _key(store: Path) -> str:
    """A moved store keeps its caches, and a copy gets its own."""
    folder, index = os.stat(store), os.stat(store / "index.db")
    return f"{folder.st_dev:x}-{folder.st_ino:x}-{index.st_ino:x}"


class Cache:
    """One store's caches. Anything in them may be deleted at any time."""

    def __init__(self, directory: Path, store: Path | None = None) -> None:
        self.directory, self._store = directory, store

    @classmethod
    def of(cls, store: Path) -> Cache:
        return cls(beside(store) if beside(store).is_dir() else shared() / _key(store), store)

    def make(self) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        if self._store and self.owner() != self._store:
            with suppress(OSError):  # The disk is full, and `gc` needs only the directory.
                (self.directory / "CACHEDIR.TAG").write_text(_TAG)
                (self.directory / _OWNER).write_bytes(os.fsencode(self._store))

    def owner(self) -> Path | None:
        """Where the store was when it last used these caches, if it is still there."""
        with suppress(OSError, ValueError):
            store = Path(os.fsdecode((self.directory / _OWNER).read_bytes()))
            if self.directory == beside(store) or _key(store) == self.directory.name:
                return store
        return None

    def guard(self) -> Lock:
        """Shared by those who add to the caches, and exclusive for those who drop from them."""
        if not os.path.isdir(self.directory):
            self.make()
        return Lock(self.directory, create=False)
