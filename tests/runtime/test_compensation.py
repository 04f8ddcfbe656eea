import asyncio
import os
import subprocess
import sys
import threading

import pytest
from support import environment

import shepherd as sp
from shepherd.runtime.engine import compensation

PROGRAM = """
import os, sys, shepherd as sp

def close(number, title):
    with open("closed", "a") as file:
        print(number, title, file=file)
    if title == "fatal":
        os._exit(9)

@sp.effect(undo=close)
def open_ticket(title: str) -> int:
    return len(title)

@sp.task(name="job")
def job(repo: sp.GitRepo) -> None:
    for title in ("a", "fatal", "ccc"):
        open_ticket(title)

if __name__ == "__main__":
    with sp.workspace() as ws:
        job(ws.repo())
"""


@pytest.fixture
def tickets(ws):
    """A finished run that opened three tickets and sent a mail, and what has been undone."""
    undone = []

    def close(number, title):
        undone.append((number, title))
        if title == "bb":
            raise OSError("the tracker is down")

    @sp.effect(undo=close)
    def open_ticket(title: str) -> int:
        return len(title)

    @sp.effect
    def mail() -> None:
        pass

    @sp.task
    def job(repo: sp.GitRepo) -> None:
        for title in ("a", "bb", "ccc"):
            open_ticket(title)
        mail()

    return ws.run(job, ws.repo()), undone


def test_a_revert_undoes_each_once_the_last_first_and_says_so(tickets, caplog):
    run, undone = tickets
    head = run.head
    run.revert(1)
    assert undone == [(3, "ccc"), (2, "bb")]
    assert caplog.messages == [
        "Not undone, as there is no undo: mail at step 4.",
        'Step 3, `open_ticket(title="ccc")`, was undone.',
        'Step 2, `open_ticket(title="bb")`, was not undone: its undo raised OSError: the tracker is down.',
    ]
    run.revert(head)
    assert "is back in the run" in caplog.messages[-1]
    run.revert(0)
    assert undone[2:] == [(1, "a")]
    run.resume().wait().revert(2)
    assert undone[3:] == [(3, "ccc")]


def test_a_fork_and_a_replay_undo_only_their_own_calls(tickets, caplog):
    run, undone = tickets
    fork = run.fork(at=2).resume().wait()
    run.replay().revert(0)
    assert not undone
    fork.revert(0)
    assert undone == [(3, "ccc")] and "another run made the call: open_ticket at step 2" in caplog.text


def test_undo_compensates_too_and_redo_says_that_it_cannot_take_that_back(tickets, caplog):
    run, undone = tickets
    run.undo(files_only=True).redo()
    assert not undone and not caplog.messages
    run.undo()
    assert undone == [(3, "ccc"), (2, "bb"), (1, "a")]
    run.redo().undo()
    assert len(undone) == 3 and caplog.text.count("is back in the run") == 3


def test_a_revert_that_ends_before_its_first_undo_forgets_none(tickets, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run, undone = tickets
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compensation, "_catch_up", interrupt)
        run.revert(2)
    assert (run.head.step, undone) == (2, [])
    run.revert(1)
    assert undone == [(3, "ccc"), (2, "bb")]


def test_an_async_undo_runs_beside_an_event_loop_and_a_call_that_was_cut_off_is_named(ws, caplog):
    undone, reached, may_end = [], threading.Event(), threading.Event()

    async def close(number, title):
        undone.append(title)

    @sp.effect(undo=close)
    def open_ticket(title: str) -> int:
        if title == "slow":
            reached.set()
            may_end.wait(20)
        return 1

    @sp.task
    def job() -> None:
        open_ticket("a"), open_ticket("slow")

    async def main():
        run.revert(0)

    run = ws.start(job)
    assert reached.wait(20)
    asyncio.run(main())
    may_end.set()
    assert undone == ["a"] and "cut off before its result: open_ticket." in caplog.text


def test_a_function_that_only_looks_like_a_verb_is_undone(ws):
    undone = []

    @sp.effect(undo=lambda result, run: undone.append(run))
    def run_pipeline(run: str) -> None:
        pass

    @sp.task
    def job() -> None:
        run_pipeline("nightly")

    ws.run(job).revert(0)
    assert undone == ["nightly"]


def test_the_command_line_finds_the_undo_and_a_kill_repeats_none(root):
    def start(*words):
        return subprocess.run([sys.executable, *words], cwd=root, env=environment(), capture_output=True, text=True)

    (root / "program.py").write_text(PROGRAM)
    assert start("program.py").returncode == 0
    os.rename(root / "program.py", root / "moved.py")
    assert "is not undone yet" in start("-m", "shepherd", "revert", "job@0").stderr
    os.rename(root / "moved.py", root / "program.py")
    assert start("-m", "shepherd", "revert", "job@0").returncode == 9
    told = start("-m", "shepherd", "revert", "job@0").stderr
    assert "may or may not be undone" in told and (root / "closed").read_text() == "3 ccc\n5 fatal\n1 a\n"


def test_an_undo_must_take_the_result_and_the_arguments():
    with pytest.raises(sp.ShepherdError, match="by name: title"):
        sp.effect(undo=lambda number: None)(lambda title: 1)
