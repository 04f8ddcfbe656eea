"""From a directory to a tree, reading only the files that changed since the last scan."""

import errno
import os
import stat
import time
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager

from shepherd.errors import ShepherdError
from shepherd.store.files import native
from shepherd.store.objects import INLINE, Batch
from shepherd.trace import tree
from shepherd.trace.tree import EMPTY, Entry

MAX_DEPTH, MAX_ENTRIES, MAX_FILE = 200, 5_000_000, 64 << 30
OPAQUE_XATTR = "user.overlay.opaque"
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# A file changed this recently could change again without a new time, so it is read again next time.
_TICK_NS, _COARSE_TICK_NS = 12_000_000, 2_000_000_000
_WORTH_WAITING = 8 << 20  # A file so large takes longer to read again than that tick takes to pass.
_CLOCK_OF_FILES = 5  # Linux's CLOCK_REALTIME_COARSE, from which a local filesystem takes its times.
_READ_AT_ONCE = 128  # Small files.
_LONG_PATH = 3800  # Past this, each file is opened by its whole path, so that one which is too long is refused.

_LATEST_NS = (1 << 63) - 1

# For each directory: the tree beneath it, the tree it gave, and a signature for each name.
Memory = dict[bytes, tuple[str, str, dict[bytes, int]]]
_Edits = dict[bytes, Entry | None]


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
        self._skip_in: dict[bytes, list[bytes]] = {}  # By directory, where `skip` can be listed.
        for skipped in skip if isinstance(skip, Collection) else ():
            parent, _, name = skipped.rpartition(b"/")
            self._skip_in.setdefault(parent + b"/", []).append(name)
        self._asks_skip = not isinstance(skip, Collection)
        self._unreadable = unreadable
        self._owners = ours and os.geteuid() == 0

    def scan(self, batch: Batch, beneath: str = EMPTY, reread: Collection[bytes] = ()) -> Entry:
        """The directory's entry. `reread` has files that may have changed with no new time: names, or `/` and an inode."""
        self._batch, self._reread, self._now = batch, reread, time.time_ns()
        self._linked: set[bytes] = set()  # The inodes of those that have other names too.
        self._by_inode = any(name.startswith(b"/") for name in reread)
        self._next: Memory = {}
        self._surveyed = {} if self._layer else native.survey_all(list(self.memory))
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
        listing = self._surveyed.pop(path, None) or native.survey(path)
        prefix = path if path.endswith(b"/") else path + b"/"
        if self.count + len(listing.names) > MAX_ENTRIES:
            raise self._refusal(f"There are more than {MAX_ENTRIES:,} files", path, "Do with fewer.")
        signatures = listing.signatures()
        for name in self._left_out(prefix, listing.names):
            signatures.pop(name, None)
        if self._by_inode or self._reread:
            for name in [name for name in signatures if self._by_inode or name in self._reread]:
                signatures[name] = native.UNKNOWN
        edits: _Edits = {}
        if signatures != known:
            todo = [name for name, signature in signatures.items() if known.get(name) != signature]
            self._small_files(prefix, listing, todo, signatures, edits)
            for name in [name for name in todo if name not in edits]:
                try:
                    signatures[name] = self._one(prefix, name, beneath, result, known.get(name), edits, depth)
                except (FileNotFoundError, NotADirectoryError):
                    del signatures[name]  # It went while we looked.
                except PermissionError:
                    if self._unreadable is None:
                        raise
                    edits[name], signatures[name] = self._unreadable(prefix + name), 0
            for name in known.keys() - signatures.keys():
                edits[name] = tree.child(batch, beneath, name)
            result = tree.update(batch, result, edits)
        self._next[path] = beneath, result, signatures
        self.count += len(listing.names)
        if self._progress:
            self._progress(self.count)
        hides = self._over_host and (opaque or (lower is not None and lower.kind != tree.DIR))
        return self._entry(tree.OPAQUE if hides else tree.DIR, status, result)

    def _left_out(self, prefix: bytes, names: list[bytes]) -> list[bytes]:
        if self._asks_skip:
            return [name for name in names if name in self._names or prefix + name in self._skip]
        return [*self._names, *self._skip_in.get(prefix, ())]

    def _one(
        self,
        prefix: bytes,
        name: bytes,
        beneath: str,
        last: str,
        known: int | None,
        edits: _Edits,
        depth: int,
    ) -> int:
        """Give a name's signature. Unless that is `known`, add it to `edits`. `last` is its directory as it was."""
        found = os.lstat(path := prefix + name)
        if stat.S_ISDIR(found.st_mode):
            below = tree.child(self._batch, beneath, name) if self._layer else None
            entry = self._directory(path, found, below, depth + 1)
            signature = hash((int(entry.id, 16), ord(entry.kind), entry.mode, *entry[4:]))
            if known != signature:
                edits[name] = entry
            return signature
        signature = native.signature(found)
        if not (self._reread and self._must_reread(name, found)) and known == signature:
            return signature
        now, earlier = self._now, None
        if found.st_size >= _WORTH_WAITING:
            now = _await_tick(found.st_ctime_ns, is_local=self._layer)
        if found.st_size > 4 * INLINE:
            earlier = tree.child(self._batch, last, name)
        edits[name] = self._leaf(path, found, earlier.id if earlier else None)
        return signature if _has_settled(found.st_ctime_ns, now) else 0

    def _is_plain(self, prefix: bytes, name: bytes) -> bool:
        """Whether a small file may be read without `_leaf` and `_entry`. A subclass that changes those must say."""
        return True

    def _small_files(
        self,
        prefix: bytes,
        listing: native.Listing,
        todo: list[bytes],
        signatures: dict[bytes, int],
        edits: _Edits,
    ) -> None:
        """Add to `edits` those of `todo` that can be read in bulk."""
        names = [name for name in todo if signatures[name] != native.UNKNOWN]
        if not names or len(prefix) > _LONG_PATH:
            return
        found, owners, now = listing.statuses(), self._owners, self._now
        names = [n for n in names if stat.S_ISREG(found[n][1]) and found[n][2] <= INLINE and self._is_plain(prefix, n)]
        for at in range(0, len(names), _READ_AT_ONCE):
            some = names[at : at + _READ_AT_ONCE]
            ids = self._batch.put_many(native.read(prefix, some, [found[name][2] for name in some]))
            for name, oid in zip(some, ids, strict=False):
                _, mode, size, modified, changed, uid, gid = found[name]
                edits[name] = Entry(tree.FILE, mode & 0o7777, oid, size, modified, uid * owners, gid * owners)
                if not _has_settled(changed, now):
                    signatures[name] = 0

    def _leaf(self, path: bytes, status: os.stat_result, like: str | None = None) -> Entry | None:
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
                return self._entry(tree.FILE, status, *self._batch.put_fd(fd, status.st_size, like))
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


def _has_settled(changed: int, now: int) -> bool:
    return now - changed >= (_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS)


def _await_tick(changed: int, *, is_local: bool) -> int:
    """Wait until a file that changed just now would get a new time for a new change. Gives a time for `_has_settled`."""
    while 0 < changed + _TICK_NS - time.time_ns() <= _TICK_NS:
        if is_local and time.clock_gettime_ns(_CLOCK_OF_FILES) > changed:
            return changed + _TICK_NS
        time.sleep(0.001)
    return time.time_ns()


def _is_opaque(path: bytes) -> bool:
    return OPAQUE_XATTR in os.listxattr(path) and os.getxattr(path, OPAQUE_XATTR) == b"y"
