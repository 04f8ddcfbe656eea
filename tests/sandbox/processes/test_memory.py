"""Servers come back with their memory."""

import os
import shlex
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
from image_files import as_archive, docker, programs
from servers import ask
from support import need, python, until

import shepherd as sp
from shepherd.sandbox.checkpoint import processes
from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.trace.commit import state

pytestmark = pytest.mark.namespaces


@pytest.fixture(autouse=True)
def criu():
    servers.need_criu()


def test_three_forks_go_on_from_an_earlier_count(ws):
    run = ws.open()
    servers.start_python(run)
    assert ask(run) == "1 1"
    assert ask(run) == "2 2"
    earlier = run.head
    assert ask(run) == "3 3"
    forks = [run.fork(at=earlier) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, forks)) == ["3 3"] * 3
    assert [fork.restored.processes for fork in forks] == ["memory"] * 3
    assert ask(run) == "4 4"


def test_a_file_watcher_comes_back_beside_another_server(ws):
    need(shutil.which("node"), "Node")
    run = ws.open()
    servers.start_python(run)
    servers.start_node(run)
    run.sh("touch src/a")
    assert (ask(run, 3000), ask(run)) == ("1 a", "1 1")
    earlier = run.head
    run.sh("touch src/parent")

    def go_on(name):
        fork = run.fork(at=earlier)
        fork.sh(f"touch src/{name}")
        return ask(fork, 3000), ask(fork), fork.restored.processes

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(go_on, "xyz")) == [(f"2 a,{name}", "2 2", "memory") for name in "xyz"]
    assert ask(run, 3000) == "2 a,parent"
    run.revert(earlier)
    assert (ask(run, 3000), ask(run), run.restored.processes) == ("2 a", "2 2", "memory")


def test_a_server_outlives_its_driver(ws, root):
    run = ws.open(name="run")
    servers.start_python(run)
    assert ask(run) == "1 1"
    run.close()
    code = "import shepherd as sp, sys\nwith sp.workspace() as ws: print(ws.get('run').sh(sys.argv[1]).stdout)"
    assert python(code, root, servers.request()) == "2 2"
    assert ask(run.fork()) == ask(run) == "3 3"


def test_redis_keeps_its_data_and_its_clients(ws):
    need(shutil.which("redis-server"), "Redis")
    run = ws.open()
    run.sh(f"redis-server --save '' --daemonize yes --unixsocket /tmp/redis.sock; {servers.listening(6379)}")
    run.sh("mkfifo /dev/shm/in; redis-cli <>/dev/shm/in | cat >replies & redis-cli set kept 7")
    fork = run.fork()
    assert fork.sh("redis-cli -s /tmp/redis.sock incr kept").stdout == "8\n"
    assert fork.sh("echo incr kept >/dev/shm/in; until [ -s replies ]; do sleep 0.01; done; cat replies", 30).stdout == "9\n"
    assert fork.restored.processes == "memory"
    assert run.sh("redis-cli get kept").stdout == "7\n"


@pytest.mark.parametrize("kind", ["alone", "apart", "again", "restarted"])
def test_a_restored_process_is_in_its_jail(ws, root, monkeypatch, kind):
    (root / "open").mkdir()
    (root / "serve").write_text('while :; do eval "$(<open/ask)" >open/told 2>&1; done')
    run = ws.open(ws.repo(grant=sp.ReadWrite.only("open")))
    run.sh("mkfifo open/ask open/told; bash serve &")
    if kind == "apart":
        run.sh("sleep 600 & sleep 600 | unshare --user cat &")
    if kind == "again":  # From an image of changed pages, which was taken of a restored process.
        run = run.fork()
        run.sh("echo : >open/ask; cat open/told", 30)
    if kind == "restarted":
        monkeypatch.setenv("SHEPHERD_CRIU", "off")
    fork = run.fork()

    def inside(where, command):
        return where.sh(f"echo {shlex.quote(command)} >open/ask; cat open/told", 30).stdout

    truncate = f"""{sys.executable} -Sc 'import os; os.truncate("README", 0)'"""
    writes = ["echo x >>README", truncate, "mv README b", "ln README open/b", "rm README", "chmod 0 README", "touch README"]
    writes += ["ln -s ../README open/link && echo x >open/link", "touch /usr/x", "mount -o remount,bind,rw ."]
    writes += ["unshare --user --map-root-user --mount mount -t tmpfs none open"]  # Only Landlock refuses this.
    with socket.create_server(("127.0.0.1", 0)) as outside:
        writes += [f"(: <>/dev/tcp/127.0.0.1/{outside.getsockname()[1]})", "cat /proc/1/environ"]
        assert [write for write in writes if "worked" in inside(fork, f"{write} && echo worked")] == []
    assert inside(fork, "ls /proc/$$/fd") == inside(run, "ls /proc/$$/fd")
    assert inside(fork, "touch open/new && echo worked") == "worked\n"
    status = "grep -E '^(Cap|NoNewPrivs|Uid|Gid)' /proc/$BASHPID/status /proc/self/status -h"
    assert inside(fork, status) == inside(run, status)
    assert fork.sh("readlink /proc/$(pgrep -o bash)/cwd && pkill -o bash").stdout == f"{root}\n"
    assert fork.restored.processes == ("memory" if kind in ("alone", "again") else "restarted")
    assert fork._record.info.restored.each[0]["how"] == ("restarted" if kind == "restarted" else "memory")
    assert fork.read("README") == b"hello\n"


def test_a_veto_takes_a_server_back(ws):
    def guard(effect, proceed):
        outcome = proceed(effect)
        if "twice" in effect.command:
            outcome = proceed(effect)
        if "veto" in effect.command:
            raise sp.Denied("no")
        return outcome

    with sp.handle(sp.Shell, guard):
        run = ws.open()
    servers.start_python(run)
    assert ask(run) == "1 1"
    for command in (f"{servers.request()}; sleep 600 & # veto twice", "pkill -f server[.]py # veto"):
        with pytest.raises(sp.Denied):
            run.sh(command)
        assert [one.ports for one in run.processes()] == [[8000]]
    assert run.sh(f"{servers.request()} # twice").stdout == "3 3"
    assert ask(run.fork()) == "4 4"


def image_of(ws, commit):
    store = ws._history.store
    assert why_no_memory(store, commit) is None
    [path] = store.cache.directory.glob(f"*/images/{processes.image(store.objects, state(commit).processes)}")
    return path


def test_images_share_pages_and_each_stands_alone(ws):
    run = ws.open()
    servers.start_python(run)
    for _ in range(3):
        ask(run)
    *earlier, last = [image_of(ws, commit) for commit in run.trace[2:]]
    whole = sum(file.stat().st_size for file in earlier[0].glob("**/pages-*"))
    own = sum(file.stat().st_size for file in last.glob("**/pages-*") if file.stat().st_nlink == 1)
    assert 0 < own < whole / 3
    for image in earlier:
        shutil.rmtree(image)
    assert ask(run.fork()) == "4 4"
    fork = run.fork(at=-2)
    assert (ask(fork), fork.restored.processes) == ("1 3", "restarted")
    assert "no longer in the cache" in fork._record.info.restored.why


def test_old_images_make_room_for_new_ones(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_IMAGES_MB", "0")
    run = ws.open()
    commits = [run.sh("sleep 600 &").commit for _ in range(4)]
    assert "no longer" in why_no_memory(ws._history.store, commits[0])
    assert run.fork().restored.processes == "memory"


def test_there_is_no_new_image_until_something_has_run(ws):
    run = ws.open()
    run.sh("mkfifo in; echo 1 >held; cat <>in >out 3<held &")

    def same_after(command):
        before = image_of(ws, run.head)
        return image_of(ws, run.sh(command).commit) == before

    until(lambda: same_after("true"))  # On a loaded machine, it may not be back asleep in time.
    assert not same_after("echo x >in; until [ -s out ]; do sleep 0.01; done")
    until(lambda: same_after("true"))
    assert not same_after("echo 2 >>held")
    assert run.fork().restored.processes == "memory"


@pytest.mark.parametrize(("time_kept", "why"), [(True, "CRIU could not restore them"), (False, "their image was changed")])
def test_a_damaged_image_means_a_restart(ws, time_kept, why):
    run = ws.open()
    servers.start_python(run)
    for file in image_of(ws, run.head).glob("**/pages-*"):
        before = file.stat()
        file.write_bytes(b"")
        os.utime(file, (before.st_atime, before.st_mtime + (-1 if time_kept else 9)))
    fork = run.fork()
    assert (ask(fork), fork.restored.processes) == ("1 1", "restarted")
    assert fork._record.info.restored.why.startswith(why)


@sp.task
def hit_thrice(repo: sp.GitRepo, start: str, request: str) -> list[str]:
    repo.sh(start)
    return [repo.sh(request).stdout for _ in range(3)]


def test_a_body_goes_on_with_its_server(ws, root):
    (root / "server.py").write_text(servers.PYTHON)
    run = ws.run(hit_thrice, ws.repo(), f"{sys.executable} -S server.py & {servers.listening(8000)}", servers.request())
    assert run.result == ["1 1", "2 2", "3 3"]
    fork = run.fork(at=2).resume().wait()
    assert (fork.result, tuple(fork.restored)) == (run.result, ("process", "memory"))
    assert ask(run.replay()) == "4 4"


def test_a_program_that_asks_for_io_uring_as_node_does_keeps_its_memory(ws):
    code = "from ctypes import *; c = CDLL(None); c.syscall(425, 8, create_string_buffer(120)); open('up', 'w'); c.pause()"
    run = ws.open()
    run.sh(f"{sys.executable} -Sc {shlex.quote(code)} & until [ -e up ]; do sleep 0.01; done", 60)
    assert run.fork().restored.processes == "memory"


def test_processes_come_back_in_an_image_that_has_no_criu(root, tmp_path):
    image = as_archive(tmp_path / "image.tar", docker([programs("bash", "sleep")], Env=["PATH=/bin"], WorkingDir="/app"))
    with sp.workspace(root, image=image) as ws:
        run = ws.open(ws.repo(), ws.system())
        run.sh("sleep 600 & sleep 600 &")
        fork = run.fork()
        assert (fork.restored.processes, [one.cwd for one in fork.processes()]) == ("memory", ["/app", "/app"])
