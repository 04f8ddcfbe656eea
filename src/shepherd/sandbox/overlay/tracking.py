"""Scanning only those directories of a large upper directory in which something happened.

An upper directory cannot be sealed while a process runs in it, so one that holds an installation would be walked at
every step.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from shepherd.sandbox.kernel import fanotify
from shepherd.sandbox.overlay.owners import LentScanner
from shepherd.store.files.scan import Memory
from shepherd.store.objects import Batch
from shepherd.trace.tree import EMPTY, Entry

TRACK_AT = 1000  # Entries. Fewer are walked in a few milliseconds.


@dataclass(eq=False)
class _Directory:
    """What the last scan found. `entry` is `None` once anything in it may have changed, at any depth."""

    parent: _Directory | None
    children: dict[bytes, _Directory] = field(default_factory=dict)
    memory: Memory = field(default_factory=dict)  # The scanner's, of this directory alone.
    files: set[bytes] = field(default_factory=set)  # Named as in `reread`. Some may be gone.
    inode: int = 0
    lower: Entry | None = None
    entry: Entry | None = None
    count: int = 0
    unmarked: bool = False  # Whether something in it has no mark, so that it is scanned every time.

    def outdate(self) -> None:
        directory: _Directory | None = self
        while directory:
            directory.entry, directory = None, directory.parent

    def walk(self) -> Iterator[_Directory]:
        todo = [self]
        for directory in todo:
            yield directory
            todo += directory.children.values()


class TrackingScanner(LentScanner):
    """Gives what a full scan would. Each file and directory has a mark, and what cannot have one is scanned every time.

    Nothing may write during a scan. The kernel reports no store to a mapping, nor a `splice`, until the file is closed, so
    the directories of files in `reread` or `being_written` are always scanned. It never reports the new time that ext4 can
    give a directory in which a rename has failed, so that is committed only with the directory's next scan.
    """

    being_written: Collection[bytes] | None = ()  # Named as in `reread`, or `None` for all files.
    _listener: fanotify.Listener | None = None
    _top: _Directory | None = None

    def track(self) -> None:
        """Begin with the next scan, if the kernel allows."""
        if not self._listener and fanotify.sees_through_overlays():
            with suppress(OSError):
                self._listener = fanotify.Listener()
                self._holders: dict[bytes, tuple[_Directory, ...]] = {}  # By handle.
                self._in_use: set[bytes] | None = set()

    def stop_tracking(self) -> None:
        for directory in self._all():
            self.memory |= directory.memory
        listener, self._listener, self._top = self._listener, None, None
        if listener:
            listener.close()

    def _all(self) -> Iterator[_Directory]:
        return self._top.walk() if self._top else iter(())

    def scan(self, batch: Batch, beneath: str = EMPTY, reread: Collection[bytes] = ()) -> Entry:
        if self._listener:
            in_use = None if self.being_written is None else {*reread, *self.being_written}
            new = None if in_use is None else in_use - (self._in_use or set())
            for mask, handle in self._listener.events():
                new = None if mask & fanotify.OVERFLOW else new
                for directory in self._holders.get(handle, ()):
                    directory.outdate()
                if mask & fanotify.DELETED:
                    self._holders.pop(handle, None)
            for directory in self._all() if new is None or new else ():
                if new is None or not directory.files.isdisjoint(new):
                    directory.outdate()
            self._in_use = in_use
        self._here: _Directory | None = None
        self._earlier = {self.path: self._top} if self._top else {}  # The children that `_here` had.
        return super().scan(batch, beneath, reread)

    def _directory(self, path: bytes, status: os.stat_result, lower: Entry | None, depth: int) -> Entry:
        if not self._listener:
            return super()._directory(path, status, lower, depth)
        parent, earlier = self._here, self._earlier
        here = earlier.get(path) or _Directory(parent)
        if here.inode not in (0, status.st_ino):
            here = _Directory(parent)
        if parent:
            parent.children[path] = here
        else:
            self._top = here
        if here.entry and here.lower == lower:
            self.count += here.count
            return here.entry

        self._here, self._earlier, here.children = here, here.children, {}
        self.memory |= here.memory
        began, here.entry, here.inode = self.count, None, status.st_ino
        try:
            entry = super()._directory(path, status, lower, depth)
        finally:
            self._here, self._earlier = parent, earlier
        self._mark(here, path)
        here.memory, here.lower, here.count = {path: self._next[path]}, lower, self.count - began
        is_quiet = not here.unmarked and self._in_use is not None and here.files.isdisjoint(self._in_use)
        if is_quiet and all(child.entry for child in here.children.values()):
            here.entry = entry
        return entry

    def _mark(self, here: _Directory, path: bytes) -> None:
        """Mark a directory, which may have the number of one that is gone, and each file in it that may be new."""
        if here.unmarked:
            return
        assert self._listener
        marked = here.memory[path][2] if here.memory else {}
        try:
            handles = [self._listener.mark(path, directory=True)]
            for name, signature in self._next[path][2].items():
                if (signature <= 0 or signature != marked.get(name)) and (file := path + b"/" + name) not in here.children:
                    if not stat.S_ISCHR((status := os.lstat(file)).st_mode):  # Only its directory changes with a whiteout.
                        handles.append(self._listener.mark(file, directory=False))
                        here.files |= {name, b"/%d" % status.st_ino}
        except OSError:  # Its mode closes it, the user has no more marks, or the filesystem has no handles.
            here.unmarked = True
            return
        for handle in handles:
            if here not in (holders := self._holders.get(handle, ())):
                self._holders[handle] = (*holders, here)
