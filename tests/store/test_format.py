"""A store of each format still opens, forks and replays, and `docs/format.md` is enough to read one."""

import math
import os
import re
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import pytest
from disk import listing, ok, recorded, seen

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.cli.main import main
from shepherd.store.database import FORMAT
from shepherd.testing import Scripted
from shepherd.trace import codec
from shepherd.trace.commit import Origin, State, asked, kind

BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")
HERE = Path(__file__).parent
PAGE = (HERE / "../../docs/format.md").read_text()


newest = pytest.mark.parametrize("number", [FORMAT])


@pytest.fixture(params=range(1, FORMAT + 1))
def number(request):
    return request.param


@pytest.fixture
def unpacked(number, tmp_path, monkeypatch):
    """Each format's store has the runs of the one before, and then its own."""
    subprocess.run(["tar", "-xf", HERE / f"format-{number}.tar.gz", "--no-same-owner"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(HERE)
    return tmp_path


@pytest.fixture
def stored(unpacked):
    with sp.workspace(unpacked, backend=BACKEND) as workspace:
        yield workspace


def format_of(root):
    with closing(sqlite3.connect(root / ".shepherd/index.db")) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_reading_keeps_its_number_and_the_first_write_raises_it(unpacked, number, capfd):
    for words in (["ls"], ["log", "fix"], ["show", "fix@6"], ["diff", "fix"], ["export", "fix", "--jsonl"], ["check"]):
        assert not main(["-C", str(unpacked), *words]) and format_of(unpacked) == number
    assert not main(["-C", str(unpacked), "fork", "hand"]) and format_of(unpacked) == FORMAT
    assert capfd.readouterr().err.count(f"now in format {FORMAT}") == (number < FORMAT)


def test_it_opens(stored):
    assert {run.name: run.status for run in stored.runs()[:6]} == {
        "fix": "finished", "release": "finished", "hinted": "paused", "hand": "open",
        "measure": "finished", "guarded": "open",
    }  # fmt: skip
    assert (
        maintenance.check(stored._history.store, full=True).damage == []
        and maintenance.gc(stored._history.store).objects == 0
    )
    assert all(str(commit.effect) and commit.outcome for run in stored.runs() for commit in run.trace)
    assert stored.commit("fix@6").outcome.stdout_bytes == b"x = 2\n\xff" and "+x = 2" in stored.get("fix").diff()
    stored.get("fix").unapply()
    assert listing(stored.root)["src/app.py"][2] == b"x = 1\n"


def test_it_forks(stored):
    hand = stored.get("hand").fork()
    assert seen(hand) == recorded(hand.head) and hand.read("link") == b"1.0\n" and len(hand.read("large")) == 1_200_000
    assert ok(stored.get("fix").fork(6), "echo $A; cat app.py") == "1\nx = 2\n"
    model = Scripted(lambda request: f"heard {request.messages[-1].text}")
    assert stored.get("hinted").resume(model).wait().result == "heard Look again."


def test_it_keeps_handlers_verdicts_processes_and_intents(stored):
    run = stored.get("guarded")
    assert (asked(run.trace[1]).command, run.trace[1].effect.command) == ("echo asked", "echo rewritten")
    assert run.trace[2].outcome.denied and len(stored._history.store.intents(run.id)) == 1
    ok(fork := run.fork(), "true")
    assert fork.restored.processes == "restarted" and [one.argv for one in fork.processes()] == [["sleep", "999"]]


@newest
def test_it_keeps_images_tools_of_mcp_servers_and_what_is_undone(stored):
    seen, published = stored.get("look"), stored.get("publish")
    assert seen.replay().trace == seen.trace and seen.tags == {"kind": "picture"}
    assert [image.size for message in seen.trace[-1].effect.messages for image in message.images] == [(4, 3), (2, 2)]
    assert published.result.size == (4, 3) and list(stored.get("withdrawn")._record.info.compensated.values()) == ["done"]
    beside = stored.get("beside")
    beside.redo()
    assert (beside.read("mine"), beside.read("later"), (stored.root / "later").read_text()) == (b"mine\n", b"2\n", "2\n")


@newest
def test_it_has_every_kind_of_step(stored):
    commits = [commit for run in stored.runs() for commit in run.trace]
    commits += map(stored.commit, stored._history.store.shelved(stored.get("hand").id))
    assert set(map(kind, commits)) == codec.EFFECTS.keys()
    assert {commit.outcome.kind for commit in commits} == codec.OUTCOMES.keys()


@pytest.mark.parametrize(("name", "result"), [("fix", "x is 2"), ("release", "1.0: x is 2"), ("measure", math.inf)])
def test_it_replays(stored, name, result):
    run = stored.get(name)
    again = run.replay()
    assert (again.result, again.error) == (result, None) and again.trace == run.trace


def test_the_documented_reader_reads_it(stored):
    [code] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code, reader := {})
    expected = {path: content for path, (what, _, content) in recorded(stored.get("hand").head).items() if what == "f"}
    assert dict(reader["files_of"](stored.root / ".shepherd", "hand")) == expected and len(expected) > 70


def table(title):
    """Of the page's table with that first heading: the names in each row's first cell, with those in its second."""
    [rows] = re.findall(rf"^\| {title} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    cells = [[re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3]] for row in rows.splitlines()]
    return {name: set(second) for first, second in cells for name in first}


def test_the_page_names_every_field_and_column(ws):
    for title, kinds in (("Effect", codec.EFFECTS), ("Outcome", codec.OUTCOMES)):
        assert table(title) == {name: {field.name for field in fields(one)} for name, one in kinds.items()}
    assert tuple(table("In `origin`")) == Origin._fields and table("Key")["state"] == set(State._fields)
    query = ws._history.store.db.query
    names = [name for (name,) in query("SELECT name FROM sqlite_schema WHERE type='table' AND name NOT LIKE 'sqlite%'")]
    columns = {name: {row[1] for row in query(f"PRAGMA table_info({name})")} for name in names}
    assert columns == table("Table") | {"objects": {"id", "size", "data", "chunks"}}
