"""Each failure has a cause and a next step, no traceback, and loses no step."""

import io
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support import environment, need


@pytest.fixture
def kept(ws):
    run = ws.open(name="kept")
    run.write("a", "precious")
    ws.close()


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("lgo", 2, "Did you mean log?"),
        ("log kpet", 1, "Did you mean kept?"),
        ("show kept@9", 1, "steps 0 to 1"),
        ("show kept@x", 1, "not a step"),
        ("fork abcdef12", 1, "no run or commit"),
        ("fork kept --model openai:x", 2, "no task"),
        ("cat kept nonesuch", 1, "No file nonesuch"),
        ("cat kept ../x", 1, "outside the workspace"),
        ("cat kept", 2, "PATH"),
        ("log --grph", 2, "--grph"),
        ("log -n 0", 2, "above 0"),
        ("exec kept", 2, "No command"),
        ("exec kept --timeout nan -- true", 2, "above 0"),
        ("revert kept", 2, "kept@STEP"),
        ("resume kept", 1, "has no task"),
        ("unapply kept", 1, "no apply"),
        ("open --name kept", 1, "exists"),
        ("open --name a@b", 1, "cannot name a run"),
        ("open --read-only nonesuch", 1, "not a directory"),
        ("open --backend vm", 2, "overlay"),
        ("ls -C nonesuch", 1, "not a directory"),
        ("run hello", 2, "--model"),
        ("run hello --model gpt", 1, "anthropic:NAME"),
        ("run hello --model openai:x --setting heat=1", 1, "heat"),
        ("run hello --max-steps 1.5", 2, "whole number"),
        ("run nonesuch.py:task", 2, "no file nonesuch.py"),
        ("export kept", 2, "--jsonl"),
        ("demo .", 1, "not an empty directory"),
    ],
)
def test_bad_input(cli, kept, words, code, said):
    done = cli(*words.split(), code=code)
    assert done.out == "" and said in done.err
    assert [line.split()[0] for line in done.err.splitlines()] == ["error:", "hint:"]
    assert cli.json(*words.split(), code=code)["error"]["cause"] in done.err
    assert [(run["name"], run["step"]) for run in cli.json("ls")] == [("kept", 1)]


def test_a_missing_key(cli, serve, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    assert "OPENAI_API_KEY is not set" in cli("run", "Work", code=1).err
    serve(["Done."])
    assert cli("resume", "work").out == "Done.\n"


def change(root, sql):
    with closing(sqlite3.connect(root / ".shepherd/index.db")) as db, db:
        db.execute(sql)


def test_a_newer_format(cli, kept, root):
    change(root, "PRAGMA user_version=99")
    assert "pgrade" in cli("exec", "kept", "--", "rm a", code=1).err
    change(root, "PRAGMA user_version=1")
    assert cli("cat", "kept", "a").out == "precious"


def test_a_damaged_store(cli, kept, root):
    change(root, "UPDATE objects SET data=x'00' WHERE data=CAST('precious' AS BLOB)")
    for words in (["cat", "kept", "a"], ["diff"], ["apply", "kept"]):
        assert "damaged" in cli(*words, code=1).err
    assert not (root / "a").exists() and cli("cat", "kept", "README").out == "hello\n"
    (root / ".shepherd/index.db").write_bytes(b"rubbish" * 1000)
    assert "damaged" in cli("log", code=1).err


@pytest.mark.namespaces
def test_a_full_disk(root, tmp_path):
    (tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=8m tmpfs ../disk; export SHEPHERD_STORE=../disk/store
        shepherd() {{ {sys.executable} -m shepherd "$@"; }}
        shepherd open --name kept >/dev/null 2>&1; shepherd exec kept -- 'echo precious >a'
        cat /dev/zero >../disk/filler 2>/dev/null
        shepherd exec kept -- 'echo lost >a'; echo "exit $?"
        rm ../disk/filler; shepherd exec kept -- cat a
    """
    command = [need(shutil.which("unshare"), "unshare"), "--user", "--map-root-user", "--mount", "bash", "-c", script]
    done = subprocess.run(command, cwd=root, env=environment(), capture_output=True, text=True)
    assert done.stdout == "exit 1\nprecious\n", done.stderr
    assert "is full" in done.stderr and "Traceback" not in done.stderr


def test_a_reader_that_leaves(kept, root):
    ours, theirs = os.pipe()
    os.close(ours)
    command = [sys.executable, "-m", "shepherd", "log"]
    done = subprocess.run(command, cwd=root, env=environment(), stdout=theirs, stderr=subprocess.PIPE)
    os.close(theirs)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_a_prompt_that_is_not_utf_8_is_refused(cli, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Rename the café".encode(encoding))))
    assert "not UTF-8" in cli("run", "-", "--model", "openai:any", code=2).err
