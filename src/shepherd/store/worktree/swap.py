"""The only code that writes to the user's directory: one change, whole or not at all.

A journal is synced first. Then every new version is written beside its place, the old ones are renamed
aside and the new ones into place, and one transaction says that it is done. Until then, going back takes
only renames, so it works on a full disk and after a kill. The caller holds the lock `apply`.
"""

import errno
import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from shepherd.errors import ShepherdError
from shepherd.store.database import disk_error, sync
from shepherd.store.files import checkout
from shepherd.store.files.merge import same
from shepherd.store.files.scan import Scanner, mtime
from shepherd.store.objects import Batch
from shepherd.store.runs import APPLYING
from shepherd.store.store import Store
from shepherd.trace import tree
from shepherd.trace.objects import Links, encode_record, load_record
from shepherd.trace.patch import quoted
from shepherd.trace.tree import EMPTY, Entry

_SET_ID = stat.S_ISUID | stat.S_ISGID


def read(batch: Batch, path: bytes, deep: bool = True) -> Entry | None:
    """What is at a path of the user's. No link is followed. A socket, a device or an unreadable path is a whiteout."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    entry = Entry(tree.WHITEOUT, stat.S_IMODE(found.st_mode), mtime=mtime(found))
    if stat.S_ISDIR(found.st_mode):
        if not deep:
            return entry._replace(kind=tree.DIR, id=EMPTY)
        return Scanner(path, ours=False, unreadable=lambda _: Entry(tree.WHITEOUT, 0)).scan(batch)
    if stat.S_ISLNK(found.st_mode):
        return entry._replace(kind=tree.LINK, mode=0o777, id=batch.put(target := os.readlink(path)), size=len(target))
    if not stat.S_ISREG(found.st_mode):
        return entry._replace(kind=tree.FIFO) if stat.S_ISFIFO(found.st_mode) else entry
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        oid, size = batch.put_fd(fd, found.st_size)
    finally:
        os.close(fd)
    return entry._replace(kind=tree.FILE, id=oid, size=size)


def look(batch: Batch, path: bytes, *trees: str) -> str:
    """The user's directory as a tree, but only where any of `trees` differs from the first."""
    names = {name for other in trees[1:] for name, _, _ in tree.compare(batch, trees[0], other)}
    found: dict[bytes, Entry | None] = {}
    for name in names.intersection(os.listdir(path)):  # By the listing, as a file system may ignore case.
        sides = [tree.child(batch, one, name) for one in trees]
        # All of a directory matters only if it may have to go.
        goes = any(sides[:-1]) and not (sides[-1] and sides[-1].is_dir)
        found[name] = entry = read(batch, path + b"/" + name, deep=goes)
        if entry and entry.is_dir and not goes:
            found[name] = entry._replace(id=look(batch, path + b"/" + name, *map(tree.inside, sides)))
    return tree.update(batch, EMPTY, found)


class _Step(NamedTuple):
    """One path to replace, or a directory to give another mode. `spare` starts the names used beside it."""

    path: bytes
    old: Entry | None
    new: Entry | None
    spare: bytes

    @property
    def stays(self) -> bool:
        return bool(self.old and self.new and self.old.is_dir and self.new.is_dir)


class _Swap:
    def __init__(self, store: Store, batch: Batch, journal: dict[str, Any]) -> None:
        self.store, self.batch = store, batch
        self.root = os.fsencode(os.path.normpath(store.directory / journal["root"]))
        self.steps = [
            _Step(path, old, new, os.path.dirname(path) + b"/.shepherd-%s-%d" % (journal["token"].encode(), number))
            for number, (path, old, new) in enumerate(self._plan(self.root, journal["before"], journal["after"]))
        ]

    def _plan(self, path: bytes, old: str, new: str) -> Iterator[tree.Pair]:
        """Removals come first, for a rename that changes only the case of a name."""
        for name, before, after in sorted(tree.compare(self.batch, old, new), key=lambda p: (bool(p[2]), p[0])):
            stays = before and after and before.is_dir and after.is_dir
            if not (before and after and before[: 2 if stays else 3] == after[: 2 if stays else 3]):
                yield path + b"/" + name, before, after
            if stays:
                yield from self._plan(path + b"/" + name, tree.inside(before), tree.inside(after))

    def _in_reach(self, step: _Step) -> bool:
        """Whether the way to a step is still made of real directories."""
        path = step.path if step.stays else os.path.dirname(step.path)
        while len(path) > len(self.root):
            if os.path.islink(path) or not os.path.isdir(path):
                return False
            path = os.path.dirname(path)
        return True

    def _sync(self) -> None:
        for folder in {os.path.dirname(step.path) for step in self.steps}:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                sync(folder)

    def forward(self) -> None:
        written: list[bytes] = []
        for step in self.steps:
            if not self._in_reach(step):
                raise self._moved(step)
            if step.stays and step.old and step.new:
                os.chmod(step.path, step.old.mode | step.new.mode)
            elif step.new:
                like = os.lstat(step.path if step.old else os.path.dirname(step.path))
                self._write(step.spare + b".new", step.new, like, step.old.mode if step.old else 0, written)
        for path in written:
            with suppress(PermissionError):  # Its own mode may keep us out.
                sync(path)
        for step in self.steps:
            if step.stays:
                continue
            if not self._in_reach(step):
                raise self._moved(step)
            if step.old:
                os.rename(step.path, step.spare + b".old")
            if step.new:
                if os.path.lexists(step.path):
                    raise self._moved(step)
                os.rename(step.spare + b".new", step.path)
        for step in self.steps:  # An editor may have saved since we looked.
            if step.old and not step.stays and not same(self.batch, read(self.batch, step.spare + b".old"), step.old):
                raise self._moved(step)
        self._sync()

    def _moved(self, step: _Step) -> ShepherdError:
        path = quoted(os.fsdecode(os.path.relpath(step.path, self.root)))
        cause = f"{path} changed just now, or differs from another name only in case, so nothing was changed."
        return ShepherdError(cause, "Stop whatever writes there, or rename one of the two, and try again.")

    def _write(self, path: bytes, entry: Entry, like: os.stat_result, old_mode: int, written: list[bytes]) -> None:
        """Make `entry`, owned as `like` is. No file gains a set-id bit."""
        entry = entry._replace(uid=like.st_uid, gid=like.st_gid)
        if entry.is_dir:
            os.mkdir(path, 0o700)
            for name, inner in tree.entries(self.batch, entry.id).items():
                self._write(path + b"/" + name, inner, like, 0, written)
            checkout.set_attributes(path, entry)
        else:
            checkout.create(self.batch, path, entry._replace(mode=entry.mode & ~(_SET_ID & ~old_mode)))
        if old_mode and os.lstat(path).st_gid != like.st_gid:
            with suppress(PermissionError):
                os.chown(path, -1, like.st_gid, follow_symlinks=False)
        if entry.kind in (tree.FILE, tree.DIR):
            written.append(path)

    def _is_ours(self, path: bytes, entry: Entry) -> bool:
        """Whether a path holds just what was put there, whatever its modes."""
        found = read(self.batch, path, deep=False)
        if found and found.is_dir and entry.is_dir:
            inner = tree.entries(self.batch, entry.id)
            names = os.listdir(path)
            return set(names) == inner.keys() and all(self._is_ours(path + b"/" + name, inner[name]) for name in names)
        return found is not None and (found.kind, found.id) == (entry.kind, entry.id)

    def _back(self, step: _Step) -> None:
        old, new = step.spare + b".old", step.spare + b".new"
        if step.new and not os.path.lexists(new) and (step.old is None or os.path.lexists(old)):
            with suppress(PermissionError):
                if os.path.basename(step.path) in os.listdir(os.path.dirname(step.path)) and self._is_ours(
                    step.path, step.new
                ):
                    os.rename(step.path, new)
        if os.path.lexists(old):
            if os.path.lexists(step.path):
                say = "%s was edited after an apply was cut off, and is left as it is. Its earlier version is %s."
                logging.getLogger("shepherd").warning(say, os.fsdecode(step.path), os.fsdecode(old))
            else:
                os.rename(old, step.path)
        checkout.remove(new)

    def settle(self) -> None:
        """Clear up if it is done, and go back if it is not. Either may be cut off and begun again."""
        done = load_record(self.batch, str(self.store.root(APPLYING)))["done"]
        self.store.db.sync()
        for step in reversed(self.steps):
            if not self._in_reach(step):
                continue
            if step.stays and step.old and step.new:
                if stat.S_IMODE(os.lstat(step.path).st_mode) != (mode := step.new.mode if done else step.old.mode):
                    os.chmod(step.path, mode)
            elif not done:
                self._back(step)
            else:
                try:
                    checkout.remove(step.spare + b".old")
                except OSError as error:
                    logging.getLogger("shepherd").warning("Cannot remove %s.old: %s", os.fsdecode(step.spare), error)
        self._sync()
        with suppress(ShepherdError):  # On a full disk the journal stays, and the next settling finds nothing to do.
            self.store.set_root(APPLYING, "records", None)


def swap(store: Store, batch: Batch, root: Path, before: str, after: str, name: str, record: str | None) -> None:
    """Turn what `look` gave as `before` into `after`, and in the same moment set the store's root `name` to `record`."""
    journal = {
        "root": os.path.relpath(root, store.directory),
        "token": os.urandom(4).hex(),
        "before": before,
        "after": after,
    }
    work = _Swap(store, batch, journal)
    for step in work.steps:
        path = Path(os.fsdecode(step.path))
        if path.is_relative_to(store.directory) or (store.directory.is_relative_to(path) and not step.stays):
            raise ShepherdError(f"The run changes {path}, where the store is.", "Undo that in the run, and try again.")
    begun, done = (batch.put(encode_record(journal | {"done": d}, Links(trees=[before, after]))) for d in (False, True))
    with batch.publish():
        store.set_root(APPLYING, "records", begun)
    try:
        store.db.sync()
        work.forward()
        with store.db.transaction():
            store.set_root(APPLYING, "records", done)
            store.set_root(name, "records", record)
    finally:
        work.settle()


@contextmanager
def locked(store: Store, root: Path) -> Iterator[Batch]:
    """The lock on the user's directory. A swap whose process died is first finished or taken back."""
    try:
        with store.lock("apply"), store.batch() as batch:
            batch.hold_gc()
            if oid := store.root(APPLYING):
                _Swap(store, batch, load_record(batch, oid)).settle()
            yield batch
    except OSError as error:
        raise _failure(error, root) from error


def _failure(error: OSError, root: Path) -> ShepherdError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_error(error, root)
    path = os.fsdecode(error.filename or root)
    where = os.path.dirname(path) if "/.shepherd-" in path else path
    return ShepherdError(f"Cannot change {where}: {error.strerror or error}.", "Check its permissions, and try again.")
