"""The narrowest change that lets this host mount a run. Each takes root, or whoever starts the container."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

OTHER_FILESYSTEM = "Set XDG_CACHE_HOME to a directory on ext4, XFS or Btrfs."
_CONTAINER = (
    "Start the container with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined`, and a volume at ~/.cache. It needs no --privileged and no added capability."
)
_SWITCHES = {"user/max_user_namespaces": 15000, "kernel/unprivileged_userns_clone": 1}


def _setting(top: Path, name: str) -> str:
    with suppress(OSError):
        return (top / "proc/sys" / name).read_text().strip()
    return ""


def for_more_users() -> str:
    ids = "--add-subuids 1000000-1065535 --add-subgids 1000000-1065535"
    return f'Install newuidmap (`sudo apt-get install uidmap`). If /etc/subuid lacks you: sudo usermod {ids} "$USER"'


def for_overlay(reason: str, top: Path = Path("/")) -> str:
    """`reason` is why a trial mount failed, on the host whose root is `top`."""
    if sys.platform != "linux":
        return "Use a Linux virtual machine."
    if "mount overlay" in reason:
        return OTHER_FILESYSTEM
    if (top / ".dockerenv").exists() or (top / "run/.containerenv").exists():
        return _CONTAINER
    if off := [f"{name.replace('/', '.')}={on}" for name, on in _SWITCHES.items() if _setting(top, name) == "0"]:
        return f"Allow user namespaces: sudo sysctl {' '.join(off)}"
    if _setting(top, "kernel/apparmor_restrict_unprivileged_userns") == "1":
        python = "".join(c if c.isalnum() or c in "/._-+ " else f"\\{c}" for c in os.path.realpath(sys.executable))
        profile = f'abi <abi/4.0>, profile shepherd "{python}" flags=(unconfined) {{ userns, }}'
        return (
            f"AppArmor forbids user namespaces. Allow them for this Python alone: printf '%s\\n' {shlex.quote(profile)} "
            "| sudo tee /etc/apparmor.d/shepherd && sudo apparmor_parser -r /etc/apparmor.d/shepherd"
        )
    return f"A seccomp filter or a security module refuses it. If this is a container: {_CONTAINER}"
