import os
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from disk import cache_of
from support import environment, need, python, until

import shepherd as sp
from shepherd.sandbox import confine
from shepherd.sandbox.kernel import clone, seatbelt
from shepherd.trace.grants import Policy

OLD_KERNEL = bool(confine.gaps(Policy.of({".": True})))  # There the backend starts only with its gaps waived.


@pytest.fixture
def plain(root):
    need(confine.mechanism(), "Landlock or Seatbelt")
    with sp.workspace(root, backend="copy", unenforced=OLD_KERNEL) as workspace:
        yield workspace


def slots(root):
    return [path for path in (cache_of(root) / "copy").iterdir() if path.name != "template"]


def test_a_directory_of_the_pool_is_used_again(plain, root):
    run = plain.open()
    run.sh("echo 1 >a; mkdir d; echo x >d/f")
    run.sh("echo 2 >a; rm -r d README")
    run.close()
    fork = run.fork(at=1)
    result = fork.sh("cat a d/f README")
    assert (result.stdout, result.changes, len(slots(root))) == ("1\nx\nhello\n", [], 1)
    assert run.sh("cat a; ls").stdout == "2\na\nsrc\n" and len(slots(root)) == 2


def test_what_a_killed_driver_left_in_the_pool_is_not_trusted(plain, root):
    run = plain.open()
    run.sh("true")
    run.close()
    [slot] = slots(root)
    (slot / "clean").unlink()
    (slot / "files/work/README").write_text("torn")
    (slot / "files/work/stray").write_text("")
    result = run.sh("cat README; ls")
    assert (result.stdout, result.changes) == ("hello\nREADME\nsrc\n", [])


def test_a_virtual_environment_and_an_editable_install_point_at_the_copy(plain, root):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    link = next(root.glob(".venv/lib/*/site-packages")) / "app.pth"
    link.write_text(f"{root}/src\n")
    run = plain.open()
    run.sh(". .venv/bin/activate; echo 'x = 2' >src/app.py")
    fork = run.fork()  # Its parent is still up, so it gets another directory.
    fork.sh("echo 'x = 33' >src/app.py")
    for branch, value in ((run, "2\n"), (fork, "33\n")):
        result = branch.sh("python -B -c 'import app; print(app.x)'")
        assert (result.stdout, result.changes) == (value, []), result.stderr
        assert branch.read(link.relative_to(root)) == link.read_bytes()


def test_a_grant_that_needs_mounts_stops_the_run_unless_it_is_waived(plain, root):
    if confine.MAC:
        pytest.skip("Seatbelt can enforce it")
    handles = plain.repo(), plain.repo("src", sp.ReadOnly)
    with sp.workspace(root, backend="copy") as strict, pytest.raises(sp.ShepherdError, match="src as read-only"):
        strict.open(*handles)
    assert plain.runs() == []
    with sp.workspace(root, backend="copy", unenforced=True) as lax:
        run = lax.open(*handles)
        assert run.sh("true").exit_code == 0 and "src" in run.enforced["unenforced"][-1]


def test_closing_a_run_ends_its_daemons(plain):
    run = plain.open()
    daemon = "import os, time; os.fork() and os._exit(0); print(os.getpid(), flush=True); os.close(1); time.sleep(100)"
    pid = int(run.sh(f"{sys.executable} -c '{daemon}' | cat").stdout)
    os.kill(pid, 0)
    run.close()
    until(lambda: gone(pid))


def gone(pid):
    return subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True).stdout.strip()[:1] in b"Z"


SPINNING = f"""
import os, time, shepherd as sp

@sp.task
def spin(repo: sp.GitRepo) -> None:
    print(os.getpid(), repo.sh("sleep 90 & echo $!").stdout, flush=True)
    time.sleep(90)

with sp.workspace(backend="copy", unenforced={OLD_KERNEL}) as ws:
    spin(ws.repo())
"""


def test_a_busy_body_ends_with_its_killed_driver(plain, root):
    with subprocess.Popen([sys.executable, "-c", SPINNING], cwd=root, env=environment(), stdout=subprocess.PIPE) as driver:
        body, server = map(int, driver.stdout.readline().split())
        assert not gone(body) and not gone(server)
        driver.kill()
    until(lambda: gone(body) and gone(server))
    until(lambda: plain.runs()[0].status == "interrupted")


def veto(effect, proceed):
    proceed(effect)
    raise sp.Denied("no")


def test_a_body_keeps_its_proxy_and_its_grant_after_a_veto(plain):
    @sp.task
    def work(repo: sp.May[sp.GitRepo, sp.ReadWrite.only("out")], network: sp.Network) -> bytes:
        with suppress(sp.Denied):
            repo.sh("true")
        (repo.path / "out/file").write_text("x")
        with socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2]))) as proxy:
            proxy.sendall(b"nonsense\r\n\r\n")
            return proxy.recv(12)

    with sp.handle(sp.Shell, veto):
        run = plain.run(work, plain.repo(), plain.network("localhost:1"))
    assert run.result == b"HTTP/1.1 400", run.error
    assert run.read("out/file") == b"x"


def test_a_body_is_replayed_under_a_grant_that_had_to_be_made(plain):
    @sp.task
    def work(repo: sp.May[sp.GitRepo, sp.ReadWrite.only("out", "NEWS.md")]) -> None:
        for word in "abc":
            repo.sh("true")
            for name in ("out/file", "NEWS.md"):
                (repo.path / name).write_text(word)

    run = plain.run(work, plain.repo())
    for at in (0, 1, 2):
        fork = run.fork(at=at).resume().wait()
        assert (fork.error, fork.read("out/file"), fork.read("NEWS.md")) == (None, b"c", b"c")


def test_a_read_only_grant_follows_a_directory_that_was_made_again(plain):
    @sp.task
    def look(repo: sp.May[sp.GitRepo, sp.ReadOnly]) -> str:
        return repo.sh("cat app.py").stdout

    @sp.task
    def work(repo: sp.GitRepo, part: sp.GitRepo) -> list[str]:
        first = look(part)
        repo.sh("rm -r src; mkdir src; echo again >src/app.py")
        return [first, look(part)]

    assert work(plain.repo(), plain.repo("src")) == ["x = 1\n", "again\n"]


def test_the_store_may_be_a_link(root, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (root / ".shepherd").symlink_to(tmp_path / "elsewhere")
    with sp.workspace(root, backend="copy", unenforced=OLD_KERNEL) as ws:
        assert ws.open().sh("cat README").stdout == "hello\n"


AS_MACOS = """
import importlib, os, pkgutil, re, select, socket, sys, fcntl, ctypes, asyncio, subprocess, urllib.request, uuid, pydantic
linux = "O_PATH|O_TMPFILE|O_NOATIME|.*xattr|pidfd.*|memfd.*|sched_.*affinity|e(poll|ventfd).*|pipe2|MSG_CMSG.*|SO_PEERCRED"
for module in (os, select, socket, fcntl):
    for name in filter(re.compile(linux + "|F_OFD.*|F_SETPIPE_SZ|fdatasync|splice|unshare|setns").fullmatch, dir(module)):
        delattr(module, name)
def symbol(library, name, find=ctypes.CDLL.__getitem__):
    assert name.startswith("posix_"), f"macOS may lack {name}"
    return find(library, name)
ctypes.CDLL.__getitem__ = symbol
import sysconfig; sysconfig.get_config_vars()
sys.platform = "darwin"
sandbox = [f"sandbox.{name}" for name in ("copy.backend", "keeper.copy_keeper", "net.proxy")]
for name in ["cli.main", "runtime.body.process.nursery", "admin.doctor", *sandbox]:
    importlib.import_module(f"shepherd.{name}")
print(sys.modules["shepherd.sandbox.confine"].MAC)
"""


def test_what_macos_imports_needs_nothing_of_linux(root):
    assert python(AS_MACOS, root) == "True"


@pytest.mark.namespaces
@pytest.mark.parametrize(("first", "second"), [("overlay", "copy"), ("copy", "overlay")])
def test_a_run_recorded_on_one_backend_forks_on_the_other(root, first, second):
    with sp.workspace(root, backend=first, unenforced=OLD_KERNEL) as ws:
        ws.open(name="one").sh("echo a >src/a; echo h >~/h; echo t >${TMPDIR:-/tmp}/t; cd src; export HERE=$PWD")
    with sp.workspace(root, backend=second, unenforced=OLD_KERNEL) as ws:
        fork = ws.get("one").fork()
        result = fork.sh("cat a $HERE/a ~/h ${TMPDIR:-/tmp}/t")
        assert (result.stdout, result.changes, fork.enforced["backend"]) == ("a\na\nh\nt\n", [], second)


def test_the_pool_grows_by_cloning_a_template(plain, root, monkeypatch):
    if not clone.works(str(root)):  # Then a plain copy stands in for the one system call.
        monkeypatch.setattr(clone, "works", lambda where: True)
        monkeypatch.setattr(clone, "_file", clone.shutil.copy2)
    run = plain.open()
    run.sh("echo 1 >a")
    fork = run.fork()
    result = fork.sh("cat a README; echo 2 >a")
    assert (result.stdout, [change.path for change in result.changes]) == ("1\nhello\n", ["a"])
    assert (cache_of(root) / "copy/template/files/work/a").read_text() == "1\n"


@pytest.mark.parametrize("name", ['a"b', "a\\", 'x") (allow default) ("', "new\nline", "caf\udce9", "é"])
def test_no_path_can_break_out_of_a_seatbelt_string(name):
    quoted = seatbelt.quote(name)
    assert quoted.isascii() and quoted.isprintable() and quoted.count('"') == 2
    assert quoted[1:-1].encode().decode("unicode_escape").encode("latin-1") == os.fsencode(name)


def test_a_seatbelt_profile_denies_by_default_and_puts_the_deepest_grant_last():
    lines = seatbelt.profile([("/w/docs", False), ("/w", True), ("/w/docs/key", None)], [8123]).splitlines()
    assert lines[1] == "(deny default)" and lines[-1] == '(allow network-outbound (remote tcp "localhost:8123"))'
    writes = [line for line in lines if "file-link" in line]
    assert [(line.split()[0], line.split('"')[1]) for line in writes] == [
        ("(allow", "/w"),
        ("(deny", "/w/docs"),
        ("(deny", "/w/docs/key"),
    ]
    assert any(line.startswith("(deny file-read-data") and "/w/docs/key" in line for line in lines)
