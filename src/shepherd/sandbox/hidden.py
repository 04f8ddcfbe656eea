"""The secrets that lie among the system's files, which commands may otherwise read."""

import os
import stat
from contextlib import suppress
from functools import cache

# Sockets of daemons that act for whoever connects.
_ALWAYS = ("/nix/var/nix/daemon-socket", "/opt/containerd")
_SETTINGS = ("environment", "pip.conf", "xdg/pip/pip.conf", "npmrc", "gitconfig", "netrc", "apt/auth.conf", "uv/uv.toml")
_SIGNS = (b"token", b"password", b"secret", b"_key", b"_auth", b"authorization")


@cache
def secrets(top: str = "/etc") -> list[str]:
    """What this user can read and not everybody can, and the usual settings files if they hold a credential.

    A command has its caller's user id, so that one of root's needs no capability to read /etc/shadow.
    """
    found = [path for path in _ALWAYS if os.path.exists(path)]
    found += [path for name in _SETTINGS if holds_credential(path := f"{top}/{name}")]
    todo = [top]
    while todo:
        with suppress(OSError), os.scandir(todo.pop()) as listing:
            for item in listing:
                if item.is_symlink():
                    continue
                mode = item.stat().st_mode
                if mode & stat.S_IROTH and not stat.S_ISSOCK(mode):
                    todo += [item.path] if stat.S_ISDIR(mode) else []
                elif os.access(item.path, os.R_OK):
                    found.append(item.path)
    return sorted(set(map(os.path.realpath, found)))


def holds_credential(path: str) -> bool:
    """Whether a settings file names a token or a password, or has a user's name in a URL."""
    with suppress(OSError), open(path, "rb") as file:
        text = b"".join(line for line in file if not line.lstrip().startswith((b"#", b";")))
        addresses = (part.replace(b"\n", b"/").partition(b"/")[0] for part in text.split(b"://")[1:])
        return any(sign in text.lower() for sign in _SIGNS) or any(b"@" in address for address in addresses)
    return False
