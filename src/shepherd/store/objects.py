"""Content-addressed objects. Small ones are rows, larger ones files, the largest lists of chunks.

An object exists once it has a row. Files are synced before their rows are written, and rows are
written no later than whatever refers to them, so a crash leaves at worst a file that nothing names.
"""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from shepherd.errors import Damaged
from shepherd.store import chunks
from shepherd.store.database import Database, disk_error, sync
from shepherd.store.directory import Followed
from shepherd.store.locks import Lock

GC_LOCK = "gc.lock"
INLINE = 64 << 10
_HELD_BYTES, _HELD_OBJECTS = 24 << 20, 20_000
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


class Batch(Objects):
    """New objects, readable at once through the batch and published with what refers to them.

    Small objects wait in memory and are inserted by the publishing transaction itself, so `gc`
    cannot take one in between. A batch that relies on anything else that no run reaches yet (files,
    rows flushed early, or an object that it found there) holds `gc.lock`, shared, until it is
    published, or to the end of its `with` block.
    """

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects.db, objects._directory)
        self._rows: dict[str, _Row] = {}
        self._files: dict[str, str] = {}
        self._bytes = 0
        self._mutex = threading.RLock()
        self._guard = Lock(GC_LOCK)
        self._entered = False

    def row(self, oid: str) -> _Row | None:
        return self._rows.get(oid) or super().row(oid)

    def has(self, oid: str) -> bool:
        if oid in self._rows:
            return True
        self.hold_gc()  # The caller will not put what is there, though no run may reach it.
        return super().has(oid)

    def file(self, oid: str) -> str:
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
        oid = sha256(data).hexdigest()
        with self._mutex:
            if oid not in self._rows:
                if len(data) <= INLINE:
                    self._add(oid, (len(data), data, None))
                else:
                    self._put_file(oid, data)
        return oid

    def put_stream(self, read: Callable[[int], bytes]) -> tuple[str, int]:
        """Store all that `read` gives, in bounded memory. Gives its id and size."""
        whole, size, parts = sha256(), 0, []
        for piece in chunks.split(read):
            whole.update(piece)
            size += len(piece)
            parts.append(self.put(piece))
        if len(parts) < 2:
            return parts[0] if parts else self.put(b""), size
        with self._mutex:
            self._add(whole.hexdigest(), (size, None, bytes.fromhex("".join(parts))))
        return whole.hexdigest(), size

    def put_fd(self, fd: int, size: int) -> tuple[str, int]:
        """Store an open file, which had `size` bytes when it was last seen."""
        if size <= INLINE and len(data := os.read(fd, size + 1)) == size:
            return self.put(data), size
        os.lseek(fd, 0, os.SEEK_SET)
        return self.put_stream(lambda count: os.read(fd, count))

    def _put_file(self, oid: str, data: bytes) -> None:
        self.hold_gc()
        row = super().row(oid)
        if row and (row[2] is not None or os.path.exists(self.file(oid))):
            return
        temporary = f"{self.directory}/objects/new-{os.urandom(8).hex()}"
        try:
            with open(temporary, "xb") as file:
                file.write(data)
        except OSError as error:
            Path(temporary).unlink(missing_ok=True)
            raise disk_error(error, self.directory) from error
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
        folders = {f"{self.directory}/objects"} if self._files else set()
        for temporary in self._files.values():
            sync(temporary)
        for oid, temporary in list(self._files.items()):
            folders.add(folder := os.path.dirname(final := super().file(oid)))
            os.makedirs(folder, exist_ok=True)
            os.rename(temporary, final)
            del self._files[oid]
        for folder in folders:
            sync(folder)

    @contextmanager
    def _flush(self) -> Iterator[None]:
        try:
            self._settle_files()
        except OSError as error:
            raise disk_error(error, self.directory) from error
        with self.db.transaction():
            rows = [(bytes.fromhex(oid), *row) for oid, row in self._rows.items()]
            self.db.many("INSERT OR IGNORE INTO objects VALUES (?,?,?,?)", rows)
            yield
        self._rows, self._bytes = {}, 0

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
            for temporary in self._files.values():
                Path(temporary).unlink(missing_ok=True)
            self._rows, self._files, self._bytes = {}, {}, 0
            self._guard.release()

    def __enter__(self) -> Batch:
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()
