"""Processes as a user meets them: `ps`, `logs` and `port`, and a driver that is killed."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import servers
from servers import ask
from support import environment, until

import shepherd as sp
from shepherd.cli.main import main
from shepherd.history.reports import process_count

ACCEPT = 'import socket; c = socket.create_server(("127.0.0.1", 9000)).accept()[0]; c.recv(99); c.send(b"hello")'


def fetch(port):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection, suppress(ConnectionResetError):
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.makefile().read()


def test_ps_and_logs_work_from_the_record(ws, root, capfd):
    run = ws.open(name="run")
    run.sh("mkfifo go never; sh -c 'read x <go; echo out; echo err >&2; : >done; read x <never' &")
    run.sh("echo >go; until [ -e done ]; do sleep 0.01; done")
    run.close()
    assert main(["-C", str(root), "ps", "run", "--json"]) == 0
    [process] = json.loads(capfd.readouterr().out)["processes"]
    assert process["argv"][:2] == ["sh", "-c"]
    assert main(["-C", str(root), "logs", "run", str(process["pid"])]) == 0
    shown = capfd.readouterr()
    assert (shown.out, shown.err.splitlines()[-1]) == ("out\n", "err")
    assert main(["-C", str(root), "logs", "run", "99999999"]) == 1
    assert "has no process" in capfd.readouterr().err


def test_the_last_output_of_a_process_outlives_it(ws):
    run = ws.open()
    run.sh("mkfifo go; sh -c 'read x <go; yes | head -c 300000; echo last words' &")
    run.sh("echo >go")
    until(lambda: run.sh("true") and not process_count(ws._history.store, run.head))
    run.sh("true")
    run.close()
    [log] = run.logs()
    assert (log.stream, log.size, log.text[-13:]) == ("stdout", 300011, b"y\nlast words\n")
    assert len(log.text) < 100_000


@pytest.mark.namespaces
def test_a_port_follows_its_run(ws):
    servers.need_criu()
    run = ws.open()
    first = servers.start_python(run).commit
    with run.forward(8000) as forward:
        assert fetch(forward.port) == "1 1"
        with ThreadPoolExecutor(1) as pool:  # It is open during a command too: this one ends only by it.
            step = pool.submit(run.sh, f"{sys.executable} -Sc '{ACCEPT}'", 30)
            with run.forward(9000) as other:
                until(lambda: fetch(other.port) == "hello")
            assert step.result().exit_code == 0
        assert fetch(forward.port) == "2 2"
        assert run.logs()[0].text == b"served 1\nserved 2\n"
        run.revert(first)
        assert fetch(forward.port) == "1 1"
        with pytest.raises(sp.ShepherdError, match="Cannot listen"):
            run.forward(8000, forward.port)
    with pytest.raises(ConnectionRefusedError):
        fetch(forward.port)
    with pytest.raises(sp.ShepherdError, match="not a port"):
        run.forward(70000)


@pytest.mark.namespaces
def test_port_reaches_a_run_that_another_process_drives(ws, root):
    servers.need_criu()
    run = ws.open(name="run")
    servers.start_python(run)
    command = [sys.executable, "-m", "shepherd", "port", "run", "--json"]
    with subprocess.Popen(command, cwd=root, env=environment(), stdout=subprocess.PIPE) as process:
        try:
            port = json.loads(process.stdout.readline())["local"]
            assert (fetch(port), ask(run)) == ("1 1", "2 2")
            run.close()
            assert (fetch(port), ask(run)) == ("3 3", "4 4")
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.namespaces
def test_a_server_is_there_for_the_next_exec(root, capfd):
    servers.need_criu()
    (root / "server.py").write_text(servers.PYTHON)
    start = f"{sys.executable} -S server.py & {servers.listening(8000)}"
    assert main(["-C", str(root), "open", "--name", "run"]) == 0
    for command in (start, servers.request(), servers.request()):
        capfd.readouterr()
        assert main(["-C", str(root), "exec", "run", "--", command]) == 0
    assert capfd.readouterr().out == "2 2"


TASK = """
import shepherd as sp

@sp.task
def serve(repo: sp.GitRepo, start: str, request: str) -> list[str]:
    repo.sh(start + "; setsid sleep 600 &")
    return [repo.sh(request).stdout, repo.sh(f"[ $RESUMED ] || sleep 600; {request}").stdout]
"""
DRIVER = """
import sys, shepherd as sp, tasks
with sp.workspace(backend="overlay") as ws:
    run = ws.run(tasks.serve, ws.repo(), *sys.argv[1:]) if sys.argv[1:] else ws.runs()[0].resume().wait()
    print(run.result, run.restored.processes)
"""


def descendants(pid):
    try:
        children = [int(one) for file in Path(f"/proc/{pid}/task").glob("*/children") for one in file.read_text().split()]
    except OSError:
        return []
    return [*children, *(one for child in children for one in descendants(child))]


def read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


@pytest.mark.namespaces
def test_a_killed_driver_leaves_nothing_and_its_run_resumes(ws, root):
    servers.need_criu()
    (root / "server.py").write_text(servers.PYTHON)
    (root / "tasks.py").write_text(TASK)
    start = f"{sys.executable} -S server.py & {servers.listening(8000)}"
    with subprocess.Popen([sys.executable, "-c", DRIVER, start, servers.request()], cwd=root, env=environment()) as driver:
        try:
            until(lambda: [read(pid, "cmdline") for pid in descendants(driver.pid)].count("sleep\x00600\x00") == 2, 60)
            started = descendants(driver.pid)
            assert any("server.py" in read(pid, "cmdline") for pid in started)
            assert any(f" {root} " in read(pid, "mountinfo") for pid in started)
        finally:
            os.kill(driver.pid, signal.SIGKILL)
    until(lambda: not any(read(pid, "cmdline") for pid in started))
    assert not [pid for pid in os.listdir("/proc") if pid.isdigit() and f" {root} " in read(pid, "mountinfo")]
    assert ws.runs()[0].status == "interrupted"
    resumed = environment(SHEPHERD_ENV="RESUMED", RESUMED="1")
    printed = subprocess.check_output([sys.executable, "-c", DRIVER], cwd=root, env=resumed, text=True)
    assert printed == "['1 1', '2 2'] memory\n"
