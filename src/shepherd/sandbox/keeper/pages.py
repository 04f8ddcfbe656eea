"""Inside a keeper: keep of an image's memory only the pages that differ from an earlier image's.

CRIU does this itself only where the kernel tracks written pages, which many do not. So pages are compared
here, and written in CRIU's own incremental form, which it restores from with no copy. An image's `parent`
holds hard links to the whole files that it draws on: any image can be deleted without harm to another.
"""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import IO, NamedTuple

_PAGE = mmap.PAGESIZE
_ID, _ADDRESS, _OLD_COUNT, _FLAGS, _COUNT = 1, 1, 2, 4, 5  # Fields of CRIU's pagemap.proto.
_IN_PARENT, _PRESENT = 1, 4
_Message = dict[int, int]


class _Map(NamedTuple):
    """A pagemap file: it gives the address of each page in the file `pages-NUMBER.img`."""

    magic: bytes
    number: int
    entries: list[_Message]

    def pages(self) -> Iterator[tuple[int, int, int]]:
        """The entry, the address and the place in the file of each page."""
        at = 0
        for index, entry in enumerate(self.entries):
            if not entry.get(_FLAGS, 0) & _PRESENT:
                raise ValueError("a kind of entry that is not known here")
            for page in range(entry.get(_COUNT, entry[_OLD_COUNT])):
                yield index, entry[_ADDRESS] + page * _PAGE, at
                at += _PAGE


def _open(directory: int, name: str, mode: str) -> IO[bytes]:
    return open(name, mode, opener=partial(os.open, mode=0o600, dir_fd=directory))


def _decode(data: bytes) -> _Message:
    """A protocol buffer whose fields are all varints."""
    numbers = [
        sum((byte & 127) << 7 * n for n, byte in enumerate(one)) for one in re.findall(rb"[\x80-\xff]*[\0-\x7f]", data)
    ]
    if any(key & 7 for key in numbers[::2]):
        raise ValueError("a kind of field that is not known here")
    return {key >> 3: value for key, value in zip(numbers[::2], numbers[1::2], strict=True)}


def _encode(message: _Message) -> bytes:
    data = bytearray()
    for number in (number for field, value in message.items() for number in (field << 3, value)):
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return len(data).to_bytes(4, "little") + data


def _read(directory: int, name: str) -> _Map:
    with _open(directory, name, "rb") as file:
        magic, messages = file.read(8), []
        while size := file.read(4):
            messages.append(_decode(file.read(int.from_bytes(size, "little"))))
    return _Map(magic, messages[0][_ID], messages[1:])


def _write(directory: int, name: str, pagemap: _Map) -> None:
    with _open(directory, "new", "wb") as file:
        file.writelines([pagemap.magic, *map(_encode, [{_ID: pagemap.number}, *pagemap.entries])])
    os.rename("new", name, src_dir_fd=directory, dst_dir_fd=directory)


def _mapped(directory: int, name: str) -> mmap.mmap:
    with _open(directory, name, "rb") as file:
        return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)


def pack(image: int, earlier: int) -> None:
    """Both are directories. A process's memory that is mostly new stays whole, and is the base of later images."""
    for name in os.listdir(image):
        if found := re.fullmatch(r"pagemap-(\d+)\.img", name):
            with suppress(OSError, ValueError, LookupError):
                _pack(image, earlier, name, int(found[1]))


def _pack(image: int, earlier: int, name: str, pid: int) -> None:
    folder = "parent/" if os.access(f"parent/{name}", os.F_OK, dir_fd=earlier) else ""
    new, base = _read(image, name), _read(earlier, folder + name)
    whole, source = f"pages-{new.number}.img", f"{folder}pages-{base.number}.img"
    places = {address: at for _, address, at in base.pages()}
    with _mapped(image, whole) as ours, _mapped(earlier, source) as theirs:
        compared = [
            (
                index,
                address in places and ours[at : at + _PAGE] == theirs[(old := places[address]) : old + _PAGE],
                address,
                at,
            )
            for index, address, at in new.pages()
        ]
        changed = [at for _, same, _, at in compared if not same]
        if 2 * len(changed) > len(compared):
            return
        number = pid + (1 << 24)  # Above any that CRIU gives, and so free in both directories.
        with _open(image, f"pages-{number}.img", "wb") as file:
            file.writelines(ours[at : at + _PAGE] for at in changed)
    entries = []
    for (index, same), group in groupby(compared, key=lambda page: page[:2]):
        count, flags = len(run := list(group)), _IN_PARENT if same else new.entries[index][_FLAGS]
        entries.append({_ADDRESS: run[0][2], _OLD_COUNT: count, _FLAGS: flags, _COUNT: count})
    with suppress(FileExistsError):
        os.mkdir("parent", 0o700, dir_fd=image)
    os.link(source, f"parent/pages-{number}.img", src_dir_fd=earlier, dst_dir_fd=image)
    _write(image, f"parent/{name}", base._replace(number=number))
    _write(image, name, _Map(new.magic, number, entries))  # Until this rename, the image is as CRIU left it.
    os.unlink(whole, dir_fd=image)
