"""Finding the steps of a run by their commands, their output and the paths that they changed."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shepherd.history.trace import Trace
from shepherd.store.store import Store
from shepherd.trace import summary
from shepherd.trace.commit import Commit
from shepherd.ui import content

_AROUND, _LONGEST, _REMEMBERED = 60, 20_000_000, 200_000
# A record with one of these has text that is stored elsewhere, or that is shown in another form than it is stored in.
_INDIRECT = re.compile(rb'"blob":|"messages":|"arguments":|"agent":\[|"kind":"(?:returned|failed)"')


class Hit(NamedTuple):
    """`snippet` is the match, between the text before and after it."""

    commit: Commit
    where: str
    snippet: Sequence[str]


class Search:
    """Remembers the paths that each step changed, as finding those is most of the work."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._paths: dict[str, str] = {}

    def hits(self, trace: Trace, text: str, paths: bool) -> Iterator[Hit]:
        """The latest first. The text is taken literally, and in any case."""
        pattern = re.compile(re.escape(text), re.IGNORECASE)
        # Most steps can be passed over by their stored bytes, where a plain word stands as it is typed.
        stored = max(re.findall(rb"[a-z0-9_./-]+", text.encode(errors="replace").lower()), key=len, default=b"")
        for oid in reversed(trace.ids[: len(trace)]):
            record = self._store.objects.get(oid)
            texts = _texts(self._store.commit(oid)) if stored in record.lower() or _INDIRECT.search(record) else []
            for where, found in [*texts, ("path", self._changed(oid) if paths else "")]:
                if match := pattern.search(found):
                    yield Hit(self._store.commit(oid), where, _snippet(found, *match.span()))
                    break

    def _changed(self, oid: str) -> str:
        if (known := self._paths.get(oid)) is None:
            known = "\n".join(change.path for change in self._store.commit(oid).changes)
            if len(self._paths) >= _REMEMBERED:
                self._paths.clear()
            self._paths[oid] = known
        return known


def _texts(commit: Commit) -> list[tuple[str, str]]:
    return [*content.sections(commit, _LONGEST), summary.heading(commit.effect)]


def _snippet(text: str, start: int, end: int) -> tuple[str, str, str]:
    before, after = text[max(start - _AROUND, 0) : start], text[end : end + _AROUND]
    return before.rpartition("\n")[2], text[start:end], after.partition("\n")[0]
