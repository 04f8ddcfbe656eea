"""Choosing a backend, by trying a real mount."""

import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from shepherd.errors import ShepherdError, Unavailable
from shepherd.sandbox import janitor
from shepherd.sandbox.base import Backend
from shepherd.sandbox.cache import budget
from shepherd.sandbox.checkpoint import images
from shepherd.sandbox.copy.backend import CopyBackend
from shepherd.sandbox.overlay.backend import OverlayBackend
from shepherd.store import cache
from shepherd.store.cache import Cache, overlay_name
from shepherd.store.files import checkout
from shepherd.store.store import Store
from shepherd.store.worktree.snapshot import Progress
from shepherd.trace import tree
from shepherd.trace.changes import GIT, HOME, SYSTEM, TMP, WORK
from shepherd.trace.commit import State
from shepherd.trace.effects import Start
from shepherd.trace.grants import Policy
from shepherd.trace.objects import object_id

_tried: dict[tuple[int, int], str | None] = {}


def why_no_overlay(store: Store) -> str | None:
    """Mount an empty run among the caches, or failing that, beside the store. Gives the reason if both fail."""
    if sys.platform != "linux":
        return "Overlays and namespaces are Linux's."
    if (reason := _tried_once(store)) is None:
        return None
    usual, beside = store.cache, Cache(cache.beside(store.directory), store.directory)
    if usual.directory.stat().st_dev != store.directory.stat().st_dev:
        beside.make()
        store.cache = beside
        if _tried_once(store) is None:
            return None
        store.cache = usual
        checkout.remove(beside.directory.parent)
    return reason


def _tried_once(store: Store) -> str | None:
    store.cache.make()
    if (key := (os.getpid(), store.cache.directory.stat().st_dev)) not in _tried:
        proof = store.cache.directory / overlay_name() / "probe" / _circumstances()
        _tried[key] = None if proof.exists() else _try(store)
        if _tried[key] is None:
            with suppress(OSError):
                proof.touch()
    return _tried[key]


def _circumstances() -> str:
    """A name for all that decides whether this process may mount. Until a reboot, one trial stands for its like."""
    facts = [str(os.geteuid())]
    for name in ("ns/user", "ns/mnt"):
        with suppress(OSError):
            facts.append(os.readlink(f"/proc/self/{name}"))
    for name in ("self/attr/current", "sys/user/max_user_namespaces", "sys/kernel/apparmor_restrict_unprivileged_userns"):
        with suppress(OSError):
            facts.append(Path("/proc", name).read_text())
    with suppress(OSError):
        facts += re.findall(r"(?m)^(?:Cap|Seccomp|NoNewPrivs).*", Path("/proc/self/status").read_text())
    return object_id(repr(facts).encode())[:16]


def _try(store: Store) -> str | None:
    with store.batch() as batch:
        empty = tree.update(
            batch, tree.EMPTY, dict.fromkeys((WORK, TMP, HOME, SYSTEM, GIT), tree.Entry(tree.DIR, 0o755, tree.EMPTY))
        )
        if store.root("probe") != empty:
            with batch.publish():
                store.set_root("probe", "trees", empty)
    backend = OverlayBackend(store)
    backend.layers.subdirectory = "/probe"  # Apart, so that no snapshot is built on top of its layer.
    sandbox = backend.sandbox(Start("/probe", Policy.of({".": True})), empty, State(empty), None)
    try:
        sandbox.up()
    except Unavailable as error:
        return error.cause
    finally:
        with suppress(ShepherdError):
            sandbox.down()
        janitor.wait()
    return None


def choose(name: str, store: Store, progress: Progress | None = None, *, unenforced: bool = False) -> Backend:
    """With `unenforced`, a grant that the host cannot enforce does not stop a run."""
    budget.limit()  # A wrong setting is refused now, not in the background or after a command has run.
    images.limit()
    if name != "copy":
        if (reason := why_no_overlay(store)) is None:
            return OverlayBackend(store, progress)
        if name == "overlay":
            raise ShepherdError(
                f"The overlay backend cannot work here. {reason}", "Run `shepherd doctor`, or choose `copy`."
            )
        if sys.platform == "linux":
            logging.getLogger("shepherd").warning("Using the copy backend. %s See `shepherd doctor`.", reason)
    return CopyBackend(store, unenforced=unenforced)
