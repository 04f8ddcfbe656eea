"""Bundles: runs in one file, on their way to another store.

A bundle is a gzip stream. It holds the line `shepherd bundle N`, with the store's format, and then frames:
a kind (1 byte), an id (32), a length (4, big-endian) and that many bytes.

    M   first: the manifest, as JSON. `runs` has their rows, and `needs` the commits that the reader must have.
    O   an object, whole.
    C   a large object, as the ids of its chunks, which came earlier or are in the reader's store.
    E   last, and empty.

Each id is the SHA-256 of its frame's bytes, or for `C` of the chunks joined.
"""

import gzip
import json
import os
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import IO, Any, NamedTuple

from shepherd.errors import Damaged, ShepherdError
from shepherd.store.bundles.missing import missing
from shepherd.store.bundles.vetting import Vetting
from shepherd.store.database import FORMAT, sync
from shepherd.store.objects import Batch
from shepherd.store.runs import Import, RunInfo, RunRecord, new_run_id
from shepherd.store.store import Store
from shepherd.trace.commit import Commit, data

MAX_SIZE = 16 << 30  # Unpacked.
_MAGIC = b"shepherd bundle "
_FIRST_LINES = [b"%s%d\n" % (_MAGIC, number) for number in range(1, FORMAT + 1)]
_FRAME = struct.Struct(">c32sI")
_MAX_FRAME = 16 << 20
_PIECE = 1 << 20
_OVERHEAD = 256  # What an object costs the store besides its bytes.


class Sent(NamedTuple):
    objects: int
    size: int


def export(store: Store, rows: Sequence[RunRecord], path: Path, have: Sequence[str] = ()) -> Sent:
    """Write runs to a file, less all that the commits in `have` reach. The file appears whole or not at all."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(temporary, "xb") as file:
            count = write(store, rows, file, have)
        sync(temporary)
        os.replace(temporary, path)
    except OSError as error:
        raise ShepherdError(f"Cannot write {path}: {error.strerror}.", "Choose another place for the bundle.") from None
    finally:
        if temporary.exists():
            temporary.unlink()
    return Sent(count, path.stat().st_size)


def write(
    store: Store, rows: Sequence[RunRecord], file: IO[bytes], have: Sequence[str] = (), more: Sequence[str] = ()
) -> int:
    """Gives the number of objects written. `more` are commits to send besides the runs' own."""
    with store.batch() as guard, gzip.GzipFile("", "wb", 1, file, mtime=0) as out:
        guard.hold_gc()

        def frame(kind: bytes, body: bytes, oid: str | None = None) -> None:
            out.write(_FRAME.pack(kind, bytes.fromhex(oid) if oid else sha256(body).digest(), len(body)) + body)

        wanted, there = missing(store, [*(row.head for row in rows), *more], have)
        out.write(_FIRST_LINES[-1])
        runs = [row._asdict() | {"info": row.info.to_json()} for row in rows]
        frame(b"M", json.dumps({"runs": runs, "needs": list(have)}).encode())
        for oid in wanted:
            parts = []
            for piece in _pieces(store, oid):
                parts.append(part := sha256(piece).hexdigest())
                if part not in there:
                    frame(b"O", piece, part)
                    there.add(part)
            if parts != [oid]:
                frame(b"C", bytes.fromhex("".join(parts)), oid)
        frame(b"E", b"")
    return len(wanted)


def _pieces(store: Store, oid: str) -> Iterator[bytes]:
    for piece in store.objects.stream(oid):
        yield from (piece[at : at + _PIECE] for at in range(0, len(piece) or 1, _PIECE))


def load(
    store: Store, path: Path, *, name: str | None = None, trust: bool = False, limit: int = MAX_SIZE
) -> list[RunRecord]:
    """Add a stranger's runs to a store: all of them, checked, or none. No run that is there already moves."""
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise ShepherdError(f"Cannot read {path}: {error.strerror}.", "Give a file from `export --bundle`.") from None
    with file, store.batch() as batch:
        try:
            manifest = read(store, batch, file, limit)
            vetting = Vetting(store, batch, limit)
            runs = [vetting.run(row) for row in manifest["runs"]]
            if not runs:
                raise ValueError("it holds no run")
        except (Damaged, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            why = error.cause.partition(": ")[2].rstrip(".") if isinstance(error, Damaged) else str(error)
            why = why if isinstance(error, Damaged) or type(error) is ValueError else f"a part is malformed: {error!r}"
            cause = f"{path} is not a sound bundle: {ascii(why)[1:-1]:.200}."
            raise ShepherdError(cause, "Nothing was imported. Export it again, and copy it in binary mode.") from error
        if name is not None and len(runs) > 1:
            raise ShepherdError(f"{path} holds {len(runs)} runs.", "Import it without a name.")
        with batch.publish():
            return [_register(store, batch, row, [] if trust else asks, name) for row, asks in runs]


def read(store: Store, batch: Batch, file: IO[bytes], limit: int | None = None) -> dict[str, Any]:
    """Put a bundle's objects in `batch`, each checked against its id, and give its manifest."""
    batch.hold_gc()
    spent = 0

    def spend(size: int) -> None:
        nonlocal spent
        if limit is not None and (spent := spent + size + _OVERHEAD) > limit:
            raise ShepherdError(f"The bundle unpacks to over {limit:,} bytes.", "If you expect that, raise --max-size.")

    frames = _frames(file)
    kind, oid, body = next(frames)
    if kind != b"M" or sha256(body).hexdigest() != oid:
        raise ValueError("its manifest is damaged")
    manifest: dict[str, Any] = json.loads(body)
    for needed in manifest["needs"]:
        if len(bytes.fromhex(needed)) != 32 or not store.commits_like(needed):
            cause = f"The bundle builds on commit {needed[:8]}, which this store lacks."
            raise ShepherdError(cause, "Import the earlier bundle first, or export again without --since.")
    for kind, oid, body in frames:
        spend(len(body))
        if kind == b"O":
            made = batch.put(body)
        elif kind == b"C":
            pieces = (piece for at in range(0, len(body), 32) for piece in batch.stream(body[at : at + 32].hex()))

            def more(_: int, pieces: Iterator[bytes] = pieces) -> bytes:
                # Chunks that repeat take little room, but they take time.
                spend(len(piece := next(pieces, b"")) // 16)
                return piece

            made = batch.put_stream(more)[0]
        else:
            raise ValueError("it holds a frame of no known kind")
        if made != oid:
            raise ValueError(f"object {oid} does not match its hash")
    return manifest


def _frames(file: IO[bytes]) -> Iterator[tuple[bytes, str, bytes]]:
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as stream:
            if (line := stream.readline(32)) not in _FIRST_LINES:
                if line.startswith(_MAGIC):
                    raise ShepherdError("The bundle is in a newer format than this Shepherd reads.", "Upgrade Shepherd.")
                raise gzip.BadGzipFile
            first = True
            while True:
                kind, digest, length = _FRAME.unpack(stream.read(_FRAME.size))
                if length > _MAX_FRAME:
                    raise ValueError("a frame is too long")
                body = stream.read(length)
                if kind == b"E" and not first:
                    if body or digest != sha256().digest() or stream.read(1):
                        raise ValueError("something follows its end")
                    return
                first = False
                yield kind, digest.hex(), body
    except (EOFError, struct.error):
        raise ValueError("it is cut short") from None
    except (gzip.BadGzipFile, zlib.error):
        raise ValueError("it is damaged, or another kind of file") from None


def index(store: Store, batch: Batch, head: str, run: str | None) -> None:
    """Enter the commits up to `head` that the index lacks. Call it while the batch is published."""
    commit: Commit | None = Commit(batch, head)
    while commit and not store.commits_like(commit.id):
        store.index_commit(commit.id, data(commit)["parent"], commit.step, run, None)
        commit = commit.parent


def _register(store: Store, batch: Batch, row: RunRecord, asks: list[str], name: str | None) -> RunRecord:
    """`asks` is what continuing from the run would take that the user has not yet agreed to."""
    family = [other for other in store.runs() if other.info.start == row.info.start]
    same = [one for one in family if one.head == row.head and row.id in (one.id, one.info.imported and one.info.imported.id)]
    if same and name in (None, same[0].name):
        for other in family:
            if not asks and other.info.imported and other.info.imported.head == row.head:
                store.update_info(other.id, _trusted)
        return store.run(same[0].id) or same[0]
    # A new id, so that a bundle cannot pose as a run of the user's, or shadow the name of one.
    index(store, batch, row.head, rid := new_run_id())
    info = row.info._replace(imported=Import(row.id, row.head, time.time(), asks))
    return store.add_run(rid, name, row.name, row.head, row.status, info)


def _trusted(info: RunInfo) -> RunInfo:
    return info._replace(imported=info.imported and info.imported._replace(asks=[]))
