"""Task processes that wait to be copied: the nursery, and one parked fork of a body for each step."""

import os
import resource
import select
import socket
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.sandbox import launcher, limits, wire
from shepherd.sandbox.base import Backend
from shepherd.sandbox.rootfs import host

_MOST = 4096
_OVERHEAD = 400 << 10  # Page tables and the like.


class Family:
    """The copies of one body, which share pages. `unpaid` is the cost of those that went with no copy left to take it on."""

    def __init__(self) -> None:
        self.unpaid = 0
        self.held: dict[int, Any] = {}  # The driver's objects that the body knows by token. They go with its last copy.


class Parked:
    """The process ends when this object goes. It holds `size` bytes, and no relative is charged for `cost` of them."""

    def __init__(self, channel: socket.socket, cost: int = 0, size: int = 0, family: Family | None = None) -> None:
        self.cost, self.size, self.family = cost + _OVERHEAD, size, family or Family()
        self._channel, self._ready = channel, False
        self._lock = threading.Lock()

    def copy(self, message: Any = None, meanwhile: Callable[[], object] = lambda: None) -> tuple[socket.socket, int] | None:
        """A channel to a new copy, and its process id. `None` if the parked process is gone."""
        ours, theirs = socket.socketpair()
        try:
            with self._lock, theirs:
                wire.send(self._channel, message, [theirs.fileno(), 1, 2])
                if sys.platform == "darwin":  # It can empty a socket whose only descriptor is in flight.
                    select.select([ours], [], [], 30)
            meanwhile()
            return ours, wire.receive(ours)[0]
        except (OSError, EOFError):
            ours.close()
            return None

    def alive(self) -> bool:
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                # It writes one byte, once a kill of its source can no longer reach it. Anything after that is its end.
                self._ready = self._ready or bool(self._channel.recv(1))
                self._channel.recv(1, socket.MSG_DONTWAIT)
            return False
        return True

    def __del__(self) -> None:
        self._channel.close()


class Parking:
    """A parked process has issued an effect, and all that it wrote is in the commit of its key.

    A key is (commit id, frame, the top task). The least recently used go first when memory is short.
    """

    def __init__(self) -> None:
        self._parked: OrderedDict[tuple[str, str, object], Parked] = OrderedDict()
        self._lock = threading.Lock()
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._cost, self._budget = 0, limits.megabytes("SHEPHERD_PARKED_MB", memory // 4)
        self._most = min(_MOST, allow_descriptors() // 4)

    def add(self, key: tuple[str, str, object], parked: Parked) -> None:
        with self._lock:
            self._cost += parked.cost - (self._parked[key].cost if key in self._parked else 0)
            self._parked[key] = parked
            self._charge(parked)
            while self._parked and (self._cost > self._budget or len(self._parked) > self._most):
                self._drop(next(iter(self._parked)))

    def _drop(self, key: tuple[str, str, object]) -> None:
        """Its pages stay for as long as a relative shares them, so that one is charged for them."""
        gone = self._parked.pop(key)
        self._cost -= gone.cost
        gone.family.unpaid += gone.cost - _OVERHEAD
        if heir := next((one for one in self._parked.values() if one.family is gone.family), None):
            self._charge(heir)

    def _charge(self, heir: Parked) -> None:
        more, heir.family.unpaid = max(0, min(heir.family.unpaid, heir.size - heir.cost)), 0
        heir.cost += more
        self._cost += more

    def find(self, key: tuple[str, str, object]) -> Parked | None:
        with self._lock:
            if found := self._parked.get(key):
                if not found.alive():
                    self._drop(key)
                    return None
                self._parked.move_to_end(key)
            return found

    def clear(self) -> None:
        with self._lock:
            self._parked.clear()
            self._cost = 0


def allow_descriptors() -> int:
    """Each live run and parked process holds descriptors, and the usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * _MOST if hard == resource.RLIM_INFINITY else min(hard, 4 * _MOST)
    with suppress(ValueError, OSError):
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft if soft > 0 else wanted


_nurseries: dict[tuple[int, str], Parked] = {}
_starting = threading.Lock()


def newborn(backend: Backend, message: dict[str, Any]) -> tuple[socket.socket, int]:
    """A fresh task process, forked from this driver's nursery."""
    with _starting:
        key = os.getpid(), backend.name
        if key not in _nurseries or not _nurseries[key].alive():
            ours, theirs = socket.socketpair()
            paths = [launcher.PACKAGE_PARENT, *filter(None, sys.path[1:])]
            paths = [os.path.realpath(path) for path in paths]  # A run sees where a link leads, and not the link.
            code = f"import sys; sys.path[:] = {paths!r}; from shepherd.runtime.body.process.nursery import main; main(3)"
            # One hash seed, so that a set has the same order in every process.
            env = host.environment({}) | {"PYTHONHASHSEED": "0"}
            env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # A large heap in huge pages forks several times faster.
            env |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
            with theirs, open(os.devnull, "wb") as nowhere:
                backend.launch([sys.executable, "-B", "-c", code], env, [nowhere.fileno(), 2, theirs.fileno()])
            _nurseries[key] = Parked(ours)
        nursery = _nurseries[key]
    if found := nursery.copy(message):
        return found
    raise ShepherdError("Cannot start a process for the task's body.", "Run `shepherd doctor`.")
