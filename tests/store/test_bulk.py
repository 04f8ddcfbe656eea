"""Many small files go through C and threads, and must give what one file at a time gives."""

import errno
import os
import random
import stat
import time

import pytest
from support import need

from shepherd.admin import doctor
from shepherd.errors import ShepherdError
from shepherd.sandbox.cache import integrity
from shepherd.store import objects
from shepherd.store.files import checkout, native
from shepherd.store.files.scan import Scanner
from shepherd.store.store import Store
from shepherd.trace import tree

SIZES = [0, 1, 100, 4096, objects.INLINE, objects.INLINE + 1]
TIMES = [0, -1_500_000_001, 1_700_000_000_123_456_789, 10_000_000_000 * 10**9]


@pytest.fixture
def store(tmp_path):
    need(native.library(), "bulk.so")
    store = Store(tmp_path / "store")
    yield store
    store.db.close()


def without_c(patch):
    patch.setattr(native, "library", lambda: None)


def stored(store, scanner):
    with store.batch() as batch:
        entry = scanner.scan(batch)
        with batch.publish():
            return entry.id


def disturb(rng, top, count):
    for _ in range(count):
        folder = top / rng.choice(["", "a", "a/b", "c d"])
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / (rng.choice(["f", "é", "\udcff", "\n"]) + str(rng.randrange(60)))
        kind = rng.choices(["file", "same size", "mode", "link", "fifo", "folder", "gone"], [12, 3, 2, 1, 1, 1, 2])[0]
        is_file = path.is_file() and not path.is_symlink()
        if kind == "mode" and is_file:
            path.chmod(rng.choice([0o600, 0o4755, 0o444, 0]))
        elif kind == "same size" and is_file:
            before = path.stat()
            path.chmod(0o600)
            path.write_bytes(rng.randbytes(before.st_size))
            path.chmod(stat.S_IMODE(before.st_mode))
            os.utime(path, ns=(0, before.st_mtime_ns))
        else:
            checkout.remove(path)
            if kind == "file":
                path.write_bytes(rng.randbytes(rng.choice(SIZES)))
                os.utime(path, ns=(0, rng.choice(TIMES)))
                if os.geteuid() == 0:
                    os.chown(path, rng.choice([0, 7]), rng.choice([0, 9]))
            elif make := {"link": lambda at: at.symlink_to("a"), "fifo": os.mkfifo, "folder": os.mkdir}.get(kind):
                make(path)


@pytest.mark.parametrize("seed", range(2))
def test_scans_and_layers_equal_those_made_without_c(store, tmp_path, monkeypatch, seed):
    rng, top = random.Random(seed), tmp_path / "top"
    monkeypatch.setattr(objects, "_EARLY_BYTES", 100_000)
    monkeypatch.setattr(checkout, "_AT_ONCE", 20)
    monkeypatch.setattr(native, "_A_THREAD", 1)
    scanner = Scanner(str(top))
    for number, count in enumerate([400, 100, 5, 100]):
        disturb(rng, top, count)
        time.sleep(0.015 * (number % 2))  # Files that have settled are known by their signatures alone.
        found = stored(store, scanner)
        (layer := tmp_path / f"layer{number}").mkdir()
        checkout.write_layer(store.objects, bytes(layer), tree.EMPTY, found)
        with monkeypatch.context() as patch:
            without_c(patch)
            assert stored(store, Scanner(str(top))) == found
            assert stored(store, Scanner(str(layer))) == found


def test_c_and_python_give_a_file_the_same_signature(store, tmp_path):
    (tmp_path / "file").write_text("x")
    os.utime(tmp_path / "file", ns=(0, -5))
    signatures = native.survey(bytes(tmp_path)).signatures()
    assert signatures[b"file"] == native.signature((tmp_path / "file").lstat())
    assert signatures[b"store"] == native.UNKNOWN


@pytest.mark.parametrize("with_c", [True, False])
def test_changes_to_a_cache_are_found(store, tmp_path, monkeypatch, with_c):
    if not with_c:
        without_c(monkeypatch)
    (deep := tmp_path / "top/a/b").mkdir(parents=True)
    for name in ("old", "\udcff"):
        (deep / name).write_text("x")
    since = max(path.stat().st_ctime_ns for path in (deep, *deep.iterdir()))
    time.sleep(0.015)
    (deep / "\udcff").chmod(0o600)
    (deep.parent / "link").symlink_to("b")
    assert sorted(integrity.newer(str(tmp_path / "top"), since)) == ["a", "a/b/\udcff", "a/link"]
    assert list(integrity.newer(str(tmp_path / "gone"), since)) == ["."]


def test_a_file_that_grows_after_the_listing_is_read_whole(store, tmp_path, monkeypatch):
    (top := tmp_path / "top").mkdir()
    for name in "abc":
        (top / name).write_text(name)
    survey = native.survey

    def and_then_grow(path):
        listing = survey(path)
        (top / "b").write_text("longer")
        return listing

    monkeypatch.setattr(native, "survey", and_then_grow)
    found = tree.entries(store.objects, stored(store, Scanner(str(top))))
    assert {name: store.objects.get(entry.id) for name, entry in found.items()} == {b"a": b"a", b"b": b"longer", b"c": b"c"}


def test_a_failed_thread_publishes_nothing(store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with store.batch() as batch:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            oid = batch.put(os.urandom(100_000))
            with pytest.raises(ShepherdError, match="is full"), batch.publish():
                pass
        with pytest.raises(ShepherdError), batch.publish():  # Nor does a second try, with the file gone.
            pass
    assert not store.objects.has(oid)
    assert not [path for path in (store.directory / "objects").rglob("*") if path.is_file()]


def test_small_files_whose_early_insert_failed_are_not_lost(store, monkeypatch):
    def locked(*_):
        raise ShepherdError("Locked.", "Wait.")

    monkeypatch.setattr(objects, "_EARLY_BYTES", 0)
    with store.batch() as batch:
        with monkeypatch.context() as patch:
            patch.setattr(objects, "_insert", locked)
            ids = batch.put_many([b"one", b"two"])
            with pytest.raises(ShepherdError, match="Locked"), batch.publish():
                pass
        with batch.publish():
            pass
    assert store.objects.get_many(ids) == [b"one", b"two"]


def test_runs_work_without_c_and_doctor_says_so(ws, monkeypatch):
    without_c(monkeypatch)
    run = ws.open()
    run.sh("echo 2 >>src/app.py")
    assert run.fork().sh("cat README src/app.py").stdout == "hello\nx = 1\n2\n"
    finding = doctor.large_trees()
    assert not finding.works
    assert "C compiler" in finding.remedy
