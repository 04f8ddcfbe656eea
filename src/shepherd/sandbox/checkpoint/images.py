"""The cache of process images, and the CRIU that makes them.

An image is a directory that a record of processes names. Its writer holds a lock on it, and so do its
readers. Images hold whole memories, secrets too: they are closed to other users, and never exported.
"""

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from shepherd.sandbox import limits
from shepherd.sandbox.wire import FAILURE, NOTES
from shepherd.store.cache import overlay_name
from shepherd.store.store import Store
from shepherd.trace.commit import Commit, state
from shepherd.trace.objects import load_record

MAX_MEGABYTES = 8192
_TRIM_EVERY = 20  # Seconds.


class Missing(Exception):
    """There is no image. The text says why."""


class Images:
    def __init__(self, cache: str) -> None:
        self.directory = f"{cache}/images"

    @contextmanager
    def ways(self) -> Iterator[list[int]]:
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
        with suppress(OSError), os.scandir(f"{self.directory}/{name}") as listing:
            done = os.stat(f"{self.directory}/{name}/{NOTES}").st_mtime_ns
            return any(item.name.endswith(".img") and item.stat().st_mtime_ns > done for item in listing)
        return False

    @contextmanager
    def new(self) -> Iterator[tuple[str, int]]:
        """A name and a locked directory. The lock lasts until the keeper has closed its copy too."""
        os.makedirs(self.directory, 0o700, exist_ok=True)
        self._trim()
        os.mkdir(f"{self.directory}/{(name := os.urandom(12).hex())}", 0o700)
        fd = os.open(f"{self.directory}/{name}", os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield name, fd
        finally:
            os.close(fd)

    def _trim(self) -> None:
        """Now and then, drop the images that were used longest ago, until the rest fit in their budget."""
        room, stamp = limits.megabytes("SHEPHERD_IMAGES_MB", MAX_MEGABYTES << 20), f"{self.directory}/.trimmed"
        with suppress(FileNotFoundError):
            if 0 <= time.time() - os.stat(stamp).st_mtime < _TRIM_EVERY:
                return
        with open(stamp, "w"), suppress(FileNotFoundError):  # Another process may be at it too.
            folders = [entry for entry in os.scandir(self.directory) if entry.is_dir()]
            counted = set()
            for folder in sorted(folders, key=lambda entry: -entry.stat().st_mtime_ns):
                if room < 0:
                    _remove_unless_used(folder.path)
                    continue
                for found in (os.stat(f"{top}/{name}") for top, _, names in os.walk(folder) for name in names):
                    room -= 0 if found.st_ino in counted else found.st_size
                    counted.add(found.st_ino)

    @contextmanager
    def read(self, name: str) -> Iterator[int]:
        """An image's directory, once its dump has ended."""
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
            yield fd
        finally:
            os.close(fd)


def why_no_memory(store: Store, commit: Commit) -> str | None:
    """Why a commit's processes would not come back with their memory. `None` if it has an image, or no process."""
    oid = state(commit).processes
    record = load_record(store.objects, oid) if oid else {}
    if not record.get("processes"):
        return None
    if "image" not in record:
        return str(record.get("why") or "they were recorded with no image")
    try:
        with Images(f"{store.cache.directory}/{overlay_name()}").read(record["image"]):
            find_criu()
    except Missing as missing:
        return str(missing)
    return None


def _remove_unless_used(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(fd)


def find_criu() -> dict[str, Any]:
    """How to start the host's CRIU from a root that lacks it. A NUL in `argv` stands for the host's root."""
    named = os.environ.get("SHEPHERD_CRIU") or "criu"
    if named == "off":
        raise Missing("SHEPHERD_CRIU is off")
    if not (path := shutil.which(named)):
        raise Missing("CRIU is not installed" if named == "criu" else f"SHEPHERD_CRIU names {named}, which is no program")
    return {"argv": _command(os.path.realpath(path))}


@cache
def _command(path: str) -> list[str]:
    with open(path, "rb") as file:
        start = file.read(4096)
    if start.startswith(b"#!"):  # As scripts/get-criu writes it.
        found = re.search(r'^exec (.+ --library-path .+) "\$@"$', os.fsdecode(start), re.MULTILINE)
        if not found or len(words := shlex.split(found[1])) != 4:
            raise Missing(f"{path} is a script, and SHEPHERD_CRIU must name the program itself")
        loader, _, folder, path = words
        folders = [folder]
    else:
        listing = ""
        with suppress(OSError):
            listing = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
        files = re.findall(r"(/.*) \(0x", listing)
        loader = next((file for file in files if os.path.basename(file).startswith("ld-")), "")
        folders = list(dict.fromkeys(os.path.dirname(os.path.realpath(file)) for file in files))
    if not loader:
        return [_outside(path)]
    return [_outside(loader), "--inhibit-cache", "--library-path", ":".join(map(_outside, folders)), _outside(path)]


def _outside(path: str) -> str:
    return "\0" + os.path.realpath(path)
