"""Finding the steps of a run by their commands, their output and the paths that they changed."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from shepherd.history.trace import Trace
from shepherd.store.store import Store
from shepherd.trace import summary, tree
from shepherd.trace.changes import changes
from shepherd.trace.commit import Commit, work_tree
from shepherd.ui import content

_AROUND, _LONGEST, _REMEMBERED, _HALVED = 60, 20_000_000, 200_000, 500
_VERBATIM = re.compile(r"[ !#-\[\]-~]+")  # What JSON stores as it is.
# A record with one of these has text that is stored elsewhere, or that is shown in another form than it is stored in.
_INDIRECT = b'"blob":', b'"messages":', b'"arguments":', b'"kind":"start"', b'"kind":"returned"', b'"kind":"failed"'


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

    def hits(self, trace: Trace, text: str, most: int, thorough: bool) -> list[Hit]:
        """The latest first. The text is taken literally, and in any case.

        Only a `thorough` search compares the files of every step. Any other can miss a file that came and went.
        """
        pattern, found = re.compile(re.escape(text), re.IGNORECASE), list[Hit]()
        stored = max(_VERBATIM.findall(text.lower()), key=len, default="").encode()
        likely = set() if thorough else set(islice(self._by_halving(trace, pattern), most))
        for step in reversed(range(len(trace))):
            oid = trace.ids[step]
            record = self._store.objects.get(oid)  # Most steps can be passed over by their stored bytes.
            texts = _texts(trace[step]) if stored in record.lower() or any(mark in record for mark in _INDIRECT) else []
            if thorough or step in likely:
                texts.append(("path", self._changed(oid)))
            for where, within in texts:
                if match := pattern.search(within):
                    found.append(Hit(trace[step], where, _snippet(within, *match.span())))
                    break
            if len(found) == most:
                break
        return found

    def _by_halving(self, trace: Trace, pattern: re.Pattern[str]) -> Iterator[int]:
        """The steps that changed a matching path, of those paths that the run as a whole has changed. The latest first."""
        source, files = self._store.objects, cache(lambda step: work_tree(trace[step]))

        def between(first: int, last: int, paths: list[str]) -> Iterator[int]:
            old, new = files(first), files(last)
            if paths := [path for path in paths if tree.lookup(source, old, path) != tree.lookup(source, new, path)]:
                if last == first + 1:
                    yield last
                else:
                    yield from between(middle := (first + last) // 2, last, paths)
                    yield from between(first, middle, paths)

        changed = (change.path for change in changes(source, files(0), files(trace.head.step)))
        return between(0, trace.head.step, list(islice(filter(pattern.search, changed), _HALVED)))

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
