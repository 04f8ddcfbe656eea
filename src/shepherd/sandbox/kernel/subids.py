"""Subordinate ids: those that the host lends a user, for the other users of a run that has a System grant."""

import os
import pwd
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

COUNT = 65536  # A run has the ids below this. 0 is the user's own.
_TOOLS = {"uid_map": ("/etc/subuid", "newuidmap"), "gid_map": ("/etc/subgid", "newgidmap")}
_RECLAIM = """import ctypes, os, sys
ctypes.CDLL(None).unshare(0x10000000); print(flush=True)
if sys.stdin.read(): os.execvp("chown", ["chown", "-hR", "0:0", "--", sys.argv[1]])"""


def _first(table: str) -> int | None:
    """The start of this user's first range that is large enough."""
    names = {str(os.geteuid())}
    with suppress(OSError):
        rows = [line.split(":") for line in Path(table).read_text(errors="replace").splitlines()]
        with suppress(KeyError):
            names |= {pwd.getpwuid(os.geteuid()).pw_name} if rows else set()
        for row in rows:
            if len(row) == 3 and row[0] in names and row[1].isdecimal() and row[2].isdecimal() and int(row[2]) >= COUNT - 1:
                return int(row[1])
    return None


def map_into(pid: int) -> set[str]:
    """Have the host's helpers map them into a process's new user namespace. Gives the names of the maps that they wrote."""
    commands = {}
    for (name, (table, tool)), own in zip(_TOOLS.items(), (os.geteuid(), os.getegid()), strict=True):
        if (first := _first(table)) is None or not (program := shutil.which(tool, path="/usr/bin:/bin:/run/wrappers/bin")):
            return set()
        commands[name] = [program, *map(str, (pid, 0, own, 1, 1, first, COUNT - 1))]
    helpers = {}
    for name, argv in commands.items():
        with suppress(OSError):
            helpers[name] = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return {name for name, helper in helpers.items() if helper.wait() == 0}


def reclaim(path: str) -> None:
    """Make all under `path` the user's own, from a new user namespace that has those ids."""
    argv = [sys.executable, "-I", "-S", "-c", _RECLAIM, path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as helper:
        assert helper.stdout
        helper.stdout.readline()
        helper.communicate(b"mapped" if map_into(helper.pid) else b"")
