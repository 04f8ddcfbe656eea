"""Git's state, in a run and in the user's directory, is told from edits."""

import os
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
from disk import bash, git, listing, ok, paths, python
from support import need

import shepherd as sp
from shepherd.cli.main import main

BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")
LINES = "".join(f"{number}\n" for number in range(1, 21))


@pytest.fixture(autouse=True)
def home(tmp_path, root, monkeypatch):
    """The user's Git knows them, and their project has two commits, with the branch `old` at the first."""
    need(shutil.which("git"), "git")
    (path := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(path))
    (path / ".gitconfig").write_text('[user]\nname = A\nemail = a@example.com\n[protocol "file"]\nallow = always\n')
    bash(root, "git init -qb main; seq 20 >numbers; echo /ignored >.gitignore; git add -A; git commit -qm 1; git branch old")
    bash(root, "echo new >newer; sed -i 1s/1/one/ numbers; git add -A; git commit -qm 2")
    return path


def files(root):
    return {path: value for path, value in listing(root).items() if ".git" not in path.split("/")}


def text(root, *words):
    return git(root, *words).stdout.decode()


def dirty(root):
    bash(root, "echo mine >>README; mkdir notes ignored; echo mine >notes/todo; echo mine >ignored/key")
    return files(root)


@pytest.mark.parametrize(
    "command",
    [
        "git stash -u",
        "git stash -a",
        "git clean -fdx; git checkout -- .",
        "git reset --hard; git -C notes clean -f",
        "git restore README",
        "git checkout -qb side; git add -A; git commit -qm all; git checkout -q main",
        "echo 'git stash -u' >/tmp/s; true",
        "git checkout -qf old",
        "git reset -q --hard HEAD~",
        'git -C "$(git rev-parse --show-toplevel)" checkout -- .',
        "git -c alias.co=checkout co -- .",
        "echo 'git reset --hard' >/tmp/s",
        "git add -A; git commit -qm all; git revert --no-edit HEAD",
    ],
)
@pytest.mark.parametrize("all", [False, True])
def test_what_git_does_in_a_run_is_no_edit(ws, root, command, all, caplog):
    before = dirty(root)
    run = ws.open()
    ok(run, command.replace("/tmp/s", "$HOME/s"))
    ok(run, "test ! -e ~/s || sh ~/s")
    ok(run, "echo run >added")
    assert paths(run.apply(all)) == ["added"] and "no edit" in caplog.text
    assert files(root) == before | {"added": ("f", 0o644, b"run\n")}


@pytest.mark.parametrize(
    "command", ["echo 'to undo, use git clean' | tee -a README notes/todo", "echo run >>README; git stash list"]
)
def test_only_naming_a_git_command_is_an_edit(ws, root, command, caplog):
    dirty(root)
    ok(run := ws.open(), command)
    assert run.apply() and (root / "README").read_bytes() == run.read("README") and not caplog.text


def test_an_aborted_merge_keeps_the_users_resolution(ws, root):
    bash(root, "git checkout -q old; sed -i 1s/1/uno/ numbers; git commit -qam 3; ! git merge main; echo resolved >numbers")
    ok(run := ws.open(), "git add numbers; git merge --abort")
    run.apply()
    assert (root / "numbers").read_text() == "resolved\n"


def test_export_leaves_out_what_the_user_ignores_everywhere(ws, root, home):
    bash(home, "mkdir -p .config/git; echo '*.env' >.config/git/ignore")
    bash(root, "echo SECRET >a.env")
    ok(ws.open(name="one"), "echo run >added; cp a.env b.env")
    assert not main(["-C", str(root), "export", "one", "--git", "out"])
    assert text(root, "diff", "--name-only", "main", "out") == "added\n"


def test_a_folder_gets_no_token_of_its_repository(folder, root, tmp_path):
    bash(tmp_path, "git init -q lib; cd lib; echo lib >code; echo .env >.gitignore; git add .; git commit -qm lib")
    bash(root, f"git submodule -q add {tmp_path}/lib lib; git commit -qm sub; echo SECRET >lib/.env")
    for place in (root, root / "lib"):
        bash(place, "git config http.extraHeader 'Authorization: SECRET'; git remote add up https://a:SEC/RET@example.com/r")
    with sp.workspace(folder, backend=BACKEND) as ws:
        said = ok(
            ws.open(), "git config -l; git -C ../../lib config -l; cat ../../lib/.env; git status --porcelain; echo end"
        )
    assert "RET" not in said and said.count("https://example.com/r") == 2 and " lib" not in said


def test_force_takes_the_files_as_they_are_and_unapply_takes_that_back(ws, root):
    before = dirty(root)
    ok(run := ws.open(), "git stash -u")
    assert paths(run.apply(force=True)) == ["README", "notes/todo"] and not (root / "notes").exists()
    run.unapply()
    assert files(root) == before


def test_a_stash_that_is_popped_changes_nothing(ws, root, caplog):
    dirty(root)
    run = ws.open()
    for command in ("echo run >>README", "git stash -u", "git stash pop", "rm notes/todo"):
        ok(run, command)
    assert paths(run.apply()) == ["README", "notes/todo"] and (root / "README").read_text() == "hello\nmine\nrun\n"
    assert not caplog.text


def test_an_edit_on_an_older_branch_is_merged(ws, root, caplog):
    ok(run := ws.open(), "git checkout -q old && sed -i s/20/twenty/ numbers && git commit -qam edit")
    assert paths(run.apply()) == ["numbers"] and (root / "newer").exists() and "switched from main to old" in caplog.text
    assert (root / "numbers").read_text() == LINES.replace("1", "one", 1).replace("20", "twenty")


def test_an_edit_that_clashes_with_stashed_work_is_refused(ws, root):
    before = dirty(root)
    ok(run := ws.open(), "git stash; echo run >>README")
    with pytest.raises(sp.Conflict, match=r"(?s)README.*force=True"):
        run.apply()
    assert files(root) == before


def test_a_stash_in_a_merged_run_is_no_edit_either(ws, root):
    dirty(root)
    ok(fork := (run := ws.open()).fork(), "git stash -u; echo run >added")
    run.merge(fork)
    assert paths(run.apply()) == ["added"]


def test_export_leaves_out_what_git_did_too(ws, root):
    dirty(root)
    ok(ws.open(name="one"), "git stash -u; git checkout -q old; echo run >added")
    assert not main(["-C", str(root), "export", "one", "--git", "out"])
    assert text(root, "diff", "--name-status", "out~", "out") == "A\tadded\n" and "mine" in text(root, "show", "out:README")


def test_an_unfinished_merge_in_the_run_is_refused(ws, root):
    run = ws.open()
    assert run.sh("git checkout -q old; sed -i 1s/1/uno/ numbers; git commit -qam 3; git merge main").exit_code
    with pytest.raises(sp.Conflict, match="middle of a Git merge"):
        run.apply()
    assert "numbers" in paths(run.apply(force=True))


def test_the_users_own_state_is_named(ws, root, caplog):
    ok(run := ws.open(), "echo run >added")
    bash(root, "git checkout -q old; sed -i 1s/1/uno/ numbers; git commit -qam 3; ! git merge main")
    run.apply()
    assert "began on main, and you are now on old" in caplog.text and "middle of a merge" in caplog.text


def test_unapply_waits_for_changes_that_were_stashed(ws, root):
    ok(run := ws.open(), "echo run >>README")
    run.apply()
    git(root, "stash")
    with pytest.raises(sp.ShepherdError, match="Pop the stash"):
        run.unapply()
    git(root, "stash", "pop")
    assert paths(run.unapply()) == ["README"]


@pytest.mark.parametrize("verb", ["apply", "discard"])
def test_commits_on_a_side_branch_are_named_and_can_be_fetched(ws, root, verb, capfd):
    ok(
        ws.open(name="one"),
        "git checkout -qb side; echo run >added; git add added; git commit -qm mine; git checkout -q main",
    )
    assert not main(["-C", str(root), verb, "one"])
    [command] = re.findall(r"commits on side.*To fetch: shepherd (.*--ref side)", capfd.readouterr().err)
    assert not main(["-C", str(root), *command.split()])
    assert text(root, "show", "NEW_BRANCH:added") == "run\n" and not git(root, "fsck", "--strict").stderr


def test_a_stash_can_be_fetched(ws, root, capfd):
    ok(ws.open(name="one"), "echo run >>README; git stash")
    assert not main(["-C", str(root), "export", "one", "--git", "kept", "--ref", "stash@{0}"])
    git(root, "stash", "apply", "kept")
    assert (root / "README").read_text() == "hello\nrun\n"
    assert main(["-C", str(root), "export", "one", "--git", "b", "--ref", "no"]) and "main, old" in capfd.readouterr().err


@pytest.fixture
def folder(root):
    bash(root, "mkdir -p apps/web node_modules/left; echo web >apps/web/page; git add apps; git commit -qm web")
    bash(root, "echo 1 >node_modules/left/index.js; echo SECRET >.env; printf 'node_modules\n.env\n' >.git/info/exclude")
    return root / "apps/web"


def test_a_folder_of_a_repository_has_its_git_and_its_packages(folder, root, caplog):
    with sp.workspace(folder, backend=BACKEND) as ws:
        run = ws.open()
        assert ok(run, "git status --porcelain; git log --format=%s; cat ../../node_modules/left/*") == "web\n2\n1\n1\n"
        assert run.sh("cat ../../.env").exit_code
        ok(run, "echo run >>page; echo run >>../../README")
        fork = run.fork()
        assert ok(fork, "git diff --name-only") == "README\napps/web/page\n"
        ok(fork, "git commit -qam run")
        assert paths(fork.apply()) == ["page"] and "also changed README" in caplog.text
        assert ok(fork.revert(0), "git status --porcelain; git log -1 --format=%s") == "web\n"
    assert (root / "README").read_text() == "hello\n"


def test_a_stash_in_a_folder_of_a_repository_is_no_edit(folder):
    bash(folder, "echo mine >>page; echo mine >todo")
    with sp.workspace(folder, backend=BACKEND) as ws:
        ok(run := ws.open(), "git stash -u; echo run >added")
        assert paths(run.apply()) == ["added"]


@sp.task
def peek(part: sp.GitRepo) -> int:
    return part.sh("git log || cat ../../.git/HEAD || { test -e ../../README && echo x >../../README; }").exit_code


@sp.task
def hand_down(repo: sp.GitRepo, part: sp.GitRepo) -> int:
    return peek(part)


def test_a_narrower_grant_gets_none_of_the_rest(folder):
    (folder / "part").mkdir()
    with sp.workspace(folder, backend=BACKEND) as ws:
        assert ws.run(peek, ws.repo("part")).result and ws.run(hand_down, ws.repo(), ws.repo("part")).result


@pytest.mark.parametrize("where", ["worktree", "folder", "part"])
def test_an_export_starts_from_the_commit_that_the_run_began_at(root, folder, tmp_path, where):
    if where == "worktree":
        git(root, "worktree", "add", "-b", "work", folder := tmp_path / "linked")
    (folder / "part").mkdir()
    with sp.workspace(folder, backend=BACKEND) as ws:
        ok(ws.open(ws.repo("part" if where == "part" else "."), name="one"), "echo run >part/added")
    bash(folder, 'echo mine >part/later; git add part; GIT_COMMITTER_DATE="$(($(date +%s) + 2)) +0000" git commit -qm later')
    assert not main(["-C", str(folder), "export", "one", "--git", "out"])
    git(folder, "merge", "out", "-m", "merge")
    assert sorted(os.listdir(folder / "part")) == ["added", "later"]


@pytest.mark.parametrize("how", ["add", "update"])
def test_a_submodule_that_the_run_fetched_works_for_the_user(root, tmp_path, monkeypatch, how):
    bash(tmp_path, "mkdir shown; git init -q shown/lib; cd shown/lib; echo lib >code; git add .; git commit -qm lib")
    monkeypatch.setenv("SHEPHERD_SHOW", str(tmp_path / "shown"))
    add = f"git submodule -q add {tmp_path}/shown/lib lib"
    if how == "update":
        bash(root, f"{add}; git commit -qm sub; git submodule -q deinit lib; rm -rf .git/modules")
    with sp.workspace(root, backend=BACKEND) as ws:
        ok(run := ws.open(), add if how == "add" else "git submodule update --init")
        ok(run, "git -C lib config core.fsmonitor 'touch /tmp/never'; git worktree add -q linked old")
        run.apply()
    assert text(root / "lib", "log", "--format=%s") == "lib\n" and text(root / "lib", "status", "--porcelain") == ""
    assert "fsmonitor" not in (root / "lib/.git/config").read_text() and not (root / "linked/.git").exists()
    git(root, "add", "-A")


@pytest.mark.parametrize("how", ["mv draft ignored/kept", "cp draft ignored/kept; rm draft", "mv draft a|mv a ignored/kept"])
def test_a_file_moved_to_an_ignored_place_is_in_one_place_or_the_other(ws, root, how):
    bash(root, "echo mine >draft")
    run = ws.open()
    for command in ("mkdir ignored", *how.split("|"), "echo junk >ignored/junk; echo run >>ignored/kept"):
        ok(run, command)
    assert paths(run.apply()) == ["draft", "ignored/kept"] and (root / "ignored/kept").read_text() == "mine\nrun\n"


def test_a_database_that_the_user_has_open_is_a_conflict(ws, root):
    bash(root, "echo '*.db-*' >>.gitignore")
    with closing(sqlite3.connect(root / "app.db")) as db:
        db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (x)")
    ok(
        run := ws.open(),
        python("import sqlite3; d = sqlite3.connect('app.db'); d.executescript('INSERT INTO t VALUES (1)'); d.close()"),
    )
    with closing(sqlite3.connect(root / "app.db")) as db:
        db.execute("SELECT * FROM t")
        with pytest.raises(sp.Conflict, match=r"app\.db: a database that is open"):
            run.apply()
    assert paths(run.apply()) == ["app.db"]


def test_a_pointer_never_replaces_a_file(root):
    need(shutil.which("git-lfs"), "git-lfs")
    bash(root, "git lfs install --skip-repo; git lfs track '*.bin'; seq 999 >a.bin; git add -A; git commit -qm lfs")
    with sp.workspace(root, backend=BACKEND) as ws:
        run = ws.open()
        assert ok(run, "touch a.bin; git status --porcelain; seq 9 >b.bin; git add b.bin; git show :b.bin").startswith(
            "version"
        )
        ok(run, "git show HEAD:a.bin >a.bin")
        assert paths(run.apply()) == ["b.bin"]
        ok(run, "cp a.bin c.bin")
        assert paths(run.apply()) == ["c.bin"] and (root / "c.bin").read_bytes() == (root / "a.bin").read_bytes()
        ok(run, "sed -i 's/sha256:../sha256:00/' a.bin")
        with pytest.raises(sp.Conflict, match="LFS pointer"):
            run.apply()
    assert (root / "a.bin").read_text().startswith("1\n2\n")


def test_with_no_git_program_nothing_is_lost(ws, root, monkeypatch):
    before = dirty(root)
    ok(run := ws.open(), "git clean -fd; echo run >added")
    monkeypatch.setenv("PATH", "/nowhere")
    assert paths(run.apply()) == ["added"] and before.items() <= files(root).items()
