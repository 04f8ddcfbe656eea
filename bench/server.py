"""What a live server costs: a fork until its first reply, and a step that dumps it.

`make bench` puts these beside Docker. `python bench/server.py` prints them alone.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import Figure, edit, figure, make_tree, took

import shepherd as sp
from shepherd.sandbox.checkpoint.images import why_no_memory

# The server that docker_baseline.py restarts, and a client that prints the time of its reply.
_SERVER = "/usr/bin/python3 -m http.server 8000 --bind 127.0.0.1"
_ASK = (
    r"exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /none HTTP/1.0\r\n\r\n' >&3 && read -r line <&3"
    " && [[ $line = HTTP* ]] && echo $EPOCHREALTIME"
)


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        print(json.dumps(measure(Path(directory), *map(int, sys.argv[1:])), indent=1))
