"""An optimizer's proposals and trials so far. A search that starts again takes them from here, and pays for none twice."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import shepherd as sp


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


class Journal:
    """JSON Lines: a line that says which search it is of, and then one for each entry."""

    def __init__(self, path: str | os.PathLike[str] | None, search: str) -> None:
        self._path = Path(path) if path else None
        self.entries: dict[str, Any] = {}
        try:
            data = self._path.read_bytes() if self._path and self._path.exists() else b""
            whole = data[: data.rfind(b"\n") + 1]  # A crash may have left half a line.
            self.entries = dict(json.loads(line) for line in whole.splitlines())
        except (ValueError, TypeError):
            whole = b""
        except OSError as error:
            raise sp.ShepherdError(f"Cannot read {path}: {error.strerror}.", "Give the journal another path.") from None
        if data and self.entries.get("search") != search:
            cause = f"{path} is not the journal of this search: the workflow, the examples, their split or the seed differ."
            raise sp.ShepherdError(cause, "Give the journal another path.")
        if self._path and whole != data:
            os.truncate(self._path, len(whole))
        if not data:
            self.add("search", search)

    def add(self, key: str, value: Any) -> None:
        self.entries[key] = value
        if self._path:
            try:
                with self._path.open("a") as file:
                    file.write(json.dumps([key, value]) + "\n")
            except OSError as error:
                raise sp.ShepherdError(f"Cannot write {self._path}: {error.strerror}.", "Give another path.") from None
