"""The copy backend's jail, which has no mounts to help it: Landlock on Linux, Seatbelt on macOS."""

import os
import struct
import sys
from collections.abc import Iterable
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.sandbox import limits
from shepherd.sandbox.kernel import landlock, linux, seatbelt
from shepherd.trace.effects import Start
from shepherd.trace.grants import Policy, within

MAC = sys.platform == "darwin"
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/ptmx", "/dev/shm")
_CAPSET = {"x86_64": 126, "aarch64": 91, "riscv64": 91}
Rules = dict[str, Any]  # `paths`: (path, writable, or None if closed); `ports`: where TCP may connect.


def system_paths() -> tuple[str, ...]:
    return seatbelt.SYSTEM if MAC else (*linux.SYSTEM, "/proc")


def mechanism() -> str | None:
    if MAC:
        return "seatbelt" if os.path.exists(seatbelt.EXECUTABLE) else None
    return "landlock" if landlock.abi() else None


def gaps(policy: Policy) -> list[str]:
    """The parts of a policy that this host cannot enforce without mounts."""
    if mechanism() is None:
        return ["files and network: this host has neither Landlock (Linux 5.13 or later) nor Seatbelt"]
    if MAC:
        return []
    found = [] if "tcp" in landlock.covers() else ["network: Landlock refuses connections only from Linux 6.7"]
    found += [] if "files" in landlock.covers() else ["files in full: Landlock refuses to truncate one only from Linux 6.2"]
    writable = [path for path, can in policy.paths if can]
    holes = [path for path, can in policy.paths if not can and any(within(path, outer) for outer in writable)]
    return found + [f"{path} as read-only: Landlock cannot close a part of a writable directory" for path in holes]


def require(policy: Policy) -> None:
    if missing := gaps(policy):
        hint = "Use the overlay backend (see `shepherd doctor`), or go without: unenforced=True, or --unenforced."
        raise ShepherdError(f"The copy backend cannot enforce {'; nor '.join(missing)}.", hint)


def enforcement(start: Start, *, unenforced: bool) -> dict[str, Any]:
    if start.image or start.policy.system:
        what = "An image" if start.image else "A System grant"
        raise ShepherdError(f"{what} needs the overlay backend.", "`shepherd doctor` says what this host lacks for it.")
    if not unenforced:
        require(start.policy)
    how = mechanism()
    network = how if MAC or "tcp" in landlock.covers() else None
    most = limits.current()._asdict()
    found = {"backend": "copy", "files": how, "network": network, "unenforced": gaps(start.policy)}
    return found | {"user": "own", "limits": most}


def readable_except(path: str, hidden: Iterable[str]) -> list[str]:
    """Paths that together give all of `path` but `hidden`. Landlock can only allow."""
    inner = [other for other in hidden if within(other, path)]
    if not inner:
        return [path]
    if path in inner or not os.access(path, os.R_OK) or not os.path.isdir(path):
        return []
    names = [item.path for item in os.scandir(path) if not item.is_symlink()]
    return [found for name in names for found in readable_except(name, inner)]


def profile(rules: Rules) -> str:
    return seatbelt.profile(rules["paths"], rules["ports"], online=bool(rules["policy"]["hosts"]))


def apply(rules: Rules) -> None:
    """Confine the calling thread (on macOS, the process) and all that it starts."""
    if MAC:
        seatbelt.apply(profile(rules))
        return
    if mechanism():
        closed = [path for path, can in rules["paths"] if can is None and os.path.lexists(path)]
        shown = [path for path, can in rules["paths"] if can is False]
        readable = [part for path in shown for part in readable_except(path, closed)]
        writable = [*(path for path, can in rules["paths"] if can), *_DEVICES]
        listable = [path for path in shown if path in system_paths() and not within(rules["root"], path)]
        landlock.restrict(readable, writable, listable=listable, ports=rules["ports"])
    linux.prctl(linux.NO_NEW_PRIVILEGES, 1)  # A program that root starts gets back none of what is dropped here.
    if number := _CAPSET.get(os.uname().machine):
        linux.syscall(number, "drop capabilities", struct.pack("Ii", 0x20080522, 0), bytes(24))
