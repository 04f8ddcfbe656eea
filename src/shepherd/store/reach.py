"""What runs need: the objects that their heads, shelved heads and intents, and the store's roots, lead to."""

from collections.abc import Callable, Iterable, Iterator

from shepherd.errors import Damaged
from shepherd.store.chunks import SMALLEST
from shepherd.store.objects import split_ids
from shepherd.store.store import Store
from shepherd.trace import tree
from shepherd.trace.objects import record_links

RECORDS, TREES, BLOBS = "records", "trees", "blobs"
SHORTCUTS = ("snapshot:", "image:")  # Roots that only spare the next run some reading, and so keep nothing alive.
Link = tuple[str, str]  # A kind and an id.


def starts(store: Store) -> Iterator[tuple[str, Link]]:
    """Each link from outside the objects, with the id of its run or the name of its root."""
    for row in store.runs():
        for oid in (row.head, *filter(store.objects.has, row.info.dropped)):
            yield row.id, (RECORDS, oid)
    for run, oid in store.db.query("SELECT run, head FROM shelved UNION ALL SELECT run, record FROM intents"):
        yield run, (RECORDS, oid)
    for name, kind, oid in store.roots():
        yield name, (kind, oid)


def links(store: Store, kind: str, oid: str) -> list[Link]:
    if kind == RECORDS:
        return [(name, one) for name, ids in vars(record_links(store.objects, oid)).items() for one in ids]
    if kind == TREES and oid != tree.EMPTY:
        nodes, blobs = tree.node_links(store.objects, oid)
        return [*((TREES, one) for one in nodes), *((BLOBS, one) for one in blobs)]
    return []


def chunked(store: Store) -> dict[str, list[str]]:
    """The pieces of each object that is stored in pieces."""
    rows = store.db.query("SELECT id, chunks FROM objects WHERE size > ? AND typeof(chunks) = 'blob'", SMALLEST)
    return {oid.hex(): split_ids(parts) for oid, parts in rows}


class Reach:
    """The objects found so far. Without `on_damage`, one that cannot be followed raises."""

    def __init__(self, store: Store, on_damage: Callable[[str, Damaged], None] | None = None) -> None:
        self._store, self._on_damage = store, on_damage
        # By kind, as a file may hold the very bytes of a tree.
        self.found: dict[str, set[str]] = {RECORDS: set(), TREES: set(), BLOBS: set()}

    def add(self, first: Iterable[Link]) -> None:
        todo = list(first)
        while todo:
            kind, oid = todo.pop()
            if oid not in self.found[kind] and (kind, oid) != (TREES, tree.EMPTY):
                self.found[kind].add(oid)
                try:
                    todo += links(self._store, kind, oid)
                except Damaged as error:
                    if self._on_damage is None:
                        raise
                    self._on_damage(oid, error)

    def ids(self) -> set[str]:
        """All of them, with their pieces."""
        ids, pieces = set[str]().union(*self.found.values()), chunked(self._store)
        while whole := ids & pieces.keys():
            for oid in whole:
                ids.update(pieces.pop(oid))
        return ids
