"""Content-addressed objects. Small ones are rows, larger ones files, the largest lists of chunks.

An object exists once it has a row. Files are synced before their rows are written, and rows are
written no later than whatever refers to them, so a crash leaves at worst a file that nothing names.
"""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

from shepherd.errors import Damaged
from shepherd.store import chunks
from shepherd.store.database import Database, disk_error, sync
from shepherd.store.directory import Followed
from shepherd.store.locks import Lock
from shepherd.store.threads import Threads

GC_LOCK = "gc.lock"
INLINE = 64 << 10
_HELD_BYTES, _HELD_OBJECTS = 24 << 20, 20_000
_EARLY_BYTES = 4 << 20  # So much in small files is worth a transaction in another thread.
_AT_ONCE = 250  # Objects in one statement. SQLite before 3.32 takes 999 values.
_LENT = 1024
_Row = tuple[int, bytes | None, bytes | None]  # size, data, chunks


class Objects:
    """Reads objects, and checks each against its id."""

    def __init__(self, db: Database, directory: Followed) -> None:
        self.db, self._directory = db, directory
        self._lent: dict[str, bytes] = {}

    def lend(self, derived: dict[str, bytes]) -> None:
        """Let the next few diffs be read, although one side of them is a merge that was never stored."""
        self._lent = (self._lent if len(self._lent) < _LENT else {}) | derived

    @property
    def directory(self) -> Path:
        return self._directory.path

    def file(self, oid: str) -> str:
        return f"{self.directory}/objects/{oid[:2]}/{oid[2:]}"

    def row(self, oid: str) -> _Row | None:
        rows = self.db.query("SELECT size, data, chunks FROM objects WHERE id=?", bytes.fromhex(oid))
        if rows and not all(map(isinstance, rows[0], (int, bytes | None, bytes | None))):
            raise Damaged(f"object {oid} has a malformed entry in the index")
        return rows[0] if rows else None

    def has(self, oid: str) -> bool:
        return bool(self.db.query("SELECT 1 FROM objects WHERE id=?", bytes.fromhex(oid)))

    def get(self, oid: str) -> bytes:
        return b"".join(self.stream(oid))

    def _select(self, columns: str, digests: Sequence[bytes]) -> dict[bytes, object]:
        found: dict[bytes, object] = {}
        for at in range(0, len(digests), _AT_ONCE):
            some = digests[at : at + _AT_ONCE]
            found.update(
                self.db.query(f"SELECT id, {columns} FROM objects WHERE id IN ({','.join('?' * len(some))})", *some)
            )
        return found

    def get_many(self, ids: Sequence[str]) -> list[bytes]:
        """Like `get` for each, and quicker for small ones."""
        found = self._select("data", digests := list(map(bytes.fromhex, ids)))
        return [
            data
            if isinstance(data := found.get(digest), bytes) and sha256(data).digest() == digest
            else self.get(digest.hex())
            for digest in digests
        ]

    def pieces(self, oid: str) -> list[tuple[bytes, int]]:
        """The hash and size of each chunk of a published object. A missing one has the size 0."""
        row = Objects.row(self, oid)
        sizes = self._select("size", digests := [bytes.fromhex(part) for part in split_ids((row and row[2]) or b"")])
        return [(digest, size if isinstance(size := sizes.get(digest), int) else 0) for digest in digests]

    def stream(self, oid: str) -> Iterator[bytes]:
        row = self.row(oid)
        if row is None and (lent := self._lent.get(oid)) is not None:
            row = len(lent), lent, None
        if row is None:
            raise Damaged(f"object {oid} is missing")
        size, data, parts = row
        if parts is not None:
            for part in split_ids(parts):
                size -= len(piece := self.get(part))
                yield piece
            if size:
                raise Damaged(f"object {oid} has the wrong length")
            return
        if data is None:
            data = self._read_file(oid)
        if len(data) != size or sha256(data).hexdigest() != oid:
            raise Damaged(f"object {oid} does not match its hash")
        yield data

    def _read_file(self, oid: str) -> bytes:
        try:
            with open(self.file(oid), "rb") as file:
                return file.read()
        except FileNotFoundError:
            raise Damaged(f"object {oid} is missing") from None
        except OSError as error:
            raise disk_error(error, self.file(oid)) from error

    def require(self, oid: str) -> None:
        """Raise unless all of an object is there. Its bytes are not read."""
        row = self.row(oid)
        if row is None or (row[1] is None and row[2] is None and not os.path.exists(self.file(oid))):
            raise Damaged(f"object {oid} is missing")
        for part in split_ids(row[2] or b""):
            self.require(part)


def split_ids(joined: bytes) -> list[str]:
    return [joined[at : at + 32].hex() for at in range(0, len(joined), 32)]


def _insert(db: Database, blobs: dict[str, bytes]) -> None:
    """Many to a statement, as SQLite takes the interpreter's lock again after each."""
    values = [value for oid, data in blobs.items() for value in (bytes.fromhex(oid), len(data), data)]
    with db.transaction():
        for at in range(0, len(values), 3 * _AT_ONCE):
            some = values[at : at + 3 * _AT_ONCE]
            db.query(f"INSERT OR IGNORE INTO objects VALUES {','.join(['(?,?,?,NULL)'] * (len(some) // 3))}", *some)


def _write(path: str, data: bytes) -> None:
    """A file that is not whole and synced does not stay, so it can never be published."""
    try:
        with open(path, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except BaseException as error:
        Path(path).unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise disk_error(error, Path(path).parents[1]) from error
        raise


class _StoredChunks:
    """The files of a large object's chunks, to compare a new version with."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._buffer = bytearray()
        self._seen: set[bytes] = set()

    def _path(self, digest: bytes) -> str:
        return f"{self._folder}/{digest[:1].hex()}/{digest[1:].hex()}"

    def exists(self, digest: bytes) -> bool:
        return digest in self._seen or os.path.exists(self._path(digest))

    def equals(self, digest: bytes, data: memoryview) -> bool:
        """A file in the page cache is compared in about half the time that hashing takes. No other is waited for.

        Zeros are left to the hash, as they are what a damaged file is likely to hold.
        """
        if not hasattr(os, "RWF_NOWAIT") or not any(data[:64]):
            return False
        self._buffer = self._buffer or bytearray(chunks.LARGEST + 1)
        with suppress(OSError), open(self._path(digest), "rb", buffering=0) as file:
            self._seen.add(digest)
            size = os.preadv(file.fileno(), [self._buffer], 0, os.RWF_NOWAIT)
            return size == len(data) and self._buffer.startswith(data)
        return False


class Batch(Objects):
    """New objects, readable at once through the batch and published with what refers to them.

    Small objects wait in memory and are inserted by the publishing transaction itself, so `gc`
    cannot take one in between. A batch that relies on anything else that no run reaches yet (files,
    rows flushed early, or an object that it found there) holds `gc.lock`, shared, until it is
    published, or to the end of its `with` block.

    Threads write and sync the files, and insert the contents of many small files early. Those refer to nothing, so
    an object still has its row no later than one that refers to it.
    """

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects.db, objects._directory)
        self._rows: dict[str, _Row] = {}
        self._files: dict[str, str] = {}
        self._unsynced: set[str] = set()  # Directories.
        self._bytes = 0
        self._blobs: dict[str, bytes] = {}  # From `put_many`,
        self._sent: dict[str, bytes] = {}  # and those of them that a thread is inserting.
        self._blob_bytes = 0
        self._writers, self._inserter = Threads(8, 24), Threads(1, 1)
        self._side: Database | None = None  # The inserter's connection, so that ours can read meanwhile.
        self._mutex = threading.RLock()
        self._guard = Lock(GC_LOCK)
        self._entered = False

    def row(self, oid: str) -> _Row | None:
        if (data := self._blobs.get(oid)) is not None or (data := self._sent.get(oid)) is not None:
            return len(data), data, None
        return self._rows.get(oid) or super().row(oid)

    def has(self, oid: str) -> bool:
        if oid in self._rows or oid in self._blobs or oid in self._sent:
            return True
        self.hold_gc()  # The caller will not put what is there, though no run may reach it.
        return super().has(oid)

    def file(self, oid: str) -> str:
        with self._mutex:
            if oid in self._files:
                self._writers.wait()
            return self._files.get(oid) or super().file(oid)

    def hold_gc(self) -> None:
        """Keep `gc` from freeing anything until this batch is published."""
        with self._mutex:
            try:
                if not self._guard.held:
                    self._guard = Lock(f"{self.directory}/{GC_LOCK}")
                    self._guard.acquire(shared=True)
            except OSError as error:
                raise disk_error(error, self.directory) from error

    def put(self, data: bytes) -> str:
        if len(data) > chunks.LARGEST:
            return self.put_stream(io.BytesIO(data).read)[0]
        return self._put(sha256(data).hexdigest(), data)

    def _put(self, oid: str, data: bytes | memoryview) -> str:
        with self._mutex:
            if oid not in self._rows:
                if len(data) <= INLINE:
                    self._add(oid, (len(data), bytes(data), None))
                else:
                    self._put_file(oid, data)
        return oid

    def put_many(self, contents: Sequence[bytes]) -> list[str]:
        """Store the contents of files, of up to `INLINE` bytes each. No transaction may be open."""
        ids = [sha256(data).hexdigest() for data in contents]
        with self._mutex:
            self._blobs.update(zip(ids, contents, strict=True))
            self._blob_bytes += sum(map(len, contents)) + 200 * len(contents)
            if self._blob_bytes > (_EARLY_BYTES if self._inserter.idle else _HELD_BYTES):
                self.hold_gc()
                self._await_inserter()
                self._side = self._side or Database(Followed(self.directory))
                self._sent = self._blobs
                self._blobs, self._blob_bytes = {}, 0
                self._inserter.run(partial(self._insert_sent, self._side))
        return ids

    def _insert_sent(self, db: Database) -> None:
        _insert(db, self._sent)
        self._sent = {}

    def _await_inserter(self) -> None:
        try:
            self._inserter.wait()
        finally:
            self._blobs |= self._sent  # If it failed.

    def _close_inserter(self) -> None:
        self._inserter.close()
        side, self._side = self._side, None
        if side:
            side.close()

    def put_stream(self, read: Callable[[int], bytes]) -> tuple[str, int]:
        """Store all that `read` gives, in bounded memory. Gives its id and size."""
        return self._put_chunks(chunks.buffered(read))

    def _put_chunks(self, read_at: chunks.ReadAt, earlier: Sequence[tuple[bytes, int]] = ()) -> tuple[str, int]:
        """`earlier` is as in `chunks.split`, and `gc` must have been held off since it was read."""
        whole, size, parts = sha256(), 0, list[bytes]()
        last, stored = memoryview(b""), _StoredChunks(f"{self.directory}/objects")
        have_rows = {digest for digest, length in earlier if length}
        with Threads(1, 16) as hasher:
            for digest, piece in chunks.split(read_at, earlier, stored.equals):
                if len(parts) == 1:  # Most files have one chunk, whose hash is theirs.
                    whole.update(last)
                    whole.update(piece)
                elif parts:
                    hasher.run(partial(whole.update, piece))
                if parts and not (parts[-1] in have_rows and stored.exists(parts[-1])):
                    self._put(parts[-1].hex(), last)
                last, size = piece, size + len(piece)
                parts.append(digest)
        if len(parts) < 2:
            return self._put((parts[0] if parts else whole.digest()).hex(), last), size
        with self._mutex:
            self._put_tail(parts[-1].hex(), last, may_grow=bool(earlier))
            self._add(whole.hexdigest(), (size, None, b"".join(parts)))
        return whole.hexdigest(), size

    def _put_tail(self, oid: str, data: memoryview, *, may_grow: bool) -> None:
        """A file's last chunk. One that is there in small parts is put so again, as a repair may have removed one."""
        row = self.row(oid)
        if len(data) <= chunks.SMALLEST or not (row[2] if row else may_grow):
            self._put(oid, data)
        else:
            parts = [self._put(sha256(part).hexdigest(), part) for part in chunks.finely(data)]
            self._add(oid, (len(data), None, bytes.fromhex("".join(parts))))

    def put_fd(self, fd: int, size: int, like: str | None = None) -> tuple[str, int]:
        """Store an open file, which had `size` bytes when it was last seen. `like` may be an earlier version of it."""
        if size <= chunks.SMALLEST and len(data := os.read(fd, size + 1)) == size:
            return self.put(data), size
        earlier = []
        if like:
            self.hold_gc()
            with suppress(Damaged):
                earlier = self.pieces(like)
        if earlier:
            return self._put_chunks(partial(os.pread, fd), earlier)
        os.lseek(fd, 0, os.SEEK_SET)
        return self.put_stream(partial(os.read, fd))

    def _put_file(self, oid: str, data: bytes | memoryview) -> None:
        self.hold_gc()
        row = super().row(oid)
        if row and (row[2] is not None or os.path.exists(self.file(oid))):
            return
        temporary = f"{self.directory}/objects/new-{os.urandom(8).hex()}"
        self._writers.run(partial(_write, temporary, bytes(data)))
        self._files[oid] = temporary
        self._add(oid, (len(data), None, None))

    def _add(self, oid: str, row: _Row) -> None:
        self._rows[oid] = row
        self._bytes += len(row[1] or b"")
        if self._bytes > _HELD_BYTES or len(self._rows) > _HELD_OBJECTS:
            self.hold_gc()
            with self._flush():
                pass

    def _settle_files(self) -> None:
        self._writers.wait()
        self._unsynced |= {f"{self.directory}/objects"} if self._files else set()
        for oid, temporary in list(self._files.items()):
            if (folder := os.path.dirname(final := super().file(oid))) not in self._unsynced:
                os.makedirs(folder, exist_ok=True)
                self._unsynced.add(folder)
            os.rename(temporary, final)
            del self._files[oid]
        with self._writers:
            for folder in self._unsynced:
                self._writers.run(partial(sync, folder))
        self._unsynced.clear()

    @contextmanager
    def _flush(self) -> Iterator[None]:
        try:
            if self._files or self._unsynced:
                self._settle_files()
        except OSError as error:
            raise disk_error(error, self.directory) from error
        if self._side:
            self._await_inserter()
            self._close_inserter()
        with self.db.transaction():
            _insert(self.db, self._blobs)
            rows = [(bytes.fromhex(oid), *row) for oid, row in self._rows.items()]
            self.db.many("INSERT OR IGNORE INTO objects VALUES (?,?,?,?)", rows)
            yield
        self._rows, self._blobs, self._sent = {}, {}, {}
        self._bytes = self._blob_bytes = 0

    @contextmanager
    def publish(self) -> Iterator[None]:
        """One transaction for the objects and for the block, which must make them reachable."""
        with self._mutex:
            with self._flush():
                yield
            if not self._entered:
                self._guard.release()

    def abandon(self) -> None:
        with self._mutex:
            self._writers.close()
            self._close_inserter()
            for temporary in self._files.values():
                Path(temporary).unlink(missing_ok=True)
            self._rows, self._files, self._blobs, self._sent, self._unsynced = {}, {}, {}, {}, set()
            self._bytes = self._blob_bytes = 0
            self._guard.release()

    def __enter__(self) -> Batch:
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()
