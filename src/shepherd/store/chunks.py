"""Content-defined chunks, so that a small change to a large file stores little.

A cut falls where eight bytes in a row hash to a fixed pattern. Each byte hashes to two bits through
`bytes.translate`, and `bytes.find` looks for the pattern, so the search runs at the speed of C with
no compiled dependency. Cuts are no part of any id, but they depend on the content alone, in the same way in every
release: a bundle leaves out the chunks that it expects its reader to have.
"""

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256

SMALLEST, LARGEST = 256 << 10, 1 << 20
_WINDOW = 16 << 10
_TAIL_UNITS = 64 << 10, 8 << 10
_TABLE = bytes(sha256(bytes([byte])).digest()[0] & 3 for byte in range(256))
_PATTERN = bytes([0, 1, 3, 2, 2, 0, 3, 1])


def _cut(data: bytes, start: int, clear: int = 0) -> int:
    """Where the chunk ends. Its first `clear` bytes are known not to hold the pattern."""
    end, at = min(start + LARGEST, len(data)), start + max(SMALLEST, clear - len(_PATTERN))
    window = 2 * len(_PATTERN) if clear else _WINDOW
    while at < end:
        found = data[at : min(at + window + len(_PATTERN), end)].translate(_TABLE).find(_PATTERN)
        if found >= 0:
            return at + found
        at, window = at + window, _WINDOW
    return end


def finely(tail: memoryview) -> Iterator[memoryview]:
    """The last chunk of a file in small parts, most of which an append leaves as they are."""
    for unit in _TAIL_UNITS:
        while len(tail) >= unit:
            yield tail[:unit]
            tail = tail[unit:]
    if tail:
        yield tail


def split(read: Callable[[int], bytes], earlier: Sequence[tuple[bytes, int]] = ()) -> Iterator[tuple[bytes, memoryview]]:
    """The chunks of all that `read` gives, each with its hash.

    `earlier` has the hash and size of each chunk of an earlier version. It changes no cut, but spares the search for most.
    """
    places = {digest: number for number, (digest, _) in enumerate(earlier)}
    data, start, expected = b"", 0, 0
    while True:
        while len(data) - start <= LARGEST and (more := read(4 * LARGEST)):
            data, start = data[start:] + more, 0
        if start == len(data):
            return
        view = memoryview(data)
        known, size = earlier[expected] if expected < len(earlier) else (b"", 0)
        digest = sha256(view[start : start + size]).digest() if size >= SMALLEST else None
        end = _cut(data, start, size if digest == known else 0)
        if digest is None or end != start + size:
            digest = sha256(view[start:end]).digest()
        yield digest, view[start:end]
        if digest == known or (digest not in places and end - start == size):
            expected += 1
        else:  # After a change of length, nothing is expected until a chunk is recognised.
            expected = places.get(digest, len(earlier)) + 1
        start = end
