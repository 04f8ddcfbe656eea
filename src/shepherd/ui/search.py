"""Finding the steps of a run by their commands, their output and the paths that they changed."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shepherd.history.trace import Trace
from shepherd.store.store import Store
from shepherd.trace import summary
from shepherd.trace.commit import Commit

_AROUND, _LONGEST, _REMEMBERED, _AT_ONCE = 60, 20_000_000, 20_000, 1000
_WORD = re.compile(r"[\w.-]+", re.ASCII)  # What is stored as it is shown, however often it was encoded as JSON.
# A record with one of these has text that is stored elsewhere, or that is shown in other words.
_INDIRECT = re.compile(rb'"(?:blob":|kind":"(?:start|failed)")')
_CONVERSATION, _BEFORE = (re.compile(rb'"%s":"([0-9a-f]{64})"' % key) for key in (b"messages", b"before"))


class Hit(NamedTuple):
    """`snippet` is the match, between the text before and after it."""

    commit: Commit
    where: str
    snippet: Sequence[str]


class Search:
    """Remembers the changed paths of the steps that the index lacks, as finding those is then most of the work."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._paths: dict[str, str] = {}

    def hits(self, trace: Trace, text: str) -> Iterator[Hit]:
        """The latest first. The text is taken literally, and in any case."""
        pattern, words = re.compile(re.escape(text), re.IGNORECASE), [word.encode() for word in _WORD.findall(text.lower())]
        for end in range(len(trace), 0, -_AT_ONCE):
            ids = trace.ids[max(end - _AT_ONCE, 0) : end][::-1]
            indexed, likely = self._store.changed_paths(ids), set(self._likely(ids, words))
            for oid in ids:
                texts = _texts(self._store.commit(oid)) if oid in likely else []
                texts.append(("path", "\n".join(indexed[oid]) if oid in indexed else self._changed(oid)))
                for where, within in texts:
                    if match := pattern.search(within):
                        yield Hit(self._store.commit(oid), where, _snippet(within, *match.span()))
                        break

    def _likely(self, ids: Sequence[str], words: Sequence[bytes]) -> Iterator[str]:
        """Most steps can be passed over by their stored bytes, and those of the messages that they sent."""
        read, unread = self._store.objects.get_many, {}
        for oid, record in zip(ids, read(ids), strict=True):
            is_built_in = b'"frame":' in record and b'"relayed":' not in record and b'"purpose":"ask"' not in record
            if all(map(record.lower().__contains__, words)) or _INDIRECT.search(record):
                yield oid
            elif not is_built_in and (link := _CONVERSATION.search(record)):
                unread[oid] = link[1].decode()
        while unread:
            messages, unread = dict(zip(unread, read(list(unread.values())), strict=True)), {}
            for oid, message in messages.items():
                if b'"message":{"role":"assistant"' in message:
                    continue
                if all(map(message.lower().__contains__, words)):
                    yield oid
                elif link := _BEFORE.search(message):
                    unread[oid] = link[1].decode()

    def _changed(self, oid: str) -> str:
        if (known := self._paths.get(oid)) is None:
            known = "\n".join(change.path for change in self._store.commit(oid).changes)
            if len(self._paths) >= _REMEMBERED:
                self._paths.clear()
            self._paths[oid] = known
        return known


def _texts(commit: Commit) -> list[tuple[str, str]]:
    return [*summary.sections(commit, _LONGEST), summary.heading(commit.effect)]


def _snippet(text: str, start: int, end: int) -> tuple[str, str, str]:
    before, after = text[max(start - _AROUND, 0) : start], text[end : end + _AROUND]
    return before.rpartition("\n")[2], text[start:end], after.partition("\n")[0]
