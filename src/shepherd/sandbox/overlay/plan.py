"""The driver's side of the jail on the overlay backend: what a run is to see, and what it is held to."""

import os
from functools import cache
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.sandbox import limits
from shepherd.sandbox.cache.layers import Layers, Stack
from shepherd.sandbox.keeper import stage
from shepherd.sandbox.kernel import landlock, linux
from shepherd.sandbox.overlay import bases
from shepherd.sandbox.rootfs import host, settings
from shepherd.store.store import Store
from shepherd.trace import changes, tree
from shepherd.trace.changes import GIT, HOME, SYSTEM, TMP, WORK
from shepherd.trace.effects import Start
from shepherd.trace.grants import Policy, within
from shepherd.trace.objects import Source


def volumes(start: Start) -> list[bytes]:
    """Those that get an overlay."""
    return [WORK, TMP, HOME, *([GIT] if start.outside else []), *([SYSTEM] if start.image or start.policy.system else [])]


def root(start: Start) -> str:
    """Where commands start. An image's working directory holds the workspace, if any of that is granted."""
    if not start.image:
        return start.root
    directory: str = start.image["workdir"]
    return start.root if start.policy.paths and within(start.image["bash"], directory) else directory


def user(start: Start, chosen: str) -> str:
    """The id that commands have: the user's "own", or that of "root", which installing packages takes."""
    return "own" if chosen == "own" and not (start.image or start.policy.system) else "root"


def _toolchains(start: Start) -> list[str]:
    return host.toolchains(start, _shown(host.home()))


@cache
def _shown(home: str) -> tuple[str, ...]:
    return *linux.SYSTEM, *(f"{home}/{path}" for path in host.HOME_KEEP)


def _system(start: Start) -> tuple[list[str], list[str]]:
    """The host's directories that a System grant makes writable, and those that it cannot."""
    if start.image or not start.policy.system:
        return [], []
    writable, stuck = bases.divide(_toolchains(start))
    return [path for path in writable if not within(path, start.root)], stuck


def lowers(stack: Stack, volume: str) -> list[str]:
    return [f"{layer.name}/{volume}" for layer in reversed(stack) if volume in layer.volumes]


def top(source: Source, world: str, volume: str) -> list[int]:
    """The mode, the time, and for root the owner, of a volume's top directory."""
    entry = tree.child(source, world, volume.encode())
    assert entry
    return [entry.mode, entry.mtime, *((entry.uid, entry.gid) if os.geteuid() == 0 else ())]


def for_keeper(store: Store, layers: Layers, start: Start, world: str, stack: Stack) -> dict[str, Any]:
    """What `mounts.Root` needs. It says nothing of the workspace's files."""
    others = [name.decode() for name in volumes(start) if name != WORK]
    home, image, (writable, stuck) = host.home(), start.image, _system(start)
    base = None
    if image:
        _check_image(image)
        base = bases.image(store, layers.directory, image["tree"])
    elif start.policy.system:
        base = bases.mirror(store, layers.directory, writable)
    python = [path[len(start.root) + 1 :] for path in host.own_python() if path.startswith(start.root + "/")]
    return {
        "cache": layers.directory,
        "volumes": {name: lowers(stack, name) for name in others},
        "tops": {name: top(store.objects, world, name) for name in others},
        "root": root(start),
        "host_root": start.root,
        "policy": start.policy.to_json(),
        "outside": list(start.outside),
        "home": home,
        "host_home": host_home(home),
        "settings": settings.of(home, start.root).files(home),
        "links": host.home_links(),
        "expose": _toolchains(start),
        "chosen": host.chosen_directories(),
        "own_python": [path for path in python if not any(within(granted, path) for granted, _ in start.policy.paths)],
        "private": store.private_paths,
        "shim": host.shim(),
        "image": bool(image),
        "image_home": image and image["env"]["HOME"],
        "base": base,
        "copy_on_write": writable,
        "read_only": stuck,
    }


@cache
def host_home(home: str) -> dict[str, Any]:
    """What `hostview.host_home` needs, which is the same for every run."""
    return {"path": home, "keep": host.HOME_KEEP, "hide": host.home_hidden(home), "on_overlay": bases.is_on_overlay(home)}


def _check_image(image: dict[str, Any]) -> None:
    """A run may have been imported, and these names become paths."""
    paths = image["workdir"], image["env"]["HOME"]
    is_id = len(image["tree"]) == 64 and not image["tree"].strip("0123456789abcdef")
    if not is_id or any(path != os.path.normpath("/" + path.lstrip("/")) or "\0" in path for path in paths):
        raise ShepherdError("The record of this run's image is malformed.", "Begin a new run from the image.")


def is_opened_late(start: Start) -> bool:
    """Whether mounting looks nothing up in the workspace, so that its top layer can be written meanwhile.

    An overlay remembers what it found. The jail looks up each place that commands may write in.
    """
    holds_scratch = any(path != start.root and within(path, start.root) for path in (host.home(), "/tmp", "/var/tmp"))
    return [path for path, _ in start.policy.paths] == ["."] and not holds_scratch


def may_start_early(start: Start) -> bool:
    """Whether a shell's start is known before the sandbox is up, and reads nothing that may lie in the workspace."""
    among_programs = any(
        within(start.root, path) or within(path, start.root) for path in ("/usr", "/etc", "/nix", host.bash())
    )
    return not (start.policy.hosts or host.chosen_variables() or among_programs or start.image)


def may_move(source: Source, start: Start, world: str) -> bool:
    """Whether the files can be changed in place to `world`. A granted path that is removed loses its mount."""
    if len(paths := start.policy.paths) == 1 and paths[0][0] == ".":
        return True
    work = changes.work(source, world)
    return all(tree.lookup(source, work, path) for path, _ in paths)


def environment(start: Start, policy: Policy) -> dict[str, str]:
    env = host.environment(settings.of(host.home(), start.root).variables(host.home()))
    env |= {"LD_PRELOAD": stage.SHIM} if host.shim() else {}
    if any(within(start.root, path) for path in start.outside):  # The root is a mount of its own, inside its repository.
        env["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
    if policy.system:  # Installers need these, and only root's PATH has them.
        env["PATH"] += "".join(f":{path}" for path in ("/usr/sbin", "/sbin") if path not in env["PATH"].split(":"))
    return env


def enforcement(start: Start, chosen_user: str) -> dict[str, Any]:
    """Mounts and namespaces enforce every grant, so that nothing is ever left for `unenforced` to waive."""
    found: dict[str, Any] = {
        "backend": "overlay",
        "files": "mounts and landlock" if landlock.backs_mounts() else "mounts",
        "network": "namespace and proxy" if start.policy.hosts else "namespace",
        "unenforced": [],
        "user": user(start, chosen_user),
        "limits": limits.current()._asdict(),
    }
    if start.policy.system:
        found |= {"system": "image" if start.image else "host", "system_read_only": _system(start)[1]}
    return found
