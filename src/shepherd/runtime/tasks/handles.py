"""Handles: the arguments through which a task is granted a directory, the network or a system root."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated as May
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.runtime.tasks import ambient
from shepherd.runtime.tasks.references import RunRef
from shepherd.runtime.tasks.threads import in_thread
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Merge, Shell
from shepherd.trace.grants import Access, Hosts, Policy, ReadWrite, common_hosts
from shepherd.trace.outcomes import ShellResult

__all__ = ["GitRepo", "Handle", "May", "Network", "System", "from_json", "narrowed", "policy_of", "recorded", "to_json"]


@dataclass(frozen=True)
class GitRepo:
    """A directory under the workspace root, Git repository or not. `ws.repo()` makes one."""

    _root: str
    _relative: str
    _grant: Access

    @property
    def path(self) -> Path:
        """In a body, the run's own copy of the directory."""
        return Path(ambient.link.root if ambient.link else self._root, self._relative)

    def sh(self, command: str, timeout: float | None = None) -> ShellResult:
        """Run a bash command in this directory, as a step."""
        result: ShellResult = ambient.body("repo.sh()").perform(shell(command, timeout, self._relative))
        return result

    async def sh_async(self, command: str, timeout: float | None = None) -> ShellResult:
        """`sh`, for an async body. A run's commands still take turns."""
        return await in_thread(lambda: self.sh(command, timeout))

    def merge(self, other: RunRef, all: bool = False) -> Commit:
        """Merge another run's changes into the task's own files, as a step. Raises `Conflict` if it cannot."""
        link = ambient.body("repo.merge()")
        if not isinstance(other, RunRef):
            raise ShepherdError(f"{other!r:.60} is not a run.", "Give one that the task was passed, or that it started.")
        commit: Commit = link.perform(Merge(other.name, link.steer("mergeable", other, {"all": all}), all)).commit
        return commit

    def __repr__(self) -> str:
        return f"<GitRepo {self._relative} {self._grant!r}>"


@dataclass(frozen=True)
class Network:
    """The right to reach some hosts. `ws.network()` makes one."""

    _hosts: tuple[str, ...]


@dataclass(frozen=True)
class System:
    """The right to change a private copy of the system's files. `ws.system()` makes one."""

    _writable: bool = True


Handle = GitRepo | Network | System


def shell(command: str, timeout: float | None, cwd: str | None = None) -> Shell:
    if not isinstance(command, str) or "\0" in command:
        raise ShepherdError(f"{command!r:.80} is not a command.", "Give one string of bash, with no NUL in it.")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < float("inf")):
        raise ShepherdError(f"{timeout!r} is not a timeout.", "Give a number of seconds above 0, or leave it out.")
    return Shell(command, timeout, cwd)


def narrowed(handle: Handle, grant: Access | Hosts | None) -> Handle:
    """The narrower of a handle and the grant in a signature."""
    if isinstance(handle, Network):
        return Network(common_hosts(handle._hosts, grant.names)) if isinstance(grant, Hosts) else handle
    access = grant if isinstance(grant, Access) else ReadWrite
    if isinstance(handle, System):
        return System(handle._writable and access == ReadWrite)
    return replace(handle, _grant=handle._grant & access)


def policy_of(values: Iterable[object]) -> Policy:
    """All that the handles among `values` grant."""
    paths: dict[str, bool] = {}
    hosts: set[str] = set()
    system = False
    for value in values:
        if isinstance(value, GitRepo):
            paths.setdefault(value._relative, False)
            paths |= {posixpath.normpath(f"{value._relative}/{part}"): True for part in value._grant.writable}
        elif isinstance(value, Network):
            hosts.update(value._hosts)
        elif isinstance(value, System):
            system |= value._writable
    return Policy.of(paths, tuple(sorted(hosts)), system)


def to_json(handle: Handle) -> dict[str, Any]:
    if isinstance(handle, GitRepo):
        return {"$repo": handle._relative, "writable": list(handle._grant.writable)}
    return {"$network": list(handle._hosts)} if isinstance(handle, Network) else {"$system": handle._writable}


def recorded(data: Any, root: str) -> Handle | None:
    """The handle that a recorded argument is, if it is one."""
    is_handle = isinstance(data, dict) and data.keys() in ({"$repo", "writable"}, {"$network"}, {"$system"})
    return from_json(data, root) if is_handle else None


def from_json(data: dict[str, Any], root: str) -> Handle:
    if "$repo" in data:
        return GitRepo(root, data["$repo"], Access(tuple(data["writable"])))
    return Network(tuple(data["$network"])) if "$network" in data else System(data["$system"])
