"""One limit for the caches of all the user's projects, kept with no manual `gc`."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from shepherd.sandbox import janitor, limits
from shepherd.sandbox.cache import trim
from shepherd.sandbox.rootfs import pulled
from shepherd.store import cache as caches
from shepherd.store.cache import Cache

MEGABYTES = 10240
_EVERY = 10  # Seconds between two looks by one process.
_STALE = 600  # Seconds for which a size is believed, of a directory that runs write in.
_ORPHANED = 3600  # Seconds for which caches outlast their store, which may only have been moved.
_next_look = 0.0


def limit() -> int:
    return limits.megabytes("SHEPHERD_CACHE_MB", MEGABYTES << 20)


def soon(cache: Cache) -> None:
    """Enforce the limit in the background, unless that was done just now."""
    global _next_look
    if (now := time.monotonic()) >= _next_look:
        due, _next_look = bool(_next_look), now + _EVERY
        if due:
            janitor.later(lambda: enforce(cache))


def enforce(own: Cache) -> None:
    """Drop first the caches whose store is gone, then those of the projects used longest ago, pulled images, and `own`."""
    if trim.leftovers(own):
        trim.trim(own, trim.EVERYTHING, None)
    sizes = {own: _measure(own)}
    others = [Cache(path) for path in trim.children(caches.shared()) if path != own.directory]
    others.sort(key=lambda other: (other.owner() is not None, _used(other)))
    for other in others:
        if other.owner() is None and time.time() - _used(other) > _ORPHANED:
            trim.drop(other)
        else:
            sizes[other] = sum(size for size, _ in _known(other).values())
    images = pulled.idle_size()
    if (total := sum(sizes.values()) + images) <= limit():
        return
    excess = total - limit() * 9 // 10  # A little more goes, so that this is seldom done.
    for cache in [*others, own]:
        if cache is own and excess > 0:
            excess -= pulled.shrink(max(0, images - excess), spare_in_use=True)
        if excess > 0 and sizes.get(cache):
            used = _used(cache)
            trim.trim(cache, trim.EVERYTHING, max(0, sizes[cache] - excess))
            excess -= sizes[cache] - _measure(cache, anew=True)
            os.utime(cache.directory / "sizes", (used, used))


def drop_orphans() -> None:
    for other in map(Cache, trim.children(caches.shared())):
        if other.owner() is None:
            trim.drop(other)


def _used(cache: Cache) -> float:
    for path in (cache.directory / "sizes", cache.directory):
        with suppress(OSError):
            return path.stat().st_mtime
    return 0


def _known(cache: Cache) -> dict[str, tuple[int, float]]:
    """The bytes of each part of a cache, and when they were counted."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        parts = json.loads((cache.directory / "sizes").read_bytes())
        return {name: (int(size), float(when)) for name, (size, when) in parts.items()}
    return {}


def _measure(cache: Cache, *, anew: bool = False) -> int:
    """Only what is new is walked, as layers never change."""
    known, now, sizes = {} if anew else _known(cache), time.time(), {}
    for pattern in ("overlay-*/layers/*", "overlay-*/bases/*", "overlay-*/images/*", "copy/*", "stat"):
        for part in cache.directory.glob(pattern):
            size, when = known.get(name := str(part.relative_to(cache.directory)), (0, 0))
            fresh = when and (part.parent.name in ("layers", "bases") or now - when < _STALE)
            sizes[name] = (size, when) if fresh else (_share(part), now)
    (cache.directory / "sizes").write_text(json.dumps(sizes))
    return sum(size for size, _ in sizes.values())


def _share(part: Path) -> int:
    """The bytes under `part`. A file with several names is divided among them."""
    total = 0
    for directory, _, names in os.walk(part):
        total += 4096
        for name in names:
            with suppress(OSError):
                found = os.lstat(f"{directory}/{name}")
                total += found.st_blocks * 512 // max(1, found.st_nlink)
    return total
