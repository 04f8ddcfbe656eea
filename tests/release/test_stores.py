"""A store that a release's own code records, in a Git repository, works with today's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from disk import cache_of, committed, git, listing, ok
from support import need

import shepherd as sp
from shepherd.cli.main import main

BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")
HERE = Path(__file__).parent
RECORD = """
import sys, shepherd as sp
from format_tasks import measure
assert sp.__file__.startswith(sys.argv[1])
with sp.workspace(backend=sys.argv[2]) as ws:
    ws.run(measure.options(name="task"), ws.repo())
    run = ws.open(name="hand")
    run.sh("echo changed >README; echo new >src/new; export A=1; cd src")
    run.sh("cat /nowhere; rm app.py")
    try:
        run.write("../outside", "x")
    except sp.ShepherdError:
        pass
    run.apply()
"""


@pytest.fixture(params=[path.stem for path in HERE.glob("*.json")])
def released(request, root, tmp_path, monkeypatch):
    archive = git(HERE.parents[1], "-c", "safe.directory=*", "archive", request.param, "src", check=False)
    need(archive.returncode == 0, f"a checkout that has commit {request.param}")
    (tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "release"], input=archive.stdout, check=True)
    committed(root)
    source, tasks = tmp_path / "release/src", HERE.parent / "store"
    env = os.environ | {"PYTHONPATH": f"{source}:{tasks}"}
    subprocess.run([sys.executable, "-c", RECORD, source, BACKEND], cwd=root, env=env, check=True)
    monkeypatch.syspath_prepend(tasks)
    assert (root / ".shepherd/cache").is_dir()
    return root


def use(root):
    with sp.workspace(root, backend=BACKEND) as ws:
        assert ok(ws.get("hand").fork(1), "echo $A; cat new app.py") == "1\nnew\nx = 1\n"
        task = ws.get("task")
        assert task.replay().trace == task.trace
        ws.get("hand").unapply()
    assert git(root, "status", "--porcelain").stdout == b"" and listing(root)["README"][2] == b"hello\n"


def test_it_works_where_it_is_and_its_caches_move_out(released):
    use(released)
    assert (released / ".shepherd/index.db").exists() and not (released / ".shepherd/cache").exists()
    assert any(cache_of(released).rglob("app.py"))


def test_one_command_moves_it_out_of_the_reach_of_git_clean(released, capfd):
    assert not main(["-C", str(released), "open", "--backend", BACKEND]) and "shepherd migrate" in capfd.readouterr().err
    with sp.workspace(released, backend=BACKEND) as ws:
        ws.open().sh("true")
        assert main(["-C", str(released), "migrate"]) == 1 and "in use" in capfd.readouterr().err
    assert not main(["-C", str(released), "migrate"])
    git(released, "clean", "-fdx", "-e", "new")
    use(released)
