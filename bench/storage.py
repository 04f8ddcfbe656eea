"""The store's part of `make bench`: large trees, large files, and the space that they take."""

from __future__ import annotations

import hashlib
import os
import random
import resource
import sqlite3
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from harness import Figure, command, figure, file_name, fork_once, git, grow, make_tree, sh, took

import shepherd as sp
from shepherd.store import location
from shepherd.store.cache import Cache

Figures = dict[str, Figure]


def snapshots(scratch: Path) -> Figures:
    root = make_tree(scratch / "tree", 100_000)
    samples: dict[str, list[float]] = {"cp -a, 100,000": [], "first snapshot": [], "first snapshot and command": []}
    for number in range(3):
        os.sync()
        samples["cp -a, 100,000"].append(took(partial(command, "cp", "-a", root, scratch / f"copy{number}")))
        os.sync()
        with sp.workspace(root, store=scratch / f"store{number}", backend="overlay") as ws:
            samples["first snapshot"].append(first := took(ws.open))
            samples["first snapshot and command"].append(first + took(lambda: sh(ws.runs()[0], "true")))
    git(copy := scratch / "copy0", "init", "-q")
    git(copy, "add", ".")
    git(copy, "commit", "-qm", "tree")
    os.sync()
    git(copy, "status")
    with sp.workspace(root, store=scratch / "store0", backend="overlay") as ws:
        pairs = [(took(ws.open), took(partial(git, copy, "status"))) for _ in range(7)]
    samples["unchanged snapshot"], samples["git status"] = map(list, zip(*pairs, strict=True))
    return {name: figure(values) for name, values in samples.items()}


def large_files(scratch: Path) -> Figures:
    return _one_row(scratch / "database") | _appends(scratch)


def _one_row(root: Path) -> Figures:
    """The step includes starting Python to change the row. The hash is OpenSSL's, of a file in the page cache."""
    rng, rows = random.Random(5), 100_000
    root.mkdir()
    with closing(sqlite3.connect(root / "app.db")) as db, db:
        db.execute("CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT)")
        db.executemany("INSERT INTO notes VALUES (?,?)", ((n, rng.randbytes(490).hex()) for n in range(rows)))

    def digest() -> None:
        with open(root / "app.db", "rb") as file:
            hashlib.file_digest(file, "sha256")

    def change(run: sp.Run) -> None:
        update = f"UPDATE notes SET text=hex(randomblob(490)) WHERE id={rng.randrange(rows)}"
        code = f"import _sqlite3; _sqlite3.connect('app.db', isolation_level=None).execute('{update}')"
        sh(run, f'{sys.executable} -IS -c "{code}"')

    with sp.workspace(root, backend="overlay") as ws:
        sh(run := ws.open(), "true")
        os.sync()
        pairs = [(took(partial(change, run)), took(digest)) for _ in range(21)]
    return {"step on a 100 MB database": figure(p[0] for p in pairs), "SHA-256 of 100 MB": figure(p[1] for p in pairs)}


def _appends(scratch: Path) -> Figures:
    """Each append opens the workspace anew, as a command line does. The file does not compress."""
    (root := make_tree(scratch / "log", 100)).joinpath("log").write_bytes(random.Random(6).randbytes(40_000_000))
    with sp.workspace(root, backend="overlay") as ws:
        ws.open(name="run")
    used = []
    for number in range(100):
        with sp.workspace(root, backend="overlay") as ws:
            sh(ws.get("run"), f"echo line {number} >>log")
        store = location.find(root)
        used.append(int(command("du", "-scB1", store, Cache.of(store).directory).split()[-2]) / 1e6)
    return {"MB after 100 appends": figure(used) | {"median": used[-1]}, "MB of the appended file": figure([40])}


def million(scratch: Path, files: int = 1_000_000) -> Figures:
    """A fork reads no file's content. So to spare the disk, all but 1,000 of the large tree's files are empty.

    They are made as hard links, which a run sees as separate files. No step is forked twice, which would find its layer.
    """
    rng, large = random.Random(7), make_tree(scratch / "large", 1000)
    for number in range(1000, files):
        path = f"{large}/{file_name(number)}"
        if number % 50 == 0:
            os.makedirs(os.path.dirname(path))
            os.mknod(first := path, 0o644)
        else:
            os.link(first, path)
    samples: dict[str, list[float]] = {}
    small = make_tree(scratch / "small", 1000)
    with sp.workspace(small, backend="overlay") as one, sp.workspace(large, backend="overlay") as other:
        runs = {"fork at 1,000 files": one.open(), f"fork at {files:,} files": other.open()}
        for run in runs.values():
            grow(run, 100, 1000)
        os.sync()
        for step in rng.sample(range(1, 101), 100):
            for name, run in runs.items():
                samples.setdefault(name, []).append(fork_once(run, step))
    return {name: figure(values) for name, values in samples.items()}


def memory(scratch: Path) -> Figures:
    with sp.workspace(make_tree(scratch / "tree", 50), backend="overlay") as ws:
        assert ws.open().sh("head -c 2G /dev/urandom >large").changes
    return {"driver's peak, MB": figure([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])}
