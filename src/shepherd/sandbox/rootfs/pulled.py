"""The images that were pulled from registries, which all of the user's workspaces share.

Each blob is kept once, under its digest. An image is an OCI layout whose blobs are hard links to those.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shepherd.store.cache import PULLED, shared
from shepherd.store.files import checkout
from shepherd.store.locks import Lock

PARTIAL = "partial-"
IN_USE = 600  # Seconds after its last use for which the budget spares an image, as more runs may be about to start.
UNUSED = 30 * 86400  # Seconds after which `gc` drops one.


def directory() -> Path:
    return shared().with_name(PULLED)


@contextmanager
def held() -> Iterator[Path]:
    """Nothing is dropped meanwhile."""
    for part in ("names", "blobs"):
        ((top := directory()) / part).mkdir(parents=True, exist_ok=True)
    (lock := Lock(top, create=False)).acquire(shared=True)
    try:
        yield top
    finally:
        lock.release()


def _blobs(top: Path) -> dict[str, int]:
    with suppress(OSError):
        return {blob.name: blob.stat().st_size for blob in top.glob("blobs/*")}
    return {}


def _layouts(top: Path) -> list[tuple[float, Path, set[str]]]:
    """When each was last used, and its blobs. The latest comes first."""
    found = []
    for layout in filter(Path.is_dir, top.glob("sha256-*")):
        with suppress(OSError):
            found.append((layout.stat().st_mtime, layout, {blob.name for blob in layout.glob("blobs/sha256/*")}))
    return sorted(found, reverse=True)


def _in_use(layouts: list[tuple[float, Path, set[str]]]) -> set[str]:
    return {name for used, _, names in layouts if time.time() - used < IN_USE for name in names}


def idle_size() -> int:
    """The bytes that the budget counts."""
    spared = _in_use(_layouts(top := directory()))
    return sum(size for name, size in _blobs(top).items() if name not in spared)


def shrink(limit: int | None, *, spare_in_use: bool = False, max_age: float = float("inf")) -> int:
    """Drop what a pull left unfinished, and the images used longest ago. Gives the bytes that were freed.

    It does nothing while an image is being pulled or read.
    """
    top = directory()
    if not (top.is_dir() and (lock := Lock(top, create=False)).acquire(wait=False)):
        return 0
    with lock:
        sizes, layouts = _blobs(top), _layouts(top)
        kept, room = _in_use(layouts) if spare_in_use else set(), sum(sizes.values()) if limit is None else limit
        for used, layout, names in layouts:
            cost = sum(sizes.get(name, 0) for name in names - kept)
            if cost <= room and time.time() - used < max_age and (layout / "index.json").exists():
                kept, room = kept | names, room - cost
            else:
                drop(layout)
        stale = [note for note in top.glob("names/*") if not note.is_dir()]  # Locks, and links to what is gone.
        blobs = [top / "blobs" / name for name in sizes.keys() - kept]
        freed = sum(path.stat().st_size for path in (*blobs, *top.glob(f"{PARTIAL}*/*")))
        for path in (*blobs, *stale, *top.glob(f"{PARTIAL}*"), *top.glob("sha256-*.lock")):
            checkout.remove(path)
        return freed


def drop(layout: Path) -> None:
    (layout / "index.json").unlink(missing_ok=True)  # From here on it counts as absent.
    checkout.remove(layout)
