"""On the copy backend, files that name the user's directory are pointed at the run's copy of it.

A virtual environment, an editable install and a `.git` file each hold an absolute path. They are
rewritten on the way into a plain directory and back on the way out, so the store never sees it.
"""

import os
import re
import stat
from collections.abc import Mapping

from shepherd.store.files import checkout
from shepherd.store.files.scan import Scanner
from shepherd.trace import tree
from shepherd.trace.tree import Entry

_NAMES = re.compile(rb"(?:/bin/[^/]+|/site-packages/(?:[^/]+\.(?:pth|egg-link)|__editable__[^/]*\.py)|/pyvenv\.cfg|/\.git)$")
_LARGEST = 256 << 10


class Repointer:
    """`places` maps each path as the store has it to where it is in the plain directory."""

    def __init__(self, places: Mapping[str, str]) -> None:
        self.places = dict(places)
        self._in = {os.fsencode(real): os.fsencode(copy) for real, copy in places.items()}
        self._out = {copy: real for real, copy in self._in.items()}

    @staticmethod
    def _swap(data: bytes, table: dict[bytes, bytes]) -> bytes:
        either = b"|".join(map(re.escape, sorted(table, key=len, reverse=True)))
        return re.sub(rb"(?<![\w.-])(?:%s)(?![\w.-])" % either, lambda match: table[match[0]], data) if table else data

    def inward(self, data: bytes) -> bytes:
        return self._swap(data, self._in)

    def outward(self, data: bytes) -> bytes:
        return self._swap(data, self._out)

    def covers(self, path: bytes, size: int) -> bool:
        if size > _LARGEST or not _NAMES.search(path):
            return False
        above, _, name = os.path.dirname(path).rpartition(b"/")
        return name != b"bin" or os.path.exists(above + b"/pyvenv.cfg")

    def rewrite(self, path: bytes, entry: Entry) -> None:
        """Point a file that was just checked out at the copy."""
        if entry.kind == tree.FILE and entry.mode & 0o400 and self.covers(path, entry.size):
            with open(path, "rb") as file:
                data = file.read()
            if b"\0" not in data and (pointed := self.inward(data)) != data:
                os.chmod(path, 0o600)
                with open(path, "wb") as out:
                    out.write(pointed)
                checkout.set_attributes(path, entry)


class RepointingScanner(Scanner):
    repointer = Repointer({})

    def _is_plain(self, prefix: bytes, name: bytes) -> bool:
        return not self.repointer.covers(prefix + name, 0)

    def _leaf(self, path: bytes, status: os.stat_result, like: str | None = None) -> Entry | None:
        entry = super()._leaf(path, status, like)
        if entry and stat.S_ISREG(status.st_mode) and self.repointer.covers(path, entry.size // 2):
            data = self._batch.get(entry.id)
            if b"\0" not in data and (stored := self.repointer.outward(data)) != data:
                return entry._replace(id=self._batch.put(stored), size=len(stored))
        return entry
