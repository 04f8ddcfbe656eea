"""The results of a long job so far. A job that starts again takes them from here, and pays for none twice."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import shepherd as sp

# For the first word of an entry's key, the type of each of its fields.
Layout = Mapping[str, Mapping[str, Any]]


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


class Journal:
    """JSON Lines: a line that says which search it is of, and then `[key, entry]` on each line.

    `depends_on` says in words what went into the fingerprint `search`.
    """

    def __init__(self, path: str | os.PathLike[str] | None, search: str, layout: Layout, depends_on: str) -> None:
        self.path = Path(path) if path else None
        self.entries: dict[str, Any] = {}
        try:
            data = self.path.read_bytes() if self.path and self.path.exists() else b""
        except OSError as error:
            raise sp.ShepherdError(f"Cannot read {path}: {error.strerror}.", "Give the journal another path.") from None
        if not data:
            self.add("search", search)
            return
        *lines, last = data.split(b"\n")
        torn = _parse(last) is None  # A crash may have left half a line.
        lines += [] if torn else [last]
        if not lines or _parse(lines[0]) != ["search", search]:
            raise sp.ShepherdError(f"{path} is not the journal of this search: {depends_on} differ.", "Give another path.")
        for number, line in enumerate(lines[1:], 2):
            if line.strip():
                if fault := _fault(pair := _parse(line), layout):
                    raise sp.ShepherdError(
                        f"{path}, line {number}, {fault}.", "Fix that line, or delete it to redo its work."
                    )
                self.entries[pair[0]] = pair[1]
        if last and self.path:
            os.truncate(self.path, len(data) - len(last)) if torn else self._append("\n")

    def add(self, key: str, value: Any) -> None:
        self.entries[key] = value
        self._append(json.dumps([key, value]) + "\n")

    def _append(self, text: str) -> None:
        if self.path:
            try:
                with self.path.open("a") as file:
                    file.write(text)
            except OSError as error:
                raise sp.ShepherdError(f"Cannot write {self.path}: {error.strerror}.", "Give another path.") from None


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line, parse_constant=str)
    except ValueError:
        return None


def _fault(pair: Any, layout: Layout) -> str | None:
    if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) and isinstance(pair[1], dict)):
        return "is not a key and an entry in JSON"
    key, entry = pair
    if (fields := layout.get(key.partition(" ")[0])) is None:
        return f"has the unknown key {key!r:.60}"
    for name, kind in fields.items():
        if not isinstance(entry.get(name), kind):
            return f"has {entry[name]!r:.60} for `{name}`" if name in entry else f"has no `{name}`"
    return None
