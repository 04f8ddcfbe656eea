import gzip
import json
import os
import random
import struct
import time
from hashlib import sha256

import pytest
from conftest import BACKEND

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.cli.main import main
from shepherd.store.bundles import bundle
from shepherd.store.runs import RunRecord
from shepherd.testing import Scripted, call
from shepherd.trace import tree
from shepherd.trace.commit import data
from shepherd.trace.objects import Links, encode_record


@sp.task
def greet(repo: sp.GitRepo) -> str:
    """Write a greeting."""


SCRIPT = [call("bash", command="mkdir d; echo hi >d/f; ln -s f d/l; export A=1"), call("read", path="d/f"), "done"]


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other").mkdir()
    with sp.workspace(tmp_path / "other", backend=BACKEND) as workspace:
        yield workspace


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.bundle"


def export(run, file, *have):
    return bundle.export(run._history.store, [run._record], file, [commit.id for commit in have])


def load(ws, file, **options):
    return ws.get(bundle.load(ws._history.store, file, **options)[0].id)


def test_a_run_moves_whole_and_goes_on_in_the_other_store(ws, other, file):
    run = ws.run(greet.options(model=Scripted(SCRIPT)), ws.repo())
    export(run, file)
    moved = load(other, file)
    assert [c.id for c in moved.trace] == [c.id for c in run.trace]
    assert (moved.name, moved.status, moved.result) == ("greet", "finished", "done")
    assert os.listdir(other.root) == [".shepherd"]
    assert moved.fork(2).sh("cat d/l README; echo $A").stdout == "hi\nhello\n1\n"
    model = Scripted(SCRIPT)
    assert moved.fork(4).resume(model=model).wait().result == "done"
    assert list(model.calls[0].messages) == list(run.trace[5].effect.messages)


def test_only_what_is_missing_is_sent(ws, root, other, file):
    noise = random.Random(0)
    (root / "large").write_bytes(noise.randbytes(8 << 20))
    for n in range(300):
        (root / f"src/{n}").write_bytes(noise.randbytes(500))
    run = ws.open()
    export(run, file)
    base = load(other, file).head
    run.sh("echo new >src/7")
    assert export(run, file, base).objects <= 10
    assert load(other, file).read("src/7") == b"new\n"
    run.sh("echo tail >>large")
    assert export(run, file, base).size < 3 << 20
    assert load(other, file).read("large") == run.read("large")


def test_a_bundle_names_the_commit_that_it_builds_on(ws, other, file):
    run = ws.open()
    run.write("a", "1")
    export(run, file, run.trace[0])
    with pytest.raises(sp.ShepherdError, match=f"builds on commit {run.trace[0].id[:8]}"):
        load(other, file)


def test_importing_twice_adds_nothing_and_moves_no_run(ws, other, file):
    mine, run = other.open(name="work"), ws.open(name="work")
    export(run, file)
    first = load(other, file)
    assert load(other, file) == first
    assert load(ws, file) == run
    run.write("a", "1")
    export(run, file)
    assert load(other, file, name="later").name == "later"
    assert [one.head.step for one in other.runs()] == [0, 0, 1]
    assert other.get("work") == mine


def test_a_strangers_code_is_never_imported(ws, other, file, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = ws.run(greet.options(model=Scripted(SCRIPT)), ws.repo()).fork(2)
    spec = run.trace[0].effect.task | {"import": "__main__:f", "file": str(tmp_path / "theirs.py"), "body": True}
    ws._history.store.update_info(run.id, lambda info: info._replace(task=spec))
    export(run, file)
    moved = load(other, file, trust=True)
    for attempt in (moved.resume, moved.fork().resume, moved.replay):
        with pytest.raises(sp.ShepherdError, match="imported"):
            attempt()
    assert not (tmp_path / "ran").exists()


@pytest.mark.namespaces
def test_a_strangers_network_grant_needs_trust(ws, other, file, capfd):
    export(ws.open(ws.network("localhost:5432")), file)
    assert main(["-C", str(other.root), "import", str(file), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)[0]["needs_trust"] == ["network access to localhost:5432"]
    fork = other.runs()[0].fork()
    with pytest.raises(sp.ShepherdError, match="--trust"):
        fork.sh("echo hi")
    assert main(["-C", str(other.root), "import", str(file), "--trust"]) == 0
    assert fork.sh("echo hi").stdout == "hi\n"


@pytest.mark.namespaces
def test_a_strangers_processes_start_only_with_trust(ws, other, file):
    run = ws.open()
    run.sh("sleep 600 &")
    export(run, file)
    moved = load(other, file)
    with pytest.raises(sp.ShepherdError, match="processes that it recorded"):
        moved.sh("true")
    assert "sleep" in load(other, file, trust=True).sh("cat /proc/[0-9]*/comm").stdout


def test_a_strangers_wrapped_agent_needs_trust(ws, other, file):
    record = data(ws.open().head)
    record["effect"]["agent"] = ["/home/me/private/tool"]
    with ws._history.store.batch() as batch:
        forge(ws, file, record, batch, Links(trees=[record["state"]["tree"]]))
    with pytest.raises(sp.ShepherdError, match="running the agent '/home/me/private/tool'"):
        load(other, file).sh("true")


def test_a_body_with_nested_tasks_replays_in_the_other_store(ws, other, file):
    @sp.task
    def outer(repo: sp.GitRepo) -> str:
        (repo.path / "at").write_text(str(time.time()))
        repo.sh("head -c 5000 /dev/urandom")
        return greet(repo) + sp.ask("More?")

    task = outer.options(model=Scripted(lambda request: "done"))
    run = ws.run(task, ws.repo())
    export(run, file)
    again = load(other, file).replay(task=task)
    assert (again.result, again.head) == ("donedone", run.head)


def test_the_size_limit_counts_unpacked_bytes(ws, other, file):
    run = ws.open()
    run.write("zeros", bytes(900_000))
    assert export(run, file).size < 20_000
    with pytest.raises(sp.ShepherdError, match="--max-size"):
        load(other, file, limit=500_000)
    assert other.runs() == []


def leaf(batch, name, entry):
    """A node that `tree.update` might refuse to make."""
    head = struct.pack(
        ">cHIIqQ32sH", entry.kind.encode(), entry.mode, 0, 0, 0, entry.size, bytes.fromhex(entry.id), len(name)
    )
    return batch.put(b"L" + head + name)


def folder(oid):
    return tree.Entry(tree.DIR, 0o755, oid)


def work(batch, name, entry):
    return leaf(batch, b"work", folder(leaf(batch, name, entry)))


def doubling(batch, times, names):
    oid = tree.EMPTY
    for _ in range(times):
        oid = tree.update(batch, tree.EMPTY, {name: folder(oid) for name in names})
    return work(batch, b"a", folder(oid))


def forge(ws, file, record, batch, links):
    """A bundle whose hashes are all right, of one commit that no Shepherd would write."""
    head = batch.put(encode_record(record, links))
    manifest = json.dumps({"runs": [RunRecord("abc", "forged", head, "open", {})._asdict()], "needs": []}).encode()
    objects = [batch.get(oid) for oid in batch._rows]
    objects += [ws._history.store.objects.get(oid.hex()) for (oid,) in ws._history.store.db.query("SELECT id FROM objects")]
    file.write_bytes(packed([(b"M", manifest), *((b"O", one) for one in objects), (b"E", b"")]))


def packed(frames):
    body = b"".join(kind + sha256(body).digest() + len(body).to_bytes(4) + body for kind, body in frames)
    return gzip.compress(b"shepherd bundle 1\n" + body, 1)


TREES = {
    "impossible entry b'..'": lambda b: work(b, b"..", folder(tree.EMPTY)),
    "impossible entry b'a/b'": lambda b: work(b, b"a/b", folder(tree.EMPTY)),
    "impossible entry b'size'": lambda b: work(b, b"size", tree.Entry(tree.FILE, 0o644, b.put(b"abc"), 1)),
    "is missing": lambda b: work(b, b"a", tree.Entry(tree.FILE, 0o644, "1" * 64, 1)),
    "volume is no directory": lambda b: leaf(b, b"work", tree.Entry(tree.LINK, 0o777, b.put(b"/"), 1)),
    "over 20,000,000 files": lambda b: doubling(b, 60, [b"a", b"b"]),
    "nest over 200": lambda b: doubling(b, 205, [b"a"]),
    "miscounted": lambda b: leaf(b, b"work", folder(b.put(b"F" + (99).to_bytes(8) + bytes.fromhex(tree.EMPTY) * 16))),
}


@pytest.mark.parametrize("cause", TREES)
def test_an_impossible_tree_is_refused(ws, other, file, cause):
    record = data(ws.open().head)
    with ws._history.store.batch() as batch:
        top = TREES[cause](batch)
        forge(ws, file, record | {"state": {"tree": top}}, batch, Links(trees=[top]))
    with pytest.raises(sp.ShepherdError, match=cause):
        load(other, file)
    assert other.runs() == []


@pytest.mark.parametrize(
    ("effect", "more", "cause"),
    [
        ({}, {}, None),
        ({"root": "/../../tmp/x"}, {}, "it names"),
        ({"root": "/"}, {}, "it names"),
        ({"outside": ["/proc/1"]}, {}, "it names"),
        ({"policy": {"paths": {"../x": True}, "hosts": [], "system": False}}, {}, "leads outside"),
        ({"seed": "x"}, {}, "wrong type"),
        ({}, {"step": 3}, "out of step"),
        ({}, {"time": "now"}, "no real time"),
        ({}, {"origin": {"before": "2" * 64}}, "hides an object"),
    ],
)
def test_an_impossible_commit_is_refused(ws, other, file, effect, more, cause):
    record = data(ws.open().head)
    with ws._history.store.batch() as batch:
        forge(ws, file, record | {"effect": record["effect"] | effect} | more, batch, Links(trees=[record["state"]["tree"]]))
    if cause is None:
        assert load(other, file).read("README") == b"hello\n"
        return
    with pytest.raises(sp.ShepherdError, match=cause):
        load(other, file)


def test_a_damaged_file_is_refused_and_leaves_nothing(ws, other, file):
    run = ws.run(greet.options(model=Scripted(SCRIPT)), ws.repo())
    export(run, file)
    good, noise = file.read_bytes(), random.Random(1)
    inner = gzip.decompress(good)
    for _ in range(300):
        damaged = bytearray(noise.choice([good, inner]))
        is_inner, at = len(damaged) == len(inner), noise.randrange(10, len(damaged))
        damaged[at : at + noise.choice([1, 1, 40, 10**6])] = noise.choice([b"", bytes([damaged[at] ^ 255])])
        file.write_bytes(gzip.compress(damaged, 1) if is_inner else damaged)
        with pytest.raises(sp.ShepherdError):
            load(other, file)
    assert other.runs() == []
    assert other._history.store.db.query("SELECT count(*) FROM objects") == [(0,)]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_a_forged_commit_is_refused_or_can_be_read(ws, other, file):
    """One value at a time is replaced, and the hashes are made right again."""
    run, noise, refused = ws.run(greet.options(model=Scripted(SCRIPT)), ws.repo()), random.Random(2), 0
    for _ in range(200):
        whole = json.loads(ws._history.store.objects.get(noise.choice(list(run.trace)).id))
        holder, key = noise.choice(list(places(whole["value"])))
        holder[key] = noise.choice([None, -1, 1e300, "", "x", "0" * 64, [], [[]], {}, {"blob": 1}, True])
        links = Links(**{kind: ids for kind, ids in whole.items() if kind != "value"})
        with ws._history.store.batch() as batch:
            forge(ws, file, whole["value"], batch, links)
        try:
            moved = load(other, file)
        except sp.ShepherdError:
            refused += 1
            continue
        assert all(repr(commit) and commit.outcome and commit.changes is not None for commit in moved.trace)
        assert moved.usage
    assert 100 < refused < 200


@pytest.mark.parametrize("inline", [2048, 10**6], ids=["stored once", "in place, as in format 1"])
def test_a_long_system_prompt_outlasts_gc_and_a_bundle(ws, tmp_path, monkeypatch, inline):
    @sp.task(system=(system := "Be careful \ud800. " * 1000))
    def work(repo: sp.GitRepo) -> str:
        """Work."""

    with monkeypatch.context() as patched:
        patched.setattr("shepherd.trace.codec._INLINE", inline)
        run = ws.run(work.options(model=Scripted([call("bash", command="true"), "Done."])), ws.repo())
    maintenance.gc(store := ws._history.store)
    assert (len(store.objects.get(run.head.id)) < 2000) == (inline == 2048) and run.replay().head == run.head
    run.export(tmp_path / "bundle")
    (tmp_path / "elsewhere").mkdir()
    with sp.workspace(tmp_path / "elsewhere", backend=ws.backend) as other:
        assert other.load(tmp_path / "bundle").head.effect.system == system
