"""The cache of process images.

An image is a directory that a record of processes names. Its writer holds a lock on it, and so do its
readers. Images hold whole memories, secrets too: they are closed to other users, and never exported.
"""

import fcntl
import marshal
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shepherd.sandbox import limits
from shepherd.sandbox.checkpoint import processes
from shepherd.sandbox.checkpoint.program import Missing, find_criu
from shepherd.sandbox.wire import FAILURE, NOTES
from shepherd.store.cache import overlay_name
from shepherd.store.store import Store
from shepherd.trace.commit import Commit, state
from shepherd.trace.objects import load_record

MAX_MEGABYTES = 8192


def limit() -> int:
    """The bytes that one project's images may take. A keeper enforces it, as it completes each."""
    return limits.megabytes("SHEPHERD_IMAGES_MB", MAX_MEGABYTES << 20)


class Images:
    def __init__(self, cache: str) -> None:
        self.directory = f"{cache}/images"

    @contextmanager
    def descriptors(self) -> Iterator[list[int]]:
        """A keeper's descriptors on the host's root and on the cache."""
        with ExitStack() as opened:
            fds = []
            for path in ("/", self.directory):
                fds.append(os.open(path, os.O_RDONLY))
                opened.callback(os.close, fds[-1])
            yield fds

    def has(self, name: str) -> bool:
        return os.path.isdir(f"{self.directory}/{name}")

    def is_damaged(self, name: str) -> bool:
        """Whether a file of an image was written after its notes, which come last."""
        with suppress(OSError):
            done = os.stat(f"{self.directory}/{name}/{NOTES}").st_mtime_ns
            files = (f"{top}/{file}" for top, _, names in os.walk(f"{self.directory}/{name}") for file in names)
            return any(os.stat(file).st_mtime_ns > done for file in files)
        return False

    @contextmanager
    def new(self) -> Iterator[tuple[str, int]]:
        """A name and a locked directory. The lock lasts until the keeper has closed its copy too."""
        os.makedirs(self.directory, 0o700, exist_ok=True)
        os.mkdir(f"{self.directory}/{(name := os.urandom(12).hex())}", 0o700)
        fd = os.open(f"{self.directory}/{name}", os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield name, fd
        finally:
            os.close(fd)

    @contextmanager
    def of(self, record: processes.Report) -> Iterator[tuple[int, dict[str, Any]]]:
        """The directory and the notes of a record's image, once its dump has ended."""
        if not (name := record.get("image")):
            raise Missing("they were recorded with no image")
        path = f"{self.directory}/{name}"
        try:
            fd = os.open(path if name.isalnum() else "", os.O_RDONLY)
        except OSError:
            raise Missing("their image is no longer in the cache") from None
        try:
            fcntl.flock(fd, fcntl.LOCK_SH)
            if not os.path.exists(f"{path}/{NOTES}"):
                with suppress(OSError), open(f"{path}/{FAILURE}") as file:
                    raise Missing(f"CRIU could not dump them ({file.read()})")
                raise Missing("their dump was cut off")
            if self.is_damaged(name):
                raise Missing("their image was changed in the cache")
            yield fd, _notes(f"{path}/{NOTES}")
        finally:
            os.close(fd)


def _notes(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            notes: dict[str, Any] = marshal.loads(file.read())
        if "groups" not in notes:
            raise Missing("their image is from an earlier version of Shepherd")
    except (OSError, EOFError, ValueError, TypeError):
        raise Missing("their image is damaged") from None
    return notes


def left_out(record: processes.Report, notes: dict[str, Any] | Missing) -> dict[int, str]:
    """Why not, for each process of a record that cannot have its memory from an image with these notes."""
    pids = [one["pid"] for one in record["processes"]]
    try:
        if "why" in record or isinstance(notes, Missing):
            raise Missing(record.get("why") or notes)
        find_criu()
    except Missing as missing:
        return dict.fromkeys(pids, str(missing))
    return {pid: notes["missing"][pid] for pid in pids if pid in notes["missing"]}


def without_memory(store: Store, commit: Commit) -> dict[int, str]:
    """Those processes of a commit that would not come back with their memory, and why."""
    oid = state(commit).processes
    record = load_record(store.objects, oid) if oid else {}
    if not record.get("processes"):
        return {}
    try:
        with Images(f"{store.cache.directory}/{overlay_name()}").of(record) as (_, notes):
            return left_out(record, notes)
    except Missing as missing:
        return left_out(record, missing)


def why_no_memory(store: Store, commit: Commit) -> str | None:
    """Why some of a commit's processes would not come back with their memory. `None` if all would, or it has none."""
    oid, reasons = state(commit).processes, without_memory(store, commit)
    return processes.explain(load_record(store.objects, oid), reasons) if oid and reasons else None
