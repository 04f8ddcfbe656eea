"""Keepers that have mounted all but the workspace, so that a fork or a revert waits for one mount.

A spare is arranged like the sandbox that came up last. It fits a step that has the same grants, and the same layers
for /tmp and the home directory. It pins no layer against `gc`: a layer's name is never used again, so a spare on one
that is gone fits nothing.
"""

import os
import socket
import threading
from contextlib import suppress
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.sandbox import janitor
from shepherd.sandbox.cache import trim
from shepherd.sandbox.cache.layers import Layers
from shepherd.sandbox.launcher import Keeper, Keepers
from shepherd.store.locks import Lock


class Arranged:
    """A keeper that has been given its plan. `scratch` is for its upper directories, and is locked while it lives."""

    def __init__(self, keepers: Keepers, layers: Layers, plan: dict[str, Any]) -> None:
        self.source, self.plan, self.is_spare, self.owner = keepers, plan, False, os.getpid()
        name = layers.new_directory("live")
        self.scratch = f"{layers.directory}/{name}"
        self.keeper = keepers.keeper()
        side, theirs = socket.socketpair()
        self.side = Keeper(side)  # The same keeper, for sockets.
        with theirs:
            self.keeper.post("arrange", [theirs.fileno()], plan=plan | {"scratch": name})
        self._lock = Lock(self.scratch, create=False)
        self._lock.acquire()

    def clear_away(self) -> None:
        self.keeper.close()
        if self.is_spare:  # It may still be making its directories.
            self.side.wait_for_end()
        self.side.close()
        with self._lock:
            trim.remove(self.scratch)


class Spares:
    """Those of one workspace."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._ready: list[Arranged] = []
        self._lock = threading.Lock()
        self._taken = 0

    def take(self, keepers: Keepers, plan: dict[str, Any], *, fresh: bool) -> Arranged:
        """A spare that fits, or else a new one. With `fresh`, all spares are stale. The caller holds the cache's guard."""
        with self._lock:
            self._taken += 1
            if fresh:
                self._drop(self._ready[:])
            elif fitting := self._fitting(keepers, plan):
                self._ready.remove(fitting[0])
                return fitting[0]
        return Arranged(keepers, self._layers, plan)

    def prepare(self, like: Arranged) -> None:
        """Have the next ones arranged, while the caller continues. With two, one is ready even for forks in a row."""
        wanted = 0 if like.plan["base"] or self._taken < 2 else 1 if self._taken < 4 else 2
        with self._lock, suppress(OSError, ShepherdError):
            if (missing := wanted - len(self._fitting(like.source, like.plan))) > 0:
                with self._layers.guarded():
                    for _ in range(missing):
                        self._ready.append(spare := Arranged(like.source, self._layers, like.plan))
                        spare.is_spare = True
                self._drop(self._ready[:-wanted])

    def _fitting(self, keepers: Keepers, plan: dict[str, Any]) -> list[Arranged]:
        return [one for one in self._ready if one.source is keepers and one.plan == plan]

    def clear(self) -> None:
        with self._lock:
            self._drop(self._ready[:])

    def _drop(self, spares: list[Arranged]) -> None:
        for spare in spares:
            self._ready.remove(spare)
            if spare.owner == os.getpid():  # A forked child has the parent's too.
                janitor.later(spare.clear_away)
