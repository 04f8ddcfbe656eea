"""The user's directory: it changes only in `apply`, wholly or not at all."""

import itertools
import os
import shutil
import subprocess
import sys
import time

import pytest
import support
from disk import bash, committed, git, listing, ok, paths
from support import killed_at

import shepherd as sp
from shepherd.history import diffs
from shepherd.store.worktree import swap

TEN = "".join(f"{n}\n" for n in range(1, 11))
WIDE = "echo new >>README; rm -r src; mkdir -p lib/in; echo f >lib/in/f; ln -s README link; chmod 700 keep; echo 2 >keep/a"


def edit(path, old, new):
    path.write_text(path.read_text().replace(f"{old}\n", f"{new}\n", 1))


def change(run, path, old, new):
    run.write(path, run.read(path).decode().replace(f"{old}\n", f"{new}\n", 1))


@pytest.fixture
def run(ws, root):
    (root / "a").write_text(TEN)
    bash(root, "mkdir keep; echo 1 >keep/a")
    return ws.open(name="work")


def test_a_later_edit_is_seen_only_by_the_next_run(ws, root, run):
    (root / "README").write_text("edited\n")
    assert ok(run, "cat README") == ok(run.fork(0), "cat README") == "hello\n"
    assert ok(ws.open(), "cat README") == "edited\n"


def test_both_edits_merge_and_unapply_removes_only_the_runs(root, run):
    change(run, "a", 2, "agent")
    edit(root / "a", 9, "user")
    (root / "b").write_text("mine")
    before = listing(root)
    assert paths(run.apply()) == ["a"]
    assert (root / "a").read_text() == TEN.replace("2\n", "agent\n").replace("9\n", "user\n")
    assert run.apply() == []
    edit(root / "a", 6, "later")
    assert paths(run.unapply()) == ["a"]
    assert listing(root) == before | {"a": (*before["a"][:2], before["a"][2].replace(b"6", b"later"))}
    with pytest.raises(sp.ShepherdError, match="no apply to take back"):
        run.unapply()


@pytest.mark.parametrize(
    ("agent", "user", "says"),
    [
        ("sed 's/^4/agent/' a >t; mv t a", "sed 's/^4/user/' a >t; mv t a", "a, line 4: changed differently"),
        ("rm a", "echo more >>a", "a: changed in your directory, and deleted in the run"),
        ("echo more >>a", "rm a", "a: deleted in your directory, and changed in the run"),
        ("echo 1 >n", "printf '2\n3\n' >n", "n, lines 1-2: added differently"),
        ("mkdir n; touch n/f", "echo 2 >n", "n: a file in your directory, and a directory in the run"),
        ("echo 1 >n", "mkdir n; touch n/f", "n: a directory in your directory, and a file in the run"),
        ("rm -r src; echo 1 >src", "touch src/mine", "src: a directory in your directory, and a file in the run"),
        ("rm -r src", "echo 2 >>src/app.py", "src/app.py: changed in your directory"),
        (r"printf '\0' >>a", "echo 0 >t; cat a >>t; mv t a", "a: changed on both sides, and binary"),
    ],
)
def test_a_conflict_is_named_and_nothing_is_written(root, run, agent, user, says):
    ok(run, f"echo more >>README; {agent}")
    bash(root, user)
    before = listing(root, times=True)
    with pytest.raises(sp.Conflict, match=says) as caught:
        run.apply()
    assert len(caught.value.conflicts) == 1 and listing(root, times=True) == before


def test_unapply_refuses_to_lose_a_later_edit(root, run):
    run.write("new", "agent\n")
    run.apply()
    (root / "new").write_text("user\n")
    with pytest.raises(sp.Conflict, match="new: changed in your directory"):
        run.unapply()
    assert (root / "new").read_text() == "user\n"


def test_a_removed_directory_keeps_what_the_user_put_there(root, run):
    ok(run, "rm -r src")
    (root / "src/mine").touch()
    run.apply()
    assert os.listdir(root / "src") == ["mine"]


def test_applies_follow_a_run_and_are_taken_back_in_turn(root, run):
    states = [listing(root)]
    for command in ("echo one >a; echo 1 >n; rm -r src", "echo two >a; rm n; mkdir src; touch src/b", "echo three >a"):
        ok(run, command)
        run.apply()
        states.append(listing(root))
    assert (root / "a").read_text() == "three\n" and not (root / "n").exists() and os.listdir(root / "src") == ["b"]
    run.revert(0).apply()
    assert listing(root) == states[0]
    for state in reversed(states):
        run.unapply()
        assert listing(root) == state


def test_a_fork_of_an_applied_run_applies_on_top(root, run):
    change(run, "a", 2, "first")
    run.apply()
    change(fork := run.fork(), "a", "first", "second")
    fork.apply()
    assert (root / "a").read_text() == TEN.replace("2\n", "second\n")


def test_what_the_user_undid_by_hand_is_applied_again(root, run):
    change(run, "a", 2, "agent")
    ok(run, "mkdir n; touch n/f; rm -r src")
    run.apply()
    after = listing(root)
    (root / "a").write_text(TEN)
    bash(root, "rm -r n; mkdir src; echo 'x = 1' >src/app.py")
    run.apply()
    assert listing(root) == after


def test_a_rewritten_file_is_newer_than_what_was_built_from_it(root, run):
    run.write("a", "new")
    for act in (run.apply, run.unapply):
        time.sleep(0.02)
        (root / "built").write_text("")
        act()
        assert (root / "a").stat().st_mtime_ns >= (root / "built").stat().st_mtime_ns


def test_a_git_directory_that_existed_is_never_written(ws, root):
    committed(root)
    committed(root / "src")
    before, run = listing(root), ws.open()
    ok(run, "mkdir .git/hooks; echo evil >.git/hooks/x; echo '[x]' >>.git/config; rm -rf src/.git; echo 2 >>README")
    ok(run, "git -c user.name=a -c user.email=a@example.com commit -qm second README")
    assert paths(run.changes(all=True)) == paths(run.apply(all=True)) == ["README"]
    assert listing(root) == before | {"README": (*before["README"][:2], b"hello\n2\n")}
    ok(run, "rm -rf src; ln -s README src")
    with pytest.raises(sp.Conflict, match=r"src/\.git: a repository"):
        run.apply()


def test_nor_one_that_the_user_made_meanwhile(root, run):
    ok(run, "mkdir -p .git/hooks; echo evil >.git/hooks/x; touch f")
    committed(root)
    assert paths(run.apply(all=True)) == ["f"]


def test_unapply_leaves_a_repository_that_has_been_used(root, run):
    ok(run, "git init -q app; echo x >app/f")
    run.apply()
    committed(root / "app")
    assert paths(run.unapply()) == ["app/f"]
    assert git(root / "app", "show", "HEAD:f").stdout == b"x\n"


def test_the_store_is_never_written(ws, root, tmp_path):
    with sp.workspace(root, store=root / "data/store", backend=ws.backend) as inner:
        run = inner.open()
        ok(run, "mkdir -p .shepherd data/store; echo x | tee .shepherd/planted data/store/planted")
        with pytest.raises(sp.ShepherdError, match="where the store is"):
            run.apply(all=True)
    assert not (root / "data/store/planted").exists() and not (root / ".shepherd/planted").exists()


def test_ignored_files_are_left_out_counted_and_taken_on_request(ws, root):
    bash(root, "echo '*.log\nbuild/\n!keep.log' >.gitignore; echo 1 >old.log; echo 1 >tracked.log")
    committed(root)
    git(root, "add", "-f", "tracked.log")
    run = ws.open()
    ok(run, "mkdir build cache only; echo '*' >cache/.gitignore; touch build/a only/x.log; echo 2 | tee *.log keep.log")
    assert paths(run.changes()) == ["keep.log", "tracked.log"] and "old.log" not in run.diff()
    assert diffs.left_out(ws._history.store, run.trace[0], run.head) == 4 and "old.log" in run.diff(all=True)
    assert paths(run.apply()) == ["keep.log", "tracked.log"]
    assert paths(run.apply(all=True)) == ["build/a", "cache/.gitignore", "old.log", "only/x.log"]
    assert run.apply() == []


def test_rules_that_the_run_could_not_see_still_hold(ws, root, tmp_path):
    bash(tmp_path, "mkdir -p .git/info; echo '*.tmp' >.git/info/exclude; echo /project/src/out >.gitignore")
    (root / ".gitignore").write_text("*.log")
    run = ws.open(ws.repo("src"))
    ok(run, "cd src; touch a.log a.tmp out kept")
    assert paths(run.apply()) == ["src/kept"] and (root / "README").exists()


def test_a_run_cannot_hide_an_edit_by_ignoring_it(run):
    ok(run, "echo src >.gitignore; echo 2 >>src/app.py; touch src/new")
    assert paths(run.changes()) == [".gitignore", "src/app.py"]


@pytest.mark.parametrize("command", ["echo 2 >src/app.py", "touch src/new", "rm src/app.py", "chmod 700 src", "rm -r src"])
def test_nothing_is_written_through_a_link(root, run, tmp_path, command):
    ok(run, command)
    bash(root, "mkdir ../outside; mv src ../outside; ln -s ../outside/src src")
    before = listing(tmp_path, times=True)
    with pytest.raises(sp.Conflict, match="src"):
        run.apply()
    assert listing(tmp_path, times=True) == before


def test_an_edit_during_the_apply_is_not_lost(root, run, monkeypatch):
    ok(run, WIDE)
    forward, before = swap._Swap.forward, listing(root)
    monkeypatch.setattr(swap._Swap, "forward", lambda self: ((root / "README").write_text("saved"), forward(self)))
    with pytest.raises(sp.ShepherdError, match="README changed just now"):
        run.apply()
    assert listing(root) == before | {"README": (*before["README"][:2], b"saved")}


def test_owners_stay_and_no_set_id_bit_is_gained(root, run):
    ok(run, "echo 1 | tee README new; chmod 4755 new")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    for path in (root, root / "README"):
        os.chown(path, *owner)
    run.apply()
    assert {((root / name).stat().st_uid, (root / name).stat().st_gid) for name in ("README", "new")} == {owner}
    assert listing(root)["new"][1] == 0o755


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_closed_directory_stops_the_whole_apply(root, run):
    ok(run, "echo 2 | tee README src/app.py")
    (root / "src").chmod(0o555)
    before = listing(root, times=True)
    with pytest.raises(sp.ShepherdError, match=r"Cannot change .*/src: Permission denied"):
        run.apply()
    assert listing(root, times=True) == before


def test_all_works_with_no_git_and_an_empty_home(ws, root, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "cat", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))
    code = f"""import shepherd as sp
with sp.workspace(backend={ws.backend!r}) as ws:
    run = ws.open(); fork = run.fork(); fork.write("README", "new"); run.merge(fork); run.apply(); print(run.diff())"""
    environment = {"PATH": str(tools), "HOME": str(tmp_path / "nowhere"), "PYTHONPATH": support.SOURCE}
    done = subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True)
    assert "+new" in done.stdout and (root / "README").read_text() == "new", done.stderr


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_point_leaves_all_or_nothing(ws, root, run):
    ok(run, WIDE)
    before, _, after, _ = listing(root), run.apply(), listing(root), run.unapply()
    ws.close()
    ends = []
    for count in itertools.count():
        if not killed_at(count, lambda: sp.workspace(root).get("work").apply()):
            break
        killed_at(count % 5, lambda: sp.workspace(root))  # Recovery may be cut off too.
        with sp.workspace(root) as again:
            ends.append([before, after].index(listing(root)))
            if ends[-1]:
                again.get("work").unapply()
        assert listing(root) == before
    assert ends == sorted(ends) and ends.count(0) > 10 and ends.count(1) > 3


def test_recovery_keeps_an_edit_made_after_the_kill(root, run, monkeypatch, caplog):
    ok(run, "echo agent | tee README a")
    with monkeypatch.context() as patch:
        patch.setattr(swap._Swap, "_sync", lambda self: 1 / 0)
        patch.setattr(swap._Swap, "settle", lambda self: None)
        with pytest.raises(ZeroDivisionError):
            run.apply()
    (root / "README").write_text("typed since")
    sp.workspace(root).close()
    assert (root / "README").read_text() == "typed since" and (root / "a").read_text() == TEN
    assert [path.read_text() for path in root.glob(".shepherd-*")] == ["hello\n"] and "README was edited" in caplog.text
