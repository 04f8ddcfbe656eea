"""Freeing the objects that no run needs, beside processes that are recording.

Most of the marking takes no lock. The rest of it, and the deletion, are one transaction under `gc.lock`.
Rows go before their files, with a sync between, so a crash leaves at worst a file that nothing names.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from shepherd.errors import Damaged, ShepherdError
from shepherd.store.locks import Lock
from shepherd.store.objects import GC_LOCK, INLINE
from shepherd.store.reach import RECORDS, SHORTCUTS, Reach, links, starts
from shepherd.store.store import Store

PATIENCE = 30.0


class Swept(NamedTuple):
    objects: int
    size: int
    commits: set[str]  # Those that are left.


def busy() -> ShepherdError:
    return ShepherdError(f"Runs have kept the store busy for {PATIENCE:.0f} seconds.", "Try again when they are quieter.")


def sweep(store: Store) -> Swept:
    """The caller holds the lock `gc`, which keeps out other sweeps and checks."""
    db, reach, guard = store.db, Reach(store), Lock(store.directory / GC_LOCK)

    def mark() -> None:
        reach.add(link for owner, link in starts(store) if not owner.startswith(SHORTCUTS))

    mark()
    if not guard.acquire_within(PATIENCE):
        raise busy()
    with guard:
        with db.transaction():
            mark()
            _drop_shortcuts(store, reach)
            kept = reach.ids()
            rows = db.query("SELECT id, CASE WHEN chunks IS NULL THEN size ELSE 0 END FROM objects")
            dead = [row for row in rows if row[0].hex() not in kept]
            db.many("DELETE FROM objects WHERE id=?", [row[:1] for row in dead])
            commits = {oid for (oid,) in db.query("SELECT id FROM commits")}
            db.many("DELETE FROM commits WHERE id=?", [(oid,) for oid in commits - reach.found[RECORDS]])
            db.query("DELETE FROM changed WHERE id NOT IN (SELECT id FROM commits)")
            db.query("DELETE FROM orders WHERE reply IS NULL AND run NOT IN (SELECT id FROM runs)")
        db.sync()
        for path in stray_files(store):
            os.unlink(path)
            if os.path.basename(folder := os.path.dirname(path)) != "objects":
                with suppress(OSError):
                    os.rmdir(folder)
    db.shrink()
    return Swept(len(dead), sum(size for _, size in dead), commits & reach.found[RECORDS])


def _drop_shortcuts(store: Store, reach: Reach) -> None:
    """But for those to trees that a run needs anyway."""
    for name, kind, oid in store.roots():
        if name.startswith(SHORTCUTS):
            with suppress(Damaged):
                below = links(store, kind, oid) if kind == RECORDS else [(kind, oid)]
                if all(one in reach.found[its_kind] for its_kind, one in below):
                    reach.add([(kind, oid)])
                    continue
            store.set_root(name, kind, None)


def stray_files(store: Store) -> Iterator[str]:
    """The files among the objects that no row names."""
    rows = store.db.query("SELECT id FROM objects WHERE size > ? AND data IS NULL AND chunks IS NULL", INLINE)
    named = {store.objects.file(oid.hex()) for (oid,) in rows}
    for folder, _, names in os.walk(f"{store.directory}/objects"):
        yield from (path for name in names if (path := f"{folder}/{name}") not in named)
