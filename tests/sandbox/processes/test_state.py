"""What a process holds besides its memory, and processes that come back apart."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import servers
from servers import ask
from support import need, until

import shepherd as sp
from shepherd.sandbox.checkpoint import processes
from shepherd.sandbox.checkpoint.images import without_memory
from shepherd.trace.commit import state

pytestmark = pytest.mark.namespaces
# An unread reply from the kernel: CRIU refuses it, and only trying shows that.
UNDUMPABLE = "s = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW); s.sendto(b'\\20\\0\\0\\0\\0\\0\\5' + bytes(9), (0, 0))"
SYSTEM_V = "from ctypes import *; c = CDLL(None); c.shmat(c.shmget(0, 8192, 0o600), None, 0)"


@pytest.fixture(autouse=True)
def criu():
    servers.need_criu()


def program(code, then="signal.pause()"):
    """A command that leaves `code` running in the background, once it has got to `then`."""
    code = f"import os, signal, socket, time\n{code}\nopen('/tmp/up', 'w')\n{then}"
    return f"{sys.executable} -Sc {shlex.quote(code)} & until rm /tmp/up 2>/dev/null; do sleep 0.01; done"


def fates(run):
    assert run.restored.processes != "none"
    return run._record.info.restored.each


def image(ws, commit):
    return processes.image(ws._history.store.objects, state(commit).processes)


def test_commands_have_the_users_id_and_come_back_with_it(ws, monkeypatch):
    own = f"{os.geteuid()} {os.getegid()}\n"
    run = ws.open()
    assert run.sh("echo $(id -u) $(id -g); sleep 600 &").stdout == own
    monkeypatch.setenv("SHEPHERD_USER", "root")
    fork = run.fork()
    assert fork.sh("stat -c '%u %g' /proc/$(pgrep -x sleep)/status README | uniq").stdout == own
    assert (fork.restored.processes, fork.enforced["user"]) == ("memory", "own")
    old = ws.open()
    assert old.sh("id -u; sleep 600 &").stdout == "0\n"
    monkeypatch.delenv("SHEPHERD_USER")
    ws._history.store.update_info(old.id, lambda info: info._replace(enforced={"backend": "overlay"}))  # As it once was.
    old.close()
    assert [(one.sh("id -u").stdout, one.restored.processes) for one in (old.fork(), old)] == [("0\n", "memory")] * 2
    monkeypatch.setenv("SHEPHERD_USER", "admin")
    with pytest.raises(sp.ShepherdError, match="SHEPHERD_USER"):
        ws.open()


@pytest.mark.parametrize(
    ("other", "why"), [(SYSTEM_V, "System V"), (UNDUMPABLE, "CRIU could not dump")], ids=["known", "tried"]
)
def test_a_server_keeps_its_memory_beside_a_process_that_cannot(ws, other, why):
    run = ws.open()
    run.write("server.py", servers.PYTHON)
    connected = "c = socket.create_connection(('127.0.0.1', 8000))"
    run.sh(f"{sys.executable} -S server.py & {servers.listening(8000)}; {program(f'{other}; {connected}')}", 60)
    assert ask(run) == "1 1"
    [reason] = without_memory(ws._history.store, run.head).values()
    assert why in reason
    fork = run.fork()
    assert ask(fork) == "2 2"
    assert [(fate["how"], fate["why"]) for fate in fates(fork)] == [("memory", None), ("restarted", reason)]
    assert [fate["pid"] for fate in fates(fork)] == [one.pid for one in fork.processes()]
    assert fork.restored.processes == "restarted"
    assert "server.py`: kept its memory" in fork._record.info.restored.why
    assert ask(fork.fork()) == "3 3"


def test_a_failing_dump_is_not_tried_at_each_step(ws):
    run = ws.open()
    run.sh(program(UNDUMPABLE))

    def children():  # CRIU takes process ids of the run's.
        return int(run.sh("echo $$").stdout)

    first, second, third = children(), children(), children()
    assert (second - first, third - second) == (1, 1)
    assert "CRIU could not dump" in str(without_memory(ws._history.store, run.head))


def test_a_dump_that_was_killed_loses_no_step_and_is_tried_again(ws, monkeypatch, tmp_path):
    code = b"#include <signal.h>\nint main() { raise(SIGKILL); }"
    subprocess.run([need(shutil.which("cc"), "a C compiler"), "-xc", "-", "-o", tmp_path / "criu"], input=code, check=True)
    run = ws.open()
    servers.start_python(run)
    with monkeypatch.context() as patch:
        patch.setenv("SHEPHERD_CRIU", str(tmp_path / "criu"))
        assert ask(run) == "1 1"
    fork = run.fork()
    assert (ask(fork), fork._record.info.restored.why) == ("1 2", "CRIU could not dump them (it was killed by signal 9)")
    assert (ask(run), ask(run.fork())) == ("2 2", "3 3")


def test_a_budget_that_is_no_number_is_refused_before_a_command_runs(root, monkeypatch):
    monkeypatch.setenv("SHEPHERD_IMAGES_MB", "1G")
    with pytest.raises(sp.ShepherdError, match="SHEPHERD_IMAGES_MB"), sp.workspace(root) as ws:
        ws.open().sh("true")


def test_processes_that_share_something_come_back_together(ws):
    run = ws.open()
    run.sh(
        program(
            "s = socket.socket(socket.AF_UNIX); s.bind('/tmp/s'); s.listen()",
            "c = s.accept()[0]\nwhile 1: c.send(c.recv(9))",
        )
    )
    relay = "while 1: s.send(open('in', 'rb').read()); open('out', 'wb', 0).write(s.recv(9))"
    run.sh("mkfifo in out; " + program("s = socket.socket(socket.AF_UNIX); s.connect('/tmp/s')", relay))
    run.sh("mkfifo a b; { cat <>a & cat <>b & } >both; echo first >a; until [ -s both ]; do sleep 0.01; done")
    fork = run.fork()
    assert fork.sh("echo hello >in; head -n 1 out", 30).stdout == "hello\n"
    script = "echo second >a; until grep -q second both; do sleep 0.01; done; echo third >b"
    assert (
        fork.sh(f"{script}; until grep -q third both; do sleep 0.01; done; cat both", 30).stdout == "first\nsecond\nthird\n"
    )
    assert fork.restored.processes == "memory"


@pytest.mark.parametrize(
    ("held", "write", "kept"),
    [
        ("os.mkfifo('in'); fd = os.open('in', os.O_RDWR)", "open('in', 'w').write('sent')", True),
        (
            "s = socket.socket(1, 2); s.bind('/tmp/in'); fd = s.fileno()",
            "socket.socket(1, 2).sendto(b'sent', '/tmp/in')",
            True,
        ),
        (
            "s = socket.socket(2, 2); s.bind(('', 99)); fd = s.fileno()",
            "socket.socket(2, 2).sendto(b'sent', ('', 99))",
            False,
        ),
    ],
    ids=["fifo", "unix", "udp"],
)
def test_bytes_for_a_sleeping_process_are_kept_or_memory_is_not_claimed(ws, held, write, kept):
    run = ws.open()
    run.sh(
        program(f"{held}\nsignal.signal(10, lambda *_: 0)", "signal.pause(); os.write(os.open('out', 65), os.read(fd, 9))")
    )
    until(lambda: image(ws, run.head) == image(ws, run.sh("true").commit))
    run.sh(f"{sys.executable} -Sc {shlex.quote('import socket; ' + write)}")
    fork = run.fork()
    assert (fork.restored.processes == "memory") == kept
    if kept:
        assert (
            fork.sh("pkill -10 -f 'import os, signa[l]'; until [ -s out ]; do sleep 0.01; done; cat out", 30).stdout
            == "sent"
        )
    else:
        assert "UDP datagrams" in fork._record.info.restored.why


def test_a_pool_of_workers_keeps_its_memory(ws):
    serve = "for n in range(9): open('in').read(); open('out', 'w').write(str(pool.map(abs, [-n])))"
    run = ws.open()
    run.sh(
        "mkfifo in out; " + program("import multiprocessing; pool = multiprocessing.get_context('fork').Pool(2)", serve), 60
    )
    assert run.sh(": >in; cat out", 30).stdout == "[0]"
    fork = run.fork()
    assert (fork.sh(": >in; cat out", 30).stdout, fork.restored.processes) == ("[1]", "memory")
    fork.sh("kill -9 -1; while pgrep -P 1 | grep -vx $$; do sleep 0.01; done", 30)
    assert fork.sh("ls -A /dev/shm").stdout == ""


def test_no_time_passes_between_a_step_and_its_fork(ws):
    run = ws.open()
    run.sh("mkfifo in out; " + program("", "open('in').read(); open('out', 'w').write(str(time.monotonic()))"))
    step = run.head
    assert without_memory(ws._history.store, step) == {}
    then = time.monotonic()
    time.sleep(1)
    waking = time.monotonic()
    now = float(run.fork(at=step).sh(": >in; cat out", 30).stdout)
    assert now - then <= time.monotonic() - waking


def test_files_in_memory_outlast_their_processes(ws, monkeypatch):
    run = ws.open()
    run.sh("echo 1 >/dev/shm/kept; touch {1..50}")  # So many that the run comes up again.
    assert run.sh("cat /dev/shm/kept").stdout == "1\n"
    until(lambda: image(ws, run.head) == image(ws, run.sh("true").commit))
    earlier = run.head
    run.sh(f"""{sys.executable} -Sc 'import mmap; f = open("/dev/shm/kept", "r+"); mmap.mmap(f.fileno(), 0)[0] += 1'""")
    run.close()
    assert [one.sh("cat /dev/shm/kept").stdout for one in (run, run.fork(at=earlier))] == ["2\n", "1\n"]
    run.sh("rm /dev/shm/kept")
    assert run.fork().sh("ls /dev/shm").stdout == ""
    monkeypatch.setenv("SHEPHERD_LIMITS", "memory=40M")
    assert "No space left" in run.sh("head -c 50M /dev/zero >/dev/shm/large").stderr
    result = run.sh(
        f"""truncate -s 30M /dev/shm/large; {sys.executable} -Sc 'import time; b = b"x" * 2**24; time.sleep(30)'"""
    )
    assert [note["limit"] for note in result.notes] == ["memory"]


def test_a_server_on_ipv6_alone_is_reached(ws):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6")
    run = ws.open()
    run.sh(
        f"{sys.executable} -Sm http.server -b ::1 8000 & until (: <>/dev/tcp/::1/8000) 2>/dev/null; do sleep 0.01; done", 60
    )
    run.close()
    with run.forward(8000) as forward:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://127.0.0.1:{forward.port}/README", timeout=30).read() == b"hello\n"
