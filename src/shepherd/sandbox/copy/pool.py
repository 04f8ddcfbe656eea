"""The copy backend's pool of plain directories. One is moved to a commit by writing the difference."""

import fcntl
import marshal
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

from shepherd.errors import Damaged, ShepherdError
from shepherd.sandbox.cache import integrity
from shepherd.sandbox.copy.repoint import Repointer, RepointingScanner
from shepherd.sandbox.kernel import clone
from shepherd.store.files import checkout
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.trace import tree
from shepherd.trace.changes import GIT, WORK
from shepherd.trace.effects import Start
from shepherd.trace.tree import DIR, EMPTY, Entry

_TEMPLATE = "template"
_REST = 20  # Times as long as a scan takes.


@cache
def _boot() -> str:
    """Nothing here is synced, so a directory from before a restart may be torn."""
    if sys.platform == "darwin":
        return subprocess.run(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], capture_output=True, text=True).stdout
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def work_place(start: Start | None) -> bytes:
    """Where the root lies among the volumes. A folder of a repository lies inside the copy of that repository."""
    for number, top in enumerate(start.outside if start else ()):
        if start and start.root.startswith(top + "/"):
            return GIT + b"/%d" % number + os.fsencode(start.root[len(top) :])
    return WORK


class Slot:
    """One directory of the pool, in use while it is locked. `files` holds the volumes.

    `memory` is what its last scan saw. `clean` exists only while nothing has run since. It is scanned before each use
    all the same, as something else may have changed it.
    """

    def __init__(self, path: str, start: Start | None) -> None:
        self.path, self.files = path, f"{path}/files"
        self.work = f"{self.files}/{os.fsdecode(work_place(start))}"
        self.fd = -1
        self._rested = 0.0
        self.tree = EMPTY
        self._scanner = RepointingScanner(self.files)
        if start:
            outside = {real: f"{self.files}/git/{number}" for number, real in enumerate(start.outside)}
            self._scanner.repointer = Repointer({start.root: self.work, **outside})
        self.repointer = self._scanner.repointer

    def lock(self, *, wait: bool = True) -> bool:
        """Its keeper is given `fd` too, so the lock outlasts a killed driver until the run's processes are gone."""
        try:
            self.fd = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.path.samestat(os.fstat(self.fd), os.stat(self.path)):
                return True
        except (BlockingIOError, FileNotFoundError, NotADirectoryError):  # In use, or just taken away by `gc`.
            pass
        self.unlock(at_once=False)
        return False

    def unlock(self, *, at_once: bool = True) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            if at_once:
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def recall(self, batch: Batch) -> None:
        """Learn what the directory holds. If that cannot be known, empty it."""
        try:
            boot, places, self.tree, self._scanner.memory = marshal.loads(Path(self.path, "memory").read_bytes())
            if (boot, places) != (_boot(), self.repointer.places) or not batch.has(self.tree):
                raise ValueError
            Path(self.path, "clean").unlink(missing_ok=True)
            self.scan(batch)
        except (OSError, ValueError, EOFError, TypeError, ShepherdError):
            self.empty()

    def empty(self) -> None:
        for name in ("clean", "memory", "files"):
            checkout.remove(f"{self.path}/{name}")
        os.mkdir(self.files, 0o700)
        self.tree, self._scanner.memory = EMPTY, {}

    def scan(self, batch: Batch, reread: Collection[bytes] = ()) -> str:
        start = time.monotonic()
        self.tree = self._scanner.scan(batch, EMPTY, reread).id
        self._rested = start + _REST * (time.monotonic() - start)
        return self.tree

    def has_rested(self) -> bool:
        """Whether so long has passed since the last scan that one more costs little."""
        return time.monotonic() > self._rested

    def move(self, batch: Batch, target: str) -> None:
        old, self.tree = self.tree, EMPTY
        checkout.move(batch, os.fsencode(self.files), Entry(DIR, 0o700, old), Entry(DIR, 0o700, target))
        self.arrived(batch, old, target)

    def arrived(self, batch: Batch, old: str, target: str) -> None:
        """Repoint what was written, and have the next scan read just that."""
        top, memory = os.fsencode(self.files), self._scanner.memory
        if top in memory:
            memory[top] = EMPTY, target, memory[top][2]
        for name, _, after in tree.differences(batch, old, target):
            path = top + b"/" + name
            parent, _, base = path.rpartition(b"/")
            if parent in memory:
                memory[parent][2][base] = 0
            if (known := memory.pop(path, None)) and after and after.is_dir:
                memory[path] = EMPTY, after.id, known[2]
            if after:
                self.repointer.rewrite(path, after)
        self.tree = target

    def give_back(self, store: Store, *, exact: bool, idle: bool = True) -> None:
        """With `exact`, nothing has run since the last scan or move. With `idle`, no process is left in it."""
        try:
            if self.tree != EMPTY and store.objects.has(self.tree):
                record = _boot(), self.repointer.places, self.tree, self._scanner.memory
                Path(self.path, "memory").write_bytes(marshal.dumps(record))
                if exact and not self._scanner.saw_socket:
                    Path(self.path, "clean").write_text(self.tree)
        finally:
            self.unlock(at_once=idle)


def drop_damaged(store: Store) -> int:
    """Empty the idle directories that are not what their records say, and count them."""
    dropped = 0
    for clean in store.cache.directory.glob("copy/*/clean"):
        if (slot := Slot(str(clean.parent), None)).lock(wait=False):
            try:
                if any(integrity.newer(slot.files, clean.stat().st_ctime_ns)):
                    slot.empty()
                    dropped += 1
            finally:
                slot.unlock()
    return dropped


class Pool:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.directory = f"{store.cache.directory}/copy"

    def take(self, start: Start, target: Callable[[Batch], str], prefer: str | None) -> Slot:
        """A locked directory at the tree that `target` gives: the one named `prefer`, or else the last used."""
        os.makedirs(self.directory, exist_ok=True)
        slot = self._free(start, prefer)
        try:
            with self._store.batch() as batch:
                batch.hold_gc()
                wanted = target(batch)
                slot.recall(batch)
                if slot.tree == EMPTY and clone.works(self.directory):
                    self._clone(batch, slot, wanted)
                try:
                    slot.move(batch, wanted)
                except (OSError, Damaged):  # It was not what its record said, so begin again from nothing.
                    slot.empty()
                    slot.move(batch, wanted)
        except BaseException:
            slot.unlock()
            raise
        return slot

    def _free(self, start: Start, prefer: str | None) -> Slot:
        used = {}
        for item in os.scandir(self.directory):
            with suppress(OSError):
                if item.name != _TEMPLATE and not item.name.startswith("."):
                    used[item.path] = item.path == prefer, item.stat().st_mtime_ns
        with self._store.lock("copy"):
            for path in sorted(used, key=used.__getitem__, reverse=True):
                if os.path.isdir(path) and (slot := Slot(path, start)).lock(wait=False):
                    return slot
            while True:
                os.mkdir(path := f"{self.directory}/{os.urandom(3).hex()}")
                if (slot := Slot(path, start)).lock():
                    return slot

    def _clone(self, batch: Batch, slot: Slot, target: str) -> None:
        """Nothing ever runs in the template, so it can be cloned whenever the pool must grow."""
        os.makedirs(path := f"{self.directory}/{_TEMPLATE}", exist_ok=True)
        if not (template := Slot(path, None)).lock():
            return
        try:
            template.recall(batch)
            template.move(batch, target)
            os.rmdir(slot.files)
            clone.directory(template.files, slot.files)
            slot.arrived(batch, EMPTY, target)
        except (OSError, Damaged):
            template.empty()
            slot.empty()
        finally:
            template.give_back(self._store, exact=True)
