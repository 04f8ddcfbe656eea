"""With no image, processes start again from the commit's record. Every backend does this."""

import shutil
import time

import pytest
import servers
from servers import ask
from support import need, until

import shepherd as sp
from shepherd.trace.commit import state


@pytest.fixture
def no_criu(monkeypatch):
    monkeypatch.setenv("SHEPHERD_CRIU", "off")


def why(run):
    return run._record.info.restored.why


def wait_for(run, path):
    return run.sh(f"until [ -s {path} ]; do sleep 0.01; done; cat {path}", 30).stdout


def test_the_directory_environment_and_redirections_come_back(ws, no_criu):
    run = ws.open()
    run.write("src/job", 'echo "$1|$COLOUR|${PWD##*/}"; sleep 600; true')
    run.sh("cd src; COLOUR='sky blue' sh job \"it's one\" | cat >../out & cd ..; until [ -s out ]; do sleep 0.01; done", 30)
    run.sh(": >out")
    fork = run.fork()
    assert wait_for(fork, "out") == "it's one|sky blue|src\n"
    assert fork.restored.processes == "restarted"
    assert why(fork)
    assert run.fork(at=1).restored.processes == "none"


def test_the_record_holds_nothing_that_was_passed_in(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_ENV", "TOKEN")
    monkeypatch.setenv("TOKEN", "first-secret")
    run = ws.open()
    run.sh("MINE=recorded COPY=$TOKEN sh -c 'echo $1 $COPY $TOKEN >out; sleep 600; true' sh --key=$TOKEN &")
    run.sh("until [ -s out ]; do sleep 0.01; done; rm out")
    monkeypatch.setenv("SHEPHERD_CRIU", "off")
    monkeypatch.setenv("TOKEN", "second")
    assert wait_for(run.fork(), "out") == "--key=second second second\n"
    monkeypatch.delenv("SHEPHERD_ENV")
    run.sh("true")
    for commit in run.trace[1:]:
        record = ws._history.store.objects.get(state(commit).processes)
        assert b"recorded" in record
        assert b"first-secret" not in record


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("SHEPHERD_RESTART=0 sleep 600 &", "is not to be restarted"),
        ("while :; do sleep 600; done &", "a part of a shell command"),
        ("cp $(which sleep) gone; ./gone 600 & until pgrep -x gone; do :; done; rm gone", "ended when it was restarted"),
    ],
)
def test_what_cannot_be_restarted_is_lost_and_says_so(ws, no_criu, command, reason):
    run = ws.open()
    run.sh(command)
    fork = run.fork()
    assert fork.restored.processes == "lost"
    assert reason in why(fork)
    assert fork.sh("echo ok").stdout == "ok\n"
    assert fork.processes() == []


def test_processes_stay_frozen_while_a_handler_decides(ws):
    def slow(effect, proceed):
        outcome = proceed(effect)
        began = time.time()
        time.sleep(0.3)
        pauses.append((began, time.time()))
        return outcome

    pauses = []
    with sp.handle(sp.Shell, slow):
        run = ws.open()
    run.sh("while :; do echo $EPOCHREALTIME >>ticks; sleep 0.01; done &")
    until(lambda: float((run.sh("cat ticks").stdout.split() or [0])[-1]) > pauses[0][1])
    ticks = list(map(float, run.read("ticks").split()))
    assert [tick for tick in ticks for began, ended in pauses if began < tick < ended] == []


@sp.task
def starts_a_writer(repo: sp.May[sp.GitRepo, sp.ReadOnly]) -> None:
    repo.sh("sh -c 'touch written; echo tried >/tmp/tried; sleep 600; true' &")
    repo.sh("until [ -s /tmp/tried ]; do sleep 0.01; done; rm /tmp/tried")


@sp.task
def calls_a_reader(repo: sp.GitRepo) -> None:
    starts_a_writer(repo)


@pytest.mark.namespaces
def test_a_nested_task_s_process_restarts_in_its_narrower_jail(ws):
    run = ws.run(calls_a_reader, ws.repo())
    assert run.status == "finished"
    for _ in range(2):
        run = run.fork()
        assert wait_for(run, "/tmp/tried") == "tried\n"
        assert (run.restored.processes, run.changes()) == ("restarted", [])
        run.sh("rm /tmp/tried")


@pytest.mark.namespaces
def test_a_server_is_listening_again_before_the_first_command(ws, no_criu):
    run = ws.open()
    servers.start_python(run)
    assert ask(run) == "1 1"
    assert ask(run.fork()) == "1 2"


@pytest.mark.namespaces
def test_a_server_that_hid_its_arguments_is_restarted_with_them(ws, no_criu):
    need(shutil.which("redis-server"), "Redis")
    run = ws.open()
    run.sh(f"redis-server --port 7000 --appendonly yes --dir src & {servers.listening(7000)}; redis-cli -p 7000 set kept 7")
    assert run.fork().sh("redis-cli -p 7000 get kept").stdout == "7\n"
