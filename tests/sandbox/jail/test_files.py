"""What a command, a body and a nested task can do to files."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
import servers
from conftest import BACKEND
from support import need

import shepherd as sp
from shepherd import GitRepo, May, ReadOnly, ReadWrite, task
from shepherd.sandbox import confine
from shepherd.sandbox.kernel import landlock

# Each acts on the directory $D, which holds the file f.
WRITES = ["echo x >>$D/f", "truncate -s0 $D/f", "mv $D/f $D/g", "mv $D/f src/g", "ln $D/f src/g", "rm $D/f", "mkdir $D/d"]
ATTRIBUTES = ["chmod 777 $D/f", "touch -c -d 2001-01-01 $D/f"]


@pytest.fixture(autouse=True)
def docs(root):
    (root / "docs").mkdir()
    (root / "docs/f").write_text("kept\n")
    (root / "src/link").symlink_to("../docs")


def attempts(ws):
    """A script that prints those of its attempts that went through. Only mounts stop a change of attributes."""
    commands = WRITES + (ATTRIBUTES if ws.backend == "overlay" else [])
    tries = [f"{{ {command}; }} 2>/dev/null && echo $D '{command}'" for command in commands]
    return f"for D in docs src/link; do {'; '.join(tries)}; rm -f src/g; done; cat docs/f"


def test_a_read_only_grant_refuses_every_write(ws):
    run = ws.open(ws.repo("src"), ws.repo("docs", ReadOnly))
    assert run.sh(attempts(ws)).stdout == "kept\n"
    assert run.fork().sh(attempts(ws)).stdout == "kept\n"
    assert run.changes() == []
    assert "docs echo" in ws.open().sh(attempts(ws)).stdout  # The same script, where it is allowed.


@pytest.mark.namespaces
def test_a_restored_process_is_still_jailed(ws):
    servers.need_criu()
    run = ws.open(ws.repo("src"), ws.repo("docs", ReadOnly))
    # Mounts would refuse those writes anyway. A new mount is refused by Landlock alone, which an image does not hold.
    run.write("src/try", attempts(ws) + "; unshare -Urm true; grep ^Cap[EPB] /proc/self/status; env | grep -c KEY")
    run.sh("(until [ -e src/go ]; do sleep 0.05; done; bash src/try >src/out 2>src/err; : >src/done) &")
    fork = run.fork()
    assert fork.sh(": >src/go; until [ -e src/done ]; do sleep 0.01; done", timeout=60).exit_code == 0
    assert fork.restored.processes == "memory"
    assert fork.read("src/out").decode().split() == [
        "kept",
        *(w for c in ("Prm", "Eff", "Bnd") for w in (f"Cap{c}:", "0" * 16)),
        "0",
    ]
    assert b"unshare:" in fork.read("src/err")


def test_what_is_not_granted_is_out_of_sight(ws, root, tmp_path):
    (tmp_path / "beside").write_text("private")
    result = ws.open(ws.repo("src")).sh(f"cat README docs/f {root}/README {tmp_path}/beside; echo x >new; cat src/app.py")
    assert result.stdout == "x = 1\n"
    assert len(result.stderr.splitlines()) == 5


def test_nothing_of_the_host_is_written(ws, root, tmp_path):
    run = ws.open()
    run.sh(f"echo x >{tmp_path}/made; echo x >{root}/README; echo x >~/shepherd-test-made")
    assert not (tmp_path / "made").exists() and (root / "README").read_text() == "hello\n"
    assert not os.path.exists(os.path.expanduser("~/shepherd-test-made"))
    assert run.sh("cat ~/shepherd-test-made").stdout == "x\n"


@pytest.mark.skipif(sys.platform != "linux", reason="capabilities are Linux's")
def test_commands_have_no_capabilities(ws):
    assert ws.open().sh("grep -E '^(CapEff|CapPrm|NoNewPrivs)' /proc/self/status").stdout.split()[1::2] == ["0" * 16] * 2 + [
        "1"
    ]


def test_a_refusal_shows_in_the_trace(ws):
    run = ws.open(ws.repo(grant=ReadOnly))
    [note] = run.sh("echo x >README").commit.outcome.notes
    assert note["kind"] == "refused" and "README" in note["text"]
    assert run.sh("cat README").notes == ()
    with pytest.raises(sp.Denied):
        run.write("README", "x")


def test_only_takes_a_file_and_paths_that_are_missing(ws):
    run = ws.open(ws.repo(grant=ReadWrite.only("README", "out/logs", "NEWS.md")))
    script = "echo 1 >README; echo 2 >out/logs/a; echo 3 >NEWS.md; cat README out/logs/a NEWS.md"
    assert run.sh(script).stdout == "1\n2\n3\n"
    assert run.sh("echo x >src/app.py || echo x >out/b").exit_code
    assert run.revert(0).sh(script).stdout == "1\n2\n3\n"


def test_a_grant_through_a_link_is_refused(ws):
    with pytest.raises(sp.ShepherdError, match="symbolic link"):
        ws.open(ws.repo(grant=ReadWrite.only("src/link"))).sh("echo x >src/link/f")


@pytest.mark.namespaces
def test_a_read_only_directory_cannot_be_carried_off(ws, root):
    (root / "src/deep/frozen").mkdir(parents=True)
    run = ws.open(ws.repo(), ws.repo("src/deep/frozen", ReadOnly))
    run.sh("touch src/deep/new")
    for path in ("src", "src/deep", "src/deep/frozen"):
        assert run.sh(f'{sys.executable} -Sc \'import os; os.rename("{path}", "away")\'').exit_code
    assert [change.path for change in run.changes()] == ["src/deep/new"]


@task
def narrow(repo: May[GitRepo, ReadWrite.only("src")]) -> list[bool]:
    try:
        own = bool((repo.path / "README").write_text("x"))
    except OSError:
        own = False
    return [own, *(not repo.sh(f"echo x >{path}").exit_code for path in ("README", "src/link/f", "src/new"))]


@task
def wide(repo: May[GitRepo, ReadWrite], again: bool = False) -> list[bool]:
    found = narrow(repo)
    if again:
        repo.sh("mv src/link link; rm -r src; mkdir src; mv link src")
        found = narrow(repo)
    return [*found, not repo.sh("echo x >README").exit_code]


@task
def looks(repo: May[GitRepo, ReadOnly]) -> list[bool]:
    return wide(repo)


def test_a_nested_task_can_only_narrow(ws):
    assert wide(ws.repo()) == [False, False, False, True, True]
    assert looks(ws.repo()) == [False] * 5


def test_a_nested_grant_follows_a_directory_that_was_made_again(ws):
    assert wide(ws.repo(), again=True) == [False, False, False, True, True]


@task
def through_proc(repo: May[GitRepo, ReadOnly], pid: int) -> int:
    return repo.sh(f"echo x >/proc/{pid}/cwd/README || cat /proc/{pid}/environ").exit_code


@task
def with_a_server(repo: GitRepo) -> int:
    return through_proc(repo, int(repo.sh("sleep 60 >/dev/null 2>&1 & echo $!").stdout))


def test_a_nested_task_cannot_borrow_a_wider_process(ws):
    need(confine.MAC or landlock.abi() >= 2, "Landlock, as of Linux 5.19")
    assert with_a_server(ws.repo()) != 0


def test_secrets_are_out_of_reach(root, tmp_path, monkeypatch):
    need(shutil.which("git"), "git")
    files = {
        ".ssh/id": "SECRET",
        ".aws/credentials": "SECRET",
        ".cargo/credentials.toml": "SECRET",
        ".cargo/config.toml": 'token = "SECRET"',
        ".cargo/bin/tool": "a tool",
        ".local/share/keyrings/login": "SECRET",
        ".local/lib/x": "",
        ".local/bin/x": "",
        ".gitconfig": '[user]\nname = A "B" \\"C\\"\n[url "https://SECRET@a/"]\ninsteadOf = x:\n[github]\ntoken = SECRET',
    }
    for name, text in files.items():
        (path := tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    home = tmp_path / "home"
    values = {"ANTHROPIC_API_KEY": "SECRET", "SSH_AUTH_SOCK": "SECRET", "MINE": "passed on", "SHEPHERD_ENV": "MINE"}
    for name, value in (values | {"HOME": str(home), "PATH": f"{home}/.local/bin:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    with sp.workspace(root, backend=BACKEND) as ws:
        run = ws.open()
        assert run.sh(f"echo $MINE; git config user.name; cat {home}/.cargo/bin/tool").stdout == 'passed on\nA B "C"\na tool'
        (home / ".netrc").write_text("SECRET")  # While the run is live.
        run.sh(f"env; git config -l; cd {home}; cat .netrc {' '.join(files)}; cd -")
        assert run.sh(f"head -c1 {root}/.shepherd/index.db").exit_code
        assert not any("SECRET" in commit.outcome.stdout for commit in run.trace[1:])
    assert (root / ".shepherd").stat().st_mode & 0o077 == 0
    assert not any(b"SECRET" in path.read_bytes() for path in (root / ".shepherd").glob("index.db*"))


def test_private_files_of_the_system_are_found(tmp_path):
    from shepherd.sandbox import hidden

    (tmp_path / "private").mkdir(0o700)
    files = {
        "shadow": "",
        "passwd": "",
        "pip.conf": "index-url = https://me:pw@example.com/",
        "npmrc": "# no token\na=http://b/@c",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o640 if name == "shadow" else 0o644)
    found = [os.path.basename(path) for path in hidden.secrets(str(tmp_path)) if path.startswith(str(tmp_path))]
    assert found == ["pip.conf", "private", "shadow"]


def test_even_roots_commands_cannot_read_the_shadow_file(ws):
    assert ws.open().sh("cat /etc/shadow /etc/passwd | wc -c").stdout.strip() == str(os.path.getsize("/etc/passwd"))


def test_a_shown_directory_is_read_only_and_its_sockets_and_store_are_closed(root, tmp_path, monkeypatch):
    need(sys.platform != "linux" or "unix sockets" in landlock.covers(), "Landlock for Unix sockets")
    (shown := tmp_path / "shown").mkdir()
    (shown / "data").write_text("data")
    monkeypatch.setenv("SHEPHERD_SHOW", str(shown))
    connect = f"{sys.executable} -Sc 'import socket; socket.socket(1).connect(\"agent\")'"
    with sp.workspace(root, backend=BACKEND, store=shown / "store") as ws:
        run = ws.open()
        assert run.sh(f"cat {shown}/data {shown}/store/index.db; echo x >{shown}/data").stdout == "data"
        for directory in (shown, tmp_path):
            monkeypatch.chdir(directory)
            with socket.socket(socket.AF_UNIX) as server:
                server.bind("agent")
                server.listen()
                assert run.sh(f"cd {directory} && {connect}").exit_code
                assert subprocess.run(connect, shell=True).returncode == 0
    assert (shown / "data").read_text() == "data"


def commit_all(root):
    need(shutil.which("git"), "git")
    script = "git init -q && git add -A && git -c user.name=t -c user.email=t@example.com commit -qm first"
    subprocess.run(script, shell=True, cwd=root, check=True)


@pytest.mark.parametrize("grant", [ReadOnly, ReadWrite, ReadWrite.only("src")], ids=repr)
def test_a_clean_repository_is_clean_under_every_grant(ws, root, grant):
    commit_all(root)
    result = ws.open(ws.repo(grant=grant)).sh("git status --short && echo x >/dev/null && git init -q ${TMPDIR:-/tmp}/new")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize("grant", [ReadOnly, ReadWrite], ids=repr)
def test_usual_tools_work(ws, root, grant):
    need(shutil.which("gcc") and shutil.which("npm"), "gcc and npm")
    (root / "a.c").write_text("int main() { return 0; }")
    (root / "package.json").write_text('{"scripts": {"test": "node -e 0"}}')
    terminal = "os.openpty()" if ws.backend == "overlay" else ""  # Elsewhere /dev/pts holds the user's own terminals.
    (root / "test_a.py").write_text(f"import multiprocessing, os\ndef test(): multiprocessing.Lock(); {terminal}")
    out, run = "." if grant == ReadWrite else "${TMPDIR:-/tmp}", ws.open(ws.repo(grant=grant))
    venv = f"{sys.executable} -m venv --without-pip {out}/v && {out}/v/bin/python -c 0"
    for command in (venv, f"gcc a.c -o {out}/a && {out}/a", "npm test", f"{sys.executable} -m pytest -q test_a.py"):
        result = run.sh(command)
        assert result.exit_code == 0, result.stdout + result.stderr


def test_a_run_records_what_was_enforced(ws):
    enforced = ws.open().enforced
    assert enforced["backend"] == ws.backend and enforced["files"] and enforced["network"] and not enforced["unenforced"]
    assert enforced["limits"]["processes"] == 8192
