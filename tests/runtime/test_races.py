"""Verbs that meet a step in progress, another thread or a kill."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import environment, until

import shepherd as sp
from shepherd import GitRepo, task
from shepherd.testing import Scripted, call


@task
def chat(repo: GitRepo) -> str:
    """Talk."""


def notes_read(request):
    return " ".join(message.text for message in request.messages[1:] if message.role == "user")


def test_a_note_is_read_though_a_pause_is_waiting_for_the_model(ws):
    answer = threading.Event()
    model = Scripted([lambda _: answer.wait() and call("bash", command="true"), notes_read])
    run = ws.start(chat.options(model=model), ws.repo())
    until(lambda: model.calls)
    with ThreadPoolExecutor() as pool:
        pool.submit(run.pause)
        until(lambda: run._dispatcher.local(run.id).execution.paused)
        run.say("mind the gap")
        answer.set()
    assert run.status == "paused" and run.resume().wait().result == "mind the gap"


def test_a_waiting_note_outlasts_a_kill(root):
    code = """
import os, time, shepherd as sp, shepherd.testing
@sp.task
def chat(repo: sp.GitRepo) -> str:
    "Talk."
ws = sp.workspace(model=(model := shepherd.testing.Scripted(lambda _: time.sleep(100))))
run = ws.start(chat, ws.repo())
while not model.calls:
    time.sleep(0.01)
run.say("one").say("two")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code], cwd=root, env=environment(), check=True)
    with sp.workspace(root, model=Scripted(notes_read)) as ws:
        assert ws.get("chat").say("three").resume().wait().result == "one two three"


def test_resuming_a_run_as_it_ends_leaves_it_finished(ws, monkeypatch):
    answer = threading.Event()
    run = ws.start(chat.options(model=Scripted([lambda _: answer.wait() and "done"])), ws.repo())
    driver = run._dispatcher.local(run.id)
    write = driver._set

    def late(status, change=None):
        if status == "running":
            answer.set()
            run.wait(0.3)
        write(status, change)

    monkeypatch.setattr(driver, "_set", late)
    assert run.resume().wait().status == "finished"


def test_stop_ends_a_command_by_hand(ws):
    run = ws.open()
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(run.sh, "touch x; sleep 1000")
        until(lambda: list(run.events()))
        until(lambda: run._dispatcher.local(run.id).recorder.staging)
        run.stop()
        with pytest.raises(sp.ShepherdError, match="stopped during"):
            stuck.result()
    assert run.head.step == 0 and run.sh("ls x").exit_code


def test_an_error_does_not_outlast_a_resume_from_elsewhere(ws, root):
    run = ws.run(chat.options(model=Scripted([])), ws.repo())
    assert "no turn 1" in run.error.cause
    with sp.workspace(root) as other:
        other.get(run.id).resume(Scripted(["done"])).wait()
    assert (run.status, run.error) == ("finished", None)


def test_a_handler_guards_the_threads_of_its_block_and_no_others(ws):
    def answer(effect, proceed):
        return sp.ShellResult(7)

    def beside_a_block():
        with sp.handle(sp.Shell, answer):
            return pool.submit(ws.open).result()

    with ThreadPoolExecutor(2) as pool:
        with sp.handle(sp.Shell, answer):
            inside = pool.submit(ws.open).result()
        runs = inside, pool.submit(ws.open).result(), pool.submit(beside_a_block).result()
    assert [run.sh("true").exit_code for run in runs] == [7, 0, 0]


def test_threads_that_first_use_a_workspace_together_share_its_store_and_backend(root):
    gate, found = threading.Barrier(8), []

    def use():
        gate.wait()
        found.append((id(ws._history.store), id(ws._session.backend), id(ws._session.parking)))

    with sp.workspace(root) as ws:
        threads = [threading.Thread(target=use) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert found == found[:1] * 8
