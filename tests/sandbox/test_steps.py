"""Steps that meet something unusual: they do the right thing, or say why not."""

import os
import shutil
import subprocess
from dataclasses import dataclass

import pytest
from disk import ok, python
from support import need, until

import shepherd as sp
from shepherd.testing import Scripted, call


def edited(ws, content, old, new):
    """A file's bytes after a model's edit, and the outcome of that edit."""

    @sp.task(model=Scripted([[call("edit", path="file", old=old, new=new)], "Done."]))
    def change(repo: sp.GitRepo) -> str:
        """Edit it."""

    (ws.root / "file").write_bytes(content)
    run = ws.run(change, ws.repo())
    return run.read("file"), run.trace[2].outcome


@pytest.mark.parametrize("command", ["rm -rf ./*", "cd /nowhere; rm -rf ./*", "cd src; rm -rf ./*", "(rm -rf ./*)"])
def test_a_command_does_not_run_at_the_root_when_its_directory_is_gone(ws, command):
    run = ws.open()
    ok(run, "mkdir build; cd build")
    ok(run, "rm -r ../build")
    for one in (run, run, run.fork()):
        result = one.sh(command)
        assert one.changes() == []
        assert "No such file" in result.stderr if "nowhere" in command else "build no longer exists" in result.stderr
    way_back = run.sh("true")
    assert way_back.exit_code == 1
    assert ok(run, way_back.stderr.rpartition("with: ")[2].strip() + " && ls") == ok(run, "ls") == "README\nsrc\n"


def test_the_shell_follows_its_directory_when_that_is_renamed_or_made_again(ws):
    run = ws.open()
    ok(run, "mkdir a; cd a; touch file; mv ../a ../b")
    assert ok(run, "basename $PWD; ls") == "b\nfile\n"
    ok(run, "rm -r ../b")
    run.write("b/again", "")
    assert ok(run, "ls") == "again\n"


@pytest.mark.parametrize("command", ["timeout 500 sleep 500", "setsid -w sleep 500", "set -m; sleep 500 & wait"])
def test_a_timeout_leaves_no_process_of_its_command(ws, command):
    run = ws.open()
    ok(run, "sleep 400 &")
    assert run.sh(f"{command}; true", timeout=0.3).timed_out
    until(lambda: [process.argv for process in run.processes()] == [["sleep", "400"]], 10)


def test_the_limit_on_output_does_not_cut_an_edited_file(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_LIMITS", "output=1M")
    rest = b"line\n" * 400_000
    assert edited(ws, b"old\n" + rest, "old", "new")[0] == b"new\n" + rest


@pytest.mark.parametrize(
    ("content", "old", "new", "expected"),
    [
        (b"a\r\nb\nc\n", "b", "b1\nb2", b"a\r\nb1\nb2\nc\n"),
        (b"a\r\nb\nc\n", "a", "a1\na2", b"a1\r\na2\r\nb\nc\n"),
        (b"a\r\nb\r\nc\nd\n", "c\nd", "x\ny", b"a\r\nb\r\nx\ny\n"),
        (b"a\nb\r\nc", "c", "c\nd", b"a\nb\r\nc\r\nd"),
        (b"caf\xe9 x\n", "x", "y", b"caf\xe9 y\n"),
        (b"caf\xe9 x\n", "caf\u00e9", "un caf\u00e9", b"un caf\xe9 x\n"),
        ("\ufeffa\r\n".encode("utf-16-le"), "a", "я\nb", "\ufeffя\r\nb\r\n".encode("utf-16-le")),
    ],
)
def test_an_edit_keeps_to_the_line_ends_and_the_encoding_around_it(ws, content, old, new, expected):
    assert edited(ws, content, old, new)[0] == expected


@pytest.mark.parametrize("new", ["да", "é"])
def test_an_edit_never_mixes_two_encodings(ws, new):
    content = "нет x\n".encode("cp1251")
    after, outcome = edited(ws, content, "x", new)
    assert after == content and "is not UTF-8" in outcome.message


def test_a_time_that_a_tree_cannot_hold_does_not_lose_the_step(ws, root):
    os.utime(root / "README", (11e9, 11e9))
    run = ws.open()
    ok(run, "echo 1 >a; touch -d 2300-01-01 a; echo more >>README")
    assert ok(run.fork(), "cat a") == "1\n" and len(run.apply()) == 2


def test_a_sparse_file_stays_sparse(ws, root):
    size = 64 << 20
    with open(root / "before.img", "wb") as file:
        file.seek(size // 2)
        file.write(b"middle")
        file.truncate(size)
    run = ws.open()
    ok(run, f"truncate -s {size} during.img")
    lines = ok(run.fork(), "stat -c '%s %b' before.img during.img").splitlines()
    run.apply()
    found = [*(map(int, line.split()) for line in lines), (size, (root / "during.img").stat().st_blocks)]
    assert all(length == size and blocks < 1000 for length, blocks in found)
    assert (root / "during.img").read_bytes() == bytes(size) and run.read("before.img") == (root / "before.img").read_bytes()


MAPPER = """
import mmap, os, time
file = open("a", "r+b")
memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
memory[:3] = b"one"
open("ready", "w").close()
while not os.path.exists("go"):
    time.sleep(0.01)
memory[:3] = b"two"
open("done", "w").close()
time.sleep(60)
"""


def test_a_write_through_memory_is_committed_under_each_name(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CRIU", "off")
    run = ws.open()
    ok(run, f"echo ... >a; ln a 0; ln a z; {python(MAPPER)} & until [ -e ready ]; do sleep 0.01; done; sleep 0.1")
    ok(run, "true")
    ok(run, "touch go; until [ -e done ]; do sleep 0.01; done")
    assert [run.read(name) for name in "0az"] == [b"two\n"] * 3
    ok(run, "echo more >>z")
    assert [run.read(name) for name in "0az"] == [b"two\nmore\n"] * 3


def test_a_server_whose_directory_is_renamed_goes_on_or_is_named(ws, root, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CRIU", "off")
    run = ws.open()
    ok(run, "(cd src; exec sleep 400) & sleep 0.1")
    notes = run.sh("mv src web").notes
    [server] = run.processes()
    assert server.cwd.endswith("/web") if ws.backend == "copy" else "sleep was running in" in notes[0]["text"]
    assert not run.sh("true").notes


def test_a_refused_write_is_denied_in_any_language(ws, tmp_path, monkeypatch):
    need(shutil.which("localedef") and os.path.exists("/usr/share/i18n/locales/de_DE"), "the package `locales`")
    (locales := tmp_path / "locales").mkdir()
    subprocess.run(["localedef", "-i", "de_DE", "-f", "UTF-8", locales / "de_DE.UTF-8"], check=True)
    settings = {"LOCPATH": locales, "SHEPHERD_SHOW": locales, "SHEPHERD_ENV": "LOCPATH", "LC_ALL": "de_DE.UTF-8"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    run = ws.open(ws.repo(grant=sp.ReadOnly))
    refused = run.sh("touch README; echo >new")
    need("Read-only" not in refused.stderr and "denied" not in refused.stderr, "the C library's translations")
    assert refused.notes[0]["kind"] == "refused"
    with pytest.raises(sp.Denied):
        run.write("README", "no")


def test_a_variable_is_kept_out_of_the_store_however_the_list_is_spaced(ws, root, monkeypatch):
    monkeypatch.setenv("SHEPHERD_ENV", "A, TOKEN")
    monkeypatch.setenv("TOKEN", "secret-value-123")
    monkeypatch.setenv("SHEPHERD_CRIU", "off")
    ok(run := ws.open(), f"{python('import time; time.sleep(60)')} $TOKEN &")
    assert run.processes()[0].argv[-1] == "secret-value-123"
    ws.close()
    assert not any(b"secret-value" in path.read_bytes() for path in (root / ".shepherd").glob("index.db*"))


def test_an_effect_whose_name_begins_with_run_is_reused_like_any_other(ws):
    calls = []

    @sp.effect
    def run_tests() -> int:
        calls.append(1)
        return 7

    def workflow(word):
        @sp.task
        def work(repo: sp.GitRepo) -> int:
            repo.sh(f"echo {word}")
            return run_tests()

        return work

    assert ws.run(workflow("one"), ws.repo()).replay(workflow("two")).result == 7 and len(calls) == 1


@dataclass
class Chore:
    name: str

    def complete(self):
        return f"{self.name} done"


@dataclass
class Ticket:
    name: str

    def complete(self, by: str) -> str:
        return f"{self.name} done by {by}"


def test_an_argument_with_a_name_and_a_complete_is_not_taken_for_a_model(ws):
    @sp.task
    def finish(repo: sp.GitRepo, chore: Chore, ticket: Ticket) -> str:
        return f"{chore.complete()}, {ticket.complete('me')}"

    assert ws.run(finish, ws.repo(), Chore("a"), Ticket("b")).result == "a done, b done by me"
