"""The SQLite file: its schema, its format version, and its failures in plain words."""

import errno
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from shepherd.errors import Damaged, ShepherdError
from shepherd.store import holders
from shepherd.store.directory import Followed

FORMAT = 2
RESTORE = "Restore the store from a backup, or move its directory aside to start anew."
_PATIENCE = 120.0
_SHRINK_PAGES = 512
# A checkpoint syncs, so a thread makes one every so many writes. Under writes that never pause, the log cannot
# restart after it; then a commit makes the next itself, when the log is this long, and finds little left to copy.
_CHECKPOINT_WRITES, _LOG_PAGES = 200, 8000

# What format 2 adds: the paths that a commit changed, each followed by a NUL.
_CHANGED = "CREATE TABLE IF NOT EXISTS changed (id TEXT PRIMARY KEY, paths BLOB NOT NULL) WITHOUT ROWID"
_SCHEMA = f"""
{_CHANGED};
-- An object is in `data`, or is the pieces whose ids `chunks` lists, or else is a file in objects/.
CREATE TABLE objects (id BLOB PRIMARY KEY, size INTEGER NOT NULL, data BLOB, chunks BLOB);
-- `anchor` is a hint for the cache: a tree near this commit's that had layers.
CREATE TABLE commits (id TEXT PRIMARY KEY, parent TEXT, step INTEGER NOT NULL, run TEXT, anchor TEXT) WITHOUT ROWID;
CREATE TABLE runs (id TEXT NOT NULL UNIQUE, name TEXT NOT NULL UNIQUE, head TEXT NOT NULL, status TEXT NOT NULL,
                   info TEXT NOT NULL);
-- Heads that a revert left behind.
CREATE TABLE shelved (run TEXT NOT NULL, head TEXT NOT NULL, time REAL NOT NULL, PRIMARY KEY (run, head)) WITHOUT ROWID;
-- Effects that have begun and have no commit yet. `record` is an object.
CREATE TABLE intents (run TEXT NOT NULL, key TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (run, key)) WITHOUT ROWID;
-- Requests from other processes to the one that drives a run.
CREATE TABLE orders (id INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT NOT NULL, request TEXT NOT NULL, reply TEXT);
-- Objects kept for a reason other than a run. `kind` is 'trees', 'records' or 'blobs'.
CREATE TABLE roots (name TEXT PRIMARY KEY, kind TEXT NOT NULL, id TEXT NOT NULL) WITHOUT ROWID
"""


def disk_error(error: OSError | sqlite3.Error, path: object) -> ShepherdError:
    """What a failure to use the store means to its user."""
    name = getattr(error, "sqlite_errorname", "")
    full = name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
    if full or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        hint = "Every recorded step is safe. Free some space, or run `shepherd gc`, and try again."
        return ShepherdError(f"The disk that holds {path} is full.", hint)
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "no such table" in str(error):
        return Damaged(f"{path} cannot be read ({error})", RESTORE)
    if name.startswith("SQLITE_BUSY"):
        return ShepherdError(f"Another process has kept {path} locked.", "Let it finish or end it, and try again.")
    if name.startswith("SQLITE_READONLY"):
        return ShepherdError(f"{path} is read-only.", "Its runs can be read and exported. To change them, copy the project.")
    return ShepherdError(f"Cannot use {path}: {error}.", "Check its permissions and its disk, or choose another store.")


class Database:
    """One connection, shared by this process's threads.

    WAL with `synchronous=NORMAL` is the durability promise: a kill loses nothing that was
    committed, and a power cut loses at most the last few transactions, whole.
    """

    def __init__(self, directory: Followed) -> None:
        self._directory = directory
        self.read_only = not all(os.access(path, os.W_OK) or not path.exists() for path in (directory.path, self.path))
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._pid = os.getpid()
        self._writes = 0
        self.format = FORMAT  # The store's, when it was last read.
        self._checkpoint: threading.Thread | None = None
        self._connect()

    @property
    def path(self) -> Path:
        return self._directory.path / "index.db"

    def _address(self) -> str:
        if not self.read_only:
            return self.path.absolute().as_uri()
        # With no log there, SQLite would have to make one in order to read.
        return self.path.absolute().as_uri() + ("?mode=ro" if os.path.exists(f"{self.path}-shm") else "?immutable=1")

    def _connect(self) -> sqlite3.Connection:
        if self._connection and self._pid == os.getpid():
            return self._connection
        try:
            db = sqlite3.connect(self._address(), timeout=_PATIENCE, isolation_level=None, check_same_thread=False, uri=True)
            self.format = self._version(db)
            if not self.format:
                self._create(db)
            db.execute("PRAGMA synchronous=NORMAL")
            db.execute("PRAGMA secure_delete=FAST")  # Or else, in some builds, freeing space takes as much again.
            db.execute(f"PRAGMA wal_autocheckpoint={_LOG_PAGES}")
            db.execute("PRAGMA checkpoint_fullfsync=ON")
            db.execute("PRAGMA cache_size=-32768")
            db.execute("PRAGMA journal_size_limit=8388608")
            db.execute("PRAGMA busy_timeout=1000")  # `_execute` continues waiting.
        except sqlite3.Error as error:
            raise disk_error(error, self.path) from error
        self._connection, self._pid = db, os.getpid()
        return db

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            cause = f"{self.path.parent} is in store format {version}, and this Shepherd reads up to format {FORMAT}."
            raise ShepherdError(cause, "Upgrade Shepherd. The store was left as it is.")
        return version

    def _create(self, db: sqlite3.Connection) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                db.execute("PRAGMA auto_vacuum=INCREMENTAL")
                db.execute("PRAGMA journal_mode=WAL")
                break
            except sqlite3.OperationalError as error:  # A change of journal does not wait for its lock.
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        db.execute("BEGIN IMMEDIATE")
        if not self._version(db):
            for statement in _SCHEMA.split(";\n"):
                db.execute(statement)
            db.execute(f"PRAGMA user_version={FORMAT}")
        db.execute("COMMIT")

    def _execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Wait for another writer, unless that is stopped."""
        waiting, deadline = None, time.monotonic() + _PATIENCE
        while True:
            try:
                return self._connect().execute(sql, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
            waiting = waiting or holders.Waiting(f"{self.path}-shm", "the store's index")
            waiting.check()

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock:
            try:
                return self._execute(sql, parameters)
            except sqlite3.Error as error:
                raise disk_error(error, self.path) from error

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction():
            self._connect().executemany(sql, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing. A transaction inside another joins it."""
        with self._lock:
            db = self._connect()
            if db.in_transaction:
                yield
                return
            try:
                self._execute("BEGIN IMMEDIATE")
                is_raised = self.format < FORMAT and self._raise_format(db)
                yield
                db.execute("COMMIT")
                self.format = FORMAT
            except sqlite3.Error as error:
                raise disk_error(error, self.path) from error
            finally:
                if db.in_transaction:
                    db.rollback()
            if is_raised:
                import logging

                said = "The store is now in format %d, which earlier releases of Shepherd cannot open."
                logging.getLogger("shepherd").warning(said, FORMAT)
            self._writes += 1
            if self._writes >= _CHECKPOINT_WRITES and not (self._checkpoint and self._checkpoint.is_alive()):
                self._writes, self._checkpoint = 0, threading.Thread(target=self._copy_log, daemon=True)
                self._checkpoint.start()

    def _raise_format(self, db: sqlite3.Connection) -> bool:
        """Each format only adds to the last. The number changes with the first write, so reading locks no release out."""
        if self._version(db) == FORMAT:
            return False
        db.execute(_CHANGED)
        db.execute(f"PRAGMA user_version={FORMAT}")
        return True

    def _copy_log(self) -> None:
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", uri=True)) as db:
            db.executescript("PRAGMA checkpoint_fullfsync=ON; PRAGMA wal_checkpoint(PASSIVE)")

    def shrink(self) -> None:
        """Give free pages back to the disk, a few at a time, so that the log stays small and writers get their turn."""
        for _ in range(0, self.query("PRAGMA freelist_count")[0][0], _SHRINK_PAGES):
            with self._lock:
                try:
                    self._connect().executescript(f"PRAGMA incremental_vacuum({_SHRINK_PAGES}); PRAGMA wal_checkpoint")
                except sqlite3.Error as error:
                    raise disk_error(error, self.path) from error

    def sync(self) -> None:
        """Make all that is committed outlast a power cut."""
        with self._lock, suppress(FileNotFoundError):  # With no log, it is all in the main file, which is synced.
            sync(f"{self.path}-wal")

    def close(self) -> None:
        """Give the descriptors back. The next query connects again."""
        with self._lock:
            if self._connection and self._pid == os.getpid():
                if self._checkpoint:
                    self._checkpoint.join()
                self._connection.close()
            self._connection = None
            self._directory.close()


def sync(path: bytes | str | Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
