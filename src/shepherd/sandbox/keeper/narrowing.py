"""Inside a keeper: the mounts that hold a run, or a nested task, to its grants."""

import os
from typing import Any

from shepherd.sandbox.keeper import stage
from shepherd.sandbox.keeper.stage import PLAIN, outermost, within
from shepherd.sandbox.kernel import linux

# The plan that this keeper composed. With an image, `host_view` is the mount namespace for bodies.
current: dict[str, Any] = {}


def scratch_places() -> list[str]:
    """What every command may write in."""
    return ["/tmp", "/var/tmp", current["image_home"] or current["home"]]


def freeze_system() -> None:
    """Make the `system` volume read-only, for a policy that does not grant it."""
    places = [path for path in scratch_places() if current["image"] and stage.is_directory("", path)]
    for path in sorted(path for path in places if not os.path.ismount(path)):
        linux.bind(path, path)
    for path in ("/", *current["copy_on_write"]):
        linux.make_read_only(path)


def make_missing(target: str) -> None:
    """A granted path must exist to be granted. One with an extension is taken for a file."""
    if not os.path.exists(target):
        is_file = os.path.splitext(target)[1] not in ("", ".d")
        os.makedirs(os.path.dirname(target) if is_file else target, exist_ok=True)
        if is_file:
            stage.touch(target)


def restrict(new: str, root: str, policy: dict[str, Any], python: dict[str, str] | None = None) -> None:
    """Leave only the policy's paths of the root in sight, each writable or not. `new` is where `/` is mounted.

    `python` gives the source of each directory of the root that a body's own Python is in.
    """
    paths: dict[str, bool] = policy["paths"]
    if paths == {".": True} or (root == current["root"] and current["image"] and not current["policy"]["paths"]):
        return
    grants = {os.path.normpath(f"{new}{root}/{path}"): writable for path, writable in paths.items()}
    for target in list(grants):
        outer = max((other for other in grants if other != target and within(target, other)), key=len, default=None)
        # Renaming a directory above a read-only one would carry that one off to a name that the next mounts leave writable.
        while outer and grants[outer] and (target := os.path.dirname(target)) != outer:
            grants[target] = True
    sources = {f"{new}{root}/{name}": source for name, source in (python or {}).items() if os.path.isdir(source)}
    sources = {path: source for path, source in sources.items() if not any(within(path, other) for other in grants)}
    mounts = []
    for target in sorted(grants.keys() | sources.keys()):
        if os.path.realpath(source := sources.get(target, target)) != source:
            name = os.path.relpath(target, new + root)
            raise OSError(f"the granted path {name} goes through a symbolic link; grant where that leads")
        make_missing(source)
        mounts.append((linux.clone_mount(source, recursive=False), target, os.path.isdir(source)))
    if "." not in paths:
        stage.tmpfs(new + root)
        for _, target, is_directory in mounts:
            os.makedirs(target if is_directory else os.path.dirname(target), exist_ok=True)
            if not is_directory:
                stage.touch(target)
        linux.make_read_only(new + root)
    for fd, target, _ in mounts:
        linux.attach(fd, target, read_only=not grants.get(target))
    writable = any(grants[path] for path in outermost(grants).get(None, ()))
    for path in current["outside"]:  # Git directories go with their work trees.
        around = within(root, path)
        if around and "." not in paths:  # Its history has every file.
            _hide(f"{new}{path}/.git")
        if not (paths.get(".") if around else writable):
            linux.make_read_only(new + path)


def _hide(path: str) -> None:
    if os.path.isdir(path):
        linux.mount("tmpfs", path, "tmpfs", PLAIN | linux.READ_ONLY)
    elif os.path.exists(path):
        linux.bind("/dev/null", path, read_only=True)
