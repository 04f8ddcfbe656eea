"""What macOS tells about a process, having no /proc."""

import ctypes
import os
import struct
import subprocess
from typing import Any

_KERN, _PROCARGS2 = 1, 49


def _arguments(pid: int) -> bytes:
    name, size = (ctypes.c_int * 3)(_KERN, _PROCARGS2, pid), ctypes.c_size_t(os.sysconf("SC_ARG_MAX"))
    data = ctypes.create_string_buffer(size.value)
    failed = ctypes.CDLL(None).sysctl(name, 3, data, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else data.raw[: size.value]


def parse(data: bytes) -> tuple[list[str], dict[str, str]]:
    """KERN_PROCARGS2 gives argc, the program's path, NULs as padding, argv, the environment, and the loader's own words."""
    if len(data) < 4:
        return [], {}
    (count,) = struct.unpack_from("i", data)
    words = os.fsdecode(data[4:].partition(b"\0")[2].lstrip(b"\0")).split("\0")
    variables = [*words[count:], ""]
    pairs = (word.partition("=") for word in variables[: variables.index("")])
    return words[:count], {name: value for name, equals, value in pairs if name and equals}


def describe(pid: int) -> dict[str, Any]:
    """As `processes.write` takes it. Where the kernel withholds the arguments, `ps` gives them as one string."""

    def ask(*argv: str) -> str:
        return subprocess.run([*argv, "-p", str(pid)], capture_output=True, text=True).stdout

    parent, *words = ask("/bin/ps", "-ww", "-o", "ppid=,command=").split() or ["0"]
    argv, env = parse(_arguments(pid))
    cwd = ask("/usr/sbin/lsof", "-a", "-d", "cwd", "-Fn").rpartition("\nn")[2].rstrip("\n")
    return {"pid": pid, "parent": int(parent), "argv": argv or words, "env": env, "cwd": cwd}
