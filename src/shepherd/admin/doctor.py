"""What this host can do, found by doing it in a throwaway workspace on the store's own filesystem."""

import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shepherd.admin import remedies
from shepherd.errors import ShepherdError
from shepherd.runtime import internal
from shepherd.runtime.tasks.handles import GitRepo
from shepherd.runtime.tasks.task import task
from shepherd.runtime.workspace import Workspace, workspace
from shepherd.sandbox import backends, confine
from shepherd.sandbox.cache import budget, trim
from shepherd.sandbox.checkpoint import program
from shepherd.sandbox.kernel import landlock
from shepherd.store import cache, location, migrate
from shepherd.store.files import checkout, native
from shepherd.store.store import Store
from shepherd.trace.grants import Policy, ReadWrite

_PYTHON = f"{shlex.quote(sys.executable)} -S -c"
_SERVER = "import socket, time; s = socket.create_server(('127.0.0.1', 8000)); time.sleep(60)"
_COMPILER = "Install a C compiler, then reinstall Shepherd."
MEMORY = "servers' memory"


class Finding(NamedTuple):
    name: str
    works: bool
    detail: str
    remedy: str = ""


def examine(root: str, store: str | None) -> Iterator[Finding]:
    directory = location.find(Path(root).resolve(), store)
    if migrate.destination(Path(root).resolve(), directory):
        yield Finding("a safe store", False, f"`git clean -x` would delete {directory}", "Move it: `shepherd migrate`.")
    with trial_workspace(directory) as ws:
        refusal = why_no_overlay(ws)
        yield from [refusal] if refusal else _overlay(ws)
        with workspace(ws.root, backend="copy", store=ws.root / "store", unenforced=True) as plain:
            yield _copy(plain)
            yield _caches(internal.history(plain).store)
    if sys.platform == "linux":  # The library is built nowhere else.
        yield large_trees()
    yield Finding("hard links", False, "a fork or a revert makes separate files of them", "Use symbolic links.")
    if refusal:
        remedy = "The overlay backend has it."
        yield Finding("live state", False, "servers are restarted and bodies replayed; forks share the host's ports", remedy)
        yield Finding("packages and images", False, "there is no private system root", remedy)
    keys = [name for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL") if os.environ.get(name)]
    remedy = "Set ANTHROPIC_API_KEY, OPENAI_API_KEY or OPENAI_BASE_URL. `shepherd demo` needs none."
    yield Finding("model settings", bool(keys), f"{', '.join(keys)} set (not tried)" if keys else "no key is set", remedy)


def large_trees() -> Finding:
    if native.library():
        return Finding("large trees", True, "small files are read and written in bulk")
    detail = "files are read and written one by one, which takes about twice as long"
    return Finding("large trees", False, detail, _COMPILER)


def _caches(store: Store) -> Finding:
    if store.cache.directory != cache.beside(store.directory):
        return Finding("caches", True, f"in {cache.shared()}, within {budget.limit() >> 20:,} MiB for all projects")
    detail = f"beside the store, since {cache.shared()} cannot hold an overlay"
    return Finding("caches", False, detail, remedies.OTHER_FILESYSTEM)


@contextmanager
def trial_workspace(store: Path) -> Iterator[Workspace]:
    """One on the overlay backend, as near to `store` as can be written."""
    near = next((path for path in (store, *store.parents) if path.is_dir() and os.access(path, os.W_OK)), None)
    top = Path(tempfile.mkdtemp(prefix=".shepherd-doctor-", dir=near))
    try:
        for name in ("open", "closed", "open/old"):
            (top / name).mkdir()
        with workspace(top, backend="overlay", store=top / "store") as ws:
            yield ws
    finally:
        if location.has_store(top / "store"):
            trim.drop(cache.Cache.of(top / "store"))
        checkout.remove(top)


def _tried(name: str, trial: Callable[[Workspace], tuple[bool, str]], ws: Workspace, remedy: str) -> Finding:
    try:
        return Finding(name, *trial(ws), remedy)
    except ShepherdError as error:
        return Finding(name, False, error.cause, remedy)


def why_no_overlay(ws: Workspace) -> Finding | None:
    reason = backends.why_no_overlay(internal.history(ws).store)
    return Finding("overlay backend", False, reason, remedies.for_overlay(reason)) if reason else None


def _copy(ws: Workspace) -> Finding:
    remedy = "Use Linux 6.7 or later with `landlock` in its `lsm=` boot option, or run with --unenforced."
    gaps = "; ".join(confine.gaps(Policy.of({".": True})))
    if not confine.mechanism():
        return Finding("copy backend", False, f"it cannot enforce {gaps}", remedy)
    found = _tried("copy backend", _jail, ws, remedy)
    if gaps and found.works:
        return found._replace(works=False, detail=f"{found.detail}. Runs need --unenforced, for {gaps}")
    return found


def basics(ws: Workspace) -> Iterator[Finding]:
    yield _tried("overlay backend", _jail, ws, "Use Linux 5.19 or later, with `landlock` in its `lsm=` boot option.")
    yield _tried("renaming directories", _rename, ws, _COMPILER)


def memory(ws: Workspace) -> Finding:
    return _tried(MEMORY, _criu, ws, "Run `shepherd setup`. It gets a CRIU that works here, and needs no root.")


def _overlay(ws: Workspace) -> Iterator[Finding]:
    yield from basics(ws)
    yield _tried("task processes", _revive, ws, "Free some memory, or raise SHEPHERD_PARKED_MB.")
    yield memory(ws)
    yield _tried("installing packages", _system, ws, "Give runs an image: image=PATH, or --image PATH.")
    yield _tried("a second user id", _second_user, ws, remedies.for_more_users())


def _jail(ws: Workspace) -> tuple[bool, str]:
    run = ws.open(ws.repo(grant=ReadWrite.only("open")))
    run.sh("echo 1 >open/file; echo 1 >closed/file")
    if [change.path for change in run.head.changes] != ["open/file"] or run.fork().sh("cat open/file").stdout != "1\n":
        return False, f"a step went wrong: {run.head.outcome.stderr.strip()}"
    how = "Seatbelt" if confine.MAC else f"Landlock {landlock.abi()}"
    if ws.backend == "overlay":
        how = f"read-only mounts, {how if landlock.backs_mounts() else 'no Landlock'}"
    elif not confine.MAC:
        lacks = [what.replace("files", "truncation") for what in landlock.SINCE if what not in landlock.covers()]
        how += f", which does not cover {', '.join(['chmod', 'touch', 'a read-only part of a writable directory', *lacks])}"
        how += "; it refuses every rename between directories" if landlock.abi() == 1 else ""
    return True, f"forked a run, and refused a write ({how})"


def _rename(ws: Workspace) -> tuple[bool, str]:
    works = not ws.open().sh(f'{_PYTHON} \'import os; os.rename("open/old", "open/new")\'').exit_code
    return works, "renamed one from an earlier step" if works else "programs get EXDEV for one from an earlier step"


@task
def _draw(repo: GitRepo) -> str:
    drawn = os.urandom(8).hex()
    repo.sh("true")
    return drawn


def _revive(ws: Workspace) -> tuple[bool, str]:
    run = ws.run(_draw, ws.repo())
    if run.error:
        raise run.error
    works = run.fork(at=1).resume().wait().result == run.result
    return works, "revived a parked process" if works else "none was parked, so forks will replay their bodies"


def _criu(ws: Workspace) -> tuple[bool, str]:
    try:
        path = program.path()
    except program.Missing as missing:
        return False, f"servers are restarted instead: {missing}"
    run, name = ws.open(), f"CRIU {program.version(path)}"
    run.sh(f"{_PYTHON} {shlex.quote(_SERVER)} & until (: <>/dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.02; done", 60)
    fork = run.fork()
    if fork.restored.processes == "memory" and not fork.sh("exec 3<>/dev/tcp/127.0.0.1/8000").exit_code:
        return True, f"{name} dumped and restored a listening server"
    return False, f"servers are restarted instead, as {name} at {path} fails here: {internal.record(fork).info.restored.why}"


def _system(ws: Workspace) -> tuple[bool, str]:
    run = ws.open(ws.system())
    works = not run.sh("touch /usr/bin/doctor /etc/doctor").exit_code and not run.fork().sh("rm /usr/bin/doctor").exit_code
    stuck = "".join(f"; {path} stays read-only" for path in run.enforced["system_read_only"])
    return works, f"wrote in a private /usr and /etc{stuck}" if works else "the system stayed read-only"


def _second_user(ws: Workspace) -> tuple[bool, str]:
    works = not ws.open(ws.system()).sh(f"{_PYTHON} 'import os; os.setuid(65534)'").exit_code
    return (
        works,
        "a command with a System grant became another user"
        if works
        else "su, sshd and packages that add a user will not work",
    )
