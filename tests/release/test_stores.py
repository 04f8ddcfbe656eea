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
from shepherd.store.database import FORMAT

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
    wanted = "src", "tests/store/format_tasks.py"
    archive = git(HERE.parents[1], "-c", "safe.directory=*", "archive", request.param, *wanted, check=False)
    need(archive.returncode == 0, f"a checkout that has commit {request.param}")
    (tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "release"], input=archive.stdout, check=True)
    committed(root)
    source = tmp_path / "release/src"
    env = os.environ | {"PYTHONPATH": f"{source}:{tmp_path}/release/tests/store"}
    subprocess.run([sys.executable, "-c", RECORD, source, BACKEND], cwd=root, env=env, check=True)
    monkeypatch.syspath_prepend(HERE.parent / "store")
    assert (root / ".shepherd/cache").is_dir()
    return root


def use(root):
    with sp.workspace(root, backend=BACKEND) as ws:
        assert ok(ws.get("hand").fork(1), "echo $A; cat new app.py") == "1\nnew\nx = 1\n"
        task = ws.get("task")
        assert task.replay().trace == task.trace
        ws.get("hand").unapply()
    assert git(root, "status", "--porcelain").stdout == b"" and listing(root)["README"][2] == b"hello\n"


@pytest.fixture
def release(released, tmp_path):
    """Runs the release's own command line."""

    def run(*words, cwd=released):
        command, env = [sys.executable, "-m", "shepherd", *words], os.environ | {"PYTHONPATH": f"{tmp_path}/release/src"}
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    return run


def test_the_release_reads_it_until_it_is_written_to_and_then_leaves_it_alone(released, release):
    assert not main(["-C", str(released), "log", "hand"]) and "rm app.py" in release("log", "hand").stdout
    with sp.workspace(released, backend=BACKEND) as ws:
        ws.get("hand").fork()
    refusal = release("gc").stderr
    assert f"is in store format {FORMAT}" in refusal and "The store was left as it is." in refusal
    use(released)


def test_its_bundle_loads_whole_and_it_refuses_one_of_today_s(release, tmp_path):
    old, new, here, there = (tmp_path / name for name in ("old.bundle", "new.bundle", "here", "there"))
    assert not release("export", "hand", "--bundle", old).returncode
    here.mkdir()
    with sp.workspace(here, backend=BACKEND) as ws:
        run = ws.load(old, trust=True)
        assert len(run.trace) == 4 and ok(run.fork(1), "echo $A; cat new app.py") == "1\nnew\nx = 1\n"
        run.export(new)
    there.mkdir()
    assert "newer format" in release("import", new, cwd=there).stderr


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
