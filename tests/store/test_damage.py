"""A damaged store, a newer one, a full disk and nonsense for a ref: each gets a clear message, and loses nothing."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
import support
from disk import cache_of, listing, ok, seen

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.cli.main import main
from shepherd.store.store import Store
from shepherd.testing import Scripted, call
from shepherd.trace.objects import object_id


@pytest.fixture
def run(ws, root):
    """A run with every kind of object: rows, files and pieces; blobs, trees and records."""

    @sp.task(model=Scripted([call("bash", command="echo 1 >a; seq 20000"), call("bash", command="echo 2 >a"), "done"]))
    def work(repo: sp.GitRepo) -> str:
        """Work."""

    (root / "large").write_bytes(random.Random(0).randbytes(1_100_000))
    run = ws.run(work, ws.repo())
    ws.close()
    return run


def flipped(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def remove(ws, content):
    ws._history.store.db.query("DELETE FROM objects WHERE id=?", bytes.fromhex(oid := object_id(content)))
    return oid


def test_a_flipped_bit_in_any_object_is_named(ws, run):
    store, rng, kinds = ws._history.store, random.Random(1), set()
    for key, data, chunks in store.db.query("SELECT id, data, chunks FROM objects WHERE size"):
        kinds.add(column := "data" if data else "chunks" if chunks else None)

        def put(content, key=key, column=column):
            if column:
                store.db.query(f"UPDATE objects SET {column}=? WHERE id=?", content, key)
            else:
                with open(store.objects.file(key.hex()), "wb") as file:
                    file.write(content)

        put(flipped(good := data or chunks or store.objects.get(key.hex()), rng))
        assert key.hex() in [damage.object for damage in maintenance.check(store, full=True).damage]
        with pytest.raises(sp.ShepherdError, match="damaged"):
            store.objects.get(key.hex())
        put(good)
    assert len(kinds) == 3 and maintenance.check(store, full=True).damage == []


def test_a_flipped_bit_anywhere_in_the_index_gives_no_traceback(ws, run, root, tmp_path):
    rng, good, codes = random.Random(2), (root / ".shepherd/index.db").read_bytes(), set()
    shutil.copytree(root / ".shepherd", store := tmp_path / "store", ignore=shutil.ignore_patterns("cache"))
    used = [at for at, byte in enumerate(good) if byte]
    for _ in range(int(os.environ.get("SHEPHERD_TEST_ROUNDS", 60))):
        at = rng.choice(used)
        (store / "index.db").write_bytes(good[:at] + flipped(good[at : at + 1], rng) + good[at + 1 :])
        try:
            with sp.workspace(root, store=store) as damaged:
                codes.add(bool(maintenance.check(damaged._history.store, full=True).damage))
        except sp.ShepherdError as error:
            assert error.hint
    assert True in codes


def test_a_revert_that_lacks_an_object_moves_nothing(ws, run):
    head, files = run.head, seen(run.fork())
    oid = remove(ws, b"1\n")
    with pytest.raises(sp.ShepherdError, match=f"(?s)damaged: object {oid} is missing.*shepherd check"):
        run.revert(2)
    assert run.head == head and run.status == "finished" and seen(run) == files


def test_an_apply_that_lacks_an_object_writes_nothing(ws, run, root):
    run.write("z", "last")
    before, _ = listing(root, times=True), remove(ws, b"last")
    with pytest.raises(sp.ShepherdError, match="damaged"):
        run.apply()
    assert listing(root, times=True) == before


def test_check_says_what_is_affected_and_repair_mends_it(ws, run, root, capfd):
    def check(*options):
        return main(["-C", str(root), "check", *options]) or 0, capfd.readouterr().out

    assert check()[0] == check("--full")[0] == 0
    oid = remove(ws, b"x = 1\n")
    piece = max(root.glob(".shepherd/objects/*/*"), key=lambda path: path.stat().st_size)
    os.truncate(piece, 5)
    code, said = check()
    assert (
        code == 1 and f"{oid} is missing\n  file: src/app.py\n  runs: work" in said and "wrong length\n  file: large" in said
    )
    code, said = check("--repair", "--json")
    assert code == 0 and json.loads(said)["mended"] == 2 and run.read("large") == (root / "large").read_bytes()
    remove(ws, b"1\n")
    code, said = check("--repair")
    assert code == 1 and "No good copy" in said
    run.discard()
    maintenance.gc(ws._history.store)
    assert check("--full")[0] == 0


def test_repair_takes_a_last_copy_from_the_cache_and_then_rebuilds_that(ws, run, root):
    remove(ws, b"2\n")
    for cached in cache_of(root).glob("**/README"):
        cached.write_text("rotten")
    assert maintenance.repair(ws._history.store, root)[1].damage == []
    assert ok(run.fork(), "cat a README") == "2\nhello\n"


def test_a_commit_that_the_index_lost_is_entered_again(ws, run, root):
    store = ws._history.store
    store.db.query("DELETE FROM commits WHERE step=2")
    assert "index is wrong" in maintenance.check(store).damage[0].what
    assert maintenance.repair(store, root)[0] == 1 and len(store.ancestry(run.head.id)) == len(run.trace)


def test_gc_frees_nothing_while_it_cannot_tell_what_is_needed(ws, run):
    store = ws._history.store
    remove(ws, store.objects.get(run.trace[3].id))
    count = maintenance.check(store).objects
    with pytest.raises(sp.ShepherdError, match="damaged"):
        maintenance.gc(store)
    assert maintenance.check(store).objects == count


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 999])
def test_a_ruined_index_is_refused(run, root, content):
    (index := root / ".shepherd/index.db").unlink() if content is None else (root / ".shepherd/index.db").write_bytes(
        content
    )
    with pytest.raises(sp.ShepherdError, match=r"(?s)damaged.*backup"):
        sp.workspace(root).open()
    assert content is not None or not index.exists()


def test_a_newer_format_is_refused_and_left_alone(run, root):
    with closing(sqlite3.connect(root / ".shepherd/index.db")) as db:
        db.execute("PRAGMA user_version=99")
    before = (root / ".shepherd/index.db").read_bytes()
    with pytest.raises(sp.ShepherdError, match=r"(?s)format 99.*Upgrade"):
        sp.workspace(root)
    assert (root / ".shepherd/index.db").read_bytes() == before


def test_a_directory_of_other_files_is_no_store(root):
    before = listing(root)
    with pytest.raises(sp.ShepherdError, match="not a Shepherd store"):
        Store(root)
    assert listing(root) == before


FULL = """
import contextlib, os, shepherd as sp
from shepherd.cli.main import main

def fill():
    with open("../filler", "ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))

with sp.workspace() as ws:
    run = ws.open(name="run")
    run.sh("head -c 3000000 /dev/urandom >kept")
    fill()
    for act in (lambda: run.write("a", "1"), run.fork, run.apply, ws.open):
        try:
            act()
        except sp.ShepherdError as error:
            print(error.cause)
fill()
assert not main(["gc"]) and not main(["check", "--full"]) and os.listdir() == [".shepherd"]
os.unlink("../filler")
with sp.workspace() as ws:
    print(len(ws.get("run").trace), ws.get("run").sh("wc -c <kept").stdout)
"""


@pytest.mark.namespaces
def test_a_full_disk_is_named_and_gc_makes_room(tmp_path):
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    script = 'mount -t tmpfs -o size=16m tmpfs "$1" && mkdir "$1/p" && cd "$1/p" && exec "$2" -c "$3"'
    command = [*unshare, "sh", "-c", script, "sh", tmp_path, sys.executable, FULL]
    done = subprocess.run(command, env=support.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("is full.") == 4 and done.stdout.split()[-2:] == ["2", "3000000"], done.stdout


def test_any_text_is_a_ref_or_a_clear_error(ws, run):
    rng, known, found = random.Random(3), {commit.id for commit in run.trace}, 0
    parts = [
        "work",
        "@",
        "@",
        "-",
        "0",
        "3",
        "9" * 30,
        "²",
        "٣",
        run.id,
        run.head.id[:6],
        run.head.id,
        " ",
        "\n",
        "\0",
        "\udcff",
    ]
    parts += ["\ud800", "%", "'", "../", "é", "+", "_", "A", "f" * 64, "x" * 300, ""]
    for _ in range(600):
        ref = "".join(rng.choices(parts, k=rng.randint(1, 4)))
        for act in (ws.commit, lambda ref: ws.get(ref).head, lambda ref: run._target(ref)):
            try:
                assert act(ref).id in known
                found += 1
            except sp.ShepherdError as error:
                assert error.hint
    assert found > 20
    for wrong in (None, 1.5, b"work", ["work"], True, 10**30, object()):
        for act in (ws.commit, ws.get, run.fork, run.revert, run.merge):
            with suppress(sp.ShepherdError):
                act(wrong)
