"""What of the host a run is given: environment variables, toolchains and a home directory."""

import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.sandbox import hidden
from shepherd.sandbox.rootfs import settings
from shepherd.trace.effects import Start
from shepherd.trace.grants import within

# fmt: off
_PASSED = (
    "PATH LANG LANGUAGE LC_ALL LC_CTYPE TZ USER LOGNAME VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION "
    "CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN GOPATH GOROOT JAVA_HOME NVM_DIR VOLTA_HOME FNM_DIR PNPM_HOME BUN_INSTALL "
    "RBENV_ROOT RBENV_VERSION SDKMAN_DIR ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR"
).split()
_IS_PASSED = re.compile("|".join([*_PASSED, r"(?:ASDF|MISE)_\w+_VERSION"])).fullmatch
# Where version managers keep their programs, unless the variable says otherwise.
MANAGERS = {
    "RUSTUP_HOME": ".rustup", "PYENV_ROOT": ".pyenv", "RBENV_ROOT": ".rbenv", "NVM_DIR": ".nvm", "VOLTA_HOME": ".volta",
    "ASDF_DATA_DIR": ".asdf", "MISE_DATA_DIR": ".local/share/mise", "FNM_DIR": ".local/share/fnm",
}
_FIXED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    # A snapshot keeps each file's size and time but not its inode, so Git must not compare inodes.
    "GIT_CONFIG_PARAMETERS": "'core.checkstat=minimal' 'core.trustctime=false'",
    # A command may have user id 0 and yet no right to give files away.
    "TAR_OPTIONS": "--no-same-owner",
}
HOME_KEEP = (
    ".pyenv .rbenv .nvm .volta .fnm .bun .deno .cargo .rustup .sdkman .asdf .elan .ghcup .opam .conda .virtualenvs "
    ".m2/repository .local/bin .local/lib .local/share/uv .local/share/mise .local/share/pnpm .local/share/pipx "
    ".local/share/fnm .local/state/mise .tool-versions .asdfrc .nvmrc .node-version .python-version .ruby-version "
    ".config/git/ignore go bin miniconda3 miniforge3 anaconda3 micromamba"
).split()
# Hidden even if they lie in what is kept, or are made while a run is live.
HOME_HIDE = (
    ".cargo/credentials .cargo/credentials.toml .local/share/uv/credentials .local/share/keyrings .conda/tokens "
    ".ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .git-credentials .vault-token .cache .claude .claude.json "
    ".codex .config/gh .config/gcloud"
).split()
_HOME_SETTINGS = (
    ".cargo/config .cargo/config.toml .conda/.condarc miniconda3/.condarc miniforge3/.condarc anaconda3/.condarc"
).split()
# fmt: on


def home() -> str:
    return _home(os.environ.get("HOME") or "/root")


@cache
def _home(path: str) -> str:
    return "/root" if (path := os.path.realpath(path)) == "/" else path


@cache
def home_hidden(home: str) -> list[str]:
    """`HOME_HIDE`, and those settings of toolchains that hold a credential."""
    return [*HOME_HIDE, *(path for path in _HOME_SETTINGS if hidden.holds_credential(f"{home}/{path}"))]


def home_links() -> dict[str, str]:
    """The name by which the user knows their home, if that leads through a link. Scripts and shims have it in them."""
    given = os.path.normpath(os.environ.get("HOME") or "/")
    return {given: home()} if given not in ("/", home()) and os.path.isabs(given) else {}


def search_path() -> str:
    return _resolved(os.environ.get("PATH", os.defpath))


@cache
def _resolved(path: str) -> str:
    """PATH with its links followed, since a run may lack them: fnm makes one for each shell, for example."""
    entries = path.split(os.pathsep)
    own = [not os.path.isabs(one) or one.split("/")[1] in ("usr", "bin", "sbin", "opt", "nix", "snap") for one in entries]
    return os.pathsep.join(one if keep else os.path.realpath(one) for one, keep in zip(entries, own, strict=True))


def chosen_variables() -> list[str]:
    """The names in `SHEPHERD_ENV`."""
    return os.environ.get("SHEPHERD_ENV", "").replace(",", " ").split()


def chosen_user() -> str:
    """The id that `SHEPHERD_USER` gives the commands of new runs."""
    if (name := os.environ.get("SHEPHERD_USER") or "own") not in ("own", "root"):
        raise ShepherdError(f"SHEPHERD_USER is {name!r}.", "Give `own` for your own user id, or `root` for id 0.")
    return name


def _chosen() -> dict[str, str]:
    return {name: os.environ[name] for name in chosen_variables() if name in os.environ}


def environment(for_tools: dict[str, str]) -> dict[str, str]:
    """What commands start with. `SHEPHERD_ENV` names more variables to pass, with commas between."""
    passed = {name: os.environ[name] for name in os.environ if _IS_PASSED(name)}
    return {**_FIXED, "HOME": home(), **passed, **for_tools, "PATH": search_path(), **_chosen()}


def in_image(env: dict[str, str], image: dict[str, Any]) -> dict[str, str]:
    """`env`, with the image's variables in place of those that describe the host."""
    own: dict[str, str] = image["env"]
    kept = {name: value for name, value in env.items() if not _IS_PASSED(name) and name not in settings.VARIABLES}
    return kept | own | _chosen()


@cache
def shim() -> str | None:
    """The library that lets programs rename a directory of a lower layer, if it was built."""
    path = Path(__file__).parents[1] / "kernel/rename.so"
    return str(path) if path.exists() else None


@cache
def bash() -> str:
    found = shutil.which("bash", path="/usr/local/bin:/opt/homebrew/bin:/usr/bin:/bin") or shutil.which("bash")
    if found is None:
        raise ShepherdError("Commands need bash, and it is not installed.", "Install it with your package manager.")
    return found


@cache
def own_python() -> list[str]:
    """The directories that a task's body imports Python and Shepherd from."""
    return sorted({os.path.realpath(path) for path in (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]))})


def program(name: str) -> str:
    """Where this machine has a program, or "". A run sees a directory at its real path, and the program's own link."""
    found = shutil.which(name) if os.path.isabs(name) or "/" not in name else None
    return os.path.join(os.path.realpath(os.path.dirname(found)), os.path.basename(found)) if found else ""


def installation(program: str) -> list[str]:
    """The directories that a program needs: its virtual environment, its outermost `node_modules`, or its own."""
    found = []
    for path in map(Path, {program, os.path.realpath(program)} if os.path.isabs(program) else ()):
        whole = [p for p in path.parents if p.name == "node_modules" or (p / "pyvenv.cfg").exists()]
        found.append(str(whole[-1] if whole else path.parent))
    return found


def toolchains(start: Start, shown: tuple[str, ...]) -> list[str]:
    """Directories of programs that lie outside `shown`, and those that `SHEPHERD_SHOW` names.

    They are this Python's, those on PATH, the version managers', the user's Git hooks, and those of a wrapped agent.
    """
    more = [settings.of(home(), start.root).hooks, *map(os.environ.get, (*MANAGERS, "ASDF_DIR"))]
    own = (start.task or {}).get("agent")
    agent = start.agent[0] if start.agent else program(own["argv"][0]) if own else ""
    return _toolchains(search_path(), home(), shown, agent, tuple(filter(None, more)), chosen_directories())


def chosen_directories() -> tuple[str, ...]:
    entries = filter(None, os.environ.get("SHEPHERD_SHOW", "").split(os.pathsep))
    return tuple(os.path.realpath(os.path.expanduser(entry)) for entry in entries)


@cache
def _toolchains(
    search_path: str, home: str, shown: tuple[str, ...], program: str, more: tuple[str, ...], chosen: tuple[str, ...]
) -> list[str]:
    found = {*own_python(), *installation(program), *more}
    # Each of these holds far more than a toolchain.
    wide = [home, "/tmp", "/var/tmp", "/run", "/dev", "/proc", *(f"{home}/{path}" for path in HOME_HIDE)]
    for entry in filter(os.path.isabs, search_path.split(os.pathsep)):
        parent = os.path.realpath(os.path.dirname(entry.rstrip("/")))
        marks = {mark for mark in ("pyvenv.cfg", "conda-meta", "lib", ".git") if os.path.exists(f"{parent}/{mark}")}
        is_environment = bool(marks - {"lib", ".git"}) or marks == {"lib"}
        found.add(parent if is_environment and not any(within(path, parent) for path in wide) else entry)
    paths = {os.path.realpath(path) for path in found if os.path.isdir(path)}
    paths = {path for path in paths if not any(within(other, path) for other in wide)}
    for path in chosen:
        if not os.path.isdir(path) or any(within(other, path) for other in wide[:6]):
            hint = "List directories, with colons between. None may hold the whole home directory or /tmp."
            raise ShepherdError(f"{path} in SHEPHERD_SHOW cannot be shown to commands.", hint)
        paths.add(path)
    return sorted(p for p in paths if not any(within(p, other) for other in (*shown, *(paths - {p}))))
