"""Work that is done ahead of a fork must never show in it."""

import multiprocessing
import os
import shutil
import time

import pytest
from disk import ok
from support import until

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.sandbox import janitor
from shepherd.sandbox.cache.layers import Layers

pytestmark = pytest.mark.namespaces


def spares(ws):
    return ws._session.backend.spares._ready


def warmed(ws):
    """A run that was forked so often that spares are waiting, with their mounts made."""
    ok(run := ws.open(), "echo one >mine")
    for _ in range(4):
        ok(run.fork(), "true")
    assert len(spares(ws)) == 2
    until(lambda: all(os.path.isdir(f"{one.scratch}/home/work") for one in spares(ws)), 10)
    return run


def test_a_fork_takes_a_spare_and_has_only_its_own_files(ws):
    run = warmed(ws)
    waiting = spares(ws)[0]
    ok(one := run.fork(), "echo a >/tmp/a; echo b >~/b; echo c >c")
    assert waiting not in spares(ws)
    assert ok(run.fork(), "ls /tmp/a ~/b c 2>/dev/null; cat mine") == "one\n"
    assert ok(one.fork(), "cat /tmp/a ~/b c") == "a\nb\nc\n"
    assert ok(run.fork(at=0), "ls /tmp/a ~/b mine 2>/dev/null; ls") == "README\nsrc\n"


@pytest.mark.parametrize("home", ["src", ".", "../home"])
def test_a_fork_has_the_files_that_were_written_after_its_keeper_mounted(root, monkeypatch, home):
    (root / home).mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(root / home))
    fill = Layers.fill
    monkeypatch.setattr(Layers, "fill", lambda *arguments: time.sleep(0.3) or fill(*arguments))
    with sp.workspace(root) as ws:
        ok(run := ws.open(), "echo new | tee README >src/new")
        assert ok(run.fork(), "cat README src/new") == "new\nnew\n"


def test_a_spare_of_wider_grants_is_not_used(ws):
    warmed(ws)
    narrow = ws.open(ws.repo("src", sp.ReadOnly))
    assert narrow.sh("cat README").exit_code == narrow.sh("echo >src/new").exit_code == 1


def test_a_secret_that_appears_after_a_spare_was_made_is_hidden(root, tmp_path, monkeypatch):
    (cargo := tmp_path / "home/.cargo").joinpath("bin").mkdir(parents=True)
    (cargo / "bin/tool").write_text("a tool")
    monkeypatch.setenv("HOME", str(cargo.parent))
    with sp.workspace(root) as ws:
        run = warmed(ws)
        (cargo / "credentials.toml").write_text("SECRET")
        (cargo.parent / "diary").write_text("SECRET")
        assert run.fork().sh("cat ~/.cargo/bin/tool ~/.cargo/credentials.toml ~/diary").stdout == "a tool"


@pytest.mark.parametrize("mishap", ["gc", "cache deleted", "killed"])
def test_a_fork_does_without_a_spare_that_came_to_harm(ws, caches, mishap):
    run = warmed(ws)
    if mishap == "gc":
        maintenance.gc(ws._history.store, 0)
    elif mishap == "killed":
        for one in spares(ws):
            one.keeper.abort()
    else:
        shutil.move(caches, caches.with_name("gone"))
    assert ok(run.fork(), "echo two >/tmp/x; cat mine /tmp/x README") == "one\ntwo\nhello\n"


def test_the_shell_that_waits_for_a_first_command_is_none_of_the_runs_processes(ws):
    fork = warmed(ws).fork()
    fork.write("written", "")
    assert fork.processes() == []
    assert ok(ws.open().fork(), "cat; [[ -p /dev/stdin ]] || echo no input") == "no input\n"


def test_closing_a_workspace_ends_its_spares(root, caches):
    with sp.workspace(root) as ws:
        warmed(ws)
    janitor.wait()
    assert not list(caches.glob("*/overlay-*/live/*")) and list(caches.glob("*/overlay-*/live"))


def test_a_forked_process_ends_its_own_spares_and_not_its_parents(ws, caches):
    run = warmed(ws)
    for other in ws.runs():
        other.close()
    janitor.wait()
    before = set(caches.glob("*/overlay-*/live/*"))

    def child():
        with ws:
            for _ in range(3):
                ok(ws.get(run.id).fork(), "true")
        janitor.wait()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0 and len(before) == 2 and set(caches.glob("*/overlay-*/live/*")) == before
