"""The driver's side of files that belong to subordinate ids. `keeper/owners.py` says how it works."""

import os

from shepherd.sandbox.kernel import subids
from shepherd.store.files.scan import Scanner
from shepherd.trace import tree
from shepherd.trace.objects import Source
from shepherd.trace.tree import Entry

_REMEMBERED = 200_000  # Directories.
_found: dict[str, dict[str, tuple[int, int]]] = {}


def in_tree(source: Source, node: str) -> dict[str, tuple[int, int]]:
    """The owner of each path in a directory that is not user 0's."""
    if (owners := _found.get(node)) is None:
        owners = {}
        for raw, entry in tree.entries(source, node).items():
            name = os.fsdecode(raw)
            if entry.kind != tree.WHITEOUT and 0 < max(entry.uid, entry.gid) < subids.COUNT:
                owners[name] = entry.uid, entry.gid
            if entry.is_dir:
                owners |= {f"{name}/{path}": owner for path, owner in in_tree(source, entry.id).items()}
        if len(_found) > _REMEMBERED:
            _found.clear()
        _found[node] = owners
    return owners


def in_volumes(source: Source, world: str, names: list[bytes]) -> dict[str, dict[str, tuple[int, int]]]:
    return {name.decode(): in_tree(source, tree.inside(tree.child(source, world, name))) for name in names}


class LentScanner(Scanner):
    """`lent` has the real owners of the files that the keeper has lent, by inode."""

    lent: dict[int, tuple[int, int]] | None = None

    def _is_plain(self, prefix: bytes, name: bytes) -> bool:
        return not self.lent

    def _entry(self, kind: str, status: os.stat_result, oid: str = tree.NO_ID, size: int = 0) -> Entry:
        entry = super()._entry(kind, status, oid, size)
        owner = self.lent and self.lent.get(status.st_ino)
        return entry._replace(uid=owner[0], gid=owner[1]) if owner else entry
