"""Working beside a run: prompts, undo and redo, sync, live runs, parts of an apply, blame and bisect."""

import shutil
import socket
import subprocess
import sys
import threading

import pytest
from disk import bash, listing
from support import environment, need

import shepherd as sp
from shepherd.runtime import internal
from shepherd.store.bundles import bundle
from shepherd.testing import Scripted, call

LINES = "".join(f"line {number}\n" for number in range(1, 13))


@pytest.fixture
def root(root):
    (root / "a").write_text(LINES)
    return root


@pytest.fixture
def git(root):
    need(shutil.which("git"), "git")
    bash(root, "git init -qb main --template=; git config user.name A; git config user.email a@example.com")
    bash(root, "git add -A; git commit -qm first")
    return lambda words: subprocess.check_output(f"git {words}", shell=True, cwd=root, text=True).strip()


def change(number, text, path="a"):
    return f"sed -i '{number}s/.*/{text}/' {path}"


def others(data):
    """The lines that somebody has changed."""
    return [
        line
        for line in (data if isinstance(data, bytes) else data.read_bytes()).decode().splitlines()
        if line[:5] != "line "
    ]


def live(ws):
    internal.make_live(run := ws.open())
    return run


def test_undo_takes_back_only_what_was_applied_and_keeps_the_users_edits(ws, root):
    run = ws.open()
    for command in (change(1, "one"), "true", f"{change(5, 'two')}; touch new"):
        run.sh(command)
    assert [(one.before.step, one.after.step, len(one.changes)) for one in run.prompts] == [(0, 2, 1), (2, 3, 2)]
    before = listing(root)
    assert run.undo().head.step == 2 and run.redo().head.step == 3 and listing(root) == before
    run.apply()
    bash(root, change(9, "mine"))
    run.undo()
    assert others(root / "a") == ["one", "mine"] and not (root / "new").exists() and others(run.read("a")) == ["one"]
    run.undo()
    assert others(root / "a") == ["mine"]
    with pytest.raises(sp.ShepherdError, match="no prompt to undo"):
        run.undo()
    run.redo().redo()
    assert others(root / "a") == ["one", "two", "mine"] and (root / "new").exists() and run.apply() == []
    run.undo(2).sh("touch other")
    with pytest.raises(sp.ShepherdError, match="nothing to redo"):
        run.redo()


def test_an_undo_that_conflicts_changes_nothing(ws, root):
    (run := ws.open()).sh(change(1, "one"))
    run.apply()
    bash(root, change(1, "mine"))
    for _ in range(2):
        head = run.head
        with pytest.raises(sp.Conflict, match="since changed"):
            run.undo()
        assert run.head == head and others(root / "a") == ["mine"]
        run.sync()


def test_an_agent_is_told_of_a_sync_and_forgets_an_undone_prompt(ws, root):
    @sp.task
    def work(repo: sp.GitRepo) -> str:
        """Do as asked."""

    seen = []

    def script(request):
        seen.append([message.text for message in request.messages])
        last = request.messages[-1]
        return "Done." if last.role == "tool" else call("bash", command=f"echo x >>made{len(seen)}")

    run = ws.run(work.options(model=Scripted(script)), ws.repo())
    bash(root, change(1, "mine"))
    assert [one.path for one in run.sync().changes] == ["a"] and run.status == "finished" and run.sync() is None
    run.say("More.").resume().wait()
    assert "The user has changed a." in seen[-1][-4] and [one.text for one in run.prompts] == ["Do as asked.", "More."]
    assert [[one.path for one in prompt.changes] for prompt in run.prompts] == [["made1"], ["made3"]]
    run.undo(files_only=True)
    assert [one.path for one in run.changes()] == ["made1"] and len(run.prompts) == 2
    assert run.undo(files_only=True).changes() == [] and others(run.read("a")) == ["mine"]
    assert len(run.redo().redo().changes()) == 2
    run.undo().say("Other.").resume().wait()
    assert "More." not in seen[-1] and "Other." in seen[-1] and run.status == "finished"


def test_a_sync_is_not_the_runs_work_even_after_a_revert_a_fork_or_an_unapply(ws, root):
    (run := ws.open()).sh(change(1, "one"))
    run.apply()
    bash(root, f"{change(5, 'mine')}; rm README; echo new >mine")
    run.sync()
    assert others(run.read("a")) == ["one", "mine"] and [one.path for one in run.changes()] == ["a"]
    assert [line for line in run.diff().splitlines()[3:] if line[0] in "+-"] == ["-line 1", "+one"]
    run.unapply()
    assert [one.path for one in run.apply()] == ["a"] and others(root / "a") == ["one", "mine"]
    bash(root, change(5, "mine again"))
    (fork := run.fork()).sh(change(11, "fork"))
    fork.apply()
    assert others(root / "a") == ["one", "mine again", "fork"]
    run.revert(0).apply()
    assert others(root / "a") == ["mine again", "fork"] and (root / "mine").exists() and not (root / "README").exists()
    run.sync()
    assert run.read("a") == (root / "a").read_bytes() and run.changes() == [] and run.apply() == []


def test_a_synced_run_survives_gc_and_a_bundle(ws, root, tmp_path):
    from shepherd.admin import maintenance

    (run := ws.open(name="one")).sh(change(1, "one"))
    for number in (5, 9):
        bash(root, change(number, "mine"))
        run.sync()
    diff, store = run.diff(), internal.history(ws).store
    run.close()
    maintenance.gc(store)
    assert run.diff() == diff and not maintenance.check(store).damage
    bundle.export(store, [internal.record(run)], tmp_path / "run.bundle")
    (other := tmp_path / "other").mkdir()
    subprocess.run(
        [sys.executable, "-m", "shepherd", "import", tmp_path / "run.bundle", "-C", other], env=environment(), check=True
    )
    with sp.workspace(other) as there:
        assert there.get("one").diff() == diff


def test_a_conflict_has_both_versions_and_either_side_can_resolve_it(ws, root):
    (run := ws.open()).sh(f"{change(1, 'theirs')}; printf 'r\\0' >bin")
    bash(root, f"{change(1, 'mine')}; printf 'u\\0' >bin")
    with pytest.raises(sp.Conflict, match="< mine\n    > theirs") as caught:
        run.apply()
    text, binary = caught.value.conflicts
    assert text.hunks == (("mine\n", "theirs\n"),) and (binary.ours, binary.theirs) == (b"u\0", b"r\0")
    with pytest.raises(sp.Conflict, match="< theirs\n    > mine"):
        run.sync()
    run.apply(markers=True)
    assert others(root / "a") == ["<<<<<<< in your directory", "mine", "=======", "theirs", ">>>>>>> in the run"]
    assert (root / "bin~theirs").read_bytes() == b"r\0" and run.apply() == []
    run.unapply()
    run.sync(markers=True)
    assert others(run.read("a"))[1::2] == ["theirs", "mine"] and run.read("bin~theirs") == b"u\0"
    run.sh("sed -i '1,5c both' a; mv bin~theirs bin")
    assert [one.path for one in run.apply()] == ["a"] and others(root / "a") == ["both"]


@pytest.mark.parametrize("mover", ["user", "run"])
@pytest.mark.parametrize("verb", ["apply", "sync", "merge"])
def test_merges_follow_renames(ws, root, mover, verb):
    run, other = ws.open(), ws.open()
    move, edit = f"mkdir -m 700 d; mv a d/b; {change(1, 'moved', 'd/b')}", change(9, "edited")
    run.sh(move if mover == "run" else edit)
    (other.sh if verb == "merge" else lambda command: bash(root, command))(edit if mover == "run" else move)
    run.merge(other) if verb == "merge" else getattr(run, verb)()
    run.apply()
    assert others(root / "d/b") == ["moved", "edited"] and not (root / "a").exists()
    assert (root / "d").stat().st_mode & 0o777 == 0o700 and run.apply() == []


@pytest.mark.parametrize("made", ["mkdir a; echo new >a/file", "ln -s README a"])
def test_what_replaced_a_file_does_not_follow_its_rename(ws, made):
    mover, other = ws.open(), ws.open()
    mover.sh("mv a b")
    other.sh(f"rm a; {made}")
    for ours, theirs in ((mover, other), (other, mover)):
        with pytest.raises(sp.Conflict) as refused:
            ours.merge(theirs)
        assert [clash.path for clash in refused.value.conflicts] == ["a"]


def test_a_part_and_a_dry_run(ws, root):
    (run := ws.open()).sh(f"{change(1, 'one')}; mkdir -p d/e; touch d/e/f d/g; rm README")
    before = listing(root)
    planned = run.apply(dry_run=True)
    assert listing(root) == before and [one.path for one in run.apply(["d/e", "README"])] == ["README", "d/e/f"]
    with pytest.raises(sp.ShepherdError, match="has no nowhere"):
        run.apply(paths=["nowhere"])
    assert [one.path for one in run.fork().apply()] == ["a", "d/g"] and len(planned) == 4


def test_a_live_run_holds_back_only_the_file_that_conflicts(ws, root, caplog):
    (run := live(ws)).sh(change(1, "one"))
    assert others(root / "a") == ["one"]
    bash(root, f"{change(5, 'mine')}; echo mine >README")
    run.sh(f"{change(5, 'theirs')}; touch new")
    assert (root / "new").exists() and others(root / "a") == ["one", "mine"] and "< mine" in caplog.text
    run.say("Next.")
    assert run.read("README") == b"mine\n" and internal.record(run).info.held == ("a",)
    run.sh("touch more")
    assert others(root / "a") == ["one", "mine"] and caplog.text.count("Held back") == 1
    run.sh(change(5, "mine"))
    assert internal.record(run).info.held == ()
    run.fork().sh("touch fork")
    run.revert(1)
    assert (
        sorted(path.name for path in root.glob("[!.]*")) == ["README", "a", "src"]
        and (root / "README").read_text() == "mine\n"
    )


@pytest.mark.namespaces
def test_a_sync_reaches_a_directory_that_the_run_may_only_read(ws, root):
    (run := ws.open(ws.repo(), ws.repo("src", sp.ReadOnly))).sh("sleep 100 &")
    (root / "src/app.py").write_text("x = 2\n")
    run.sync()
    assert run.sh("cat src/app.py").stdout == "x = 2\n" and len(run.processes()) == 1


def test_a_sync_brings_the_users_commits(ws, root, git):
    (run := ws.open()).sh(change(1, "one"))
    bash(root, "echo more >>README; git commit -qam mine")
    run.sync()
    assert run.sh("git log --format=%s; git status -s").stdout == "mine\nfirst\n M a\n"
    run.sh("git commit -qam theirs")
    bash(root, "echo more >>README; git commit -qam again")
    run.sync()
    assert run.sh("git log -1 --format=%s; git log -1 --format=%s user/main; git fsck").stdout == "theirs\nagain\n"
    assert run.sync() is None and [one.path for one in run.apply(commits=True)] == ["a"]
    assert git("log --format=%s").split() == ["theirs", "again", "mine", "first"] and git("status -s") == ""
    assert run.apply(commits=True) == [] and git("rev-list --count HEAD") == "4"


def test_the_runs_commits_come_as_they_are_and_staged_work_stays(ws, root, git):
    run = ws.open()
    head = run.sh(f"{change(1, 'one')}; git commit -qam one; touch loose; git rev-parse HEAD").stdout.strip()
    bash(root, f"echo mine >README; {change(9, 'mine')}; git add -u")
    with pytest.raises(sp.Conflict, match="staged"):
        run.apply(commits=True)
    git("reset -q a")
    run.apply(commits=True, dry_run=True)
    assert git("rev-list --count HEAD") == "1" and not (root / "loose").exists()
    run.apply(commits=True)
    assert git("rev-parse HEAD") == head and git("status -s").splitlines() == ["M  README", " M a", "?? loose"]


def test_blame_follows_a_rename_and_knows_the_users_lines(ws, root):
    (run := ws.open()).sh(change(2, "one"))
    bash(root, change(4, "mine"))
    run.sync()
    run.sh("mv a b; printf last >>b")
    run.sh("sed -i 1d b")
    found = run.blame("b")
    assert [line.text for line in found] == run.read("b").decode().splitlines()
    assert [line.step for line in found] == [1, 0, 2, *[0] * 8, 3]
    assert [line.prompt and line.prompt.text[:5] for line in found[:3]] == ["$ sed", None, None]
    with pytest.raises(sp.ShepherdError, match="No file"):
        run.blame("a")


def test_bisect_skips_and_leaves_no_fork(ws):
    run = ws.open()
    for number in range(1, 10):
        run.sh(f"echo {number} >n")
    assert run.bisect("test $(cat n || echo 0) -lt 6").step == 6
    assert run.bisect(lambda fork: {4: 125}.get(fork.head.step, fork.head.step < 7)).step == 7
    for check, why in [("true", "passes"), ("false", "step 0"), (lambda fork: 125 if fork.head.step < 9 else 1, "one of")]:
        with pytest.raises(sp.ShepherdError, match=why):
            run.bisect(check)
    assert [row.id for row in ws._history.store.runs()] == [run.id] and run.head.step == 9


def test_only_the_user_gives_a_fork_more_grants(ws):
    run = ws.open()
    fork = run.fork(grant=[ws.network("example.com")])
    assert fork.fork().sh("echo $https_proxy").stdout.startswith("http://") and run.sh("echo $https_proxy").stdout == "\n"

    @sp.task
    def greedy(other: sp.May[sp.Run, sp.ReadWrite], network: sp.Network) -> None:
        other.fork(grant=[network])

    assert isinstance(ws.run(greedy, run, ws.network("example.com")).error, sp.Denied)
    with pytest.raises(sp.ShepherdError, match="cannot be granted"):
        run.fork(grant=[ws.repo()])


@pytest.mark.namespaces
def test_a_granted_local_port_is_reached_by_plain_tcp(ws):
    with socket.create_server(("127.0.0.1", 0)) as granted, socket.create_server(("127.0.0.1", 0)) as other:
        port, closed = granted.getsockname()[1], other.getsockname()[1]
        threading.Thread(target=lambda: granted.accept()[0].sendall(b"hello\n"), daemon=True).start()
        run = ws.open(ws.network(f"localhost:{port}"))
        result = run.sh(f"head -1 </dev/tcp/127.0.0.1/{port}")
        assert result.stdout == "hello\n" and [note["host"] for note in result.notes] == [f"localhost:{port}"]
        assert run.sh(f"head -1 </dev/tcp/127.0.0.1/{closed}").exit_code
