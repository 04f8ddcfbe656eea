"""Pictures, and how JSON data refers to them: `{"$image": ID}`, where ID names the blob of their bytes."""

from __future__ import annotations

import os
import re
import struct
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from shepherd.errors import Invalid
from shepherd.trace.objects import Blob, Sink, Source, is_id, object_id

KEY = "$image"
# The most that every provider takes. In Base64 that is 5 MiB.
MAX_BYTES, MAX_SIDE = 3_932_160, 8000
_BEGINNINGS = {"png": rb"\x89PNG\r\n\x1a\n", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8[79]a", "webp": rb"(?s)RIFF....WEBP"}
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SMALLER = "Scale it down, or save it as a JPEG."
# Pydantic makes and reads plain JSON. The images that it refers to wait here meanwhile.
_at_hand: ContextVar[dict[str, Image] | None] = ContextVar("images", default=None)


class Image:
    """A PNG, JPEG, GIF or WebP picture for a model to see, from its bytes or from a file's path."""

    def __init__(self, source: bytes | str | os.PathLike[str]) -> None:
        if not isinstance(source, bytes | str | os.PathLike):
            raise Invalid(f"{source!r:.60} is not an image.", "Give its bytes, or the path of its file.")
        data = source if isinstance(source, bytes) else _read(source)
        require_small(len(data))
        width, height = _measure(data)
        if max(width, height) > MAX_SIDE:
            raise Invalid(f"The image is {width} by {height} pixels, and a side may have {MAX_SIDE}.", _SMALLER)
        self.id = object_id(data)
        self._place: bytes | Source = data

    @property
    def data(self) -> bytes:
        return self._place if isinstance(self._place, bytes) else self._place.get(self.id)

    @property
    def media_type(self) -> str:
        return f"image/{format_of(self.data)}"

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height, in pixels."""
        return _measure(self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Image {self.id[:8]}>"

    def __reduce__(self) -> tuple[object, ...]:
        return stored, (self.data, self.id)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        from pydantic_core import core_schema

        as_json = core_schema.plain_serializer_function_ser_schema(refer, when_used="json")
        return core_schema.no_info_plain_validator_function(_validate, serialization=as_json)


def stored(place: bytes | Source, oid: str) -> Image:
    """One that was checked earlier. A store is read only when the bytes are wanted."""
    image = object.__new__(Image)
    image.id, image._place = oid, place
    return image


def save(image: Image, sink: Sink) -> str:
    return image.id if sink.has(image.id) else sink.put(image.data)


def to_base64(image: Image) -> tuple[str, str]:
    """Its media type, and its bytes as text."""
    data = image.data
    return f"image/{format_of(data)}", b64encode(data).decode()


def from_base64(text: str) -> Image | None:
    """A picture in someone else's request, whatever its size. It is for their provider to judge."""
    try:
        data = b64decode(text)
    except ValueError:
        return None
    return stored(data, object_id(data)) if format_of(data) else None


# Checking


def format_of(data: bytes) -> str | None:
    """By its first 12 bytes."""
    return next((name for name, pattern in _BEGINNINGS.items() if re.match(pattern, data)), None)


def format_of_blob(blob: Blob) -> str | None:
    return format_of(next(blob.stream(), b""))


def require_small(size: int) -> None:
    if size > MAX_BYTES:
        raise Invalid(f"The image has over {MAX_BYTES:,} bytes, which is the most that a model is sent.", _SMALLER)


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Invalid(
            f"Cannot read the image {os.fspath(path)!r:.100}: {reason}.", "Give a file's path, or bytes."
        ) from None


def _measure(data: bytes) -> tuple[int, int]:
    if not (name := format_of(data)):
        raise Invalid("The image is not a PNG, JPEG, GIF or WebP.", "Convert it to one of those.")
    try:
        width, height = {"png": _png, "jpeg": _jpeg, "gif": _gif, "webp": _webp}[name](data)
    except (struct.error, ValueError):
        width = height = 0
    if not (width and height):
        raise Invalid(f"The {name.upper()} image is damaged or cut short.", "Save it again.")
    return width, height


def _png(data: bytes) -> tuple[int, ...]:
    at, kinds = 8, list[bytes]()
    while kinds[-1:] != [b"IEND"]:
        length, kind = struct.unpack_from(">I4s", data, at)
        is_intact = (zlib.crc32(data[at + 4 : at + 8 + length]),) == struct.unpack_from(">I", data, at + 8 + length)
        if not (is_intact or kind[:1].islower()):  # Decoders pass over a damaged chunk that they can do without.
            raise ValueError
        at += 12 + length
        kinds.append(kind)
    return struct.unpack_from(">II", data, 16) if kinds[0] == b"IHDR" and b"IDAT" in kinds else (0, 0)


def _jpeg(data: bytes) -> tuple[int, ...]:
    at = 2
    while True:
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead == 0xFF and marker in _JPEG_FRAMES:
            data.index(b"\xff\xd9", at)  # Its end.
            return struct.unpack_from(">HH", data, at + 5)[::-1]
        at += 2 + length if lead == 0xFF != marker else 1


def _gif(data: bytes) -> tuple[int, ...]:
    return struct.unpack_from("<HH", data, 6) if b"\0;" in data[13:] else (0, 0)


def _webp(data: bytes) -> tuple[int, ...]:
    if len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise ValueError
    if data[12:16] == b"VP8X":
        return tuple(1 + int.from_bytes(side, "little") for side in struct.unpack_from("3s3s", data, 24))
    if data[12:16] == b"VP8L":
        [bits] = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))


# In JSON data


class _Id(str):
    """An image's id, which holds the image. Data that merely looks like a reference has a plain string."""

    image: Image


def reference(image: Image) -> dict[str, str]:
    oid = _Id(image.id)
    oid.image = image
    return {KEY: oid}


def _mentions(data: Any) -> Iterator[object]:
    """The id in each part of `data` that has the form of a reference, in order."""
    todo = [data]
    while todo:
        part = todo.pop()
        if isinstance(part, dict) and part.keys() == {KEY}:
            yield part[KEY]
        elif isinstance(part, dict | list | tuple):
            todo += reversed(part.values() if isinstance(part, dict) else part)


def replaced(data: Any, images: Mapping[str, Image], by: Callable[[Image], Any] = reference) -> Any:
    """`data` with each mention of one of `images` made anew."""
    if not images:
        return data
    if type(data) is dict:
        if len(data) == 1 and isinstance(oid := data.get(KEY), str) and oid in images:
            return by(images[oid])
        return {key: replaced(part, images, by) for key, part in data.items()}
    return type(data)(replaced(part, images, by) for part in data) if type(data) in (list, tuple) else data


def by_id(data: Any) -> dict[str, Image]:
    """The images that `data` refers to, in order."""
    return {oid.image.id: oid.image for oid in _mentions(data) if isinstance(oid, _Id)}


def resolved(data: Any, by: Callable[[Image], Any] = lambda image: image) -> Any:
    """`data` with each image, or what `by` makes of it, in the place of its reference."""
    return replaced(data, by_id(data), by)


def in_words(data: Any, name: Callable[[Image], str]) -> Any:
    """`data` with a name for each image. A list of only texts and images, as an MCP tool gives, becomes one text."""
    named = resolved(data, name)
    is_prose = by_id(data) and isinstance(named, list) and all(isinstance(part, str) for part in named)
    return "\n".join(named) if is_prose else named


def attached(data: Any, source: Source) -> Any:
    """A copy of a step's value that has been through plain JSON, with its references made anew."""
    ids = (oid for oid in _mentions(data) if isinstance(oid, str) and is_id(oid) and source.has(oid))
    return replaced(data, {oid: stored(source, oid) for oid in ids})


@contextmanager
def at_hand(images: dict[str, Image]) -> Iterator[dict[str, Image]]:
    """In the block, Pydantic finds images in `images`, and adds to it those that it dumps."""
    token = _at_hand.set(images)
    try:
        yield images
    finally:
        _at_hand.reset(token)


def refer(value: Any) -> dict[str, str]:
    if not isinstance(value, Image):
        raise ValueError(f"Unable to serialize unknown type: {type(value)}")
    if (images := _at_hand.get()) is not None:
        images[value.id] = value
    return {KEY: value.id}


def _validate(value: Any) -> Image:
    found = (_at_hand.get() or {}).get(str(value.get(KEY))) if isinstance(value, dict) else value
    if not isinstance(found, Image):
        raise ValueError("it is not an sp.Image")
    return found
