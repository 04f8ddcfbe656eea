"""`gc` frees what no run reaches, and nothing else."""

import json
import os
import random
import subprocess
import sys
import threading

import pytest
import support
from disk import cache_of, listing, ok, python, recorded, seen

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.cli.main import main
from shepherd.sandbox.cache import trim
from shepherd.store import locks, sweep
from shepherd.store.locks import Lock
from shepherd.testing import Scripted
from shepherd.trace.commit import work_tree
from shepherd.trace.messages import Conversation
from shepherd.trace.objects import Links, encode_record

BULK = "mkdir -p bulk; for i in {1..50}; do echo $RANDOM >bulk/$i; done"


def gc(ws, cache_size=None):
    done = maintenance.gc(ws._history.store, cache_size)
    found = maintenance.check(ws._history.store, full=True)
    assert found.damage == [] and found.unneeded == 0
    return done


def test_a_discarded_run_is_freed_and_its_fork_keeps_what_they_share(ws):
    run = ws.open()
    ok(run, "seq 300000 >shared")
    fork = run.fork()
    ok(run, "head -c 3000000 /dev/urandom >own")
    gone = run.head.id
    ws.close()
    gc(ws)
    run.discard()
    assert maintenance.check(ws._history.store).unneeded > 5
    assert gc(ws).freed > 3e6 and gc(ws).objects == 0
    assert ok(fork, "tail -1 shared; ls") == "300000\nREADME\nshared\nsrc\n"
    with pytest.raises(sp.ShepherdError, match="no run or commit"):
        ws.commit(gone)


def test_reverts_applies_merges_and_intents_are_kept(ws, root):
    before, run = listing(root), ws.open()
    (other := run.fork()).write("README", "merged\n")
    third = other.fork()
    run.merge(other)
    other.discard()
    run.write("src/app.py", "x = 2\n")
    run.apply()
    left = run.write("left", "behind")
    run.revert(left.step - 1)
    with (store := ws._history.store).batch() as batch:
        intent = batch.put(encode_record({}, Links(blobs=[blob := batch.put(b"unfinished")])))
        with batch.publish():
            store.add_intent(run.id, "1", intent)
    gc(ws, 0)
    assert store.objects.get(blob) == b"unfinished" and run.revert(left).read("left") == b"behind"
    run.write("README", "again\n")
    assert run.conflicts(third) == [] and run.unapply() and listing(root) == before


def test_a_file_with_the_bytes_of_a_tree_does_not_hide_that_tree(ws):
    run = ws.open()
    first = run.write("src/only-here", "1")
    run.write("copy", ws._history.store.objects.get(work_tree(first)))
    gc(ws)
    assert ws.commit(first.id).read("src/only-here") == b"1"


def test_live_runs_go_on_with_no_cache_left_to_spare(ws):
    run = ws.open()
    ok(run, BULK)
    ok(run, "echo up >file")
    files = recorded(run.head)
    gc(ws, 0)
    assert seen(run) == seen(run.fork()) == files
    ws.close()
    assert gc(ws, 0).caches < 100_000 and seen(run) == files


def test_caches_are_kept_within_a_size(ws):
    run = ws.open()
    for n in range(4):
        ok(run, f"head -c 1000000 /dev/urandom >big; {BULK}")
        ok(run.fork(), f"echo {n} >n")
    ws.close()
    whole = gc(ws).caches
    assert whole > 4e6 and 1e6 < gc(ws, 3_000_000).caches < 3.1e6
    assert all(seen(run.fork(commit)) == recorded(commit) for commit in run.trace)


@pytest.mark.namespaces
def test_what_a_killed_process_or_an_earlier_boot_left_is_freed(ws, root):
    code = "import os, shepherd as sp; sp.workspace().open().sh('seq 99999 >f'); os._exit(0)"
    support.python(code, root)
    (cache_of(root) / "overlay-earlier/layers/a").mkdir(parents=True)
    (root / ".shepherd/objects/new-1234").write_text("torn")
    support.until(lambda: maintenance.check(ws._history.store).stray == 3)
    gc(ws)
    assert maintenance.check(ws._history.store).stray == 0
    assert ok(ws.runs()[0], "tail -1 f") == "99999\n"


@pytest.mark.namespaces
def test_a_process_image_goes_with_its_last_commit(ws, root):
    import servers

    servers.need_criu()
    run = ws.open()
    servers.start_python(run)
    ws.close()
    gc(ws)
    fork = run.fork()
    assert fork.restored.processes == "memory"
    fork.discard()
    run.discard()
    gc(ws)
    assert [path for path in cache_of(root).glob("*/images/*") if path.is_dir()] == []


def test_an_object_that_a_step_found_in_the_store_is_not_freed_under_it(ws, monkeypatch):
    @sp.task(model=Scripted(["done"]))
    def greet(repo: sp.GitRepo) -> str:
        """Say hello."""

    def save(self, sink, real=Conversation.save):
        real(self, sink)
        if not collectors:
            collectors.append(threading.Thread(target=maintenance.gc, args=[sp.workspace(ws.root)._history.store]))
            collectors[0].start()
            collectors[0].join(0.5)

    ws.run(greet, ws.repo()).discard()
    collectors = []
    monkeypatch.setattr(Conversation, "save", save)
    run = ws.run(greet, ws.repo())
    collectors[0].join()
    assert run.result == "done" and maintenance.check(ws._history.store).damage == []


def test_a_commit_that_was_freed_cannot_become_a_head(ws):
    run = ws.open()
    (fork := run.fork()).write("a", "1")
    head = fork.head
    fork.discard()
    gc(ws)
    with pytest.raises(sp.ShepherdError, match="no longer in the store"):
        ws._history.store.set_head(run.id, head.id)


def test_a_writer_that_never_ends_is_reported(ws, monkeypatch):
    monkeypatch.setattr(sweep, "PATIENCE", 0.05)
    run = ws.open()
    ok(run, "seq 99999 >large")
    ok(run, "seq 2 99999 >large")
    run.revert(1)
    gc(ws)  # An idle run is no writer.
    with ws._history.store.batch() as batch, pytest.raises(sp.ShepherdError, match="busy"):
        batch.put(bytes(100_000))
        gc(ws)


@pytest.mark.parametrize("name", ["gc.lock", "caches"])
def test_writers_that_always_overlap_give_way(ws, monkeypatch, name):
    def write(held):
        while not ended.is_set():
            (lock := store.cache.guard() if name == "caches" else Lock(store.directory / name)).acquire(shared=True)
            ended.wait(0.1)
            lock.release()
            held.append(True)

    for module in (sweep, trim):
        monkeypatch.setattr(module, "PATIENCE", 5)
    ws.open().discard()
    store, ended, turns = ws._history.store, threading.Event(), [[] for _ in range(8)]
    writers = [threading.Thread(target=write, args=[held]) for held in turns]
    try:
        for writer in writers:
            writer.start()
            ended.wait(0.013)
        assert maintenance.gc(store).objects > 0
        before = list(map(len, turns))
        support.until(lambda: all(len(held) > count for held, count in zip(turns, before, strict=True)))
    finally:
        ended.set()
        for writer in writers:
            writer.join()
    assert not list(store.directory.rglob("*.wanted"))


def test_a_gc_that_waits_for_one_writer_does_not_stop_the_others(ws, monkeypatch):
    monkeypatch.setattr(locks, "_GIVE_WAY", 0.05)
    run, store = ws.open(), ws._history.store
    collector = threading.Thread(target=maintenance.gc, args=[sp.workspace(ws.root)._history.store])
    with store.batch() as batch:
        batch.hold_gc()
        collector.start()
        support.until(Lock(store.directory / "gc.lock.wanted").taken)
        assert run.write("large", bytes(100_000)).step == 1 and collector.is_alive()
    collector.join()
    assert maintenance.check(store).damage == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_appends_to_a_large_file_store_little(ws, root):
    size, directory = 100_000_000, root / ".shepherd"
    (root / "large").write_bytes(random.Random(0).randbytes(size))
    run = ws.open()
    for _ in range(100):
        ok(run, "printf x >>large")
    ws.close()
    maintenance.gc(ws._history.store)
    assert size < trim.size(directory) < 3 * size
    assert ok(run.fork(37), python("f = open('large', 'rb'); f.seek(10**8); print(f.read().count(b'x'))")) == "37\n"
    for one in ws.runs():
        one.discard()
    maintenance.gc(ws._history.store)
    assert trim.size(directory) < size / 100


def test_the_command(ws, root, capfd):
    assert not main(["-C", str(root), "gc"]) and "no store" in capfd.readouterr().out and not (root / ".shepherd").exists()
    ws.open().discard()
    assert not main(["-C", str(root), "gc", "--cache-size", "1.5 GiB", "--json"])
    assert json.loads(capfd.readouterr().out)["objects"] > 3
    assert main(["-C", str(root), "gc", "--cache-size", "much"]) == 2 and "not a size" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_share_of_the_stress_run(tmp_path):
    script, out = os.path.join(os.path.dirname(support.__file__), "../bench/stress.py"), tmp_path / "out.json"
    support.need(os.geteuid() == 0 and os.path.exists("/dev/loop-control"), "root and loop devices")
    options = ["--kills", "20", "--full-disks", "1", "--power-cuts", "10", "--crowd", "2", "--out", out]
    done = subprocess.run(
        [sys.executable, script, *options], env=support.environment(TMPDIR=str(tmp_path)), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    results = json.loads(out.read_text())
    assert results["kills"]["steps looked up"] and results["crowd"]["objects freed"]
    assert sum(results["full_disks"]["stopped the work"].values()) >= 3
