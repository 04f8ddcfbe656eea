"""Content-defined chunks, so that a small change to a large file stores little.

A cut falls where eight bytes in a row hash to a fixed pattern. Each byte hashes to two bits through
`bytes.translate`, and `bytes.find` looks for the pattern, so the search runs at the speed of C with
no compiled dependency. Cuts are no part of any id: the rule may change without a migration.
"""

from collections.abc import Callable, Iterator
from hashlib import sha256

SMALLEST, LARGEST = 256 << 10, 1 << 20
_WINDOW = 64 << 10
_TABLE = bytes(sha256(bytes([byte])).digest()[0] & 3 for byte in range(256))
_PATTERN = bytes([0, 1, 3, 2, 2, 0, 3, 1])


def _cut(data: bytes, start: int) -> int:
    end = min(start + LARGEST, len(data))
    for at in range(start + SMALLEST, end, _WINDOW):
        found = data[at : min(at + _WINDOW + len(_PATTERN), end)].translate(_TABLE).find(_PATTERN)
        if found >= 0:
            return at + found
    return end


def split(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """The chunks of all that `read` gives."""
    data, start = b"", 0
    while True:
        while len(data) - start < LARGEST and (more := read(4 * LARGEST)):
            data, start = data[start:] + more, 0
        if start == len(data):
            return
        end = _cut(data, start)
        yield data[start:end]
        start = end
