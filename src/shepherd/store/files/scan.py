"""From a directory to a tree, reading only the files that changed since the last scan."""

import errno
import os
import stat
import time
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager

from shepherd.errors import ShepherdError
from shepherd.store.objects import Batch
from shepherd.trace import tree
from shepherd.trace.tree import EMPTY, Entry

MAX_DEPTH, MAX_ENTRIES, MAX_FILE = 200, 5_000_000, 64 << 30
OPAQUE_XATTR = "user.overlay.opaque"
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# A file changed this recently could change again without a new time, so it is read again next time.
_TICK_NS, _COARSE_TICK_NS = 12_000_000, 2_000_000_000

_LATEST_NS = (1 << 63) - 1

# For each directory: the tree beneath it, the tree it gave, and a signature for each name.
Memory = dict[bytes, tuple[str, str, dict[bytes, int]]]


class Scanner:
    """Scans one directory again and again.

    With `layer`, it is an overlay's upper directory: it holds what differs from a tree beneath,
    with whiteouts. With `over_host` those stay in the tree, as they may hide the host's files.
    With `ours`, no user's hand is on it: a path that its mode closes is opened for a moment, and
    owners are kept. `skip` leaves out paths, and `names` leaves out a name at any depth. With
    `unreadable`, a path that may not be read is given to that, and gets the entry that it returns.
    """

    def __init__(
        self,
        path: str | bytes,
        *,
        layer: bool = False,
        over_host: bool = False,
        ours: bool = True,
        skip: Container[bytes] = (),
        unreadable: Callable[[bytes], Entry | None] | None = None,
        names: Collection[bytes] = (),
        progress: Callable[[int], None] | None = None,
    ) -> None:
        self.path = os.fsencode(path)
        self.memory: Memory = {}
        self.count = 0
        self.saw_socket = False
        self._layer, self._over_host, self._ours = layer, over_host, ours
        self._skip, self._names, self._progress = skip, names, progress
        self._unreadable = unreadable
        self._owners = ours and os.geteuid() == 0

    def scan(self, batch: Batch, beneath: str = EMPTY, reread: Collection[bytes] = ()) -> Entry:
        """The directory's entry. `reread` has files that may have changed with no new time: names, or `/` and an inode."""
        self._batch, self._reread, self._now = batch, reread, time.time_ns()
        self._linked: set[bytes] = set()  # The inodes of those that have other names too.
        self._next: Memory = {}
        self.count = 0
        try:
            entry = self._directory(self.path, os.lstat(self.path), Entry(tree.DIR, 0, beneath), 0)
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            raise self._refusal("A path is too long for this system", error.filename, "Shorten it.") from None
        self.memory = self._next
        return self.scan(batch, beneath, {*reread, *self._linked}) if self._linked.difference(reread) else entry

    def _must_reread(self, name: bytes, status: os.stat_result) -> bool:
        inode = b"/%d" % status.st_ino
        if name in self._reread and status.st_nlink > 1:
            self._linked.add(inode)
        return name in self._reread or inode in self._reread

    def _refusal(self, what: str, path: bytes, hint: str) -> ShepherdError:
        shown = os.fsdecode(path[len(self.path) + 1 :]) or "."
        hint = f"The step was dropped. {hint}" if self._ours else f"{hint} Or grant only directories that leave it out."
        return ShepherdError(f"{what}, at {shown[:80]}{'..' * (len(shown) > 80)}.", hint)

    def _entry(self, kind: str, status: os.stat_result, oid: str = tree.NO_ID, size: int = 0) -> Entry:
        owner = (status.st_uid, status.st_gid) if self._owners else (0, 0)
        return Entry(kind, stat.S_IMODE(status.st_mode), oid, size, mtime(status), *owner)

    @contextmanager
    def _opened(self, path: bytes, status: os.stat_result, bits: int) -> Iterator[None]:
        os.chmod(path, status.st_mode | bits)
        try:
            yield
        finally:
            os.chmod(path, status.st_mode)

    def _directory(self, path: bytes, status: os.stat_result, lower: Entry | None, depth: int) -> Entry:
        if depth > MAX_DEPTH:
            raise self._refusal(f"Directories nest more than {MAX_DEPTH} deep", path, "Do without the deepest ones.")
        if self._ours and status.st_mode & 0o500 != 0o500 and not self._owners:
            with self._opened(path, status, 0o500):
                return self._listed(path, status, lower, depth)
        return self._listed(path, status, lower, depth)

    def _listed(self, path: bytes, status: os.stat_result, lower: Entry | None, depth: int) -> Entry:
        batch = self._batch
        opaque = self._layer and depth > 0 and _is_opaque(path)
        beneath = EMPTY if opaque else tree.inside(lower)
        known_beneath, result, known = self.memory.get(path) or (None, EMPTY, {})
        if known_beneath != beneath:
            result, known = beneath, {}
        edits: dict[bytes, Entry | None] = {}
        signatures: dict[bytes, int] = {}
        with os.scandir(path) as listing:
            items = list(listing)
        if self.count + len(items) > MAX_ENTRIES:
            raise self._refusal(f"There are more than {MAX_ENTRIES:,} files", path, "Do with fewer.")
        for item in items:
            name = item.name
            if name in self._names or (self._skip and item.path in self._skip):
                continue
            try:
                found = item.stat(follow_symlinks=False)
                if stat.S_ISDIR(found.st_mode):
                    below = tree.child(batch, beneath, name) if self._layer else None
                    entry = self._directory(item.path, found, below, depth + 1)
                    signature = hash((int(entry.id, 16), ord(entry.kind), entry.mode, *entry[4:]))
                    if known.get(name) != signature:
                        edits[name] = entry
                else:
                    changed = found.st_ctime_ns
                    signature = hash((found.st_ino, changed, found.st_mtime_ns, found.st_size, found.st_mode))
                    if (self._reread and self._must_reread(name, found)) or known.get(name) != signature:
                        edits[name] = self._leaf(item.path, found)
                        if self._now - changed < (_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS):
                            signature = 0
            except (FileNotFoundError, NotADirectoryError):
                continue  # It went while we looked.
            except PermissionError:
                if self._unreadable is None:
                    raise
                edits[name], signature = self._unreadable(item.path), 0
            signatures[name] = signature
        for name in known.keys() - signatures.keys():
            edits[name] = tree.child(batch, beneath, name)
        result = tree.update(batch, result, edits)
        self._next[path] = beneath, result, signatures
        self.count += len(items)
        if self._progress:
            self._progress(self.count)
        hides = self._over_host and (opaque or (lower is not None and lower.kind != tree.DIR))
        return self._entry(tree.OPAQUE if hides else tree.DIR, status, result)

    def _leaf(self, path: bytes, status: os.stat_result) -> Entry | None:
        mode = status.st_mode
        if stat.S_ISREG(mode):
            if status.st_size > MAX_FILE:
                raise self._refusal(f"A file is larger than {MAX_FILE >> 30} GiB", path, "Keep it elsewhere.")
            if self._ours and not mode & 0o400 and not self._owners:
                with self._opened(path, status, 0o400):
                    fd = os.open(path, _OPEN)
            else:
                fd = os.open(path, _OPEN)
            try:
                return self._entry(tree.FILE, status, *self._batch.put_fd(fd, status.st_size))
            finally:
                os.close(fd)
        if stat.S_ISLNK(mode):
            target = os.readlink(path)
            return self._entry(tree.LINK, status, self._batch.put(target), len(target))._replace(mode=0o777)
        if stat.S_ISFIFO(mode):
            return self._entry(tree.FIFO, status)
        self.saw_socket |= stat.S_ISSOCK(mode)
        return Entry(tree.WHITEOUT, 0) if self._over_host else None  # A whiteout, a socket or a device.


def mtime(status: os.stat_result) -> int:
    """A file's time, or the nearest that a tree can hold: from the year 1677 to 2262."""
    return max(-_LATEST_NS, min(status.st_mtime_ns, _LATEST_NS))


def _is_opaque(path: bytes) -> bool:
    return OPAQUE_XATTR in os.listxattr(path) and os.getxattr(path, OPAQUE_XATTR) == b"y"
