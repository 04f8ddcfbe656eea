"""Inside a keeper: the mounts that make up what a run sees.

The root is a read-only tmpfs. On it lie the host's programs, read-only, and one overlay for each
volume, at the path that it has on the host. Nothing else of the host is there. With an image or a
System grant, the root is itself an overlay, of the `system` volume.
"""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from shepherd.sandbox import hidden
from shepherd.sandbox.keeper import owners
from shepherd.sandbox.kernel import linux

# Any directory would do that hides nothing we need. Only this namespace sees the mount.
_STAGE = "/proc/fs"
_NEW, _BLANK = f"{_STAGE}/root", f"{_STAGE}/blank"
EXCHANGE = "/run/shepherd"
SHIM = "/.shepherd/rename.so"
_KERNEL = ("/proc", "/dev", "/sys", "/run", os.path.dirname(SHIM))
_APT = "/etc/apt/apt.conf.d"
_SSH = "/etc/ssh/ssh_config.d"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_PLAIN = linux.NOSUID | linux.NODEV

# The plan that this keeper composed. With an image, `host_view` is the mount namespace for bodies.
current: dict[str, Any] = {}
_homes: list[tuple[dict[str, Any], dict[str, int], str]] = []


def _within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def _tmpfs(path: str, mode: int = 0o755) -> None:
    os.makedirs(path, exist_ok=True)
    linux.mount("tmpfs", path, "tmpfs", _PLAIN, f"mode={mode:o}")


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_CREAT, 0o644))


def write_files(directory: str, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        if "/" in name:
            os.makedirs(os.path.dirname(f"{directory}/{name}"), exist_ok=True)
        with open(f"{directory}/{name}", "wb") as file:
            file.write(data)


def _own_ssh_settings() -> None:
    """ssh refuses a file that belongs neither to its user nor to root, and without root, root's show as nobody's."""
    files = {}
    with suppress(OSError):
        for name in os.listdir(_SSH) if os.stat(_SSH).st_uid else ():
            if os.stat(path := f"{_SSH}/{name}").st_mode & stat.S_IROTH:
                with open(path, "rb") as file:
                    files[name] = file.read()
    if files:
        _tmpfs(_NEW + _SSH)
        write_files(_NEW + _SSH, files)
        for name in files:
            os.chmod(f"{_NEW}{_SSH}/{name}", 0o644)
        linux.make_read_only(_NEW + _SSH)


def _link(base: str, links: dict[str, str], lowers: Sequence[str] = ()) -> None:
    for path, target in links.items():
        with suppress(OSError):  # It lies among the host's programs, and is there already.
            _make_way(base, os.path.dirname(path).rstrip("/"), lowers)
            os.symlink(target, base + path)


def _cover(path: str) -> None:
    if os.path.exists(path):
        linux.bind(_BLANK if os.path.isdir(path) else f"{_BLANK}-file", path, read_only=True)


def prepare() -> None:
    """Mount what is the same for every run. A spare keeper does this ahead of time."""
    linux.mount("", "/", flags=linux.REC | linux.SLAVE)
    _tmpfs(_STAGE)
    _tmpfs(_NEW)
    for path in linux.SYSTEM:
        if os.path.islink(path) and path.count("/") == 1:
            os.symlink(os.readlink(path), _NEW + path)
        elif os.path.isdir(path):
            os.makedirs(_NEW + path)
            linux.bind(path, _NEW + path, read_only=True)
    linux.mount("", _NEW, flags=linux.REC | linux.PRIVATE)  # What the host mounts later would come in writable.
    os.mkdir(_BLANK)
    _touch(f"{_BLANK}-file")
    for path in hidden.secrets():
        _cover(_NEW + path)
    _own_ssh_settings()
    os.mkdir(proc := f"{_NEW}/proc")
    linux.mount("proc", proc, "proc", _PLAIN | linux.NOEXEC)
    for name in ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi"):  # Root writes these with no capability.
        with suppress(FileNotFoundError):
            linux.bind(f"{proc}/{name}", f"{proc}/{name}", read_only=True)
    os.makedirs(f"{_NEW}/dev/pts")
    for name in _DEVICES:
        _touch(device := f"{_NEW}/dev/{name}")
        linux.bind(f"/dev/{name}", device, read_only=True)
    linux.mount("devpts", f"{_NEW}/dev/pts", "devpts", linux.NOSUID, "newinstance,ptmxmode=666,mode=620")
    links = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
    for name, target in links.items():
        os.symlink(target, f"{_NEW}/dev/{name}")
    _tmpfs(f"{_NEW}/dev/shm", 0o1777)
    _tmpfs(f"{_NEW}/run")
    os.mkdir(f"{_NEW}/run/lock")
    _tmpfs(_NEW + EXCHANGE, 0o700)
    os.mkdir(_NEW + os.path.dirname(SHIM))


def _is_directory(base: str, path: str) -> bool:
    """Whether `base` has a directory at `path`, with no link on the way. A run's links may lead anywhere."""
    try:
        return all(stat.S_ISDIR(os.lstat(base := f"{base}/{name}").st_mode) for name in path.split("/")[1:])
    except OSError:
        return False


def _make_way(base: str, path: str, lowers: Sequence[str]) -> None:
    """Make the directories down to `path` in the layer `base`, each like the one that it lies over."""
    made, here = [], ""
    for name in path.split("/")[1:]:
        here += f"/{name}"
        lowers = [lower for lower in lowers if os.path.isdir(lower + here) and not os.path.islink(lower + here)]
        with suppress(FileExistsError):
            os.mkdir(base + here, 0o755)
            made += [(base + here, os.stat(lowers[0] + here))] if lowers else []
    for directory, like in made:
        with suppress(OSError):  # Without root, no other owner can be named.
            os.chown(directory, like.st_uid, like.st_gid)
        os.chmod(directory, stat.S_IMODE(like.st_mode))
        os.utime(directory, ns=(like.st_mtime_ns, like.st_mtime_ns))


def _overlay(target: str, lowers: Iterable[str], upper: str | None = None, work: str = "") -> str:
    os.mkdir(target)
    writable = f",upperdir={upper},workdir={work},volatile" if upper else ""
    # Without `xino`, layers on several filesystems give files several device numbers, and CRIU cannot find mapped ones.
    linux.mount("overlay", target, "overlay", _PLAIN, f"lowerdir={':'.join(lowers)}{writable},userxattr,index=off,xino=on")
    return target


def _by_descriptor(path: str, held: list[int]) -> str:
    """A name for a host's directory that holds no comma or colon."""
    held.append(os.open(path, os.O_PATH))
    return f"/proc/self/fd/{held[-1]}"


def host_home(home: dict[str, Any]) -> str:
    """Mount the host's home with only its toolchains showing, and give that mount's path.

    The extra overlay also lets the store lie inside the home, where a direct lower gives ELOOP. A spare
    keeper does this ahead of time, and again only if a directory that it listed has changed since.
    """
    if _homes and _homes[-1][0] == home:
        with suppress(OSError):
            if all(os.stat(path).st_ctime_ns == time for path, time in _homes[-1][1].items()):
                return _homes[-1][2]
    top, keep, hide, listed = home["path"], home["keep"], home["hide"], dict[str, int]()
    mask, kept = _directory(f"mask-{os.urandom(4).hex()}"), tuple(f"{path}/" for path in keep)
    os.mknod(whiteout := f"{mask}-whiteout", stat.S_IFCHR, 0)

    def cover(directory: str) -> None:
        here = f"{top}/{directory}"
        listed[here] = os.stat(here).st_ctime_ns
        feared = {name for path in hide if path.startswith(directory) and "/" not in (name := path[len(directory) :])}
        for name in feared.union(os.listdir(here)):
            inside = (path := directory + name) + "/"
            shown = inside.startswith(kept)
            leads_on = any(other.startswith(inside) for other in (hide if shown else keep))
            if name in feared or not (shown or leads_on):
                os.link(whiteout, f"{mask}/{path}")
            elif leads_on and stat.S_ISDIR((found := os.lstat(here + name)).st_mode):
                os.mkdir(f"{mask}/{path}", stat.S_IMODE(found.st_mode) | 0o700)
                cover(inside)

    cover("")
    held: list[int] = []
    try:
        target = _overlay(f"{mask}-home", [mask, _by_descriptor(top, held)])
    finally:
        for fd in held:
            os.close(fd)
    if home["on_overlay"]:  # Fail now if one more would nest too deep.
        _overlay(f"{mask}-trial", [target, _BLANK])
    _homes.append((home, listed, target))
    return target


def _volume(plan: dict[str, Any], name: str, beneath: Sequence[str] = (), mount_points: Sequence[str] = ()) -> str:
    """Mount points come from a layer on top: they are no change of the run's, and no link of its can lead them astray."""
    lowers = [*plan["volumes"][name], *beneath]
    tops = {"tmp": ("/tmp", "/var/tmp"), "system": ("",)}.get(name, ())
    links = {path[len(top) :]: to for path, to in plan["links"].items() for top in tops if _within(path, top)}
    if mount_points or links:
        ways = _directory(f"{name}-ways")
        for path in mount_points:
            _make_way(ways, path, lowers)
        _link(ways, links, lowers)
        lowers.insert(0, ways)
    return _overlay(f"{_STAGE}/{name}", lowers, f"{plan['scratch']}/upper/{name}", f"{plan['scratch']}/{name}")


def _copy_on_write(plan: dict[str, Any], number: int, path: str, held: list[int]) -> str:
    """One of the host's directories, with its changes kept in the `system` volume. `/` itself cannot be a lower."""
    layers, upper, stage = (
        [*plan["volumes"]["system"], plan["base"]],
        f"{plan['scratch']}/upper/system",
        f"{_STAGE}/{number}",
    )
    _make_way(upper, path, layers)
    lowers = [_by_descriptor(layer + path, held) for layer in layers if _is_directory(layer, path)]
    lowers.append(_by_descriptor(path, held))
    if private := [one for one in _outermost(plan["private"])[None] if _within(one, path)]:
        for one in private:  # As with the home, and it takes the store and the caches out of sight.
            os.makedirs(os.path.dirname(mask := f"{stage}-mask{one[len(path) :]}"), exist_ok=True)
            os.mknod(mask, stat.S_IFCHR, 0)
        lowers[-1] = _overlay(f"{stage}-host", [f"{stage}-mask", lowers[-1]])
    os.mkdir(work := f"{plan['scratch']}/system-{number}")
    return _overlay(stage, lowers, _by_descriptor(upper + path, held), work)


def _outermost(places: Iterable[str]) -> dict[str | None, list[str]]:
    """For each place, those that lie directly in it, relative to it. Under `None` are those in no other."""
    found: dict[str | None, list[str]] = {}
    for path in (places := sorted(places)):
        outer = max((other for other in places if other != path and _within(path, other)), key=len, default=None)
        found.setdefault(outer, []).append(path[len(outer or "") :])
    return found


def _from_host(plan: dict[str, Any], held: list[int]) -> tuple[dict[str, str], list[str]]:
    """The source of each directory of the host's that is shown, and the layers beneath the run's home."""
    home, places, beneath = plan["home"], {path: path for path in plan["expose"]}, [_directory("settings")]
    write_files(beneath[0], plan["settings"])
    if not _within(home, plan["host_root"]) and os.access(home, os.R_OK | os.X_OK):
        try:
            beneath.append(host_home(plan["host_home"]))
        except OSError:  # It has a mount inside, or overlays would nest too deep. Its toolchains are then read-only.
            places |= {path: path for name in plan["host_home"]["keep"] if os.path.isdir(path := f"{home}/{name}")}
    for number, path in enumerate(set(plan["chosen"]).intersection(plan["expose"])):
        with suppress(OSError):  # No Unix socket works through an overlay. It fails for a directory with a mount inside.
            places[path] = _overlay(f"{_STAGE}/chosen-{number}", [_by_descriptor(path, held), _BLANK])
    return places | {path: _copy_on_write(plan, n, path, held) for n, path in enumerate(plan["copy_on_write"])}, beneath


def compose(plan: dict[str, Any]) -> dict[str, int]:
    """Mount a run's volumes, and enter its root. Gives a descriptor on each volume, for the driver."""
    current.update(plan)
    root, home, held = plan["host_root"], plan["home"], list[int]()
    os.chdir(plan["cache"])  # Layers go by relative names: options are short, and need no escapes.
    shown, beneath_home = _from_host(plan, held)
    own = {path: f"{_STAGE}/git/{number}" for number, path in enumerate(plan["outside"])}
    places = shown | {"/tmp": f"{_STAGE}/tmp", "/var/tmp": f"{_STAGE}/tmp", home: f"{_STAGE}/home"} | own
    places = {path: source for path, source in places.items() if not _within(path, root)} | {root: f"{_STAGE}/work"}

    inside = _outermost(places)
    _volume(plan, "work")
    _volume(plan, "tmp", (), [*inside.get("/tmp", ()), *inside.get("/var/tmp", ())])
    _volume(plan, "home", beneath_home, inside.get(home, ()))
    if own:
        _volume(
            plan, "git", (), [f"/{n}{inner}" for n, path in enumerate(plan["outside"]) for inner in inside.get(path, ())]
        )
    for path in inside[None]:
        with suppress(OSError):  # Inside a read-only bind. If it is not there already, `_furnish` says so.
            os.makedirs(_NEW + path, exist_ok=True)
    _link(_NEW, plan["links"])
    if plan["shim"]:
        _touch(_NEW + SHIM)
        linux.bind(plan["shim"], _NEW + SHIM, read_only=True)
    linux.make_read_only(_NEW)

    new = _NEW
    if plan["image"]:
        own |= {plan["root"]: f"{_STAGE}/work"} if plan["policy"]["paths"] else {}
        system = _system(plan, [*_outermost(own).get(None, ()), *scratch_places(), plan["root"]])
        _furnish(system, own)
        restrict(system, plan["root"], plan["policy"])
    elif plan["base"]:
        places |= {path: path for path in plan["read_only"] if not _within(path, root)}
        new = _system(plan, _outermost(places)[None])
    _furnish(new, places)
    tops = tuple(f"{path}/" for path in (*linux.SYSTEM, *shown))
    for path in (*plan["private"], *(f"{home}/{name}" for name in plan["host_home"]["hide"])):
        if path.startswith(tops) and not _within(path, root) and not any(_within(other, path) for other in places):
            _cover(new + path)
    restrict(new, root, plan["policy"], {name: f"{root}/{name}" for name in plan["own_python"]})

    fds = {name: os.open(f"{_STAGE}/{name}", os.O_PATH) for name in plan["volumes"]}
    for name, paths in plan["owners"].items():
        apart = {f"{path[1:]}/": number for number, path in enumerate(plan["copy_on_write"])} if name == "system" else {}
        for path, owner in paths.items():
            top = next((top for top in apart if f"{path}/".startswith(top)), None)
            owners.give(f"{_STAGE}/{apart[top]}/{path[len(top) :]}" if top else f"{_STAGE}/{name}/{path}", owner)
    for fd in held:
        os.close(fd)
    if plan["image"]:
        current["host_view"], new = _set_aside(new), system
    linux.pivot(new)
    if plan["image"] and not plan["policy"]["system"]:
        freeze_system()
    return fds


def _directory(name: str) -> str:
    os.mkdir(path := f"{_STAGE}/{name}")
    return path


def _system(plan: dict[str, Any], mount_points: list[str]) -> str:
    """The `system` volume, over an image or a mirror of the host, with the kernel's own files in it."""
    beneath = [plan["base"]]
    if _is_directory(plan["base"], _APT):  # apt downloads as a user of its own, whom a run without root does not have.
        beneath.append(_directory("apt"))
        os.makedirs(beneath[1] + _APT)
        with open(f"{beneath[1]}{_APT}/99-shepherd", "wb") as file:
            file.write(b'APT::Sandbox::User "root";\n')
    system = _volume(plan, "system", beneath, [*_KERNEL, *(path for path in mount_points if path != "/")])
    for path in _KERNEL:
        if os.path.isdir(_NEW + path):
            linux.bind(_NEW + path, system + path)
    return system


def _furnish(new: str, places: dict[str, str]) -> None:
    for path, source in sorted(places.items()):
        if not _is_directory(new, path):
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


def scratch_places() -> list[str]:
    """What every command may write in."""
    return ["/tmp", "/var/tmp", current["image_home"] or current["home"]]


def freeze_system() -> None:
    """Make the `system` volume read-only, for a policy that does not grant it."""
    places = [path for path in scratch_places() if current["image"] and _is_directory("", path)]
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
            _touch(target)


def restrict(new: str, root: str, policy: dict[str, Any], python: dict[str, str] | None = None) -> None:
    """Leave only the policy's paths of the root in sight, each writable or not. `new` is where `/` is mounted.

    `python` gives the source of each directory of the root that a body's own Python is in.
    """
    paths: dict[str, bool] = policy["paths"]
    if paths == {".": True} or (root == current["root"] and current["image"] and not current["policy"]["paths"]):
        return
    grants = {os.path.normpath(f"{new}{root}/{path}"): writable for path, writable in paths.items()}
    for target in list(grants):
        outer = max((other for other in grants if other != target and _within(target, other)), key=len, default=None)
        # Renaming a directory above a read-only one would carry that one off to a name that the next mounts leave writable.
        while outer and grants[outer] and (target := os.path.dirname(target)) != outer:
            grants[target] = True
    sources = {f"{new}{root}/{name}": source for name, source in (python or {}).items() if os.path.isdir(source)}
    sources = {path: source for path, source in sources.items() if not any(_within(path, other) for other in grants)}
    mounts = []
    for target in sorted(grants.keys() | sources.keys()):
        if os.path.realpath(source := sources.get(target, target)) != source:
            name = os.path.relpath(target, new + root)
            raise OSError(f"the granted path {name} goes through a symbolic link; grant where that leads")
        make_missing(source)
        mounts.append((linux.clone_mount(source, recursive=False), target, os.path.isdir(source)))
    if "." not in paths:
        _tmpfs(new + root)
        for _, target, is_directory in mounts:
            os.makedirs(target if is_directory else os.path.dirname(target), exist_ok=True)
            if not is_directory:
                _touch(target)
        linux.make_read_only(new + root)
    for fd, target, _ in mounts:
        linux.attach(fd, target, read_only=not grants.get(target))
    writable = any(grants[path] for path in _outermost(grants).get(None, ()))
    for path in current["outside"]:  # Git directories go with their work trees.
        around = _within(root, path)
        if around and "." not in paths:  # Its history has every file.
            _hide(f"{new}{path}/.git")
        if not (paths.get(".") if around else writable):
            linux.make_read_only(new + path)


def _hide(path: str) -> None:
    if os.path.isdir(path):
        linux.mount("tmpfs", path, "tmpfs", _PLAIN | linux.READ_ONLY)
    elif os.path.exists(path):
        linux.bind("/dev/null", path, read_only=True)
