"""Moving the store and the caches that earlier versions kept in the project, and settling an apply that was cut off."""

import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.store import cache, location
from shepherd.store.database import disk_error
from shepherd.store.files import checkout
from shepherd.store.locks import Lock
from shepherd.store.objects import GC_LOCK
from shepherd.store.runs import APPLYING
from shepherd.store.store import Store
from shepherd.store.worktree import swap


def catch_up(store: Store, root: Path) -> None:
    """Move an earlier version's caches out, and finish or undo an apply that was cut off."""
    _move_caches_out(store)
    if store.root(APPLYING):
        with swap.locked(store, root):
            pass


def _move_caches_out(store: Store) -> None:
    """Process images are moved, and the rest is made again when needed."""
    old = store.directory / "cache"
    with suppress(OSError, ShepherdError):  # The next command tries again.
        stale = [path for path in old.iterdir() if path != cache.beside(store.directory)]
        in_use = (Lock(path).taken() for place in ("overlay-*/live/*", "copy/*") for path in old.glob(place))
        if stale and not any(in_use):
            for image in old.glob("overlay-*/images/[0-9a-f]*"):
                os.makedirs(store.cache.directory / image.parent.relative_to(old), exist_ok=True)
                shutil.move(image, store.cache.directory / image.relative_to(old))
            for path in stale:
                checkout.remove(path)
            old.rmdir()


def destination(root: Path, store: Path) -> Path | None:
    """Where the store should move, if it lies where `git clean -x` deletes it."""
    return location.in_git(root) if store == root / location.NAME and location.has_store(store) else None


def migrate(root: Path, store: Store) -> Path | None:
    """Gives the store's new directory, or `None` if it is in the right place already."""
    old = store.directory
    if (new := destination(root, old)) is None:
        return None
    if location.has_store(new):
        cause = f"There is a store in {new} already, beside the one in {old}."
        raise ShepherdError(cause, "Move either aside. `export --bundle` and `import` carry a run from one to the other.")
    try:
        with ExitStack() as held:
            for path in (old / GC_LOCK, *old.glob("locks/*")):
                if not (lock := Lock(path)).acquire(wait=False):
                    raise ShepherdError("The store is in use.", "Let its runs end, or stop them, and try again.")
                held.enter_context(lock)
            store.db.close()
            new.parent.mkdir(exist_ok=True)
            if os.stat(old).st_dev == os.stat(new.parent).st_dev:
                os.rename(old, new)
            else:
                _copy(old, new)
    except OSError as error:
        raise disk_error(error, new) from error
    location.point(root, new)
    return new


def _copy(old: Path, new: Path) -> None:
    """To another filesystem. A kill at any moment leaves one whole store that is found."""
    checkout.remove(partial := new.with_name(f"{new.name}.partial"))
    shutil.copytree(old, partial, symlinks=True, ignore=shutil.ignore_patterns("cache"))
    os.sync()
    os.rename(partial, new)
    os.rename(old, moved := old.with_name(f"{old.name}.moved"))
    checkout.remove(moved)
