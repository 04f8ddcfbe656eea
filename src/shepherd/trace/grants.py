"""What a task may touch. Grants stand in signatures; a policy is all the grants of one task."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from typing import Any

from shepherd.errors import ShepherdError


def relative(path: str) -> str:
    """A path that stays below where it starts, in its one spelling."""
    clean = posixpath.normpath(path)
    if posixpath.isabs(clean) or clean.split("/")[0] == "..":
        raise ShepherdError(f"{path} leads outside its directory.", "Give a relative path with no `..`.")
    return clean


def within(path: str, directory: str) -> bool:
    return directory in (".", path) or path.startswith(directory.rstrip("/") + "/")


@dataclass(frozen=True)
class Access:
    """The parts of a directory that may be written. The rest of it may be read."""

    writable: tuple[str, ...]

    def only(self, *paths: str) -> Access:
        """Writable at these paths, and read-only elsewhere."""
        return self & Access(tuple(map(relative, paths)))

    def __and__(self, other: Access) -> Access:
        mine = {a for a in self.writable if any(within(a, b) for b in other.writable)}
        theirs = {b for b in other.writable if any(within(b, a) for a in self.writable)}
        return Access(tuple(sorted(mine | theirs)))

    def __repr__(self) -> str:
        names = {(): "ReadOnly", (".",): "ReadWrite"}
        return names.get(self.writable) or f"ReadWrite.only({', '.join(map(repr, self.writable))})"


ReadOnly = Access(())
ReadWrite = Access((".",))
ANY_HOST = "*"


def host_matches(host: str, pattern: str) -> bool:
    """Whether `host`, or `host:port`, falls under a name, `name:port`, `*.suffix` or `*`."""
    if pattern in (ANY_HOST, host):
        return True
    names = (host, host.rpartition(":")[0])
    return any(name == pattern or (pattern.startswith("*.") and name.endswith(pattern[1:])) for name in names)


@dataclass(frozen=True, init=False)
class Hosts:
    """The hosts that a task may reach. With no names, any public host."""

    names: tuple[str, ...]

    def __init__(self, *names: str) -> None:
        if bad := [name for name in names if not isinstance(name, str) or not name or "/" in name]:
            raise ShepherdError(f"{bad[0]!r} is not a host.", 'Give a name such as "example.com" or "localhost:8000".')
        object.__setattr__(self, "names", tuple(sorted({name.lower() for name in names})) or (ANY_HOST,))


def common_hosts(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    pairs = ((first, second), (second, first))
    return tuple(sorted({a for mine, theirs in pairs for a in mine if any(host_matches(a, b) for b in theirs)}))


@dataclass(frozen=True)
class Policy:
    """`paths` pairs each granted path with whether it is writable, parents first. The deepest wins."""

    paths: tuple[tuple[str, bool], ...] = ()
    hosts: tuple[str, ...] = ()
    system: bool = False

    @classmethod
    def of(cls, paths: dict[str, bool], hosts: tuple[str, ...] = (), system: bool = False) -> Policy:
        """The policy in its shortest form: no path says again what its parent says."""
        policy = cls((), hosts, system)
        for path in sorted(paths, key=lambda p: () if p == "." else tuple(p.split("/"))):
            if policy.access(path) != paths[path]:
                policy = cls((*policy.paths, (path, paths[path])), hosts, system)
        return policy

    def access(self, path: str) -> bool | None:
        """Whether `path` is writable, or `None` if it is out of sight."""
        return next((writable for top, writable in reversed(self.paths) if within(path, top)), None)

    def tops(self) -> list[str]:
        """The granted paths that lie inside no other."""
        names = [path for path, _ in self.paths]
        return [path for path in names if not any(other != path and within(path, other) for other in names)]

    def __and__(self, other: Policy) -> Policy:
        both = {path: (self.access(path), other.access(path)) for path, _ in self.paths + other.paths}
        paths = {path: all(pair) for path, pair in both.items() if None not in pair}
        return Policy.of(paths, common_hosts(self.hosts, other.hosts), self.system and other.system)

    def __or__(self, other: Policy) -> Policy:
        """With the hosts and the system of `other` too. Paths stay as they are."""
        return Policy(self.paths, tuple(sorted({*self.hosts, *other.hosts})), self.system or other.system)

    def to_json(self) -> dict[str, Any]:
        return {"paths": dict(self.paths), "hosts": list(self.hosts), "system": self.system}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Policy:
        return cls.of({relative(p): w for p, w in data["paths"].items()}, tuple(data["hosts"]), data["system"])
