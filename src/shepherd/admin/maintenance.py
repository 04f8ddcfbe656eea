"""`gc` and `check`, over a store's history and its caches together."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from shepherd.sandbox.cache import budget, trim
from shepherd.sandbox.cache.layers import Layers
from shepherd.sandbox.checkpoint import processes
from shepherd.sandbox.checkpoint.images import Images
from shepherd.sandbox.copy import pool
from shepherd.sandbox.rootfs import pulled
from shepherd.store import check as checking
from shepherd.store import location
from shepherd.store.cache import Cache
from shepherd.store.database import disk_error
from shepherd.store.runs import THROWAWAY
from shepherd.store.store import RESERVE, Store
from shepherd.store.sweep import sweep
from shepherd.store.worktree.snapshot import Progress
from shepherd.trace.commit import state

_LEAST_CACHE = 128 << 20
_ROOM_TO_WORK = 16 << 20


class Collected(NamedTuple):
    """How many objects were freed, and the bytes on disk: given back, and left in history and in caches."""

    objects: int
    freed: int
    history: int
    caches: int


@contextmanager
def _alone(store: Store) -> Iterator[None]:
    try:
        with store.lock("gc"):
            yield
    except OSError as error:
        raise disk_error(error, store.directory) from error


def _history(directory: Path) -> int:
    return sum(trim.size(directory / name) for name in ("objects", "index.db"))


def make_room(directory: Path) -> int:
    """On a full disk, not even the index opens. Drop the reserve and the caches then, and give the caches' bytes."""
    if not location.has_store(directory) or shutil.disk_usage(directory).free >= _ROOM_TO_WORK:
        return 0
    (directory / RESERVE).unlink(missing_ok=True)
    caches = Cache.of(directory)
    before = trim.size(caches.directory)
    with suppress(OSError):
        trim.trim(caches, trim.NOTHING, 0)
    return max(0, before - trim.size(caches.directory))


def gc(store: Store, cache_size: int | None = None) -> Collected:
    """By default, the caches may take as much as the history does."""
    directory = store.directory
    with _alone(store):
        before = _history(directory) + trim.size(store.cache.directory)
        make_room(directory)
        for row in store.runs():
            if row.info.throwaway and not store.lock(row.name).taken():  # Its process was killed.
                store.remove_run(row.id)
        swept = sweep(store)

        @cache
        def images() -> set[str | None]:
            records = {state(store.commit(oid)).processes for oid in swept.commits}
            return {processes.image(store.objects, oid) for oid in records if oid}

        needs = trim.Needs(store.objects.has, lambda name: name in images())
        history = _history(directory)
        if cache_size is None:
            trim.trim(store.cache, needs, max(history, _LEAST_CACHE), trim.IMAGE_ROOM)
        else:
            trim.trim(store.cache, needs, cache_size)
        budget.drop_orphans()
        before += pulled.shrink(cache_size, max_age=pulled.UNUSED)
        if shutil.disk_usage(directory).free >= _ROOM_TO_WORK:
            store.keep_reserve()
        runs = {row.id for row in store.runs()}
        for name in set(os.listdir(directory / "locks")) - runs:  # Those of killed processes.
            of_order_or_run = name.startswith(("order-", THROWAWAY)) or not name.strip("0123456789abcdef")
            if of_order_or_run and (lock := store.lock(name)).acquire(wait=False):
                lock.release(remove=True)
        caches = trim.size(store.cache.directory)
        return Collected(swept.objects, max(0, before - history - caches), history, caches)


def check(store: Store, full: bool = False, progress: Progress | None = None) -> checking.Findings:
    with _alone(store):
        found = checking.check(store, full, progress)
        found.stray += trim.leftovers(store.cache)
        if not found.damage:  # Otherwise a cache may hold the last copy of something.
            found.dropped = _drop_damaged_caches(store)
        return found


def _drop_damaged_caches(store: Store) -> int:
    dropped = pool.drop_damaged(store)
    if not any(store.cache.directory.glob("overlay-*")):
        return dropped
    layers = Layers(store)
    stamps, images = layers.stamps, Images(layers.directory)
    with layers.guarded():
        dropped += layers.drop_damaged(store.objects, layers.all(), now=True)
        for path in Path(layers.directory).glob("*/[0-9a-h]*"):
            name = f"{path.parent.name}/{path.name}"
            is_base = path.parent.name == "bases" and "." not in path.name
            if (is_base and not stamps.is_whole(name, now=True)) or (
                name.startswith("images/") and images.is_damaged(path.name)
            ):
                stamps.drop(name)
                dropped += 1
    return dropped


def repair(store: Store, root: Path, progress: Progress | None = None) -> tuple[int, checking.Findings]:
    """Fix what can be, from the user's files and the caches, and drop the caches that can be made again.

    Gives the number of faults fixed, and what is left.
    """

    def copies(path: str) -> Iterator[str]:
        if path.startswith("work/"):
            yield f"{root}/{path[5:]}"
        for pattern in ("overlay-*/layers/*", "overlay-*/live/*/upper", "copy/*/files"):
            yield from (f"{place}/{path}" for place in store.cache.directory.glob(pattern))

    with _alone(store):
        before = checking.check(store, True, progress).damage
        if before:
            checking.repair(store, before, copies)
        found = checking.check(store, True, progress) if before else checking.check(store, False)
        if not found.damage:  # Otherwise a cache may hold the last copy of something.
            with suppress(FileNotFoundError):
                trim.trim(store.cache, trim.NOTHING._replace(image=str.isalnum), 0, 1 << 62)
        return max(0, len(before) - len(found.damage)), found
