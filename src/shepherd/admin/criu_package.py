"""Unpack CRIU, with the libraries that it was built with, from the archive that apt already uses.

It needs no root and installs nothing. apt checks the archive's signature against the distribution's own keys.
`python -m shepherd.admin.criu_package DIR` makes DIR/bin/criu.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from shepherd.errors import ShepherdError

_SECONDS = 900
# Suites that have a recent CRIU, newest first: an old one fails on a new kernel, and a new one works on old kernels.
_ARCHIVES = {"debian": ("main", ("forky", "trixie")), "ubuntu": ("main universe", ("resolute", "questing"))}
_INSTALLERS = {
    "sudo dnf install criu": ("fedora", "rhel", "centos", "amzn"),
    "sudo pacman -S criu": ("arch",),
    "sudo zypper install criu": ("suse", "opensuse"),
    "sudo apk add criu": ("alpine",),
    "sudo emerge sys-process/criu": ("gentoo",),
    "nix-env -iA nixos.criu": ("nixos",),
}
_HOOKS = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
_OTHERWISE = "Install the package `criu` with your package manager."


class Source(NamedTuple):
    archive: str
    suite: str
    components: str
    keyring: str


def _release() -> dict[str, str]:
    try:
        return platform.freedesktop_os_release()
    except OSError:
        return {}


def sources() -> list[Source]:
    """Where to look, in order. On a distribution that has no such archive, it raises with the package to install."""
    release = _release()
    family = [release.get("ID", ""), *release.get("ID_LIKE", "").split()]
    name = next((one for one in family if one in _ARCHIVES), None)
    if name is None or not shutil.which("apt-get"):
        command = next((command for command, names in _INSTALLERS.items() if set(names) & set(family)), None)
        cause = f"CRIU can be unpacked without root only on Debian and Ubuntu, and this is {release.get('NAME', 'neither')}."
        raise ShepherdError(cause, f"Install its own: {command}" if command else _OTHERWISE)
    if not os.access(keyring := f"/usr/share/keyrings/{name}-archive-keyring.gpg", os.R_OK):
        package = "debian-archive-keyring" if name == "debian" else "ubuntu-keyring"
        raise ShepherdError(f"The archive's keys are missing from {keyring}.", f"Run: sudo apt-get install {package}")
    own = release.get("UBUNTU_CODENAME") or release.get("DEBIAN_CODENAME") or release.get("VERSION_CODENAME", "")
    archive, (components, suites) = os.environ.get("DEBIAN_MIRROR") or _archive(name, own), _ARCHIVES[name]
    return [Source(archive, suite, components, keyring) for suite in dict.fromkeys([*suites, own]) if suite]


def _archive(name: str, suite: str) -> str:
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)")
    rows = [row for row in map(str.split, listed.splitlines()) if row[2:] == ["main"]]
    rows = [row for row in rows if row[1] in (suite, "stable", "oldstable", "testing", "unstable", "sid")]
    if not rows:
        raise ShepherdError(f"apt knows no {name.title()} archive.", "Set DEBIAN_MIRROR to the address of one.")
    return max(rows, key=lambda row: (row[1] == suite, row[0].endswith((f"/{name}/", f"/{name}-ports/"))))[0]


def _run(*argv: str | Path) -> str:
    hint = "Check that `apt-get update` works here, and try again."
    try:
        env = os.environ | {"LC_ALL": "C"}
        done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        why = error.strerror if isinstance(error, OSError) else f"it took over {_SECONDS} s"
        raise ShepherdError(f"{argv[0]} failed: {why}.", hint) from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        said = next((line[3:] for line in lines if line.startswith("E: ")), " ".join(lines[-1:]))
        raise ShepherdError(f"{argv[0]} failed: {said.rstrip('.')}.", hint)
    return done.stdout.decode(errors="replace")


def unpack(source: Source, target: Path) -> Path:
    """Gives the program, which is `target`/bin/criu. It works only at that path."""
    with tempfile.TemporaryDirectory(prefix="shepherd-apt-") as name:
        (work := Path(name)).chmod(0o755)  # For root, apt downloads as another user.
        for folder in ("lists/partial", "archives/partial", "none"):
            (work / folder).mkdir(parents=True)
        line = f"deb [signed-by={source.keyring}] {source.archive} {source.suite} {source.components}\n"
        (work / "sources.list").write_text(line)
        options = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": work / "none",
            "Dir::Etc::Preferences": work / "none/none",
            "Dir::Etc::PreferencesParts": work / "none",
            "Dir::State::Lists": work / "lists",
            "Dir::State::status": os.devnull,  # So it believes that nothing is installed, and fetches libc too.
            "Dir::Cache": work,
            "Dir::Cache::Archives": work / "archives",
            "Debug::NoLocking": 1,
            "Acquire::Languages": "none",
            "Acquire::AllowInsecureRepositories": 0,
            "APT::Get::AllowUnauthenticated": 0,
            "APT::Default-Release": "",
            "APT::Update::Error-Mode": "any",
            "APT::Install-Recommends": 0,
        }
        # The host's hooks are for its own lists and caches.
        (work / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in _HOOKS))
        apt = ["apt-get", "-qq", "-c", str(work / "apt.conf"), *(f"-o{key}={value}" for key, value in options.items())]
        _run(*apt, "update")
        _run(*apt, "--yes", "--download-only", "install", "criu")
        (root := target / "root").mkdir(parents=True, exist_ok=True)
        for package in (work / "archives").glob("*.deb"):
            _run("dpkg-deb", "--extract", package, root)
    loaders = [file for file in root.glob("**/lib/*/ld-linux*.so*") if not file.is_symlink()]
    if not loaders:
        raise ShepherdError(f"The packages of {source.suite} hold no dynamic loader.", _OTHERWISE)
    folders = dict.fromkeys(str(folder) for top in ("usr/lib", "lib") for folder in root.glob(f"{top}/*-linux-*/"))
    words = [str(loaders[0]), "--library-path", ":".join(folders), str(root / "usr/sbin/criu")]
    (program := target / "bin/criu").parent.mkdir(exist_ok=True)
    program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')  # sandbox/checkpoint/program.py reads this line.
    program.chmod(0o755)
    return program


if __name__ == "__main__":
    try:
        unpack(sources()[0], Path(sys.argv[1]).absolute())
    except ShepherdError as failure:
        sys.exit(f"{failure.cause} {failure.hint}")
