"""Inside a keeper: the stage, on which a run's root is put together, and the parts that every root has."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress

from shepherd.sandbox import hidden
from shepherd.sandbox.kernel import linux

# Any directory would do that hides nothing we need. Only this namespace sees the mount.
STAGE = "/proc/fs"
NEW, BLANK = f"{STAGE}/root", f"{STAGE}/blank"
EXCHANGE = "/run/shepherd"
SHIM = "/.shepherd/rename.so"
PLAIN = linux.NOSUID | linux.NODEV
_SSH = "/etc/ssh/ssh_config.d"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


def prepare() -> None:
    """Mount what is the same for every run. A spare keeper does this ahead of time."""
    linux.mount("", "/", flags=linux.REC | linux.SLAVE)
    tmpfs(STAGE)
    tmpfs(NEW)
    for path in linux.SYSTEM:
        if os.path.islink(path) and path.count("/") == 1:
            os.symlink(os.readlink(path), NEW + path)
        elif os.path.isdir(path):
            os.makedirs(NEW + path)
            linux.bind(path, NEW + path, read_only=True)
    linux.mount("", NEW, flags=linux.REC | linux.PRIVATE)  # What the host mounts later would come in writable.
    os.mkdir(BLANK)
    touch(f"{BLANK}-file")
    for path in hidden.secrets():
        cover(NEW + path)
    _own_ssh_settings()
    os.mkdir(proc := f"{NEW}/proc")
    linux.mount("proc", proc, "proc", PLAIN | linux.NOEXEC)
    for name in ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi"):  # Root writes these with no capability.
        with suppress(FileNotFoundError):
            linux.bind(f"{proc}/{name}", f"{proc}/{name}", read_only=True)
    os.makedirs(f"{NEW}/dev/pts")
    for name in _DEVICES:
        touch(device := f"{NEW}/dev/{name}")
        linux.bind(f"/dev/{name}", device, read_only=True)
    linux.mount("devpts", f"{NEW}/dev/pts", "devpts", linux.NOSUID, "newinstance,ptmxmode=666,mode=620")
    links = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
    for name, target in links.items():
        os.symlink(target, f"{NEW}/dev/{name}")
    tmpfs(f"{NEW}/dev/shm", 0o1777)
    tmpfs(f"{NEW}/run")
    os.mkdir(f"{NEW}/run/lock")
    tmpfs(NEW + EXCHANGE, 0o700)
    os.mkdir(NEW + os.path.dirname(SHIM))


def _own_ssh_settings() -> None:
    """ssh refuses a file that belongs neither to its user nor to root, and without root, root's show as nobody's."""
    files = {}
    with suppress(OSError):
        for name in os.listdir(_SSH) if os.stat(_SSH).st_uid else ():
            if os.stat(path := f"{_SSH}/{name}").st_mode & stat.S_IROTH:
                with open(path, "rb") as file:
                    files[name] = file.read()
    if files:
        tmpfs(NEW + _SSH)
        write_files(NEW + _SSH, files)
        for name in files:
            os.chmod(f"{NEW}{_SSH}/{name}", 0o644)
        linux.make_read_only(NEW + _SSH)


def within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def outermost(places: Iterable[str]) -> dict[str | None, list[str]]:
    """For each place, those that lie directly in it, relative to it. Under `None` are those in no other."""
    found: dict[str | None, list[str]] = {}
    for path in (places := sorted(places)):
        outer = max((other for other in places if other != path and within(path, other)), key=len, default=None)
        found.setdefault(outer, []).append(path[len(outer or "") :])
    return found


def change_times(paths: Iterable[str]) -> dict[str, int]:
    """The ctime of each that exists."""
    times = {}
    for path in paths:
        with suppress(OSError):
            times[path] = os.stat(path).st_ctime_ns
    return times


def new_directory(name: str) -> str:
    os.mkdir(path := f"{STAGE}/{name}")
    return path


def tmpfs(path: str, mode: int = 0o755) -> None:
    os.makedirs(path, exist_ok=True)
    linux.mount("tmpfs", path, "tmpfs", PLAIN, f"mode={mode:o}")


def touch(path: str) -> None:
    os.close(os.open(path, os.O_CREAT, 0o644))


def write_files(directory: str, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        if "/" in name:
            os.makedirs(os.path.dirname(f"{directory}/{name}"), exist_ok=True)
        with open(f"{directory}/{name}", "wb") as file:
            file.write(data)


def link(base: str, links: dict[str, str], lowers: Sequence[str] = ()) -> None:
    for path, target in links.items():
        with suppress(OSError):  # It lies among the host's programs, and is there already.
            make_way(base, os.path.dirname(path).rstrip("/"), lowers)
            os.symlink(target, base + path)


def cover(path: str) -> None:
    if os.path.exists(path):
        linux.bind(BLANK if os.path.isdir(path) else f"{BLANK}-file", path, read_only=True)


def is_directory(base: str, path: str) -> bool:
    """Whether `base` has a directory at `path`, with no link on the way. A run's links may lead anywhere."""
    try:
        return all(stat.S_ISDIR(os.lstat(base := f"{base}/{name}").st_mode) for name in path.split("/")[1:])
    except OSError:
        return False


def make_way(base: str, path: str, lowers: Sequence[str]) -> None:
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


def overlay(target: str, lowers: Iterable[str], upper: str | None = None, work: str = "") -> str:
    os.mkdir(target)
    writable = f",upperdir={upper},workdir={work},volatile" if upper else ""
    # Without `xino`, layers on several filesystems give files several device numbers, and CRIU cannot find mapped ones.
    linux.mount("overlay", target, "overlay", PLAIN, f"lowerdir={':'.join(lowers)}{writable},userxattr,index=off,xino=on")
    return target
