"""A store: its directory, and the index of runs and commits. Many processes may share one."""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from shepherd.errors import Damaged, ShepherdError
from shepherd.store.cache import PULLED, Cache
from shepherd.store.database import RESTORE, Database, disk_error
from shepherd.store.directory import Followed
from shepherd.store.locks import Lock
from shepherd.store.objects import GC_LOCK, Batch, Objects
from shepherd.store.runs import APPLIED, TRANSITIONS, InfoChange, RunInfo, RunRecord, Status
from shepherd.trace.commit import Commit
from shepherd.trace.objects import load_record

RESERVE, _RESERVED = "reserve", 512 << 10


class Store:
    def __init__(self, directory: Path) -> None:
        self._directory = Followed(directory)
        try:
            if not (directory / "index.db").exists() or not (directory / "index.db").stat().st_size:
                self._create()
        except OSError as error:
            raise disk_error(error, directory) from error
        self.db = Database(self._directory)
        self.objects = Objects(self.db, self._directory)

    @property
    def directory(self) -> Path:
        return self._directory.path

    @cached_property
    def cache(self) -> Cache:
        (cache := Cache.of(self.directory)).make()
        return cache

    @property
    def private_paths(self) -> list[str]:
        """What no run may see, and no snapshot holds: the store, the caches of all stores, and pulled images."""
        caches = self.cache.directory.parent
        return [str(self.directory), str(caches), str(caches.with_name(PULLED))]

    def keep_reserve(self) -> None:
        """Hold some space for `gc` to give back, since on a full disk not even the index opens."""
        if not (path := self.directory / RESERVE).exists():
            with suppress(OSError):
                path.write_bytes(os.urandom(_RESERVED))  # No filesystem can compress that.

    def free_unfinished(self) -> None:
        """Delete the files that killed processes were writing. Whoever writes one holds `gc.lock`."""
        with suppress(OSError):
            if files := list(self.directory.glob("objects/new-*")):
                if (guard := Lock(self.directory / GC_LOCK)).acquire(wait=False):
                    with guard:
                        for file in files:
                            file.unlink(missing_ok=True)

    def _create(self) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        names = os.listdir(self.directory)
        if names and not {".gitignore", "locks"} >= set(names) - {"lost+found"} and "locks" not in names:
            cause = f"{self.directory} holds files, and is not a Shepherd store."
            raise ShepherdError(cause, "Choose an empty or new directory for the store.")
        if "objects" in names and os.listdir(self.directory / "objects"):
            raise Damaged(f"{self.directory / 'index.db'} is gone", RESTORE)
        self.directory.chmod(0o700)
        (self.directory / "locks").mkdir(exist_ok=True)
        (self.directory / "objects").mkdir(exist_ok=True)
        (self.directory / ".gitignore").write_text("*\n")

    def batch(self) -> Batch:
        return Batch(self.objects)

    def lock(self, name: str) -> Lock:
        if not os.path.isdir(folder := f"{self.directory}/locks"):
            with suppress(OSError):  # The store is read-only or gone, which taking the lock will show.
                os.mkdir(folder)
        return Lock(f"{folder}/{name}")

    # Commits

    def commit(self, oid: str) -> Commit:
        return Commit(self.objects, oid)

    def index_commit(self, oid: str, parent: str | None, step: int, run: str | None, anchor: str | None) -> None:
        self.db.query("INSERT OR IGNORE INTO commits VALUES (?,?,?,?,?)", oid, parent, step, run, anchor)

    def index_paths(self, oid: str, paths: Sequence[str] | None) -> None:
        """Note the paths that a step changed, so that a search need not compare its trees."""
        if paths is not None:
            self.db.query("INSERT OR IGNORE INTO changed VALUES (?,?)", oid, os.fsencode("\0".join([*paths, ""])))

    def changed_paths(self, ids: Sequence[str]) -> dict[str, list[str]]:
        """Only for those of the commits whose paths were noted."""
        if self.db.format < 2:
            return {}
        rows = self.db.query("SELECT id, paths FROM changed WHERE id IN (SELECT value FROM json_each(?))", json.dumps(ids))
        return {oid: os.fsdecode(paths).split("\0")[:-1] for oid, paths in rows}

    def anchor(self, oid: str) -> str | None:
        rows = self.db.query("SELECT anchor FROM commits WHERE id=?", oid)
        return rows[0][0] if rows else None

    def maker(self, oid: str) -> str | None:
        """The run that first had a commit. It may be gone."""
        rows = self.db.query("SELECT run FROM commits WHERE id=?", oid)
        return rows[0][0] if rows else None

    def commits_like(self, prefix: str) -> list[str]:
        rows = self.db.query("SELECT id FROM commits WHERE id >= ? AND id < ? LIMIT 5", prefix, prefix + "g")
        return [oid for (oid,) in rows]

    def ancestry(self, head: str, since: int = 0) -> list[str]:
        """The ids of the steps from `since` to `head`, in order."""
        rows = self.db.query(
            """WITH RECURSIVE line(id, parent, step) AS (
                 SELECT id, parent, step FROM commits WHERE id=? UNION ALL
                 SELECT c.id, c.parent, c.step FROM commits c JOIN line ON c.id=line.parent
                 WHERE line.step > ? AND c.step = line.step - 1)
               SELECT id, step FROM line""",
            head,
            since,
        )
        if not rows or rows[-1][1] > since:
            raise Damaged(f"the history of commit {head} is incomplete")
        return [oid for oid, _ in reversed(rows)]

    # Runs

    def _runs(self, where: str, *parameters: object) -> list[RunRecord]:
        rows = self.db.query(f"SELECT id, name, head, status, info FROM runs {where}", *parameters)
        try:
            return [
                RunRecord(rid, name, head, status, RunInfo.from_json(json.loads(info)))
                for rid, name, head, status, info in rows
            ]
        except (ValueError, TypeError, AttributeError) as error:
            raise Damaged("a run's entry in the index cannot be read") from error

    def runs(self) -> list[RunRecord]:
        return self._runs("ORDER BY rowid")

    def run(self, id_or_name: str) -> RunRecord | None:
        if not id_or_name.isprintable():  # No name is, and SQLite takes no surrogate.
            return None
        rows = self._runs("WHERE id=?", id_or_name) or self._runs("WHERE name=?", id_or_name)
        return rows[0] if rows else None

    def check_name(self, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+/-]{0,99}", name):
            raise ShepherdError(f"{name!r} cannot name a run.", "Use up to 100 letters, digits and . _ + / -")
        if self.run(name):
            raise ShepherdError(f"A run named {name} exists.", "Choose another name, or discard that run.")

    def add_run(self, rid: str, name: str | None, stem: str, head: str, status: Status, info: RunInfo) -> RunRecord:
        """Register a run. With no `name`, it gets `stem`, and the start of its id if that is taken."""
        with self.db.transaction():
            if name is None:
                stem = re.sub(r"[^\w.+/-]+", "-", stem).lstrip(".+/-")[:60] or "run"
                name = next(n for n in (stem, f"{stem}-{rid[:4]}", f"{stem}-{rid}") if not self.run(n))
            self.check_name(name)
            self._require_commit(head)
            info = info._replace(created=info.created or time.time())
            self.db.query("INSERT INTO runs VALUES (?,?,?,?,?)", rid, name, head, status, json.dumps(info.to_json()))
        return RunRecord(rid, name, head, status, info)

    def _require_commit(self, oid: str) -> None:
        """`gc` may have freed a commit that no run reached when the caller read it."""
        if not self.db.query("SELECT 1 FROM commits WHERE id=?", oid):
            raise ShepherdError(f"Commit {oid[:8]} is no longer in the store.", "Its run was discarded.")

    def set_head(self, rid: str, head: str) -> None:
        with self.db.transaction():
            self._require_commit(head)
            self.db.query("UPDATE runs SET head=? WHERE id=?", head, rid)

    def update_info(self, rid: str, change: InfoChange) -> None:
        with self.db.transaction():
            if record := self.run(rid):
                self.db.query("UPDATE runs SET info=? WHERE id=?", json.dumps(change(record.info).to_json()), rid)

    def set_status(self, rid: str, *path: Status, change: InfoChange | None = None) -> None:
        """Take a run through the statuses in `path`, and change its metadata in the same moment."""
        with self.db.transaction():
            if record := self.run(rid):
                for old, new in pairwise((record.status, *path)):
                    if new != old and new not in TRANSITIONS[old]:
                        raise ShepherdError(
                            f"The run {record.name} is {old}, and cannot become {new}.", "See `shepherd ls`."
                        )
                self.db.query("UPDATE runs SET status=? WHERE id=?", path[-1], rid)
                if change:
                    self.update_info(rid, change)

    def shelve(self, rid: str, head: str) -> None:
        self.db.query("INSERT OR REPLACE INTO shelved VALUES (?,?,?)", rid, head, time.time())

    def shelved(self, rid: str) -> list[str]:
        """The heads that reverts of a run left behind, oldest first."""
        return [head for (head,) in self.db.query("SELECT head FROM shelved WHERE run=? ORDER BY time", rid)]

    def active_at(self, record: RunRecord) -> float:
        """When a run was last made, took a step or went back."""
        [(reverted,)] = self.db.query("SELECT max(time) FROM shelved WHERE run=?", record.id)
        return max(record.info.created or 0.0, self.commit(record.head).time, float(reverted or 0))

    def remove_run(self, rid: str) -> None:
        with self.db.transaction():
            self.db.query("DELETE FROM runs WHERE id=?", rid)
            self._forget_applies()
            for table in ("shelved", "intents"):
                self.db.query(f"DELETE FROM {table} WHERE run=?", rid)

    def _forget_applies(self) -> None:
        """What a discarded run applied is remembered while any run that shares its steps may be applied."""
        if applies := [(name, oid) for name, _, oid in self.roots() if name.startswith(APPLIED)]:
            runs = self.runs()
            ids, starts = {row.id for row in runs}, {row.info.start for row in runs}
            for name, oid in applies:
                if name.removeprefix(APPLIED) not in ids:
                    with suppress(Damaged):
                        if load_record(self.objects, oid)["start"] in starts:
                            continue
                    self.set_root(name, "records", None)

    # Intents

    def add_intent(self, rid: str, key: str, record: str) -> None:
        self.db.query("INSERT OR REPLACE INTO intents VALUES (?,?,?)", rid, key, record)

    def remove_intent(self, rid: str, key: str) -> None:
        self.db.query("DELETE FROM intents WHERE run=? AND key=?", rid, key)

    def intents(self, rid: str) -> dict[str, str]:
        return dict(self.db.query("SELECT key, record FROM intents WHERE run=? ORDER BY key", rid))

    # Roots

    def root(self, name: str) -> str | None:
        rows = self.db.query("SELECT id FROM roots WHERE name=?", name)
        return rows[0][0] if rows else None

    def roots(self) -> list[tuple[str, str, str]]:
        """The name, kind and object of each."""
        return self.db.query("SELECT name, kind, id FROM roots")

    def set_root(self, name: str, kind: str, oid: str | None) -> None:
        if oid is None:
            self.db.query("DELETE FROM roots WHERE name=?", name)
        else:
            self.db.query("INSERT OR REPLACE INTO roots VALUES (?,?,?)", name, kind, oid)
