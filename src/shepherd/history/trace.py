"""A run's steps as a sequence, read from the store only as far as they are wanted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol, overload

from shepherd.errors import NoSuchStep
from shepherd.trace.commit import Commit

_NEAR = 64  # A trace that has grown by more steps is read only when its ids are wanted.


class Commits(Protocol):
    """As much of a store as a trace needs."""

    def commit(self, oid: str) -> Commit: ...

    def ancestry(self, head: str, since: int = 0) -> list[str]: ...


class Trace(Sequence[Commit]):
    """The commits from step 0 to `head`. It never changes: `plus` and `to` give new traces."""

    def __init__(self, store: Commits, head: Commit, ids: list[str] | None = None) -> None:
        self.head = head
        self._store = store
        # Shared with the trace that this one came from, and so perhaps longer than this one.
        self._ids = ids

    @property
    def ids(self) -> list[str]:
        if self._ids is None:
            self._ids = self._store.ancestry(self.head.id)
        return self._ids

    def plus(self, commit: Commit) -> Trace:
        ids, step = self._ids, commit.step
        if ids is not None:
            if len(ids) == step:
                ids.append(commit.id)
            if ids[step] != commit.id:
                ids = [*ids[:step], commit.id]
        return Trace(self._store, commit, ids)

    def to(self, head: Commit) -> Trace:
        """The trace of any other commit, sharing what is known of this one."""
        ids, step = self._ids, head.step
        if ids is not None and 0 <= step - len(ids) < _NEAR:
            more = self._store.ancestry(head.id, len(ids) - 1)
            ids = ids + more[1:] if more[0] == ids[-1] else None
        return Trace(self._store, head, ids if ids and ids[step : step + 1] == [head.id] else None)

    def __len__(self) -> int:
        return self.head.step + 1

    @overload
    def __getitem__(self, index: int) -> Commit: ...
    @overload
    def __getitem__(self, index: slice) -> list[Commit]: ...
    def __getitem__(self, index: int | slice) -> Commit | list[Commit]:
        if isinstance(index, slice):
            return [self[step] for step in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise NoSuchStep(f"There is no step {index}.", f"The run has steps 0 to {self.head.step}.")
        step = index % len(self)
        return self.head if step == self.head.step else self._store.commit(self.ids[step])

    def __reversed__(self) -> Iterator[Commit]:
        commit: Commit | None = self.head
        while commit:
            yield commit
            commit = commit.parent

    def __eq__(self, other: object) -> bool:
        return self.head == other.head if isinstance(other, Trace) else isinstance(other, list) and list(self) == other

    def __hash__(self) -> int:
        return hash(self.head)

    def __repr__(self) -> str:
        return f"<Trace of steps 0 to {self.head.step}>"
