"""A run's first tree, taken from the user's directory. That directory is only ever read here."""

import logging
import marshal
import os
import re
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shepherd.errors import ShepherdError
from shepherd.store import repository
from shepherd.store.files.scan import Scanner
from shepherd.store.ignore import Index
from shepherd.store.location import NAME
from shepherd.store.objects import Batch
from shepherd.store.repository import Repository
from shepherd.store.store import Store
from shepherd.trace import tree
from shepherd.trace.changes import GIT, HOME, SYSTEM, TMP, WORK
from shepherd.trace.grants import Policy
from shepherd.trace.objects import object_id
from shepherd.trace.patch import listed
from shepherd.trace.tree import DIR, EMPTY, Entry

Progress = Callable[[str, int], None]
_CREDENTIAL = re.compile(
    rb"(?<=://)\S*[^/\s]@|^[ \t]*\w*(?:header|helper|token|pass|password|secret|key)[ \t]*=.*", re.I | re.M
)
_EMPTY_DIRECTORY = Entry(DIR, 0o755, EMPTY)


class Snapshot(NamedTuple):
    """`outside` lists the directories beyond the root that the `git` volume holds, in order."""

    tree: str
    outside: tuple[str, ...]


def snapshot(
    store: Store,
    batch: Batch,
    root: Path,
    policy: Policy,
    progress: Progress | None = None,
    *,
    alone: bool = False,
    locked: bool = False,
) -> Snapshot:
    """The parts of `root` that `policy` grants, what Git needs from beyond them, and empty volumes for the rest.

    With `alone`, a root that is a folder of a repository comes without the rest of that.
    """
    batch.hold_gc()
    edits: dict[bytes, Entry | None] = dict.fromkeys((WORK, SYSTEM, GIT), _EMPTY_DIRECTORY)
    edits |= {TMP: Entry(DIR, 0o1777, EMPTY), HOME: Entry(DIR, 0o700, EMPTY)}
    unreadable: list[bytes] = []

    def scan(path: Path, skip: Container[bytes] = ()) -> Entry:
        return scan_directory(store, batch, path, progress, skip, unreadable.append, locked)

    tops = [root / top for top in policy.tops()]
    for top, path in zip(policy.tops(), tops, strict=True):
        edits[WORK if top == "." else WORK + b"/" + os.fsencode(top)] = scan(path)
    outside: dict[Path, Container[bytes]] = {}
    outer = repository.around(root) if tops == [root] and not alone else None
    if is_folder := bool(outer and outer.top != root):
        assert outer
        outside[outer.top] = _NotShared(outer, root)
        tops.append(outer.top)
    for found in filter(None, map(repository.at, tops)):
        if not any(map(found.common.is_relative_to, tops)):
            outside[found.common] = ()
    for number, (path, skip) in enumerate(sorted(outside.items())):
        entry = scan(path, skip)
        edits[GIT + b"/%d" % number] = entry._replace(id=_without_credentials(batch, entry.id)) if is_folder else entry
        if root.is_relative_to(path):  # Where the root is mounted.
            edits[GIT + b"/%d/" % number + os.fsencode(root.relative_to(path))] = _EMPTY_DIRECTORY
    if unreadable:
        names = listed([os.path.relpath(os.fsdecode(path), root) for path in unreadable])
        logging.getLogger("shepherd").warning(
            "You may not read %s. The run goes without, and `apply` leaves it alone.", names
        )
    return Snapshot(tree.graft(batch, EMPTY, edits), tuple(map(str, sorted(outside))))


def _without_credentials(batch: Batch, directory: str, in_git: bool = False) -> str:
    """A worktree or a Git directory that was not granted, with no token in its settings or its submodules'."""
    edits: dict[bytes, Entry | None] = {}
    is_git = tree.child(batch, directory, b"HEAD") and tree.child(batch, directory, b"objects")
    for name, entry in tree.entries(batch, directory).items():
        if name in (b"config", b"config.worktree") and entry.kind == tree.FILE and (is_git or in_git):
            text = _CREDENTIAL.sub(b"", batch.get(entry.id))
            edits[name] = entry._replace(id=batch.put(text), size=len(text))
        elif entry.is_dir and (name in (b"modules", b"worktrees") if is_git else in_git or name == b".git"):
            edits[name] = entry._replace(id=_without_credentials(batch, entry.id, True))
    return tree.update(batch, directory, edits)


class _NotShared:
    """What a run in one folder of a repository does not get of the rest: untracked files, other than installed packages."""

    def __init__(self, outer: Repository, root: Path) -> None:
        self._top, self._root = os.fsencode(outer.top) + b"/", os.fsencode(root)
        self._tracked = Index(lambda: repository.read(outer.git / "index")).paths
        self._whole: tuple[bytes, ...] = ()

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, bytes)
        if path == self._root:
            return True
        if path.startswith(self._whole) or self._root.startswith(path + b"/"):
            return False
        tracked = path.removeprefix(self._top) in self._tracked
        if tracked and os.path.lexists(path + b"/.git") and (submodule := repository.at(Path(os.fsdecode(path)))):
            inside = Index(lambda: repository.read(submodule.git / "index")).paths
            self._tracked |= {path.removeprefix(self._top) + b"/" + name for name in inside}
        if os.path.basename(path) in (b".git", b"node_modules") or (not tracked and os.path.exists(path + b"/pyvenv.cfg")):
            self._whole += (path + b"/",)
            return False
        return not tracked


@dataclass
class _Either:
    first: Container[bytes]
    second: Container[bytes]

    def __contains__(self, path: object) -> bool:
        return path in self.first or path in self.second


def scan_directory(
    store: Store,
    batch: Batch,
    path: Path,
    progress: Progress | None = None,
    skip: Container[bytes] = (),
    unreadable: Callable[[bytes], None] | None = None,
    locked: bool = False,
) -> Entry:
    """Scan one of the user's directories, with a cache of what the last scan saw, like Git's index.

    With `locked`, the caller holds the lock `apply`.
    """
    key = object_id(os.fsencode(path))[:16]
    cache, private = store.cache.directory / "stat" / key, set(map(os.fsencode, store.private_paths))
    scanner = Scanner(
        str(path),
        ours=False,
        skip=_Either(private, skip) if skip else private,
        unreadable=unreadable,
        names={NAME.encode()},
        progress=(lambda count: progress("Reading files", count)) if progress else None,
    )
    batch.hold_gc()
    last = store.root(f"snapshot:{key}")
    with suppress(OSError, ValueError, EOFError, TypeError, KeyError):
        data = cache.read_bytes()
        if object_id(data[64:]).encode() == data[:64] and (memory := marshal.loads(data[64:]))[scanner.path][1] == last:
            scanner.memory = memory
    before, applying = scanner.memory, store.lock("apply")
    if not locked:
        applying.acquire(shared=True)  # Never half of another process's `apply`.
    try:
        entry = scanner.scan(batch)
    except OSError as error:
        cause = f"Cannot read {os.fsdecode(error.filename or path)}: {error.strerror}."
        raise ShepherdError(cause, "Make it readable, or grant only directories that leave it out.") from error
    finally:
        if not locked:
            applying.release()
    if scanner.memory != before:
        with batch.publish():
            store.set_root(f"snapshot:{key}", "trees", entry.id)
        batch.hold_gc()
        with suppress(OSError):  # Only a cache.
            cache.parent.mkdir(parents=True, exist_ok=True)
            data = marshal.dumps(scanner.memory)
            cache.write_bytes(object_id(data).encode() + data)
    return entry
