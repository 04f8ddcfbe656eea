"""Looking for damage in a store, and repairing the objects of which a good copy can be found."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from shepherd.errors import Damaged, ShepherdError
from shepherd.store import reach
from shepherd.store.locks import Lock
from shepherd.store.objects import GC_LOCK
from shepherd.store.reach import RECORDS, SHORTCUTS, Reach
from shepherd.store.runs import RunRecord
from shepherd.store.store import Store
from shepherd.store.sweep import PATIENCE, busy, stray_files
from shepherd.trace import tree
from shepherd.trace.commit import data, state
from shepherd.trace.objects import is_id


@dataclass
class Damage:
    """One thing that is wrong. `runs` need the object, and `path` is a file that it is part of, volume first."""

    what: str
    object: str | None = None
    runs: list[str] = field(default_factory=list)
    path: str | None = None


@dataclass
class Findings:
    """`unneeded` objects and `stray` files are leftovers, which do no harm. `dropped` counts damaged caches."""

    damage: list[Damage] = field(default_factory=list)
    runs: int = 0
    commits: int = 0
    objects: int = 0
    unneeded: int = 0
    stray: int = 0
    dropped: int = 0


def _says(error: ShepherdError) -> str:
    return error.cause.removeprefix("The store is damaged: ").rstrip(".")


def check(store: Store, full: bool, progress: Callable[[str, int], None] | None = None) -> Findings:
    """The index, and every commit and tree. With `full`, every byte. The caller holds the lock `gc`."""
    found = Findings()
    try:
        problems = store.db.query(f"PRAGMA {'integrity_check' if full else 'quick_check'}(5)")
        found.damage += [Damage(f"the index: {problem}") for (problem,) in problems if problem != "ok"]
        _check(store, found, full, progress)
    except Damaged as error:
        found.damage.append(Damage(_says(error)))
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # A row with a value of the wrong kind.
        found.damage.append(Damage(f"the index holds a malformed entry ({error!r})"))
    return found


def _check(store: Store, found: Findings, full: bool, progress: Callable[[str, int], None] | None) -> None:
    bad: dict[str, str] = {}

    def note(oid: str, error: ShepherdError) -> None:
        bad.setdefault(oid, _says(error))

    runs, starts, walk = store.runs(), list(reach.starts(store)), Reach(store, note)
    found.damage += [Damage(f"{owner} points to {oid!r}, which is no id") for owner, (_, oid) in starts if not is_id(oid)]
    walk.add(link for _, link in starts if is_id(link[1]))
    needed, pieces = walk.ids(), reach.chunked(store)
    query = "SELECT id, size, data IS NULL AND chunks IS NULL FROM objects"
    stored = {oid.hex(): (size, in_file) for oid, size, in_file in store.db.query(query)}
    bad |= {oid: f"object {oid} is missing" for oid in needed - stored.keys()}
    for number, (oid, (size, in_file)) in enumerate(stored.items()):
        try:
            if full:
                _verify(store, oid, oid in pieces)
            elif in_file and _size(store.objects.file(oid)) != size:
                store.objects.require(oid)
                raise Damaged(f"object {oid} has the wrong length")
        except ShepherdError as error:
            if oid in _says(error):
                note(oid, error)
            elif oid not in pieces or not all(part in stored for part in pieces[oid]):  # A bad piece is named itself.
                note(oid, Damaged(f"object {oid} cannot be read: {_says(error)}"))
        if progress:
            progress("Checking objects", number)
    found.damage += _located(store, bad, runs, starts, walk) if bad else []
    found.commits = _check_commits(store, found, runs, walk.found[RECORDS] - bad.keys())
    found.runs, found.objects, found.unneeded = len(runs), len(stored), len(stored.keys() - needed)
    found.stray = sum(1 for _ in stray_files(store))


def _size(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_size
    return None


def _verify(store: Store, oid: str, in_pieces: bool) -> None:
    """Reading checks each piece against its id, but not that they are the right pieces."""
    whole = sha256()
    for piece in store.objects.stream(oid):
        if in_pieces:
            whole.update(piece)
    if in_pieces and whole.hexdigest() != oid:
        raise Damaged(f"object {oid} does not match its hash")


def _check_commits(store: Store, found: Findings, runs: list[RunRecord], sound: set[str]) -> int:
    """Whether the index says of each run's steps what the commits say. Gives their number."""
    index = {oid: (parent, step) for oid, parent, step in store.db.query("SELECT id, parent, step FROM commits")}
    seen: set[str] = set()
    for row in runs:
        todo = [row.head, *store.shelved(row.id)]
        while todo:
            if (oid := todo.pop()) in sound and oid not in seen:
                seen.add(oid)
                record = data(store.commit(oid))
                todo.append(record["parent"])
                if index.get(oid) != (record["parent"], record["step"]):
                    found.damage.append(Damage(f"the index is wrong about commit {oid}", oid, [row.name]))
        if row.info.start not in sound and not any(row.name in damage.runs for damage in found.damage):
            found.damage.append(Damage(f"the index is wrong about the start of {row.name}", None, [row.name]))
    return len(seen)


def _located(
    store: Store, bad: dict[str, str], runs: list[RunRecord], starts: list[tuple[str, reach.Link]], walk: Reach
) -> Iterator[Damage]:
    """Which runs need each bad object, and for which file."""
    above, names = defaultdict(list), {row.id: row.name for row in runs}
    for whole, parts in reach.chunked(store).items():
        for part in parts:
            above[part].append(whole)
    for kind, ids in walk.found.items():
        for oid in ids - bad.keys():
            for _, below in reach.links(store, kind, oid):
                above[below].append(oid)
    for oid, what in sorted(bad.items()):
        holders, todo = {oid}, [oid]
        while todo:
            todo += (more := set(above[todo.pop()]) - holders)
            holders |= more
        owners = {names[owner] for owner, (_, start) in starts if start in holders and owner in names}
        yield Damage(what, oid, sorted(owners), _path(store, holders, holders & walk.found[RECORDS]))


def _path(store: Store, holders: set[str], records: Iterable[str]) -> str | None:
    for oid in records:
        with suppress(Damaged, LookupError, TypeError):  # Not every record is a commit.
            entry, names = tree.Entry(tree.DIR, 0, state(store.commit(oid)).tree), []
            while entry.is_dir and entry.id in holders:
                name, entry = [item for item in tree.entries(store.objects, entry.id).items() if item[1].id in holders][0]  # noqa: RUF015
                names.append(name)
            if names:
                return os.fsdecode(b"/".join(names))
    return None


def repair(store: Store, damage: list[Damage], copies: Callable[[str], Iterable[str]]) -> None:
    """Put back what can be. `copies` gives the places where a file of a run may still be on disk.

    A bad object is removed even with no copy at hand, so that whoever next stores its content makes it whole.
    """
    objects, guard = store.objects, Lock(store.directory / GC_LOCK)
    if not guard.acquire_within(PATIENCE):
        raise busy()
    with guard, store.db.transaction():
        for oid in filter(None, (one.object for one in damage)):
            try:
                _verify(store, oid, True)
            except Damaged:
                store.db.query("DELETE FROM objects WHERE id=?", bytes.fromhex(oid))
            else:
                with suppress(Damaged, LookupError, TypeError):  # A sound commit that the index is wrong about.
                    record = data(store.commit(oid))
                    store.db.query("REPLACE INTO commits VALUES (?,?,?,NULL,NULL)", oid, record["parent"], record["step"])
        for prefix in SHORTCUTS:  # Or their files would not be read again.
            store.db.query("DELETE FROM roots WHERE name LIKE ?", prefix + "%")
    for one in damage:
        for path in copies(one.path) if one.path and one.object else ():
            if objects.has(str(one.object)):
                break
            with suppress(OSError), store.batch() as batch:
                if os.path.isfile(path):
                    with open(path, "rb") as file:
                        batch.put_fd(file.fileno(), os.fstat(file.fileno()).st_size)
                    with batch.publish():
                        pass
