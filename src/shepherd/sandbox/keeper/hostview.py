"""Inside a keeper: the host's own directories that a run is shown, among them the toolchains in the user's home."""

import os
import stat
from contextlib import suppress
from typing import Any

from shepherd.sandbox.keeper import stage
from shepherd.sandbox.keeper.stage import BLANK, STAGE, outermost, within

_homes: list[tuple[dict[str, Any], dict[str, int], str]] = []


def _by_descriptor(path: str, held: list[int]) -> str:
    """A name for a host's directory that holds no comma or colon."""
    held.append(os.open(path, os.O_PATH))
    return f"/proc/self/fd/{held[-1]}"


def host_home(home: dict[str, Any]) -> str:
    """Mount the host's home with only its toolchains showing, and give that mount's path.

    The extra overlay also lets the store lie inside the home, where a direct lower gives ELOOP. A spare
    keeper does this ahead of time, and again only if a directory that it listed has changed since.
    """
    if _homes and _homes[-1][0] == home and stage.change_times(listed()) == listed():
        return _homes[-1][2]
    top, keep, hide, times = home["path"], home["keep"], home["hide"], dict[str, int]()
    mask, kept = stage.new_directory(f"mask-{os.urandom(4).hex()}"), tuple(f"{path}/" for path in keep)
    os.mknod(whiteout := f"{mask}-whiteout", stat.S_IFCHR, 0)

    def mask_in(directory: str) -> None:
        here = f"{top}/{directory}"
        times[here] = os.stat(here).st_ctime_ns
        feared = {name for path in hide if path.startswith(directory) and "/" not in (name := path[len(directory) :])}
        for name in feared.union(os.listdir(here)):
            inside = (path := directory + name) + "/"
            shown = inside.startswith(kept)
            leads_on = any(other.startswith(inside) for other in (hide if shown else keep))
            if name in feared or not (shown or leads_on):
                os.link(whiteout, f"{mask}/{path}")
            elif leads_on and stat.S_ISDIR((found := os.lstat(here + name)).st_mode):
                os.mkdir(f"{mask}/{path}", stat.S_IMODE(found.st_mode) | 0o700)
                mask_in(inside)

    mask_in("")
    held: list[int] = []
    try:
        target = stage.overlay(f"{mask}-home", [mask, _by_descriptor(top, held)])
    finally:
        for fd in held:
            os.close(fd)
    if home["on_overlay"]:  # Fail now if one more would nest too deep.
        stage.overlay(f"{mask}-trial", [target, BLANK])
    _homes.append((home, times, target))
    return target


def listed() -> dict[str, int]:
    """The ctime of each directory of the home's when `host_home` last chose what to show of it."""
    return _homes[-1][1] if _homes else {}


def _copy_on_write(plan: dict[str, Any], number: int, path: str, held: list[int]) -> str:
    """One of the host's directories, with its changes kept in the `system` volume. `/` itself cannot be a lower."""
    layers, upper, target = (
        [*plan["volumes"]["system"], plan["base"]],
        f"{plan['scratch']}/upper/system",
        f"{STAGE}/{number}",
    )
    stage.make_way(upper, path, layers)
    lowers = [_by_descriptor(layer + path, held) for layer in layers if stage.is_directory(layer, path)]
    lowers.append(_by_descriptor(path, held))
    if private := [one for one in outermost(plan["private"])[None] if within(one, path)]:
        for one in private:  # As with the home, and it takes the store and the caches out of sight.
            os.makedirs(os.path.dirname(mask := f"{target}-mask{one[len(path) :]}"), exist_ok=True)
            os.mknod(mask, stat.S_IFCHR, 0)
        lowers[-1] = stage.overlay(f"{target}-host", [f"{target}-mask", lowers[-1]])
    os.mkdir(work := f"{plan['scratch']}/system-{number}")
    return stage.overlay(target, lowers, _by_descriptor(upper + path, held), work)


def show(plan: dict[str, Any], held: list[int]) -> tuple[dict[str, str], list[str]]:
    """The source of each directory of the host's that is shown, and the layers beneath the run's home."""
    home, places, beneath = plan["home"], {path: path for path in plan["expose"]}, [stage.new_directory("settings")]
    stage.write_files(beneath[0], plan["settings"])
    if not within(home, plan["host_root"]) and os.access(home, os.R_OK | os.X_OK):
        try:
            beneath.append(host_home(plan["host_home"]))
        except OSError:  # It has a mount inside, or overlays would nest too deep. Its toolchains are then read-only.
            places |= {path: path for name in plan["host_home"]["keep"] if os.path.isdir(path := f"{home}/{name}")}
    for number, path in enumerate(set(plan["chosen"]).intersection(plan["expose"])):
        with suppress(OSError):  # No Unix socket works through an overlay. It fails for a directory with a mount inside.
            places[path] = stage.overlay(f"{STAGE}/chosen-{number}", [_by_descriptor(path, held), BLANK])
    return places | {path: _copy_on_write(plan, n, path, held) for n, path in enumerate(plan["copy_on_write"])}, beneath
