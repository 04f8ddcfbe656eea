"""What the user and their tools do in the project never harms a run, and never sees one."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from disk import bash, cache_of, committed, git, listing, ok, paths
from support import environment, need, until

import shepherd as sp
from shepherd.cli.main import main
from shepherd.store import location

BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")


def opened(root, **options):
    return sp.workspace(root, backend=BACKEND, **options)


@pytest.fixture(params=["git", "plain"])
def project(request, root):
    """It has a run, `one`, whose files are in the caches."""
    if request.param == "git":
        committed(root)
    with opened(root) as ws:
        run = ws.open(name="one")
        ok(run, "echo run >b.test.js; echo run >a.txt")
        ok(run.fork(name="two"), "true")
    return root


def shepherd(root, *words):
    return main(["-C", str(root), *words])


def is_whole(root):
    with opened(root) as ws:
        return ok(ws.get("one").fork(), "cat a.txt README") == "run\nhello\n" and not shepherd(root, "check", "--full")


def test_no_tool_in_the_project_finds_or_changes_a_runs_file(project):
    assert not [*project.rglob("*.test.js"), *project.rglob("*.txt")]
    bash(project, "find . -name '*.txt' -exec sed -i s/run/bad/ {} +; find . -name README -delete")
    assert is_whole(project)


def test_a_copy_has_a_store_of_its_own(project, tmp_path):
    subprocess.run(["cp", "-r", project, copy := tmp_path / "copy"], check=True)
    with opened(copy) as ws:
        ws.get("one").apply()
        ws.get("two").discard()
    assert (copy / "a.txt").exists() and not (project / "a.txt").exists() and is_whole(copy)
    assert cache_of(copy) != cache_of(project) and opened(project).get("two")


@pytest.mark.parametrize("command", ["clean -ffdx", "stash -a"])
def test_git_leaves_every_run(root, command, monkeypatch, capfd):
    committed(root)
    with opened(root) as ws:
        ok(ws.open(name="one"), "echo run >a.txt")
    (root / "untracked").touch()
    git(root, *command.split())
    monkeypatch.chdir(root / "src")
    assert not main(["ls"]) and "one" in capfd.readouterr().out and is_whole(root)
    assert (root / ".shepherd").is_dir() and git(root, "status", "--porcelain").stdout == b""
    assert opened(root, store=root / ".shepherd").get("one")


def test_a_renamed_folder_of_a_repository_keeps_its_runs(root):
    committed(root)
    with opened(root / "src") as ws:
        ok(ws.open(name="one"), "echo run >a.txt")
    shutil.copytree(root / "src", root / "copy")
    git(root, "clean", "-fd", "src")
    git(root, "mv", "src", "lib")
    assert opened(root / "copy").runs() == []
    with opened(root / "lib") as ws:
        assert paths(ws.get("one").apply()) == ["a.txt"] and (root / "lib/a.txt").exists()
    assert opened(root / "copy").runs() == []


def test_a_project_is_followed_when_it_moves(project, tmp_path):
    with opened(project) as ws:
        run = ws.get("one")
        ok(run, "true")
        project.rename(moved := tmp_path / "moved")
        ok(run, "head -c 300000 /dev/urandom >large")
        assert paths(run.apply()) == ["a.txt", "b.test.js", "large"] and ws.root == moved
    assert not project.exists() and (moved / "large").exists() and is_whole(moved)


def test_an_unreadable_directory_is_left_alone(root, caplog):
    if os.geteuid() == 0:
        pytest.skip("root reads everything")
    bash(root, "mkdir src/data; echo row >src/data/table; chmod 0 src/data")
    with opened(root) as ws:
        run = ws.open()
        assert "src/data" in caplog.text
        ok(run, "rm -r src")
        assert paths(run.apply()) == ["src/app.py"]
    (root / "src/data").chmod(0o700)
    assert (root / "src/data/table").read_text() == "row\n"


def test_a_fork_of_a_discarded_run_applies_only_the_difference(ws, root):
    run = ws.open()
    ok(run, "echo one >README; echo new >added")
    run.apply()
    fork = run.fork()
    run.discard()
    ok(fork, "echo two >README")
    assert paths(fork.apply()) == ["README"] and (root / "README").read_text() == "two\n"
    fork.discard()
    assert not [name for name, _, _ in ws._history.store.roots() if name.startswith("applied")]


@pytest.mark.namespaces
def test_no_whiteout_shows_once_the_caches_are_built_again(root, tmp_path, monkeypatch):
    bash(tmp_path, "mkdir -p home/.cargo/old; touch home/.cargo/old/{a,b}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with opened(root) as ws:
        ok(run := ws.open(), "mkdir -p ~/made/inner; touch ~/made/{a,b} ~/made/inner/c; seq 50 | xargs touch")
        ok(run, "rm -r ~/made/a ~/made/inner/c ~/.cargo/old/a")
    shutil.rmtree(tmp_path / "home/.cargo")
    assert not shepherd(root, "gc", "--cache-size", "0")
    with opened(root) as ws:
        assert ok(ws.get(run.id), "cd; find made .cargo | sort").split() == [
            ".cargo",
            ".cargo/old",
            "made",
            "made/b",
            "made/inner",
        ]


def test_the_next_command_frees_what_a_killed_snapshot_left(root):
    with (root / "large").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(100))
    command = [sys.executable, "-m", "shepherd", "open", "--backend", BACKEND]
    for _ in range(3):
        before = set(root.glob(".shepherd/objects/new-*"))
        with subprocess.Popen(command, cwd=root, env=environment()) as process:
            until(lambda: len(set(root.glob(".shepherd/objects/new-*")) - before) > 3)  # noqa: B023
            process.kill()
    assert any(root.glob(".shepherd/objects/new-*"))
    assert not shepherd(root, "ls") and not any(root.glob(".shepherd/objects/new-*"))


@pytest.mark.parametrize("held", ["run.sh('true')", "ws._history.store.db.query('BEGIN IMMEDIATE')"])
def test_a_stopped_process_is_named(project, held, capfd):
    need(sys.platform == "linux", "Linux")
    code = f"import shepherd as sp; ws = sp.workspace(backend='{BACKEND}'); run = ws.get('one'); {held}; input('held\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=project, env=environment(), **pipes) as driver:
        driver.stdout.readline()
        driver.send_signal(signal.SIGSTOP)
        try:
            assert shepherd(project, "revert", "one", "0") == 1 and f"kill -CONT {driver.pid}" in capfd.readouterr().err
        finally:
            driver.kill()


def test_a_read_only_store_is_read_and_exported(project, tmp_path):
    bash(project, "chmod -R a-w .")
    # Root is kept out by modes too, once it lacks this capability.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    def run(*words):
        command = [*prefix, sys.executable, "-m", "shepherd", *words]
        return subprocess.run(command, cwd=project, env=environment(), capture_output=True, text=True)

    try:
        for words in ("ls", "log one", "show one", "diff one", "export one --jsonl", f"export one --bundle {tmp_path}/b"):
            assert (done := run(*words.split())).returncode == 0 and done.stdout, (words, done.stderr)
        assert "read-only" in (said := run("discard", "one").stderr) and "Traceback" not in said
    finally:
        bash(project, "chmod -R u+w .")


DAMAGE = {
    "edited": "find . -name README -exec sed -i s/hello/jello/ {} +",
    "edited with its time kept": """for f in $(find . -name README -print)
        do cp -p $f $0/t; echo jello >$f; touch -r $0/t $f; done""",
    "deleted": "find . -name README -exec rm {} +",
    "added": "find . -name README -execdir touch planted ';'",
}


def damage(root, how):
    time.sleep(0.02)  # Past the tick of the clock that stamps files.
    assert any(cache_of(root).rglob("README"))
    script = DAMAGE[how].replace("find .", r"find . ! -readable -prune -o")  # Overlayfs closes its own work directory.
    subprocess.run(["bash", "-ec", script, root.parent], cwd=cache_of(root), check=True)


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_cache_never_reaches_a_commit(project, how):
    damage(project, how)
    with opened(project) as ws:
        run = ws.get("one").fork()
        assert ok(run, "echo more >>README; ls planted 2>/dev/null; cat README") == "hello\nmore\n"
        assert paths(run.head.changes) == ["README"]


@pytest.mark.parametrize("how", DAMAGE)
def test_nor_does_one_that_is_damaged_under_a_live_run(ws, root, how):
    ok(run := ws.open(), "mkdir sub; echo hello >sub/README")
    damage(root, how)
    time.sleep(0.3)
    assert ok(run, "cat README sub/README >both; find . -name planted") == ""
    assert paths(run.head.changes) == ["both"] and run.read("both") == b"hello\nhello\n"


@pytest.mark.namespaces
def test_a_step_that_copied_from_a_damaged_layer_is_dropped(root):
    bash(root, "seq 9000 | xargs touch")  # Too many to look at before each step.
    with opened(root) as ws:
        ok(run := ws.open(), "sleep 99 &")
        damage(root, "edited with its time kept")
        with pytest.raises(sp.ShepherdError, match="cached copy of README"):
            run.sh("echo more >>README")
        assert ok(run, "echo more >>README; cat README") == "hello\nmore\n"


def test_check_finds_a_damaged_cache_and_drops_it(project, capfd):
    assert not shepherd(project, "check") and "Dropped" not in capfd.readouterr().out
    damage(project, "edited")
    assert not shepherd(project, "check") and "damaged cache" in capfd.readouterr().out
    assert not shepherd(project, "check") and "Dropped" not in capfd.readouterr().out and is_whole(project)


def test_all_projects_share_one_budget(tmp_path, caches, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CACHE_MB", "10")
    for name in "abcd":
        bash(tmp_path, f"mkdir {name}; head -c 4000000 /dev/urandom >{name}/data")
        with opened(tmp_path / name) as ws:
            ok(ws.open(name="one"), "true")
        assert int(subprocess.check_output(["du", "-sm", caches]).split()[0]) <= 10
    assert [any(cache_of(tmp_path / name).rglob("data")) for name in "abcd"] == [False, False, True, True]
    with opened(tmp_path / "a") as ws:
        assert ok(ws.get("one"), "wc -c <data") == "4000000\n"
    monkeypatch.setenv("SHEPHERD_CACHE_MB", "10 GB")
    with pytest.raises(sp.ShepherdError, match="whole number"):
        opened(tmp_path / "a").open()


def test_gc_frees_the_caches_of_a_deleted_project(project, tmp_path):
    old = cache_of(project)
    shutil.rmtree(location.find(project))
    (other := tmp_path / "other").mkdir()
    opened(other).open()
    assert not shepherd(other, "gc") and not any(old.rglob("README"))


@pytest.mark.namespaces
def test_caches_go_beside_the_store_where_the_cache_directory_cannot_hold_an_overlay(root, tmp_path):
    bash(tmp_path, "mkdir lower upper work merged")
    script = f"""
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,userxattr none merged
        export XDG_CACHE_HOME=$PWD/merged; cd {root}; shepherd="{sys.executable} -m shepherd"
        $shepherd open --backend overlay --name one; $shepherd exec one -- touch b.test.js; $shepherd doctor"""
    done = subprocess.run(["unshare", "-Urm", "bash", "-ec", script], cwd=tmp_path, env=environment(), capture_output=True)
    assert b"beside the store" in done.stdout, done.stderr
    found = list(root.rglob("b.test.js"))
    assert found and all("node_modules" in path.parts for path in found) and "b.test.js" not in listing(root)
