"""Inside a keeper: run CRIU on the run's frozen processes, or bring them back from an image.

CRIU is the host's, and comes in by descriptors, so that it works whatever the run's root holds.
"""

import ctypes
import errno
import fcntl
import os
import re
import select
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shepherd.sandbox.keeper import stage
from shepherd.sandbox.kernel import linux, procfs, spawning

PROBE = "criu.kdat"  # What CRIU found out about the kernel. Finding it again takes 100 ms.
_SECONDS, _DETACH = 300, 2
_ENVIRONMENT = {"PATH": "/proc/none", "GNUTLS_NO_IMPLICIT_INIT": "1"}  # It runs no program of the run's, and needs no TLS.
_KILLED = "it was killed by signal"
_TRANSIENT = (_KILLED, *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)))
_MAPPED_FILE = re.compile(rb"^(?P<place>\w+-\w+ \S+ \w+) \S+ \d+ +(?P<path>/.*)", re.MULTILINE)
_ALWAYS = "--unprivileged --no-default-config --manage-cgroups=ignore --file-locks -v1"


class Failure(OSError):
    """CRIU could not do it. The text says why, in its words."""

    @property
    def is_transient(self) -> bool:
        """Whether the cause lay with the machine, and not with the processes."""
        return any(words in str(self) for words in _TRANSIENT)


def spawn_capable(argv: list[str], env: dict[str, str], fds: Sequence[int]) -> int:
    with linux.capabilities_inherited():
        return spawning.spawn(argv, env, fds)


class Criu:
    """`program` is from `program.find_criu`. `host` is the host's root, and `cache` where images lie."""

    def __init__(self, program: dict[str, Any], host: int, cache: int) -> None:
        self._program, self._host, self._cache = program, host, cache

    def dump(self, image: int, root: int, flags: list[str], watched: list[str], meanwhile: Callable[[], None]) -> None:
        def spawn(argv: list[str], env: dict[str, str], fds: Sequence[int]) -> int:
            pid = spawn_capable(argv, env, fds)
            meanwhile()
            return pid

        hints = [word for path in watched for word in ("--irmap-scan-path", path)]
        options = ["--leave-running", "--skip-in-flight", "--network-lock=skip", "--ghost-limit=1G", "--force-irmap"]
        self._run(spawn, ["dump", "--tree", str(root), *options, *hints, *flags], image, [])

    def restore(self, spawn: spawning.Spawn, image: int, flags: list[str], pipes: dict[str, int]) -> None:
        """`pipes` gives the descriptor that takes the place of each pipe to the old keeper."""
        inherited = [f"--inherit-fd=fd[{number}]:{name}" for number, name in enumerate(pipes, start=5)]
        options = ["--restore-detached", "--work-dir", "/run", *inherited, *flags]
        self._run(spawn, ["restore", *options], image, list(pipes.values()))

    def _run(self, spawn: spawning.Spawn, arguments: list[str], image: int, more: list[int]) -> None:
        if os.path.lexists("/etc/ld.so.preload"):  # CRIU has every capability, and the run may have written that.
            raise Failure("the run has an /etc/ld.so.preload")
        argv = [word.replace("\0", "/proc/self/fd/3") for word in self._program["argv"]]
        argv += [*arguments, *_ALWAYS.split(), "--images-dir", "/proc/self/fd/4"]
        with ExitStack() as opened, scratch() as runtime:
            known = _copy(PROBE, self._cache, f"{runtime}/{PROBE}", None)
            log = opened.enter_context(open(linux.memfd_create("log"), "rb")).fileno()
            null = opened.enter_context(open(os.devnull, "rb")).fileno()
            fds = [null, log, log, self._host, image, *more]
            fds = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(fds)) for fd in fds]
            for fd in fds:
                opened.callback(os.close, fd)
            code = _wait(spawn([*argv, "--libdir", runtime], _ENVIRONMENT | {"XDG_RUNTIME_DIR": runtime}, fds))
            if arguments[0] == "dump" and procfs.read(f"..{runtime}/{PROBE}") != known:
                _copy(f"{runtime}/{PROBE}", None, temporary := f"new-{os.urandom(6).hex()}", self._cache)
                with suppress(OSError):
                    os.rename(temporary, PROBE, src_dir_fd=self._cache, dst_dir_fd=self._cache)
            if code:
                raise Failure(_reason(os.pread(log, 1 << 20, 0).decode(errors="replace"), code))


def _copy(source: str, source_directory: int | None, target: str, target_directory: int | None) -> bytes:
    try:
        with open(os.open(source, os.O_RDONLY, dir_fd=source_directory), "rb") as file:
            data = file.read()
    except FileNotFoundError:
        return b""
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target_directory), "wb") as copy:
        copy.write(data)
    return data


def _wait(pid: int) -> int:
    process = linux.pidfd_open(pid)
    try:
        poll = select.poll()
        poll.register(process, select.POLLIN)
        if not poll.poll(_SECONDS * 1000):
            os.kill(pid, signal.SIGKILL)
    finally:
        os.close(process)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _reason(log: str, code: int) -> str:
    if code < 0:
        return f"{_KILLED} {-code}"
    lines = [line for line in log.splitlines() if "rlimit: " not in line]
    errors = [line.partition("): ")[2].replace("\t", "") for line in lines if "Error (" in line]
    return "; ".join(errors[:2] or lines[-1:])[:400] or f"it ended with code {code}"


@contextmanager
def scratch() -> Iterator[str]:
    """A directory on a tmpfs that is ours alone, for as long as the run's processes are frozen."""
    os.mkdir(path := f"{stage.EXCHANGE}/{os.urandom(8).hex()}", 0o700)
    try:
        yield path
    finally:
        for name in os.listdir(path):
            os.unlink(f"{path}/{name}")
        os.rmdir(path)


@contextmanager
def adopted(holder: int, orphans: Sequence[int]) -> Iterator[None]:
    """Have /proc show `orphans` as children of `holder`.

    CRIU takes one tree, and what commands leave behind is a forest under the keeper. An image for each
    tree would cut the pipes and sockets between them, and a real holder would cost every command a hop.
    """
    shown = {f"{holder}/task/{holder}/children": b"".join(b"%d " % pid for pid in orphans)}
    for name in (thread.rpartition("/")[2] for thread in procfs.threads(orphans)):
        shown[f"{name}/status"] = procfs.read(f"{name}/status").replace(b"\nPPid:\t1\n", b"\nPPid:\t%d\n" % holder)
    with _shown_in_proc(shown):
        yield


@contextmanager
def mappings_matched(pids: Iterable[int]) -> Iterator[None]:
    """Have /proc give each mapped file the device and the inode that `stat` gives it, as it does by itself from Linux 6.8.

    Before that it gives those of the file beneath an overlay, and without root CRIU refuses a file whose numbers differ.
    """

    def matched(line: re.Match[bytes]) -> bytes:
        try:
            file = os.stat(line["path"])
        except OSError:  # It was deleted.
            return line[0]
        return b"%s %02x:%02x %d %s" % (
            line["place"],
            os.major(file.st_dev),
            os.minor(file.st_dev),
            file.st_ino,
            line["path"],
        )

    if linux.version() >= (6, 8):
        yield
        return
    with _shown_in_proc({f"{pid}/smaps": _MAPPED_FILE.sub(matched, procfs.read(f"{pid}/smaps")) for pid in pids}):
        yield


@contextmanager
def _shown_in_proc(shown: dict[str, bytes]) -> Iterator[None]:
    with scratch() as directory, ExitStack() as mounts:
        for number, (path, text) in enumerate(shown.items()):
            with open(source := f"{directory}/{number}", "xb") as file:
                file.write(text)
            linux.bind(source, f"/proc/{path}")
            mounts.callback(ctypes.CDLL(None).umount2, f"/proc/{path}".encode(), _DETACH)
        yield
