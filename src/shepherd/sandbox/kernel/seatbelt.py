"""Seatbelt profiles, for macOS. A later rule wins over an earlier one, so the deepest grant goes last."""

import ctypes
import os
from collections.abc import Iterable, Sequence

EXECUTABLE = "/usr/bin/sandbox-exec"
SYSTEM = (
    *("/usr", "/bin", "/sbin", "/opt", "/nix", "/System", "/Library", "/Applications/Xcode.app"),
    *("/private/etc", "/private/var/db/timezone", "/private/var/db/dyld", "/private/var/select"),
)
_SERVICES = ("opendirectoryd.libinfo", "opendirectoryd.membership", "notification_center", "logger")
# The default does not cover process information, which holds the environment of the driver, keys and all.
_BASE = """(version 1)
(deny default)
(allow process-fork process-exec sysctl-read pseudo-tty ipc-posix-sem ipc-posix-shm file-read-metadata)
(deny process-info*)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow signal process-info* (target same-sandbox))
(allow file-read* (literal "/") (literal "/dev") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/ptmx") (literal "/dev/dtracehelper") (subpath "/dev/fd"))
(allow file-read* file-write* file-ioctl (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow mach-lookup (global-name "com.apple.bsd.dirhelper"))
(allow system-socket (socket-domain AF_UNIX))
(allow network-bind network-inbound (local ip "localhost:*"))"""
# Go's programs and pip check certificates through it. It fetches what one names, so it goes with a network grant.
_TRUST = '(allow mach-lookup (global-name "com.apple.trustd.agent"))'


def quote(path: str) -> str:
    """A string of the profile language. Every byte that could end it, or that is not plain ASCII, is escaped."""
    plain = {*range(0x20, 0x7F)} - {*b'"\\'}
    return '"' + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(path)) + '"'


def profile(paths: Sequence[tuple[str, bool | None]], ports: Iterable[int], *, online: bool = False) -> str:
    """Each path is writable, readable, or (`None`) closed. TCP reaches only `ports`, on loopback."""
    rules = [_BASE, *(f'(allow mach-lookup (global-name "com.apple.system.{name}"))' for name in _SERVICES)]
    rules += [_TRUST] if online else []
    for path, writable in sorted(paths, key=lambda pair: len(pair[0])):
        where = f"(subpath {quote(path)})"
        rules.append(
            f"({'deny' if writable is None else 'allow'} file-read-data file-read-xattr file-map-executable {where})"
        )
        rules.append(f"({'allow' if writable else 'deny'} file-write* file-link {where})")
        sockets = "allow" if writable else "deny"
        rules.append(f"({sockets} network-bind network-inbound (local unix-socket {where}))")
        rules.append(f"({sockets} network-outbound (remote unix-socket {where}))")
    rules += [f'(allow network-outbound (remote tcp "localhost:{int(port)}"))' for port in ports]
    return "\n".join(rules)


def apply(text: str) -> None:
    """Confine this process for good."""
    error = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(text.encode(), ctypes.c_uint64(0), ctypes.byref(error)):
        raise OSError(f"Seatbelt refused the profile: {(error.value or b'').decode(errors='replace')}")
