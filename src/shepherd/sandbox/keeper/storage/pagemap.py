"""CRIU's pagemap files, each of which gives the addresses of the pages in one file of pages."""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, NamedTuple

PAGE = mmap.PAGESIZE
IN_PARENT, PRESENT = 1, 4
_ID, _ADDRESS, _OLD_COUNT, _FLAGS, _COUNT = 1, 1, 2, 4, 5  # Fields of CRIU's pagemap.proto.
_VARINT = re.compile(rb"[\x80-\xff]*[\0-\x7f]")
_LONGEST = 1 << 30  # Pages in an entry. Older CRIUs count them in an int.


class Pagemap(NamedTuple):
    """The pages are in `pages-NUMBER.img`. Here an address is counted in pages, and a span is a range of them."""

    magic: bytes
    number: int
    spans: list[range]


def open_in(directory: int, name: str, mode: str) -> IO[bytes]:
    return open(name, mode, 1 << 17, opener=partial(os.open, mode=0o600, dir_fd=directory))


def _decode(data: bytes) -> dict[int, int]:
    """A protocol buffer whose fields are all varints."""
    numbers = [
        one[0] if len(one) == 1 else sum((byte & 127) << 7 * n for n, byte in enumerate(one))
        for one in _VARINT.findall(data)
    ]
    if any(key & 7 for key in numbers[::2]):
        raise ValueError("a kind of field that is not known here")
    return {key >> 3: value for key, value in zip(numbers[::2], numbers[1::2], strict=True)}


def _encode(*fields: int) -> bytes:
    """Each field's number is followed by its value."""
    data = bytearray()
    for field, number in zip(fields[::2], fields[1::2], strict=True):
        data.append(field << 3)
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return len(data).to_bytes(4, "little") + data


def read(directory: int, name: str) -> Pagemap:
    """One that CRIU wrote. Raises `ValueError` if its pages are not plainly there, one after another."""
    with open_in(directory, name, "rb") as file:
        magic, messages = file.read(8), []
        while size := file.read(4):
            messages.append(_decode(file.read(int.from_bytes(size, "little"))))
    head, *entries = messages
    if set(head) != {_ID} or any(max(one) > _COUNT or not one.get(_FLAGS, 0) & PRESENT for one in entries):
        raise ValueError("a kind of entry that is not known here")
    spans = [range(start := one[_ADDRESS] // PAGE, start + one.get(_COUNT, one[_OLD_COUNT])) for one in entries]
    return Pagemap(magic, head[_ID], spans)


def write(directory: int, name: str, magic: bytes, number: int, entries: Iterable[tuple[range, int]]) -> None:
    """Each entry is a span and its flags."""
    with open_in(directory, name, "xb") as file:
        file.write(magic + _encode(_ID, number))
        for span, flags in entries:
            for part in split(span, _LONGEST):
                file.write(_encode(_ADDRESS, part.start * PAGE, _OLD_COUNT, len(part), _FLAGS, flags, _COUNT, len(part)))


def split(span: range, pages: int) -> list[range]:
    if len(span) <= pages:
        return [span] if span else []
    return [span[at : at + pages] for at in range(0, len(span), pages)]


def spans(addresses: Iterable[int]) -> Iterator[range]:
    """Rising addresses, with neighbours joined."""
    start = stop = 0
    for address in addresses:
        if address != stop:
            if stop:
                yield range(start, stop)
            start = address
        stop = address + 1
    if stop:
        yield range(start, stop)
