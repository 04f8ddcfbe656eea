"""The speed of working beside an agent: a live step, `bisect`, `blame` and `log -- PATH`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import shepherd as sp
from shepherd.runtime import internal


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def durable_write(path):
    with open(f"{path}.new", "w") as file:
        file.write(str(time.time()))
        os.fsync(file.fileno())
    os.rename(f"{path}.new", path)
    os.fsync(folder := os.open(path.parent, os.O_RDONLY))
    os.close(folder)


def live_step(root, files):
    for number in range(files):
        (root / f"d{number % 100}").mkdir(parents=True, exist_ok=True)
        (root / f"d{number % 100}/f{number}").write_text(f"{number}\n")
    with sp.workspace(root) as ws:
        plain, live = ws.open(), ws.open()
        internal.make_live(live)
        actions = lambda: plain.sh("echo x >>d1/f1"), lambda: live.sh("echo x >>d1/f1"), lambda: durable_write(root / "w")
        rounds = [list(map(timed, actions)) for _ in range(60)]
    step, both, write = (1000 * statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"{files:,} files: a step {step:.1f} ms, a write {write:.1f} ms, a live step {both:.1f} ms")


def long_run(root, steps):
    root.mkdir()
    with sp.workspace(root) as ws:
        run = ws.open(name="long")
        for number in range(1, steps + 1):
            first = number // 10 % 200
            run.write(f"f{number % 10}", "".join(f"{line}\n" for line in range(first, first + 200)))
        checks, thousand = [], run.fork(min(steps, 1000))
        found = thousand.bisect(lambda fork: checks.append(fork.head.step) or fork.head.step < len(thousand.trace) // 3)
        print(f"bisect of {thousand.head.step:,} steps: step {found.step}, in {len(checks)} checks")

    def command(*words):
        argv = [sys.executable, "-m", "shepherd", *words]
        return min(timed(lambda: subprocess.run(argv, cwd=root, capture_output=True, check=True)) for _ in range(2))

    log, path, blame = command("log", "long"), command("log", "long", "--", "f1"), command("blame", "long", "f1")
    print(f"{steps:,} steps: log {log:.2f} s, log -- PATH {path / log:.2f} times that, blame {blame / log:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        live_step(Path(top, "wide"), args.files)
        long_run(Path(top, "long"), args.steps)
