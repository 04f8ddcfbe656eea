"""Which objects another store lacks, given some commits that it has. The cost is that of the difference."""

from collections.abc import Iterable

from shepherd.store.objects import split_ids
from shepherd.store.store import Store
from shepherd.trace import tree
from shepherd.trace.objects import Source, record_links


def missing(store: Store, heads: Iterable[str], have: Iterable[str]) -> tuple[list[str], set[str]]:
    """The objects that `heads` need and `have` does not reach, and the chunks that need not come with them."""
    objects = store.objects
    old_records, old_nodes, old_blobs = _records(objects, have, set())
    records, nodes, blobs = _records(objects, heads, old_records)
    # Both sides go down one level at a time. A node that both have ends the descent on both.
    known, found = set(old_nodes), set[str]()
    while fresh := nodes - known - found:
        found |= fresh
        old_nodes = _below(objects, old_nodes - nodes, old_blobs) - known
        nodes = _below(objects, fresh, blobs)
        known |= old_nodes
    blobs -= old_blobs
    chunks: set[str] = set()
    if any(_chunks(store, oid) for oid in blobs):
        chunks.update(*(_chunks(store, oid) for oid in old_blobs))
    return sorted(records | found | blobs), chunks


def _records(source: Source, heads: Iterable[str], skip: set[str]) -> tuple[set[str], set[str], set[str]]:
    """The records that `heads` reach, and the trees and blobs that those name."""
    records, trees, blobs, todo = set(), set(), set(), list(heads)
    while todo:
        if (oid := todo.pop()) not in records and oid not in skip:
            records.add(oid)
            links = record_links(source, oid)
            todo += links.records
            trees.update(links.trees)
            blobs.update(links.blobs)
    return records, trees - {tree.EMPTY}, blobs


def _below(source: Source, level: set[str], blobs: set[str]) -> set[str]:
    below = set()
    for oid in level:
        nodes, files = tree.node_links(source, oid)
        below.update(nodes)
        blobs.update(files)
    return below


def _chunks(store: Store, oid: str) -> list[str]:
    row = store.objects.row(oid)
    return split_ids((row and row[2]) or b"")
