"""Inside a keeper: the mounts that make up what a run sees.

The root is a read-only tmpfs. On it lie the host's programs, read-only, and one overlay for each
volume, at the path that it has on the host. Nothing else of the host is there. With an image or a
System grant, the root is itself an overlay, of the `system` volume.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shepherd.sandbox.keeper import hostview, narrowing, owners, stage
from shepherd.sandbox.keeper.stage import NEW, SHIM, STAGE, outermost, within
from shepherd.sandbox.kernel import linux

_KERNEL = ("/proc", "/dev", "/sys", "/run", os.path.dirname(SHIM))
_APT = "/etc/apt/apt.conf.d"
_WORK = f"{STAGE}/work"


class Root:
    """A run's root with all but the workspace in it. A spare keeper makes one before any step is asked for.

    The plan's `volumes` has the layers of each volume, top first, and `tops` has the attributes of its top directory.
    """

    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        narrowing.current.update(plan)
        os.chdir(plan["cache"])  # Layers go by relative names: options are short, and need no escapes.
        os.mkdir(upper := f"{plan['scratch']}/upper")
        for name in ("work", *plan["volumes"]):
            os.mkdir(f"{plan['scratch']}/{name}")
            os.mkdir(f"{upper}/{name}")
        for name, top in plan["tops"].items():
            _set_attributes(f"{upper}/{name}", *top)

        root, home, self._held = plan["host_root"], plan["home"], list[int]()
        self._shown, beneath_home = hostview.show(plan, self._held)
        self._own = {path: f"{STAGE}/git/{number}" for number, path in enumerate(plan["outside"])}
        places = self._shown | {"/tmp": f"{STAGE}/tmp", "/var/tmp": f"{STAGE}/tmp", home: f"{STAGE}/home"} | self._own
        self._places = {path: source for path, source in places.items() if not within(path, root)} | {root: _WORK}
        self._mount_volumes(beneath_home)
        self._new = NEW
        if plan["base"] and not plan["image"]:
            self._places |= {path: path for path in plan["read_only"] if not within(path, root)}
            self._new = _system(plan, outermost(self._places)[None])
        _furnish(self._new, {path: source for path, source in self._places.items() if path != root})
        relied_on = [*plan["expose"], *(f"{upper}/{name}" for name in os.listdir(upper))]
        self._times = hostview.listed() | stage.change_times(relied_on)

    def _mount_volumes(self, beneath_home: list[str]) -> None:
        plan, inside = self._plan, outermost(self._places)
        _volume(plan, "tmp", (), [*inside.get("/tmp", ()), *inside.get("/var/tmp", ())])
        _volume(plan, "home", beneath_home, inside.get(plan["home"], ()))
        if self._own:
            points = [f"/{n}{inner}" for n, path in enumerate(plan["outside"]) for inner in inside.get(path, ())]
            _volume(plan, "git", (), points)
        for path in inside[None]:
            with suppress(OSError):  # Inside a read-only bind. If it is not there already, `_furnish` says so.
                os.makedirs(NEW + path, exist_ok=True)
        stage.link(NEW, plan["links"])
        if plan["shim"]:
            stage.touch(NEW + SHIM)
            linux.bind(plan["shim"], NEW + SHIM, read_only=True)
        linux.make_read_only(NEW)

    def is_current(self) -> bool:
        """Whether the directories that it was made from are as they were. A secret may have appeared in one."""
        return stage.change_times(self._times) == self._times

    def enter(self, layers: list[str], top: list[int], given: dict[str, dict[str, tuple[int, int]]]) -> dict[str, int]:
        """Mount the workspace, and enter the root. `given` has files' owners. Gives a descriptor on each volume."""
        plan, new, root = self._plan, self._new, self._plan["host_root"]
        _set_attributes(upper := f"{plan['scratch']}/upper/work", *top)
        stage.overlay(_WORK, layers, upper, f"{plan['scratch']}/work")
        if plan["image"]:
            own = self._own | ({plan["root"]: _WORK} if plan["policy"]["paths"] else {})
            system = _system(plan, [*outermost(own).get(None, ()), *narrowing.scratch_places(), plan["root"]])
            _furnish(system, own)
            narrowing.restrict(system, plan["root"], plan["policy"])
        _furnish(new, {root: _WORK})
        self._cover_private()
        narrowing.restrict(new, root, plan["policy"], {name: f"{root}/{name}" for name in plan["own_python"]})

        fds = {name: os.open(f"{STAGE}/{name}", os.O_PATH) for name in ("work", *plan["volumes"])}
        self._give(given)
        for fd in self._held:
            os.close(fd)
        if plan["image"]:
            narrowing.current["host_view"], new = _set_aside(new), system
        linux.pivot(new)
        if plan["image"] and not plan["policy"]["system"]:
            narrowing.freeze_system()
        return fds

    def _cover_private(self) -> None:
        plan, tops = self._plan, tuple(f"{path}/" for path in (*linux.SYSTEM, *self._shown))
        for path in (*plan["private"], *(f"{plan['home']}/{name}" for name in plan["host_home"]["hide"])):
            if path.startswith(tops) and not within(path, plan["host_root"]):
                if not any(within(other, path) for other in self._places):
                    stage.cover(self._new + path)

    def _give(self, given: dict[str, dict[str, tuple[int, int]]]) -> None:
        for name, paths in given.items():
            apart = {f"{path[1:]}/": n for n, path in enumerate(self._plan["copy_on_write"])} if name == "system" else {}
            for path, owner in paths.items():
                top = next((top for top in apart if f"{path}/".startswith(top)), None)
                owners.give(f"{STAGE}/{apart[top]}/{path[len(top) :]}" if top else f"{STAGE}/{name}/{path}", owner)


def _set_attributes(path: str, mode: int, time: int, *owner: int) -> None:
    if owner:
        os.chown(path, owner[0], owner[1])
    os.chmod(path, mode)
    os.utime(path, ns=(time, time))


def _volume(plan: dict[str, Any], name: str, beneath: Sequence[str] = (), mount_points: Sequence[str] = ()) -> str:
    """Mount points come from a layer on top: they are no change of the run's, and no link of its can lead them astray."""
    lowers = [*plan["volumes"][name], *beneath]
    tops = {"tmp": ("/tmp", "/var/tmp"), "system": ("",)}.get(name, ())
    links = {path[len(top) :]: to for path, to in plan["links"].items() for top in tops if within(path, top)}
    if mount_points or links:
        ways = stage.new_directory(f"{name}-ways")
        for path in mount_points:
            stage.make_way(ways, path, lowers)
        stage.link(ways, links, lowers)
        lowers.insert(0, ways)
    return stage.overlay(f"{STAGE}/{name}", lowers, f"{plan['scratch']}/upper/{name}", f"{plan['scratch']}/{name}")


def _system(plan: dict[str, Any], mount_points: list[str]) -> str:
    """The `system` volume, over an image or a mirror of the host, with the kernel's own files in it."""
    beneath = [plan["base"]]
    if stage.is_directory(plan["base"], _APT):  # apt downloads as a user of its own, whom a run without root does not have.
        beneath.append(stage.new_directory("apt"))
        os.makedirs(beneath[1] + _APT)
        with open(f"{beneath[1]}{_APT}/99-shepherd", "wb") as file:
            file.write(b'APT::Sandbox::User "root";\n')
    system = _volume(plan, "system", beneath, [*_KERNEL, *(path for path in mount_points if path != "/")])
    for path in _KERNEL:
        if os.path.isdir(NEW + path):
            linux.bind(NEW + path, system + path)
    return system


def _furnish(new: str, places: dict[str, str]) -> None:
    for path, source in sorted(places.items()):
        if not stage.is_directory(new, path):
            raise OSError(f"{path} cannot be a mount point, as it is not a directory in the run")
        linux.bind(source, new + path, read_only=source == path)


def _set_aside(new: str) -> int:
    """A mount namespace whose root is `new`. Ours stays as it is."""
    ours = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    linux.unshare(linux.NEWNS)
    other = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    linux.pivot(new)
    linux.setns(ours, linux.NEWNS)
    os.close(ours)
    return other
