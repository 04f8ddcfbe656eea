"""A body's process: what a fork revives, what it may cost, and where its task may come from."""

import asyncio
import importlib.util
import os

import pytest
from conftest import BACKEND
from disk import cache_of
from support import need, python

import shepherd as sp
from shepherd import GitRepo, task
from shepherd.store.files import checkout


@task
def heavy(repo: GitRepo, megabytes: int) -> list[str]:
    heap = os.urandom(16) * (megabytes << 16)
    for _ in range(3):
        repo.sh("true")
    return [heap[:16].hex(), heap[-16:].hex(), str(len(heap) >> 20)]


@pytest.mark.namespaces
@pytest.mark.slow
def test_a_fork_has_the_heap_that_was_built_before_it(ws):
    run = ws.run(heavy, ws.repo(), 500)
    assert run.result[2] == "500"
    for at in (1, 3):
        fork = run.fork(at=at).resume().wait()
        assert (fork.restored.task, fork.result) == ("process", run.result)  # Built again, it would hold another draw.


@pytest.mark.namespaces
@pytest.mark.parametrize(("megabytes", "how"), [(1, "process"), (120, "replay")])
def test_no_process_stays_parked_over_the_budget(root, monkeypatch, megabytes, how):
    monkeypatch.setenv("SHEPHERD_PARKED_MB", "100")
    with sp.workspace(root) as ws:
        run = ws.run(heavy, ws.repo(), megabytes)
        fork = run.fork(at=3).resume().wait()  # The last copy added nothing to the heap, but would hold all of it.
        assert (fork.restored.task, fork.status) == (how, run.status)


def test_a_budget_that_is_no_number_is_refused(root, monkeypatch):
    monkeypatch.setenv("SHEPHERD_PARKED_MB", "1G")
    with pytest.raises(sp.ShepherdError, match="SHEPHERD_PARKED_MB"), sp.workspace(root) as ws:
        ws.run(heavy, ws.repo(), 1)


@task
def count(repo: GitRepo, word: str) -> str:
    for _ in range(3):
        size = repo.sh("wc -c <README").stdout.strip()
        with open(repo.path / "README", "a") as file:
            file.write(word + size)
    return (repo.path / "README").read_text()


def steps(run):
    return [(commit.effect, commit.outcome, commit.read("README")) for commit in run.trace]


def test_with_every_cache_deleted_a_body_gives_the_same_trace(root):
    with sp.workspace(root, backend=BACKEND) as ws:
        before = steps(run := ws.run(count, ws.repo(), "n"))
    checkout.remove(cache_of(root))
    with sp.workspace(root, backend=BACKEND) as ws:
        run = ws.get(run.id)
        fork = run.fork(at=2).resume(task=count).wait()
        assert (fork.restored.task, fork.result, steps(fork)) == ("replay", "hello\nn6n8n10", before)
        assert run.replay().head == run.head


def test_a_caller_may_have_threads_and_an_event_loop(ws):
    def both(word):
        run = ws.run(count, ws.repo(), word)
        fork = run.fork(at=2).resume().wait()
        return run.result, fork.result, fork.restored.task

    async def main():
        return [both("a"), *await asyncio.gather(*(asyncio.to_thread(both, word) for word in "bcd"))]

    how = "process" if ws.backend == "overlay" else "replay"
    assert asyncio.run(main()) == [(text := f"hello\n{w}6{w}8{w}10", text, how) for w in "abcd"]


NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell
for cell in sys.argv[1:]:
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""
CELLS = [
    "import shepherd as sp, pydantic\nws = sp.workspace()\nclass Size(pydantic.BaseModel):\n    n: int",
    "def size(repo):\n    return int(repo.sh('wc -c <README').stdout)",
    "@sp.task\ndef work(repo: sp.GitRepo) -> Size:\n    return Size(n=size(repo) + size(repo))",
    "run = ws.run(work, ws.repo())\nprint(run.result == Size(n=12), run.fork(at=1).resume().wait().result.n)",
    "def size(repo):\n    return len(repo.sh('ls').stdout.split())",
    "import asyncio\nawait asyncio.sleep(0)\nprint(ws.run(work, ws.repo()).result.n)\nws.close()",
]


@pytest.mark.slow
def test_a_task_from_a_notebook(root, tmp_path, monkeypatch):
    need(importlib.util.find_spec("IPython"), "IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    assert python(NOTEBOOK, root, *CELLS).split() == ["True", "12", "4"]
