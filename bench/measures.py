"""Shepherd's side of `make bench`, as one user. `python bench/measures.py SCRATCH NAME` prints JSON."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import sandlock_baseline
import server
import session
import storage
from harness import TOOLS, Figure, command, edit, figure, fork_once, git, grow, make_tree, sh, took

import shepherd as sp
from shepherd.store import location
from shepherd.store.cache import Cache
from shepherd.store.files import checkout

Figures = dict[str, Figure]
FILES = 10_000
MEASURES: dict[str, Callable[[Path], Figures]] = {}


def measure(function: Callable[[Path], Figures]) -> Callable[[Path], Figures]:
    MEASURES[function.__name__] = function
    return function


def shuffled_steps(run: sp.Run) -> Iterator[int]:
    """Each comes once, since a second fork of a step finds the layer that the first one wrote."""
    return iter(random.Random(1).sample(range(run.head.step + 1), run.head.step + 1))


def forks_of(run: sp.Run, count: int = 100, steps: Iterator[int] | None = None) -> Figure:
    return figure(fork_once(run, step) for step in islice(steps or shuffled_steps(run), count))


def first_command(run: sp.Run) -> sp.Run:
    sh(run, "true")
    return run


@measure
def forks(scratch: Path) -> Figures:
    root, rng = make_tree(scratch / "tree", FILES), random.Random(2)
    with sp.workspace(root, backend="overlay") as ws:
        grow(run := ws.open(), 1000, FILES)
        steps = shuffled_steps(run)
        found, commits = {"fork": forks_of(run, 200, steps)}, list(run.trace)
        children, row = [], []
        for _ in range(100):
            began = time.perf_counter()
            children.append(first_command(run.fork(at=next(steps))))
            row.append((time.perf_counter() - began) * 1000)
        found["100 forks"] = figure(row) | {"median": round(sum(row) / len(row), 3)}  # The mean, so that none is hidden.
        while children:
            children.pop().discard()

        def batch() -> float:
            time.sleep(0.3)
            elapsed = took(lambda: children.extend(map(first_command, run.forks(64, at=next(steps)))))
            while children:
                children.pop().discard()
            return elapsed

        found["64 forks"] = figure(batch() for _ in range(7))
        other = ws.open()
        for _ in range(200):
            sh(other, f"{edit(rng, FILES)}; echo $RANDOM >/tmp/latest")
        found["fork with no spare"] = forks_of(other)

        def revert() -> float:
            time.sleep(0.03)
            return took(lambda: sh(run.revert(commits[next(steps)]), "true"))

        found["revert"] = figure(revert() for _ in range(100))
    before = _stored(root)
    with sp.workspace(root, backend="overlay") as ws:
        for _ in range(1000):
            ws.get(run.id).fork()
    found["idle fork, bytes"] = figure([(_stored(root) - before) / 1000])
    cold = "import sys, time, shepherd as sp; from harness import took\nwith sp.workspace(sys.argv[1]) as ws:\n"
    cold += "    print(took(lambda: ws.get(sys.argv[2]).fork(at=sys.argv[3]).sh('true')))"
    samples = []
    for _ in range(3):
        checkout.remove(Cache.of(location.find(root)).directory)
        samples.append(
            float(command(sys.executable, "-c", cold, root, run.id, rng.choice(commits).id, cwd=Path(__file__).parent))
        )
    return found | {"cold fork": figure(samples)}


def _stored(root: Path) -> int:
    return _bytes(store := location.find(root)) + _bytes(Cache.of(store).directory)


def _bytes(store: Path) -> int:
    return sum(path.stat().st_size for path in store.iterdir() if path.is_file())


@measure
def scale(scratch: Path) -> Figures:
    """The cases take turns, sample by sample, so that the machine's drift falls on each alike."""
    rng = random.Random(3)
    small, large = make_tree(scratch / "small", 1000), make_tree(scratch / "large", 100_000)
    with sp.workspace(small, backend="overlay") as one, sp.workspace(large, backend="overlay") as other:
        runs = {
            "1,000 files, 10 steps": one.open(),
            "1,000 files, 1,000 steps": one.open(),
            "100,000 files, 10 steps": other.open(),
        }
        for (name, run), files in zip(runs.items(), (1000, 1000, 100_000), strict=True):
            grow(run, 1000 if "1,000 steps" in name else 10, files)
        samples: dict[str, list[float]] = {}
        for _ in range(100):
            for name, run in runs.items():
                samples.setdefault(f"fork at {name}", []).append(fork_once(run, rng.randint(0, run.head.step)))
        young, old = runs["1,000 files, 10 steps"], runs["100,000 files, 10 steps"]
        grow(old, 10_000, 100_000)
        for _ in range(30):
            grow(child := young.fork(), 11, 1000)
            for name, work in (
                ("step", lambda: sh(child, edit(rng, 1000))),
                ("late step", lambda: sh(old, edit(rng, 100_000))),
                ("bash -c", lambda: subprocess.run(["bash", "-c", edit(rng, 1000)], cwd=small, capture_output=True)),
            ):
                samples.setdefault(name, []).extend(took(work) for _ in range(10))
            child.discard()
    return {name: figure(values) for name, values in samples.items()}


@sp.task
def hoard(repo: sp.GitRepo, steps: int) -> int:
    heap = bytearray(os.urandom(1 << 20)) * 100
    for _ in range(steps):
        repo.sh("echo x >>log")
    return len(heap)


@measure
def task_process(scratch: Path) -> Figures:
    """Until the revived body's first command has returned, which a handler sees."""
    found, rng, seen = {}, random.Random(4), []

    def note(effect: sp.Shell, proceed: Callable[[sp.Effect], sp.ShellResult]) -> sp.ShellResult:
        outcome = proceed(effect)
        seen.append(time.perf_counter())
        child.pause()
        return outcome

    with sp.workspace(make_tree(scratch / "tree", FILES), backend="overlay") as ws:
        for steps in (10, 1000):
            run, samples = ws.run(hoard, ws.repo(), steps + 1), []
            for _ in range(40):
                time.sleep(0.05)
                with sp.handle(sp.Shell, note):
                    began = time.perf_counter()
                    child = run.fork(at=rng.randint(1, steps))
                    child.resume().wait()
                assert child.restored.task == "process", child.error
                samples.append((seen.pop() - began) * 1000)
                child.discard()
            found[f"fork of a 100 MB process, {steps:,} steps"] = figure(samples)
    return found


@measure
def live_server(scratch: Path) -> Figures:
    return server.measure(scratch, FILES)


@measure
def images(scratch: Path) -> Figures:
    return server.busy(scratch) | server.budget(scratch)


@measure
def others(scratch: Path) -> Figures:
    """The copy backend, and what one would do without Shepherd."""
    root = make_tree(scratch / "tree", FILES)
    found = {"cp -a": figure(took(partial(command, "cp", "-a", root, scratch / f"copy{n}")) for n in range(7))}
    git(copy := scratch / "copy0", "init", "-q")
    git(copy, "add", ".")
    git(copy, "commit", "-qm", "tree")
    found["git worktree add"] = figure(
        took(partial(git, copy, "worktree", "add", "-q", scratch / f"w{n}")) for n in range(7)
    )
    found["kernel"] = figure(json.loads(command(sys.executable, "-S", Path(__file__).with_name("kernel.py"), root, scratch)))
    os.sync()
    found["sandlock"] = sandlock_baseline.measure(root, scratch)
    with sp.workspace(root, backend="copy") as ws:
        grow(run := ws.open(), 50, FILES)
        fork_once(run, 0)
        return found | {"copy backend fork": forks_of(run, 30)}


@measure
def test_suite(scratch: Path) -> Figures:
    """The tests of toolz, which its wheel carries."""
    command("cp", "-r", TOOLS / "toolz", root := scratch / "project")
    make_tree(root / "more", 1000)
    line = f"{sys.executable} -m pytest -q -p no:cacheprovider toolz/tests -k 'not version'"
    host = partial(command, "env", "-i", f"HOME={scratch}", "bash", "-c", line, cwd=root)
    host()
    with sp.workspace(root, backend="overlay") as ws:
        sh(run := ws.open(), "cd more")
        grow(run, 499, 1000)
        sh(run, "cd ..")
        pairs = [(took(host), took(partial(sh, run, line))) for _ in range(9)]
    return {"tests on the host": figure(pair[0] for pair in pairs), "tests in a run": figure(pair[1] for pair in pairs)}


@measure
def command_line(scratch: Path) -> Figures:
    with sp.workspace(root := make_tree(scratch / "tree", 1000)) as ws:
        grow(ws.open(name="run"), 30, 1000)
    lines = {
        "python -c pass": ["-c", "pass"],
        "shepherd --help": ["-m", "shepherd", "--help"],
        "shepherd log": ["-m", "shepherd", "log", "run"],
    }
    rounds = [[took(partial(command, sys.executable, *argv, cwd=root)) for argv in lines.values()] for _ in range(20)]
    return {name: figure(samples) for name, samples in zip(lines, zip(*rounds, strict=True), strict=True)}


for function in (session.vite, session.installed, storage.snapshots, storage.large_files, storage.million, storage.memory):
    measure(function)


if __name__ == "__main__":
    print(json.dumps(MEASURES[sys.argv[2]](Path(sys.argv[1]))))
