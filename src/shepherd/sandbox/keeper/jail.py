"""Inside a keeper: a thread that has jailed itself, and starts every command of one policy.

Capabilities, Landlock and mount namespaces all belong to a thread, and a child inherits its
thread's. So a command starts with one `posix_spawn`, already jailed. Forking the keeper and jailing
the copy costs several times as much, for every step.

Mounts decide what is seen and what is read-only. Landlock refuses writes a second time, forbids new
mounts, and keeps a nested task's commands from tracing those of a wider policy.
"""

import _thread
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from shepherd.sandbox.keeper import narrowing
from shepherd.sandbox.kernel import landlock, linux, spawning

_T = TypeVar("_T")
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE and SYS_CHROOT, as installers and servers need.
# They hold in the run's user namespace, where nothing of the host's is mounted writable.
_FOR_SYSTEM = frozenset((0, 1, 3, 4, 5, 6, 7, 10, 18))


class _Thread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                self._results.put(job())
            except Exception as error:
                self._results.put(error)

    def call(self, job: Callable[[], _T]) -> _T:
        self._jobs.put(job)
        result: _T | Exception = self._results.get()
        if isinstance(result, Exception):
            raise result
        return result

    def end(self) -> None:
        self._jobs.put(None)


_spares: list[_Thread] = []


def prepare() -> None:
    """Start the first jail's thread ahead of time. Until it is confined, it shares the keeper's root."""
    _spares.append(thread := _Thread())
    thread.call(os.getpid)


def end_spares() -> None:
    while _spares:
        _spares.pop().end()


def _threaded(setup: Callable[[], int], *, spare: bool = False) -> tuple[_Thread, int]:
    thread = _spares.pop() if spare and _spares else _Thread()
    try:
        return thread, thread.call(setup)
    except OSError:
        thread.end()
        raise


class Jail:
    """With `narrower`, the policy is a nested task's, and gets mounts of its own."""

    def __init__(self, root: str, policy: dict[str, Any], *, narrower: bool) -> None:
        self._root, self._policy, self._narrower = root, policy, narrower
        self._build()

    def _build(self) -> None:
        self._thread, self._root_fd = _threaded(self._confine, spare=not narrowing.current["image"])
        self._capable, self._body = True, None if narrowing.current["image"] else (self._thread, self._root_fd)
        paths = [os.path.normpath(f"{self._root}/{path}") for path in self._policy["paths"]] if self._narrower else []
        self._granted = {path: os.open(path, os.O_PATH) for path in paths}

    def refresh(self) -> None:
        """A wider task can remove a directory that is granted here, and the mount on it goes too."""
        with suppress(OSError):
            if all(os.path.samestat(os.fstat(fd), os.lstat(path)) for path, fd in self._granted.items()):
                return
        stale, granted = {(self._thread, self._root_fd), *filter(None, [self._body])}, self._granted
        self._build()
        for thread, fd in stale:
            thread.end()
            os.close(fd)
        for fd in granted.values():
            os.close(fd)

    def _confine(self) -> int:
        root, policy, plan = self._root, self._policy, narrowing.current
        linux.unshare(linux.NEWNS if self._narrower else linux.FS)
        if self._narrower:
            if plan["policy"]["system"] and not policy["system"]:
                narrowing.freeze_system()
            self._narrow(root, python=not plan["image"])
        self.namespace = os.readlink("/proc/thread-self/ns/mnt")
        os.chdir(root)
        linux.prctl(linux.NO_NEW_PRIVILEGES, 1)
        if landlock.backs_mounts():
            granted = [f"{root}/{path}" for path, writable in policy["paths"].items() if writable]
            writable = ["/dev", "/proc", "/run", *narrowing.scratch_places(), *plan["outside"], *granted]
            landlock.restrict(None, ["/"] if policy["system"] else writable, scopes=0)
        return os.open("/", os.O_PATH)

    def _narrow(self, root: str, *, python: bool) -> None:
        own = {name: f"{root}/{name}" for name in narrowing.current["own_python"]}
        narrowing.restrict("", root, self._policy, own if python else None)

    def _beside_image(self) -> int:
        """A body runs on the host's Python, and so sees the host's system even where commands see an image."""
        linux.unshare(linux.FS)
        linux.setns(narrowing.current["host_view"], linux.NEWNS)
        if self._narrower:
            linux.unshare(linux.NEWNS)
            self._narrow(narrowing.current["host_root"], python=True)
        return os.open("/", os.O_PATH)

    @property
    def root_fd(self) -> int:
        """The root directory for a body of this policy."""
        self._body = self._body or _threaded(self._beside_image)
        return self._body[1]

    def call(self, job: Callable[[], _T]) -> _T:
        """Do something in the jail. Until the first `spawn`, a program started so can have CRIU's capabilities."""
        return self._thread.call(job)

    def spawn(self, argv: list[str], env: dict[str, str], fds: Sequence[int]) -> int:
        def start() -> int:
            if self._capable:
                linux.limit_capabilities(_FOR_SYSTEM if self._policy["system"] else frozenset())
                self._capable = False
            return spawning.spawn(argv, env, fds)

        return self.call(start)
