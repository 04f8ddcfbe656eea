"""A large file that changes a little costs little, in the store and in its caches."""

import io
import random
from hashlib import sha256
from pathlib import Path

import pytest
from disk import cache_of, ok

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.store import check, chunks
from shepherd.store.objects import split_ids
from shepherd.store.store import Store
from shepherd.store.sweep import sweep


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "store")
    yield store
    store.db.close()


def cuts(data, earlier=()):
    pieces = list(chunks.split(chunks.buffered(io.BytesIO(data).read), earlier))
    assert b"".join(piece for _, piece in pieces) == data
    assert all(sha256(piece).digest() == digest for digest, piece in pieces)
    return [(digest, len(piece)) for digest, piece in pieces]


def test_cuts_are_those_of_the_first_release():
    """A bundle made with --since relies on that."""
    found = cuts(random.Random(0).randbytes(2_000_000) + bytes(1_500_000))
    assert [size for _, size in found] == [290384, 404900, 349694, 335054, 269783, 1048576, 801609]


def test_an_earlier_version_changes_no_cut():
    rng = random.Random(1)
    data = rng.randbytes(2_000_000) + bytes(1_200_000) + rng.randbytes(1_000_000)
    earlier = cuts(data)
    for _ in range(25):
        edge = sum(size for _, size in earlier[: rng.randrange(len(earlier) + 1)])
        at = max(0, rng.choice([edge + rng.randint(-9, 9), rng.randrange(len(data)), len(data)]))
        removed, added = rng.choice([(1, 1), (0, 5), (5, 0), (300_000, 300_000), (0, 300_000)])
        data = data[:at] + rng.randbytes(added) + data[at + removed :]
        hinted, earlier = cuts(data, earlier), cuts(data)
        assert hinted == earlier


def put(store, path, like=None):
    with store.batch() as batch, open(path, "rb") as file:
        oid, _ = batch.put_fd(file.fileno(), path.stat().st_size, like)
        with batch.publish():
            store.set_root("file", "blobs", oid)
    return oid


def test_a_new_version_is_right_whatever_became_of_the_last_ones_chunks(store, tmp_path):
    data = bytearray(random.Random(3).randbytes(3_000_000))
    (file := tmp_path / "file").write_bytes(data)
    first = put(store, file)
    lost, garbled = (Path(store.objects.file(oid)) for oid in split_ids(store.objects.row(first)[2])[1:3])
    lost.unlink()
    garbled.write_bytes(bytes(len(whole := garbled.read_bytes())))
    for at in (0, 2_000_000, len(data) - 1):
        data[at] ^= 1
    file.write_bytes(data)
    second = put(store, file, first)
    assert second == sha256(data).hexdigest()
    assert split_ids(store.objects.row(second)[2]) == [digest.hex() for digest, _ in cuts(bytes(data))]
    garbled.write_bytes(whole)
    assert store.objects.get(second) == data


def test_appends_store_little_and_can_be_repaired(store, tmp_path):
    def size():
        return store.db.query("SELECT sum(size) FROM objects WHERE chunks IS NULL")[0][0]

    (log := tmp_path / "log").write_bytes(data := bytes(chunks.LARGEST) + bytes(range(250)) * 3000)
    oid, sizes = put(store, log), []
    for _ in range(11):
        log.write_bytes(data := data + b"one more line\n")
        oid = put(store, log, oid)
        sizes.append(size())
    assert sizes[-1] - sizes[0] < 10 * 8192
    sweep(store)
    assert store.objects.get(oid) == data
    tail = split_ids(store.objects.row(oid)[2])[-1]
    part = bytes.fromhex(split_ids(store.objects.row(tail)[2])[0])
    store.db.query("UPDATE objects SET data=zeroblob(size) WHERE id=?", part)
    check.repair(store, check.check(store, full=True).damage, lambda _: [])
    assert put(store, log) == oid
    assert store.objects.get(oid) == data
    assert not check.check(store, full=True).damage


def copies(root):
    """Of large files in the caches."""
    files = [path.stat() for path in cache_of(root).rglob("log")]
    return len({found.st_ino for found in files})


@pytest.mark.namespaces
@pytest.mark.parametrize("others", [0, 300])
def test_the_caches_keep_few_versions_and_every_step_can_be_forked(root, others):
    """Where the tree has many other files, its first layer is not worth making again."""
    (root / "log").write_bytes(random.Random(2).randbytes(2_500_000) + b"\nstart\n")
    for number in range(others):
        (root / f"src/{number}").write_text("x")
    with sp.workspace(root, backend="overlay") as ws:
        ws.open(name="run")
    for number in range(1, 6):
        with sp.workspace(root, backend="overlay") as ws:
            ok(ws.get("run"), f"echo {number} >>log; mkdir -p /tmp/steps; touch /tmp/steps/{number}")
        assert copies(root) == (2 if others else 1)
    with sp.workspace(root, backend="overlay") as ws:
        for step in (3, 0, 5, 1):
            wanted = [str(step or "start"), *map(str, range(1, step + 1)), "hello"]
            assert ok(ws.get("run").fork(at=step), "tail -1 log; ls /tmp/steps; cat README").split() == wanted
        assert ok(ws.open(), "tail -1 log; ls /tmp/steps || true") == "start\n"
        assert not maintenance.check(ws._history.store, full=True).damage


@pytest.mark.namespaces
def test_a_live_run_keeps_the_version_that_it_stands_on(root):
    (root / "log").write_bytes(random.Random(2).randbytes(2_500_000) + b"\nstart\n")
    with sp.workspace(root, backend="overlay") as ws:
        ok(live := ws.open(), "true")
        with sp.workspace(root, backend="overlay") as other:
            ok(other.open(), "echo more >>log")
        assert copies(root) == 2
        assert ok(live, "echo mine >>log; tail -2 log") == "start\nmine\n"


def test_appended_files_travel_in_bundles(root, tmp_path):
    """The last chunk is in parts in one store, and whole in the other."""
    (root / "log").write_bytes(bytes(chunks.LARGEST) + bytes(range(250)) * 3000 + b"\n")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with sp.workspace(root) as ws, sp.workspace(elsewhere) as other:
        ok(run := ws.open(), "echo 1 >>log")
        run.export(tmp_path / "first")
        since = run.head
        ok(run, "echo 2 >>log; printf x | dd of=log conv=notrunc")
        ok(run, "sed -i '$d' log")
        run.export(tmp_path / "second", since=since)
        other.load(tmp_path / "first")
        loaded = other.load(tmp_path / "second", name="second")
        assert ok(loaded.fork(), "sha256sum log") == ok(run, "sha256sum log")
        assert not maintenance.check(other._history.store, full=True).damage
