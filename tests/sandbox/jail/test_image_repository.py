"""A repository that lies inside an image, as in SWE-bench."""

import random
import subprocess
import sys

import pytest
from image_files import as_archive, docker, layer, programs
from support import environment

import shepherd as sp
from shepherd.testing import Scripted, call
from shepherd.trace import commit as commits
from shepherd.trace import tree

pytestmark = pytest.mark.namespaces
FIX = "echo fixed >pkg/a.py; rm pkg/b.py; echo new >c.py; echo junk >c.pyc; git add -A; echo >/etc/other"


def git(directory, *words, given=None):
    words = ["git", "-c", "user.name=n", "-c", "user.email=n@example.com", *words]
    return subprocess.run(words, cwd=directory, input=given, check=True, text=True, capture_output=True).stdout


@pytest.fixture
def checkout(tmp_path):
    (top := tmp_path / "checkout/pkg").mkdir(parents=True)
    for name, text in {"a.py": "bug\n", "b.py": "b\n", "../.gitignore": "*.pyc\n"}.items():
        (top / name).write_text(text)
        (top / name).chmod(0o755)
    for words in (["init", "--template="], ["add", "."], ["commit", "-m", "first"]):
        git(top.parent, *words)
    return top.parent


@pytest.fixture
def image(tmp_path, checkout):
    files = {
        f"srv/testbed/{path.relative_to(checkout)}": None if path.is_dir() else path.read_bytes()
        for path in checkout.rglob("*")
    }
    tools = programs("bash", "cat", "mkdir", "rm", "mv", "git", "find")
    return as_archive(tmp_path / "image.tar", docker([tools, layer(files)], WorkingDir="/srv/testbed/"))


@sp.task
def solve(system: sp.System) -> str:
    """Fix the bug."""


def kinds(changes):
    return {change.path: change.kind for change in changes if not change.path.startswith(".git/")}


def test_it_has_changes_read_and_a_diff_that_git_applies(root, image, checkout):
    (root / ".gitignore").write_text("*.py\n")  # The user's rules have no say.
    with sp.workspace(root, image=image) as ws:
        run = ws.open(ws.system())
        done = run.sh(FIX)
        assert (done.exit_code, done.stderr) == (0, "")
        wanted = {"c.py": "added", "pkg/a.py": "modified", "pkg/b.py": "deleted"}
        assert {change.path: change.kind for change in run.changes()} == wanted
        assert kinds(run.changes(all=True)) == kinds(done.changes) == wanted | {"c.pyc": "added"}
        assert run.read("pkg/a.py") == run.read("/srv/testbed/pkg/a.py") == b"fixed\n"
        assert (run.trace[0].read("pkg/b.py"), run.read(".gitignore")) == (b"b\n", b"*.pyc\n")
        assert [line.step for line in run.blame("pkg/a.py")] == [1]
        git(checkout, "apply", given=run.diff())
        assert git(checkout, "status", "--short") == " M pkg/a.py\n D pkg/b.py\n?? c.py\n"
        assert run.undo().changes() == [] and kinds(run.redo().changes()) == wanted
        assert ws.open(ws.repo(), ws.system()).sh("cat README").stdout == ws.open().sh("cat README").stdout == "hello\n"


def test_it_never_reaches_the_users_directory(root, image):
    before = sorted(root.iterdir())
    with sp.workspace(root, image=image) as ws:
        run = ws.open(ws.system())
        run.sh(FIX)
        for verb in (run.apply, run.sync, lambda: run.undo(files_only=True)):
            with pytest.raises(sp.ShepherdError, match="works in its image's /srv/testbed"):
                verb()
        with pytest.raises(sp.Conflict, match="cannot write in an image"):
            run.fork(at=0).merge(run)
        assert run.merge(run.fork()).changes == []
    assert [path for path in sorted(root.iterdir()) if path.name != ".shepherd"] == before


def test_a_handler_sees_the_changes_and_a_bundle_keeps_them(root, image, tmp_path, monkeypatch):
    def guard(effect, proceed):
        if "pkg/b.py" in kinds((outcome := proceed(effect)).changes):
            raise sp.Denied("b.py stays")
        return outcome

    model = Scripted([call("bash", command="rm pkg/b.py"), call("edit", path="pkg/a.py", old="bug", new="fix"), "done"])
    with sp.workspace(root, model=model) as ws:
        with sp.handle(sp.Shell, guard):
            run = ws.run(solve.options(image=image), ws.system())
        assert kinds(run.changes()) == {"pkg/a.py": "modified"}
        assert run.replay().diff() == run.diff()
        run.export(tmp_path / "true")
        with monkeypatch.context() as patch:
            patch.setattr(commits, "workdir_after", lambda sink, parent, *_: commits.workdir(parent))
            (liar := run.fork()).sh("rm pkg/a.py")
        liar.export(tmp_path / "false")
    (tmp_path / "other").mkdir()
    with sp.workspace(tmp_path / "other") as other:
        assert other.load(tmp_path / "true").diff() == run.diff()
        with pytest.raises(sp.ShepherdError, match="misstates its files"):
            other.load(tmp_path / "false")


def test_the_record_is_what_commands_see(root, image):
    draw = random.Random(0)
    places = [f"/srv/testbed/{name}" for name in ("pkg", "pkg/a.py", "pkg/b.py", "pkg/d", "pkg/d/e", "x", "x/a.py")]
    acts = ["rm -rf {0}", "mkdir -p {0}", "rm -rf {0}; mkdir -p {0}", "echo $RANDOM >{0}", "mv {0} {1}"]
    with sp.workspace(root, image=image) as ws:
        run = ws.open(ws.system())
        for step in range(48):
            if step % 8 == 7:
                run = run.fork(at=draw.choice([0, run.head.step // 2]))
            act = draw.choice(acts).format(*draw.sample(places, 2)) if step != 44 else "rm -rf /srv; mkdir -p /srv/testbed/n"
            seen = run.sh(f"{act}; cd /srv/testbed; find . -mindepth 1 -printf '%P %y\\n'").stdout
            held = tree.differences(commits.objects(run.head), tree.EMPTY, commits.work_tree(run.head))
            assert sorted(f"{path.decode()} {entry.kind}" for path, _, entry in held) == sorted(seen.splitlines()), act


def test_bisect_and_forks_of_a_fixed_repository(root, image):
    with sp.workspace(root, image=image) as ws:
        run = ws.open(ws.system())
        for command in ("echo 1 >x", FIX, "echo 2 >x"):
            run.sh(command)
        assert run.bisect("test -e pkg/b.py").step == 2
        assert [kinds(fork.changes()) for fork in run.forks(2, at=1)] == [{"x": "added"}] * 2
        assert kinds(run.revert(1).sh("rm x").changes) == {"x": "deleted"} and run.diff() == ""


def test_from_the_command_line(root, image):
    def shepherd(*words):
        words = [sys.executable, "-m", "shepherd", *map(str, words)]
        return subprocess.run(words, cwd=root, env=environment(), capture_output=True, text=True)

    assert "Give --image" in shepherd("open", "--in-image").stderr
    assert shepherd("open", "--name", "r", "--image", image, "--in-image").returncode == 0
    assert shepherd("exec", "r", "--", FIX).returncode == shepherd("gc").returncode == shepherd("check").returncode == 0
    assert "-bug\n+fixed\n" in shepherd("diff", "r").stdout
    assert shepherd("cat", "r@0", "pkg/a.py").stdout == "bug\n"
    for verb in (["apply", "r"], ["export", "r", "--git", "work"]):
        assert "has none of your files" in shepherd(*verb).stderr
