"""Inside a task's process: step into a sandbox, and carry open files from one to the next."""

import fcntl
import marshal
import os
import re
import stat
import sys
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

from shepherd.sandbox import confine
from shepherd.sandbox.kernel import linux
from shepherd.trace.grants import within


class OpenFile(NamedTuple):
    fd: int
    path: str
    flags: int
    offset: int


class Footing(NamedTuple):
    """Where a process stands. It is `pinned` if it holds something that no other sandbox can give it."""

    cwd: str | None
    files: list[OpenFile]
    pinned: bool


class Visitor:
    """The process changes its root, not its mount namespace: that works with threads too."""

    def __init__(self) -> None:
        # The host's /proc: a run's own has no entry for us.
        self._proc = os.open("/proc", os.O_RDONLY) if sys.platform == "linux" else None
        self._root: str | None = None
        self._confined = False
        self.ours: set[int] = {0, 1, 2} | ({self._proc} if self._proc is not None else set())

    def host_pid(self) -> int:
        return os.getpid() if self._proc is None else int(os.readlink("self", dir_fd=self._proc))

    def read(self, name: str) -> bytes:
        """One of this process's files in /proc, or nothing."""
        if self._proc is not None:
            with suppress(OSError), open(os.open(name, os.O_RDONLY, dir_fd=self._proc), "rb") as file:
                return file.read()
        return b""

    def footing(self) -> Footing:
        if self._proc is None:
            return Footing(None, [], True)
        status = self.read("self/status")
        shares_memory = bool(re.search(rb" .w.s ", self.read("self/maps")))
        pinned = self._confined or b"\nThreads:\t1\n" not in status or shares_memory
        listing = os.open("self/fd", os.O_RDONLY, dir_fd=self._proc)
        files = []
        for fd in set(map(int, os.listdir(listing))) - self.ours - {listing}:
            with suppress(OSError):
                found = os.fstat(fd)
                if (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)) and found.st_nlink:
                    path, flags = os.readlink(str(fd), dir_fd=listing), fcntl.fcntl(fd, fcntl.F_GETFL)
                    files.append(OpenFile(fd, path, flags, 0 if flags & os.O_PATH else os.lseek(fd, 0, os.SEEK_CUR)))
                elif not stat.S_ISCHR(found.st_mode):
                    pinned = True  # A pipe, a socket or a file with no name.
        os.close(listing)
        try:
            return Footing(os.getcwd(), files, pinned)
        except OSError:
            return Footing(None, files, pinned)

    def _confine(self, root: str, fd: int) -> None:
        """On the copy backend. It cannot be undone, so no copy of this process can go to another sandbox."""
        if not self._confined:
            rules = marshal.loads(os.pread(fd, os.fstat(fd).st_size, 0))
            confine.apply(rules)
            self._confined, real = True, rules["root"]
            packages = [
                vars(module).get("__path__") for module in list(sys.modules.values()) if isinstance(module, ModuleType)
            ]
            for paths in [sys.path, *(paths for paths in packages if isinstance(paths, list))]:
                ours = [
                    within(path, real) and not re.search("/(site-packages|shepherd)(/|$)", path[len(real) :])
                    for path in paths
                ]
                paths[:] = [root + path[len(real) :] if moves else path for path, moves in zip(paths, ours, strict=True)]

    def enter(self, root: str, fds: list[int], footing: Footing | None) -> None:
        """Go in by an entrance, and stand there as `footing` stood in the last sandbox."""
        old_root, self._root = self._root or root, root
        if len(fds) == 1:
            self._confine(root, fds[0])
        else:
            linux.setns(fds[1], linux.NEWNET)
            os.fchdir(fds[0])
            os.chroot(".")
            linux.limit_capabilities()  # We keep ours, but programs that the body starts get none.
        for fd in fds:
            os.close(fd)
        os.chdir(root)

        def moved(path: str) -> str:
            return root + path[len(old_root) :] if (path + "/").startswith(old_root + "/") else path

        if footing and footing.cwd:
            with suppress(OSError):
                os.chdir(moved(footing.cwd))
        for file in footing.files if footing else ():
            try:
                fd = os.open(moved(file.path), file.flags)
                if file.offset:
                    os.lseek(fd, file.offset, os.SEEK_SET)
            except OSError:
                if file.flags & os.O_ACCMODE == os.O_RDONLY:
                    continue
                fd = os.open(os.devnull, os.O_RDWR)  # Its file is gone here, and the old one is another run's.
            os.dup2(fd, file.fd, inheritable=os.get_inheritable(file.fd))
            os.close(fd)
