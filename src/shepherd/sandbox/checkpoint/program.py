"""Finding the host's CRIU."""

import logging
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_ABSENT = "CRIU is not installed"


class Missing(Exception):
    """There is no image, or no CRIU to make or restore one. The text says why."""


def data_directory() -> Path:
    """Where `shepherd setup` puts what it gets."""
    named = os.environ.get("XDG_DATA_HOME", "")
    return Path(named if os.path.isabs(named) else os.path.expanduser("~/.local/share"), "shepherd")


def path() -> str:
    """The one that `SHEPHERD_CRIU` names, or else the one from `shepherd setup`, or else the system's."""
    named = os.environ.get("SHEPHERD_CRIU") or "criu"
    if named == "off":
        raise Missing("SHEPHERD_CRIU is off")
    places = [str(data_directory() / "criu/bin"), os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin"]
    if found := shutil.which(named, path=os.pathsep.join(places)):
        return os.path.realpath(found)
    raise Missing(_ABSENT if named == "criu" else f"SHEPHERD_CRIU names {named}, which is no program")


def version(program: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace", timeout=30).stdout
        if found := re.search(r"Version: (\S+)", said):
            return found[1]
    return "of an unknown version"


def suggest_setup(missing: Missing) -> None:
    """If there is no CRIU at all, say how to get one: once for each user, however many runs follow."""
    if str(missing) == _ABSENT:
        _suggest(data_directory() / "setup-suggested")


@cache
def _suggest(mark: Path) -> None:
    if not os.path.exists(mark):
        say = "A process is still running, and forks will restart it without its memory. To keep that, run: shepherd setup"
        logging.getLogger("shepherd").warning(say)
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def find_criu() -> dict[str, Any]:
    """How to start the host's CRIU from a root that lacks it. A NUL in `argv` stands for the host's root."""
    return {"argv": _command(path())}


@cache
def _command(path: str) -> list[str]:
    with open(path, "rb") as file:
        start = file.read(4096)
    if start.startswith(b"#!"):  # As `shepherd setup` writes it.
        found = re.search(r'^exec (.+ --library-path .+) "\$@"$', os.fsdecode(start), re.MULTILINE)
        if not found or len(words := shlex.split(found[1])) != 4:
            raise Missing(f"{path} is a script, and SHEPHERD_CRIU must name the program itself")
        loader, _, folder, path = words
        folders = folder.split(":")
    else:
        listing = ""
        with suppress(OSError):
            listing = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
        files = re.findall(r"(/.*) \(0x", listing)
        loader = next((file for file in files if os.path.basename(file).startswith("ld-")), "")
        folders = list(dict.fromkeys(os.path.dirname(os.path.realpath(file)) for file in files))
    if not loader:
        return [_outside(path)]
    return [_outside(loader), "--inhibit-cache", "--library-path", ":".join(map(_outside, folders)), _outside(path)]


def _outside(path: str) -> str:
    return "\0" + os.path.realpath(path)
