"""What lies beneath the `system` volume: an unpacked image, or a mirror of the host. Both are caches."""

import os
import re
import shutil
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from shepherd.sandbox import hidden
from shepherd.sandbox.cache.integrity import Stamps
from shepherd.sandbox.kernel import linux
from shepherd.store.database import disk_error
from shepherd.store.files import checkout
from shepherd.store.store import Store
from shepherd.trace.grants import within
from shepherd.trace.objects import object_id
from shepherd.trace.tree import EMPTY

# Small, and with secrets or other mounts inside: these are copied. The others get an overlay each.
_COPIED = ("/etc", "/var/cache/debconf", "/var/lib/ucf", "/var/lib/pam")
_DATABASES = ("/var/lib/dpkg", "/var/lib/apt", "/var/lib/rpm", "/var/lib/pacman")
_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt")
_EMPTY = ("home", "mnt", "srv", "var/log/apt", "var/cache/apt/archives/partial", "var/lib", "var/opt", "var/spool")


def _cached(store: Store, directory: str, name: str, build: Callable[[str], object]) -> str:
    """The path, relative to the cache `directory`, of what `build` makes once."""
    path, stamps = f"{directory}/bases/{name}", Stamps(directory)
    if not stamps.is_whole(f"bases/{name}"):
        with store.lock("bases"):
            if not stamps.is_whole(f"bases/{name}"):
                stamps.drop(f"bases/{name}")
                try:
                    checkout.remove(partial := f"{path}.partial")
                    os.makedirs(partial)
                    build(partial)
                    os.rename(partial, path)
                    stamps.set(f"bases/{name}", sum(len(names) + 1 for _, _, names in os.walk(path)))
                except OSError as error:
                    raise disk_error(error, directory) from error
    return f"bases/{name}"


def image(store: Store, directory: str, tree: str) -> str:
    return _cached(store, directory, tree, lambda path: checkout.write_layer(store.objects, os.fsencode(path), EMPTY, tree))


@cache
def mounted() -> dict[str, str]:
    """The kind of filesystem at each of the host's mount points."""
    with open("/proc/self/mounts", "rb") as file:
        rows = [line.split() for line in file]
    return {os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), row[1])): row[2].decode() for row in rows}


def is_on_overlay(path: str) -> bool:
    return mounted().get(max((top for top in mounted() if within(path, top)), key=len, default="/")) == "overlay"


def divide(toolchains: Sequence[str]) -> tuple[list[str], list[str]]:
    """The host's directories that can be copied on write, and those that stay read-only as they hold another mount."""
    found = [path for path in (*_PROGRAMS, *_DATABASES, *toolchains) if os.path.isdir(path) and not os.path.islink(path)]
    stuck = [path for path in found if any(top != path and within(top, path) for top in mounted())]
    stores = [path for path in ("/nix", "/snap") if os.path.isdir(path)]
    return [path for path in found if path not in stuck], [*stuck, *stores]


def mirror(store: Store, directory: str, overlaid: Sequence[str]) -> str:
    """A root with the host's settings, in which `overlaid` are to be mounted.

    Without root, an overlay cannot copy up what root owns. So every directory is made again as the
    user's own, and files can be added, replaced and removed there, though not changed in place.
    """
    watched = (*_COPIED, *overlaid, "/var/lib/dpkg/status")
    stamps = [(path, os.stat(path).st_ctime_ns) for path in watched if os.path.exists(path)]
    name = "host-" + object_id(repr((os.geteuid(), stamps)).encode())[:16]

    def build(base: str) -> None:
        for path in _EMPTY:
            os.makedirs(f"{base}/{path}", exist_ok=True)
        links = {path: os.readlink(path) for path in linux.SYSTEM if path.count("/") == 1 and os.path.islink(path)}
        for path, target in (links | {"/var/run": "/run", "/var/lock": "/run/lock"}).items():
            os.symlink(target, base + path)
        skip = {*hidden.secrets(), *store.private_paths}
        for path in filter(os.path.isdir, _COPIED):
            _copy(path, base, skip, files=1000)
        for path in overlaid:
            os.makedirs(base + path, exist_ok=True)
            if os.geteuid() and os.stat(path).st_uid != os.geteuid():
                _copy(path, base, skip, files=2 if path in _DATABASES else 0)
        for path in hidden.secrets():
            if any(within(path, top) for top in overlaid) and not os.path.lexists(base + path):
                os.makedirs(base + os.path.dirname(path), exist_ok=True)
                os.mknod(base + path, stat.S_IFCHR, 0)

    return _cached(store, directory, name, build)


def _copy(path: str, base: str, skip: set[str], files: int) -> None:
    """All the directories under `path`, and the files that everybody may read down to a depth of `files`."""
    os.makedirs(base + path, exist_ok=True)
    items = []
    with suppress(PermissionError), os.scandir(path) as listing:
        items = [item for item in listing if item.path not in skip]
    for item in items:
        if item.is_dir(follow_symlinks=False):
            _copy(item.path, base, skip, 0 if item.name in ("info", "lists") else max(0, files - 1))
        elif files and (item.is_symlink() or (item.is_file() and item.stat().st_mode & stat.S_IROTH)):
            shutil.copy2(item.path, base + item.path, follow_symlinks=False)
        elif files and item.name.lower().startswith("lock"):
            open(base + item.path, "x").close()
