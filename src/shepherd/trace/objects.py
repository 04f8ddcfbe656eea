"""What the trace needs of a store, and the two simplest kinds of object: blobs and records.

An object's id is the SHA-256 of its bytes, in hex. A blob is any bytes. A record is JSON that
lists the objects it refers to, so that a store can be walked without knowing what records mean.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any, Protocol

from shepherd.errors import Damaged


class Source(Protocol):
    def get(self, oid: str) -> bytes: ...

    def stream(self, oid: str) -> Iterator[bytes]: ...

    def has(self, oid: str) -> bool: ...


class Sink(Source, Protocol):
    def put(self, data: bytes) -> str: ...


def object_id(data: bytes) -> str:
    return sha256(data).hexdigest()


def is_id(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{64}", value))


class Scratch:
    """New objects that are only ever in memory, over a source."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._new: dict[str, bytes] = {}

    def put(self, data: bytes) -> str:
        self._new[oid := object_id(data)] = data
        return oid

    def get(self, oid: str) -> bytes:
        return self._new[oid] if oid in self._new else self._source.get(oid)

    def stream(self, oid: str) -> Iterator[bytes]:
        return iter([self._new[oid]]) if oid in self._new else self._source.stream(oid)

    def made(self, ids: Iterable[str]) -> dict[str, bytes]:
        """Those of `ids` that are only here."""
        return {oid: self._new[oid] for oid in ids if oid in self._new}

    def has(self, oid: str) -> bool:
        return oid in self._new or self._source.has(oid)


canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
# Records keep the order of keys: a provider's blocks must go back as they came.
_compact = json.JSONEncoder(separators=(",", ":")).encode


class Links:
    """The objects that a record refers to, by kind."""

    def __init__(self, blobs: Iterable[str] = (), records: Iterable[str] = (), trees: Iterable[str] = ()) -> None:
        self.blobs = list(blobs)
        self.records = list(records)
        self.trees = list(trees)


def encode_record(value: Any, links: Links | None = None) -> bytes:
    record = {"value": value}
    if links:
        record |= {kind: sorted(set(ids)) for kind, ids in vars(links).items() if ids}
    return _compact(record).encode()


def _parse(source: Source, oid: str) -> dict[str, Any]:
    try:
        record = json.loads(source.get(oid))
    except ValueError:
        record = None
    if not isinstance(record, dict) or "value" not in record:
        raise Damaged(f"object {oid} is not a record")
    return record


def load_record(source: Source, oid: str) -> Any:
    return _parse(source, oid)["value"]


def record_links(source: Source, oid: str) -> Links:
    record = _parse(source, oid)
    return Links(record.get("blobs", ()), record.get("records", ()), record.get("trees", ()))


class Blob:
    """Bytes that may be too many to hold: either here, or in a store until they are read."""

    __slots__ = ("_data", "_source", "id", "size")

    def __init__(self, data: bytes | str = b"") -> None:
        self._data = data.encode(errors="surrogateescape") if isinstance(data, str) else data
        self._source: Source | None = None
        self.id: str | None = None
        self.size = len(self._data)

    @classmethod
    def stored(cls, source: Source, oid: str, size: int) -> Blob:
        blob = cls()
        blob._source, blob.id, blob.size = source, oid, size
        return blob

    def stream(self) -> Iterator[bytes]:
        return self._source.stream(self.id) if self._source and self.id else iter([self._data])

    def read(self) -> bytes:
        return b"".join(self.stream())

    def excerpt(self, limit: int) -> str:
        """The text, with its middle cut out and marked if it has more than `limit` bytes."""
        if self.size <= limit:
            return self.read().decode(errors="replace")
        half, head, tail = limit // 2, b"", b""
        for piece in self.stream():
            head += piece[: half - len(head)]
            tail = (tail + piece[-half:])[-half:]
        mark = f"\n[... {self.size - 2 * half:,} bytes left out ...]\n"
        return head.decode(errors="replace") + mark + tail.decode(errors="replace")

    def __reduce__(self) -> tuple[object, ...]:
        return Blob, (self.read(),)
