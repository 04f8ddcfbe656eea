"""Keeping the caches within a size, beside runs that are using them.

It needs no index, so it works on a disk that is too full to open one. What goes is first renamed
to a name that starts with a dot, and so is never seen half removed.
"""

import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache as remembered
from pathlib import Path
from typing import NamedTuple

from shepherd.sandbox.kernel import subids
from shepherd.store.cache import Cache, overlay_name
from shepherd.store.files import checkout
from shepherd.store.locks import Lock
from shepherd.store.sweep import PATIENCE, busy

IMAGE_ROOM = 2 << 30  # By default, and besides the rest: an image cannot be made again.
_YOUNG = 60  # Seconds for which a live run's image may still be waiting for its commit.


class Needs(NamedTuple):
    """Whether the store has a tree, and whether a commit names a process image."""

    tree: Callable[[str], bool]
    image: Callable[[str], bool]


NOTHING = Needs(lambda _: False, lambda _: False)
EVERYTHING = Needs(lambda _: True, lambda _: True)


class _Unit(NamedTuple):
    """Kept or dropped as one. `parts` are the directories that it needs, which others may need too."""

    is_image: bool
    used: float
    path: Path
    parts: list[Path]


def children(directory: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return list(directory.iterdir())
    return []


def _blocks(path: str | Path, found: dict[int, int]) -> dict[int, int]:
    """Add the bytes that each inode under `path` takes."""
    with suppress(OSError, RecursionError):
        status = os.lstat(path)
        found[status.st_ino] = status.st_blocks * 512
        for name in os.listdir(path) if stat.S_ISDIR(status.st_mode) else ():
            _blocks(f"{path}/{name}", found)
    return found


def size(path: Path) -> int:
    return sum(_blocks(path, {}).values())


def _overlays(caches: Path) -> Iterator[tuple[Path, bool]]:
    """Each cache of layers, and whether it is of this boot."""
    for path in caches.glob("overlay-*"):
        current = path.name == overlay_name()
        yield from ((one, current) for one in (path / "probe", path))


def _claimed(path: Path, held: ExitStack) -> bool:
    """Lock a directory against its users, if it has none."""
    with suppress(OSError):
        if path.is_dir() and (lock := Lock(path, create=False)).acquire(wait=False):
            held.enter_context(lock)
            return True
    return False


def leftovers(cache: Cache) -> int:
    """How many scratch directories of dead processes, and caches of earlier boots, there are."""
    found = list(_overlays(cache.directory))
    dead = [path for overlay, _ in found for path in children(overlay / "live") if not Lock(path).taken()]
    return len(dead) + sum(not current and path.name != "probe" for path, current in found)


def _survey(caches: Path, needs: Needs) -> tuple[list[_Unit], set[Path], list[Path]]:
    """What may be kept, what live runs use, and all that is there."""
    units, in_use, there = [], set[Path](), children(caches / "copy")
    for overlay, current in _overlays(caches):
        for scratch in children(overlay / "live"):
            if Lock(scratch).taken():
                with suppress(FileNotFoundError):  # It is a spare, or its run is going down. Its lock keeps it.
                    in_use.update([scratch, *(overlay / name for name in (scratch / "layers").read_text().split())])
        for anchor in children(overlay / "anchors") if current else ():
            with suppress(OSError, ValueError, TypeError, IndexError):
                stack = json.loads(anchor.read_bytes())
                if not anchor.name.startswith(("new-", ".")) and needs.tree(stack[-1][1]):
                    units.append(_Unit(False, anchor.stat().st_mtime, anchor, [overlay / layer[0] for layer in stack]))
        for image in children(overlay / "images") if current else ():
            with suppress(OSError):
                made = image.stat().st_mtime
                if in_use and time.time() - made < _YOUNG and image.name.isalnum():
                    in_use.add(image)
                elif needs.image(image.name):
                    units.append(_Unit(True, made, image, [image]))
        for base in children(overlay / "bases"):  # System roots. Any live run may be standing on one.
            if any(overlay in path.parents for path in in_use):
                in_use.add(base)
            elif current and "." not in base.name:
                units.append(_Unit(False, base.stat().st_mtime, base, [base]))
        there += [path for kind in ("anchors", "live", "layers", "images", "bases") for path in children(overlay / kind)]
    for slot in children(caches / "copy"):
        with suppress(OSError):
            if not slot.name.startswith(".") and needs.tree((slot / "clean").read_text()):
                units.append(_Unit(False, slot.stat().st_mtime, slot, [slot]))
    return units, in_use, there


def remove(path: str | Path) -> None:
    """Remove a part of a cache. A run that was cut off may have left files of subordinate ids in it."""
    try:
        checkout.remove(path)
    except PermissionError:
        subids.reclaim(os.path.abspath(path))
        checkout.remove(path)


def drop(cache: Cache) -> None:
    """Remove a cache altogether, unless a run is using it."""
    with suppress(OSError):
        trim(cache, NOTHING, 0)
        if not any(any(cache.directory.glob(pattern)) for pattern in ("overlay-*/live/*", "copy/*")):
            checkout.remove(cache.directory)


def trim(cache: Cache, needs: Needs, limit: int | None, image_room: int = 0, patience: float | None = None) -> None:
    """Drop what is of no use, and then what was used longest ago, down to `limit` bytes. What is in use stays."""
    caches, guard, gone = cache.directory, cache.guard(), []
    blocks = remembered(lambda part: {} if measures_nothing else _blocks(part, {}))
    measures_nothing, limit = limit is None, 1 if limit is None else limit
    for unit in _survey(caches, needs)[0] if limit or image_room else ():  # Measured before any run has to wait.
        for part in unit.parts:
            blocks(part)
    if not guard.acquire_within(patience or PATIENCE):
        raise busy()
    with guard:
        units, kept, there = _survey(caches, needs)
        counted: set[int] = set()
        for unit in sorted(units, reverse=True) if limit or image_room else ():
            new = {inode: n for part in unit.parts if part not in kept for inode, n in blocks(part).items()}
            cost = sum(n for inode, n in new.items() if inode not in counted)
            if unit.is_image and cost <= image_room:
                image_room -= cost
            elif cost <= limit:
                limit -= cost
            else:
                continue
            kept.update([unit.path, *unit.parts])
            counted.update(new)
        for path in (path for path in there if path not in kept):
            with ExitStack() as held, suppress(FileNotFoundError):
                if path.parent.name == "anchors":
                    path.unlink()
                elif _claimed(path, held):
                    gone.append(
                        path if path.name.startswith(".") else path.rename(path.with_name(f".{os.urandom(4).hex()}"))
                    )
        for overlay, _ in _overlays(caches):
            gone += [stamp for stamp in overlay.glob("checked/*/*") if overlay / stamp.parent.name / stamp.name not in kept]
        gone += [path for path, current in _overlays(caches) if not (current or any(path in one.parents for one in kept))]
    for path in gone + ([] if limit else [caches / "stat"]):
        with suppress(OSError):  # A killed run's last process may still be writing there.
            remove(path)
