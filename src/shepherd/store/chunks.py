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


ReadAt = Callable[[int, int], bytes | memoryview]  # From a count and an offset, like `os.pread`.
Equals = Callable[[bytes, memoryview], bool]  # Whether bytes are known, without hashing them, to be a chunk's.


def _cut(data: memoryview, clear: int = 0) -> int:
    """Where the first chunk ends. Its first `clear` bytes are known not to hold the pattern."""
    end = min(LARGEST, len(data))
    for at in range(max(SMALLEST, clear - len(_PATTERN)), end, _WINDOW):
        found = bytes(data[at : min(at + _WINDOW + len(_PATTERN), end)]).translate(_TABLE).find(_PATTERN)
        if found >= 0:
            return at + found
    return end


def finely(tail: memoryview) -> Iterator[memoryview]:
    """The last chunk of a file in small parts, most of which an append leaves as they are."""
    for unit in _TAIL_UNITS:
        while len(tail) >= unit:
            yield tail[:unit]
            tail = tail[unit:]
    if tail:
        yield tail


def buffered(read: Callable[[int], bytes]) -> ReadAt:
    """Read a stream by offsets, which must not go back."""
    data, base = b"", 0

    def read_at(count: int, offset: int) -> memoryview:
        nonlocal data, base
        while base + len(data) < offset + count and (more := read(4 * LARGEST)):
            data, base = data[offset - base :] + more, offset
        return memoryview(data)[offset - base :][:count]

    return read_at


def _unchanged(read_at: ReadAt, offset: int, digest: bytes, size: int, equals: Equals | None) -> memoryview | None:
    """The chunk at `offset`, if it is the one with that hash and size."""
    if size >= SMALLEST:
        data = memoryview(read_at(size + len(_PATTERN), offset))
        piece = data[:size]
        if _cut(data, size) == size and ((equals and equals(digest, piece)) or sha256(piece).digest() == digest):
            return piece
    return None


def split(
    read_at: ReadAt, earlier: Sequence[tuple[bytes, int]] = (), equals: Equals | None = None
) -> Iterator[tuple[bytes, memoryview]]:
    """The chunks of a file, each with its hash.

    `earlier` has the hash and size of each chunk of an earlier version. It changes no cut, but spares the search for most.
    """
    places = {digest: number for number, (digest, _) in enumerate(earlier)}
    offset = expected = 0
    while True:
        digest, size = earlier[expected] if expected < len(earlier) else (b"", 0)
        expected += 1
        piece = _unchanged(read_at, offset, digest, size, equals)
        if piece is None:
            data = memoryview(read_at(LARGEST, offset))
            if not data:
                return
            piece = data[: _cut(data)]
            digest = sha256(piece).digest()
            if digest in places or len(piece) != size:
                # After a change of length, nothing is expected until a chunk is recognised.
                expected = places.get(digest, len(earlier)) + 1
        yield digest, piece
        offset += len(piece)
