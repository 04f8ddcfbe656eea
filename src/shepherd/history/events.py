"""Watching a run through the store, which works from any process and which the run cannot notice."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from shepherd.errors import Damaged
from shepherd.history.history import History
from shepherd.history.trace import Trace
from shepherd.store.store import Store
from shepherd.trace import codec
from shepherd.trace.commit import Commit, asked
from shepherd.trace.effects import Effect
from shepherd.trace.objects import load_record

_POLL = 0.03


@dataclass(frozen=True)
class Event:
    """An effect that is about to happen, or the commit that it made. After a revert, the commit gone back to."""

    kind: Literal["intent", "outcome", "revert"]
    effect: Effect
    commit: Commit | None = None

    @property
    def outcome(self) -> Any:
        return self.commit.outcome if self.commit else None


def _intent(store: Store, record: str) -> tuple[str | None, Effect]:
    data = load_record(store.objects, record)
    return data["frame"], codec.decode_effect(data["effect"], store.objects)


def intents(store: Store, run: str) -> dict[str, tuple[str | None, Effect]]:
    """The frame and the effect of each intent that has no outcome."""
    return {key: _intent(store, record) for key, record in store.intents(run).items()}


def between(seen: Trace, trace: Trace, announced: dict[str, Effect], at_hand: Iterable[Commit] = ()) -> Iterator[Event]:
    """The events that lead from one trace to another. An intent that was `announced` is not given again."""
    shared = next(n for n in reversed(range(min(len(trace), len(seen)))) if trace.ids[n] == seen.ids[n])
    if shared < seen.head.step:
        yield Event("revert", trace[shared].effect, trace[shared])
    known = {commit.id: commit for commit in at_hand}
    for step in range(shared + 1, len(trace)):
        effect = asked(commit := known.get(trace.ids[step]) or trace[step])
        if not announced.pop(next((key for key in announced if announced[key] == effect), ""), None):
            yield Event("intent", effect)
        yield Event("outcome", commit.effect, commit)


class Events:
    """An iterator, sync or async, over the steps after `since`. It ends once the run is no longer `driven`.

    `recent` gives commits that are in memory, and so need not be read.
    """

    def __init__(
        self,
        history: History,
        run: str,
        since: int,
        driven: Callable[[str], bool],
        recent: Callable[[str], Iterable[Commit]],
    ) -> None:
        self._driven, self._recent = driven, recent
        self._events = self._watch(history, run, since)

    def _watch(self, history: History, run: str, since: int) -> Iterator[Event | None]:
        """Gives `None` where it is time to sleep."""
        store, seen = history.store, history.trace(history.record(run))
        seen = seen.to(seen[min(since, len(seen) - 1)])
        announced: dict[str, Effect] = {}
        sql = "SELECT head, key, record FROM runs LEFT JOIN intents ON run=runs.id WHERE runs.id=? ORDER BY key"
        while True:
            going, recent = self._driven(run), self._recent(run)
            rows = store.db.query(sql, run)  # One query, so that the head and the intents are of one moment.
            if not rows:
                return
            if rows[0][0] != seen.head.id:
                trace = seen.to(store.commit(rows[0][0]))
                yield from between(seen, trace, announced, recent)
                seen = trace
            open_now = {key: record for _, key, record in rows if key}
            announced = {key: effect for key, effect in announced.items() if key in open_now}
            for key, record in open_now.items():
                if key not in announced:
                    try:
                        announced[key] = _intent(store, record)[1]
                    except Damaged:
                        if key in store.intents(run):
                            raise
                        continue  # It has its commit by now, and `gc` took the record.
                    yield Event("intent", announced[key])
            if not going:
                return
            yield None

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        while (event := next(self._events)) is None:
            time.sleep(_POLL)
        return event

    def __aiter__(self) -> AsyncIterator[Event]:
        return self

    async def __anext__(self) -> Event:
        import asyncio

        for event in self._events:
            if event:
                return event
            await asyncio.sleep(_POLL)
        raise StopAsyncIteration
