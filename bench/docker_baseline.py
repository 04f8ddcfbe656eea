"""Docker's way to fork: commit a container, run the image, and execute a first command in it."""

from __future__ import annotations

import os
import random
import shutil
import subprocess
import time
from pathlib import Path

from harness import Figure, command, edit, figure, make_tree

_SERVER = "python3 -m http.server 8000 --bind 127.0.0.1"
_ASK = "until echo -e 'GET /none HTTP/1.0\\r\\n\\r' | nc 127.0.0.1 8000 2>/dev/null | grep -q HTTP; do usleep 2000; done"


def measure(scratch: Path, files: int, rounds: int = 64) -> dict[str, Figure]:
    """The tree is in the image, so that a commit holds only the steps' changes: Docker's best case."""
    root = scratch / "image"
    make_tree(root / "work", files)
    (root / "box").mkdir()
    shutil.copy(os.environ["BUSYBOX"], root / "box/busybox")
    for name in ("sh", "sleep", "nc", "grep", "usleep"):
        (root / "box" / name).symlink_to("busybox")
    for name in ("lib", "lib64", "bin"):
        (root / name).symlink_to(f"usr/{name}")
    command("tar", "-cf", scratch / "image.tar", "-C", root, ".")
    command("docker", "import", "-c", "ENV PATH=/box:/usr/bin", "-c", "WORKDIR /work", scratch / "image.tar", "tree")
    run = ("docker", "run", "-d", "--network", "none")
    parent, rng = command(*run, "tree", "sleep", "3600"), random.Random(0)
    samples: dict[str, list[float]] = {"docker commit": [], "docker fork": [], "docker server": []}
    for number in range(rounds):
        command("docker", "exec", parent, "sh", "-c", edit(rng, files))
        began = time.perf_counter()
        image = command("docker", "commit", parent)
        samples["docker commit"].append(commit := (time.perf_counter() - began) * 1000)
        child = command(*run, image, "sleep", "3600")
        command("docker", "exec", child, "sh", "-c", "true")
        samples["docker fork"].append((time.perf_counter() - began) * 1000)
        command("docker", "rm", "-f", child)
        if number % 4 == 0:
            samples["docker server"].append(commit + _server(image))
    command("docker", "rm", "-f", parent)
    samples["64 docker forks"] = [total := sum(samples["docker fork"]) * 64 / rounds]
    samples["64 docker forks of one commit"] = [total - sum(samples["docker commit"]) * 63 / rounds]
    return {name: figure(values) for name, values in samples.items()}


def _server(image: str) -> float:
    """Until the restarted server's first reply. The client is in the container, so no `exec` is paid for."""
    argv = ["docker", "run", "--network", "none", "--name", "server", "-v", "/usr:/usr:ro", image, "sh", "-c"]
    script = f"{_SERVER} >/dev/null 2>&1 & {_ASK}; echo replied"
    began = time.perf_counter()
    with subprocess.Popen([*argv, script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stdout.readline() == "replied\n"
        elapsed = (time.perf_counter() - began) * 1000
    command("docker", "rm", "-f", "server")
    return elapsed
