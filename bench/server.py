"""What a live server costs: a fork until its first reply, a step that dumps it, and the room that its images take.

`make bench` puts these beside Docker. `python bench/server.py [fork] [busy] [budget]` prints them alone.
"""

from __future__ import annotations

import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from harness import Figure, edit, figure, make_tree, took

import shepherd as sp
from shepherd.sandbox.checkpoint import program
from shepherd.sandbox.checkpoint.images import why_no_memory

# The server that docker_baseline.py restarts, and a client that prints the time of its reply.
_SERVER = "/usr/bin/python3 -m http.server 8000 --bind 127.0.0.1"
_ASK = (
    r"exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /none HTTP/1.0\r\n\r\n' >&3 && read -r line <&3"
    " && [[ $line = HTTP* ]] && echo $EPOCHREALTIME"
)


# It holds so many megabytes of random bytes, and each request changes so many of them, in pages chosen at random.
_BUSY = """
import mmap, os, random, socket, sys
size, change = (int(word) << 8 for word in sys.argv[1:])
heap, rng = mmap.mmap(-1, size << 12, mmap.MAP_PRIVATE), random.Random(0)
for _ in range(size):
    heap.write(os.urandom(4096))
server = socket.create_server(("127.0.0.1", 8000))
while True:
    with server.accept()[0] as client:
        client.recv(99)
        for page in rng.sample(range(size), change):
            heap[page << 12 : (page << 12) + 8] = rng.randbytes(8)
        client.send(b"HTTP\\n")
"""
_CHANGE = 4


def _busy(megabytes: int) -> str:
    server = f"/usr/bin/python3 -Sc {shlex.quote(_BUSY)} {megabytes} {_CHANGE}"
    return f"setsid {server} </dev/null &>/dev/null & until ({_ASK}) &>/dev/null; do sleep 0.05; done"


def _dumped(run: sp.Run) -> None:
    """Wait for the head's image. The server is frozen until then, and the next command waits too."""
    why = why_no_memory(run._history.store, run.head)
    assert why is None, why


def _step(run: sp.Run, line: str) -> None:
    assert run.sh(line).exit_code == 0


def measure(scratch: Path, files: int = 10_000, rounds: int = 20) -> dict[str, Figure]:
    """Every step makes a request, so that none can skip its dump. Forks are of random earlier steps."""
    rng = random.Random(0)
    with sp.workspace(make_tree(scratch / "tree", files), backend="overlay") as ws:
        run = ws.open()
        run.sh("true")
        alone = [took(partial(_step, run, edit(rng, files))) for _ in range(rounds)]
        _step(run, f"{_SERVER} >/dev/null 2>&1 & until ({_ASK}) 2>/dev/null; do sleep 0.01; done")
        _dumped(run)
        first, returned, dumped, forks = run.head.step, [], [], []
        for _ in range(rounds):
            returned.append(took(partial(_step, run, f"{edit(rng, files)}; {_ASK}")))
            dumped.append(returned[-1] + took(partial(_dumped, run)))
        for step in rng.sample(range(first, run.head.step + 1), rounds):
            began = time.time()
            fork = run.fork(at=step)
            forks.append((float(fork.sh(_ASK).stdout.replace(",", ".")) - began) * 1000)
            assert fork.restored.processes == "memory"
            fork.close()
    return {
        "server fork": figure(forks),
        "server step": figure(dumped),
        "server step, until it returns": figure(returned),
        "step without a server": figure(alone),
    }


@contextmanager
def _bare_dumps(scratch: Path, megabytes: int) -> Iterator[Callable[[], float]]:
    """The same server in namespaces of its own, with no Shepherd. Each call makes a request, and times `criu dump`."""
    loopback = 'import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh22x", b"lo", 1))'
    flags = "--unprivileged --no-default-config --manage-cgroups=ignore --leave-running --network-lock=skip"
    script = f"""cd "$1"; /usr/bin/python3 -Sc '{loopback}'; {_busy(megabytes)}
        while read -r && ({_ASK}) >/dev/null && rm -rf image && mkdir image; do
          began=$EPOCHREALTIME; "$0" dump {flags} -t $! -D image -o log || exit; echo $began $EPOCHREALTIME
        done"""
    scratch.mkdir()
    argv = [*"unshare -r --pid --fork --mount-proc --net bash -c".split(), script, program.path(), str(scratch)]
    env = {"PATH": os.defpath, "XDG_RUNTIME_DIR": str(scratch), "GNUTLS_NO_IMPLICIT_INIT": "1"}
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:

        def dump() -> float:
            assert shell.stdin and shell.stdout
            print(file=shell.stdin, flush=True)
            line = shell.stdout.readline()
            assert line, (scratch / "image/log").read_text()
            began, ended = map(float, line.split())
            return (ended - began) * 1000

        dump()  # The first one probes the kernel.
        yield dump


def _images(run: sp.Run) -> float:
    """Megabytes on disk."""
    found = map(os.lstat, run._history.store.cache.directory.glob("overlay-*/images/**/*"))
    return sum({one.st_ino: one.st_blocks for one in found}.values()) / 2048


def _request(run: sp.Run) -> None:
    _step(run, _ASK)
    _dumped(run)


def busy(scratch: Path, megabytes: int = 200, steps: int = 20) -> dict[str, Figure]:
    """A step lasts until its image is complete. Only the pages that the server changes on purpose count as changed."""
    with sp.workspace(make_tree(scratch / "busy", 50), backend="overlay") as ws:
        run = ws.open()
        _step(run, _busy(megabytes))
        _dumped(run)
        first = _images(run)
        with _bare_dumps(scratch / "bare", megabytes) as dump:
            ours, bare = zip(*((took(partial(_request, run)), dump()) for _ in range(steps)), strict=True)
        stored, fork = _images(run), run.fork()
        forked = took(partial(_step, fork, _ASK))
        assert fork.restored.processes == "memory"
    return {
        "busy server step": figure(ours),
        "criu dump": figure(bare),
        "busy server fork": figure([forked]),
        "images, MB": figure([stored]),
        "first image and changed pages, MB": figure([first + steps * _CHANGE]),
    }


def budget(scratch: Path, megabytes: int = 100, steps: int = 40) -> dict[str, Figure]:
    """The most that the images take after any step, beside a 40 MB server that changes more than the budget in all."""
    with sp.workspace(make_tree(scratch / "budget", 50), backend="overlay") as ws:
        with mock.patch.dict(os.environ, SHEPHERD_IMAGES_MB=str(megabytes)):
            run, most = ws.open(), 0.0
            _step(run, _busy(40))
            for _ in range(steps):
                _request(run)
                most = max(most, _images(run))
            assert run.fork().restored.processes == "memory"
    return {"images at most, MB": figure([most]), "images' budget, MB": figure([megabytes])}


if __name__ == "__main__":
    parts = {"fork": measure, "busy": busy, "budget": budget}
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        for name in sys.argv[1:] or parts:
            for what, found in parts[name](Path(directory)).items():
                print(f"{what}: {json.dumps(found)}", flush=True)
