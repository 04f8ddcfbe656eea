"""Every kind of file, through commit, fork, revert and apply."""

import itertools
import os
import shutil
import sys

import pytest
from disk import bash, committed, git, listing, ok, paths, python, recorded, seen
from support import need

import shepherd as sp
from shepherd.testing import Scripted, call

ODD = rf"""
ln -s nowhere dangling; ln -s /etc/hostname absolute; ln -s loop loop; ln -s src to-directory
mkdir -p empty/inner; mkdir -m 700 closed; mkfifo fifo
echo secret >private; chmod 600 private; echo true >tool; chmod 755 tool; echo kept >frozen; chmod 444 frozen
echo old >old; touch -t 200102030405 old; : >nothing
echo 1 >'with space'; echo 2 >$'new\nline'; echo 3 >./-dash; echo 4 >'quo"te\back'; echo 5 >ünï; echo 6 >.wh.name
echo 7 >{"n" * 255}; {python("import socket; socket.socket(socket.AF_UNIX).bind('socket')")}
""" + (r"echo 8 >$'bad\xff\xfe'" if sys.platform == "linux" else "")
MAKE = {
    "file": "echo {0} >x",
    "directory": "mkdir -p x/in; echo {0} >x/in/{0}",
    "link": "ln -s src/{0} x",
    "fifo": "mkfifo x",
}
FILL = "for n in $(seq 50); do echo $n >src/$n; done"  # Enough to have the step sealed as a layer.


def test_revert_undoes_a_write_an_edit_and_a_removal(ws, root):
    bash(root, "echo 1 >b; echo c >c")
    run = ws.open()
    changes = run.sh("echo x >a; sed -i.bak s/1/2/ b; rm c b.bak").changes
    assert [(change.path, change.kind) for change in changes] == [("a", "added"), ("b", "modified"), ("c", "deleted")]
    assert seen(run.revert(0), times=True) == listing(root, times=True)


def test_odd_files_at_the_start_are_kept(ws, root):
    bash(root, ODD)
    before = listing(root, times=True)
    run = ws.open()
    assert recorded(run.head, times=True) == seen(run, times=True) == seen(run.fork(), times=True) == before
    assert run.changes() == run.apply() == []
    ok(run, "rm -rf ./* .wh.name")
    run.apply()
    assert listing(root) == {} and os.path.exists(root / "socket")
    run.unapply()
    assert listing(root, times=True) == before


@pytest.mark.parametrize("sealed", [False, True])
def test_odd_files_made_by_a_step_are_kept(ws, root, sealed):
    before, run = listing(root), ws.open()
    ok(run, f"set -e; {FILL if sealed else ''}\n{ODD}")
    made = seen(run, times=True)
    assert len(made) >= len(before) + 19 and made["old"][3] < 1e18
    fork = run.fork()
    assert recorded(run.head, times=True) == seen(fork, times=True) == made
    assert fork.sh("test -e socket").exit_code == 1
    run.apply()
    assert listing(root, times=True) == made
    run.unapply()
    assert listing(root) == before


def test_odd_files_are_kept_through_a_bundle(ws, root, tmp_path):
    from shepherd.store.bundles import bundle

    run = ws.open(name="odd")
    ok(run, ODD)
    bundle.export(ws._history.store, [run._record], tmp_path / "bundle")
    with sp.workspace(root, store=tmp_path / "other", backend=ws.backend) as other:
        bundle.load(other._history.store, tmp_path / "bundle")
        assert seen(other.get("odd").fork(), times=True) == seen(run, times=True)


@pytest.mark.parametrize(("old", "new"), list(itertools.product(MAKE, repeat=2)))
def test_each_kind_replaced_by_each_other(ws, root, tmp_path, old, new):
    (plain := tmp_path / "plain").mkdir()
    bash(plain, f"cp -Rp {root}/. .; {MAKE[new].format('new')}")
    bash(root, MAKE[old].format("old"))
    before, run = listing(root), ws.open()
    ok(run, f"rm -r x; {MAKE[new].format('new')}")
    assert recorded(run.head) == seen(run.fork()) == listing(plain)
    if run.apply():
        assert listing(root) == listing(plain)
        run.unapply()
    else:
        assert old == new == "fifo"
    assert listing(root) == seen(run.revert(0)) == before


@pytest.mark.parametrize("sealed", [False, True])
def test_a_directory_can_be_renamed(ws, root, sealed):
    committed(root)
    run = ws.open()
    ok(run, f"mkdir d; echo x >d/f; {FILL if sealed else ''}")
    for one in (run.fork(), run):
        ok(one, python("import os; os.rename('d', 'e')"))
        ok(one, "git mv src lib")
        assert ok(one.fork(), "cat e/f lib/app.py; test ! -e d -a ! -e src") == "x\nx = 1\n"


def test_a_directory_made_again_does_not_show_its_old_files(ws):
    run = ws.open()
    ok(run, f"rm -r src; mkdir src; {FILL}")
    ok(run, "rm -r src; mkdir src; touch src/only")
    assert ok(run, "ls src") == ok(run.fork(), "ls src") == "only\n"
    assert "app.py" not in ok(run.fork(1), "ls src")


def test_hard_links_hold_in_a_run_and_are_copies_in_a_fork(ws):
    run = ws.open()
    ok(run, "echo 1 >a; ln a b")
    assert paths(run.sh("echo 2 >>a; cmp a b").changes) == ["a", "b"]
    assert ok(run.fork(1), "cat a b") == "1\n1\n"
    assert ok(run.revert(1), "cat a b") == "1\n1\n"


def test_equal_files_are_not_one_file(ws, root):
    bash(root, "echo same >a; cp -p a b")
    assert ok(ws.open(), "cp a b; echo more >>a; cat b") == "same\n"


def test_a_rewrite_with_the_same_size_and_time_is_seen(ws, root):
    rewrite = "touch -r README stamp; echo {} >README; touch -r stamp README; rm stamp"
    run = ws.open()
    for word in ("HELLO", "jello", "cello"):
        assert paths(run.sh(rewrite.format(word)).changes) == ["README"]
        assert run.read("README") == f"{word}\n".encode()
    bash(root, rewrite.format("yello"))
    assert ws.open().read("README") == b"yello\n"


def test_files_closed_to_their_owner_are_kept(ws):
    run = ws.open()
    ok(run, "mkdir -p d/e; echo x >d/e/f; chmod 0 d/e/f d/e; chmod 500 d")
    assert run.read("d/e/f") == b"x\n"
    assert ok(run.fork(), "ls -ld d/e | cut -c-10; chmod -R u+rwx d; cat d/e/f") == "d---------\nx\n"
    assert ok(run.revert(0), "ls") == "README\nsrc\n"


def test_ignored_dependencies_are_usable(ws, root):
    bash(
        root,
        f"{sys.executable} -m venv --without-pip .venv; mkdir -p node_modules/.bin; echo '.venv\nnode_modules' >.gitignore",
    )
    bash(
        root, "printf '#!/bin/sh\necho tool' >node_modules/tool; chmod +x node_modules/tool; ln -s ../tool node_modules/.bin"
    )
    (next(root.glob(".venv/lib/*/site-packages")) / "dependency.py").write_text("print('imported')")
    run = ws.open()
    assert ok(run.fork(), ".venv/bin/python -c 'import dependency'; node_modules/.bin/tool") == "imported\ntool\n"


def test_a_worktree_is_usable_and_its_repository_untouched(ws, root, tmp_path):
    committed(root)
    git(root, "worktree", "add", "-q", "../tree")
    before = listing(root)
    with sp.workspace(tmp_path / "tree", backend=ws.backend) as linked:
        run = linked.open()
        assert ok(run, "git status --short") == ""
        ok(run, "echo more >>README; git -c user.name=a -c user.email=a@example.com commit -qam second")
        assert ok(run.fork(), "git log --format=%s") == "second\nfirst\n"
        assert paths(run.apply()) == ["README"]
    assert listing(root) == before


def test_a_new_repository_is_in_the_diff_the_fork_and_the_apply(ws, root):
    need(shutil.which("git"), "git")
    (root / ".gitignore").write_text("config\nrefs/\n")
    committed(root)
    before, run = listing(root), ws.open()
    ok(run, "git init -q app; echo x >app/f")
    assert "+++ b/app/f" in run.diff() and ".git/" not in run.diff()
    assert ok(run.fork(), "git -C app status --short") == "?? f\n"
    run.apply()
    assert git(root / "app", "status", "--short").stdout == b"?? f\n" and (root / "app/.git/config").exists()
    run.unapply()
    assert listing(root) == before


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\r\nold\r\nb\r\n", b"a\r\nnew\r\nb\r\n"),
        (b"a\r\nold\nb\r", b"a\r\nnew\nb\r"),
        (b"\xef\xbb\xbfold\n", b"\xef\xbb\xbfnew\n"),
        (b"caf\xe9 old \xff\n", b"caf\xe9 new \xff\n"),
        (b"a\nold", b"a\nnew"),
        ("\ufeffold\r\n".encode("utf-16-le"), "\ufeffnew\r\n".encode("utf-16-le")),
    ],
)
def test_the_edit_tool_changes_no_other_byte(ws, root, before, after):
    @sp.task(model=Scripted([call("edit", path="f", old="old", new="new"), "done"]))
    def change(repo: sp.GitRepo) -> str:
        """Edit the file."""

    (root / "f").write_bytes(before)
    (root / "f").chmod(0o751)
    ws.run(change, ws.repo()).apply()
    assert listing(root)["f"] == ("f", 0o751, after)
