"""`make bench`: Shepherd beside Docker and plain tools, as root and not. Every result is a ratio within this run.

Run it under `scripts/with-docker`. Names of measures, as arguments, choose a part and save nothing.
"""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import docker_baseline
from harness import command
from measures import FILES, MEASURES

HERE = Path(__file__).parent
NOBODY = 65534


class Row(NamedTuple):
    """`goal` is the least that `other / ours` may be if `faster`, and otherwise the most for `ours / other`."""

    what: str
    ours: str
    other: str | None
    goal: float | None
    faster: bool = False


_BESIDE = "that step after an installation", "step beside an idle server"
ROWS = [
    Row("Fork, against Docker's commit, run and exec", "fork", "docker fork", 60, True),
    Row("Revert, against the same", "revert", "docker fork", 60, True),
    Row("Fork where each step also wrote in `/tmp`, against the same", "fork with no spare", "docker fork", None, True),
    Row("100 forks in a row (the mean), against the same", "100 forks", "docker fork", 25, True),
    Row("64 forks of one step, against 64 of Docker's", "64 forks", "64 docker forks", 80, True),
    Row("The same, if Docker commits only once", "64 forks", "64 docker forks of one commit", None, True),
    Row("Fork, against a new sandbox of `sandlock`", "fork", "sandlock", None, True),
    Row("Fork of a 100 MB task process, 10 steps", "fork of a 100 MB process, 10 steps", "docker fork", 20, True),
    Row("Fork of a 100 MB task process, 1,000 steps", "fork of a 100 MB process, 1,000 steps", "docker fork", 20, True),
    Row("Fork, against `docker commit` alone", "fork", "docker commit", 5, True),
    Row("Fork with a live server, against Docker's restart", "server fork", "docker server", 18, True),
    Row("A step beside a busy 200 MB server, against `criu dump`", "busy server step", "criu dump", 1.5),
    Row("Images after 20 steps, against the first and what changed", "images, MB", "first image and changed pages, MB", 1.5),
    Row("The most that images took, against their budget", "images at most, MB", "images' budget, MB", 1),
    Row("A step with a busy server, against one with none", "server step", "step without a server", None),
    Row("Fork at 100,000 files, against 1,000", "fork at 100,000 files, 10 steps", "fork at 1,000 files, 10 steps", 1.5),
    Row("Fork at 1,000 steps, against 10", "fork at 1,000 files, 1,000 steps", "fork at 1,000 files, 10 steps", 1.5),
    Row("Fork, against the bare kernel calls", "fork", "kernel", None),
    Row("Fork, against `git worktree add`", "fork", "git worktree add", None, True),
    Row("Fork with every cache cold, against `cp -a`", "cold fork", "cp -a", None),
    Row("Fork on the copy backend, against `cp -a`", "copy backend fork", "cp -a", 5, True),
    Row("A step that writes one file, against `bash -c`", "step", "bash -c", 4),
    Row("That step at 100,000 files and step 10,000", "late step", "step", 1.5),
    Row("A step beside an idle server, after 42,000 files were installed, against before", *_BESIDE, 2),
    Row("A session on a Vite project, against the same bare", "session", "bare session", 1.15),
    Row("That, if each dump is over before the next command", "session, but for images", "bare session", None),
    Row("toolz's tests at step 500, against the host", "tests in a run", "tests on the host", 1.1),
    Row("First snapshot of 100,000 files, against `cp -a`", "first snapshot", "cp -a, 100,000", 2),
    Row("The same until a first command returns", "first snapshot and command", "cp -a, 100,000", 1.2),
    Row("Unchanged snapshot, against `git status`", "unchanged snapshot", "git status", 1.5),
    Row("Fork at 1,000,000 files, against 1,000", "fork at 1,000,000 files", "fork at 1,000 files", 1.5),
    Row("One row of a 100 MB SQLite file, against its SHA-256", "step on a 100 MB database", "SHA-256 of 100 MB", 2),
    Row("Store and caches after 100 appends, against the file (MB)", "MB after 100 appends", "MB of the appended file", 3),
    Row("`shepherd log`, against `python -c pass`", "shepherd log", "python -c pass", 10),
    Row("`shepherd --help`, against the same", "shepherd --help", "python -c pass", 10),
    Row("Bytes stored for an idle fork", "idle fork, bytes", None, 4096),
    Row("Driver's peak MB while committing 2 GB", "driver's peak, MB", None, 200),
]


def cell(row: Row, figures: dict[str, Any]) -> str:
    if not {row.ours, row.other or row.ours} <= figures.keys():
        return ""
    ours, p99 = figures[row.ours]["median"], figures[row.ours]["p99"]
    if row.other is None:
        value, text = ours, f"{ours:,.0f}"
    else:
        other = figures[row.other]["median"]
        value = other / ours if row.faster else ours / other
        text = f"{value:.{1 if row.faster else 2}f}x ({ours:,.1f} [{p99:,.1f}] : {other:,.1f})"
    met = row.goal is None or (value >= row.goal if row.faster else value <= row.goal)
    return text if met else f"**missed** {text}"


def table(results: dict[str, Any]) -> str:
    lines = ["| Measure | Target | As root | Not root |", "|---|---|---|---|"]
    for row in ROWS:
        goal = f"{row.goal}x faster" if row.faster else f"at most {row.goal}{'x' if row.other else ''}"
        cells = [cell(row, results["docker"] | results[user]) for user in ("root", "not root")]
        lines += [f"| {row.what} | {goal if row.goal else ''} | {' | '.join(cells)} |"] if any(cells) else []
    return "\n".join(lines)


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = {
        "Shepherd: files, shell, conversation": "fork",
        "Shepherd: and a 100 MB task process": "fork of a 100 MB process, 1,000 steps",
        "Shepherd: and a live server's memory": "server fork",
        "sandlock: no past step": "sandlock",
        "cp -a: files": "cp -a",
        "git worktree add: tracked files": "git worktree add",
        "Docker commit, run, exec: files": "docker fork",
    }
    times = [(results["docker"] | results["root"])[name]["median"] for name in bars.values()]
    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), times, color=["#1f6feb" if name.startswith("Shep") else "#9aa4b2" for name in bars])
    axes.bar_label(drawn, [f"{value:.0f} ms" for value in times], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    figure.suptitle(f"Time to fork a tree of {FILES:,} files, and the state that the fork keeps", fontsize=11)
    figure.savefig(path, dpi=130)


def measure(name: str, user: int, top: Path) -> dict[str, Any]:
    """In a process of its own. Nothing is deleted until the end, as ext4 is slow to make files just after that."""
    os.mkdir(scratch := top / f"{name}-{user}")
    os.chown(scratch, user, user)
    os.sync()
    argv = [sys.executable, str(HERE / "measures.py"), str(scratch), name]
    env = os.environ | {"HOME": str(top / "home")}
    found: dict[str, Any] = json.loads(
        subprocess.check_output(argv, env=env, cwd=scratch, user=user, group=user, extra_groups=[])
    )
    return found


def main(names: list[str]) -> None:
    if unknown := set(names) - MEASURES.keys():
        sys.exit(f"There is no measure {min(unknown)}. There are: {', '.join(MEASURES)}.")
    kernel = f"{platform.system()} {platform.release().partition('-')[0]}"
    machine = f"{kernel}, {os.cpu_count()} cores, Python {platform.python_version()}"
    results: dict[str, Any] = {"date": time.strftime("%Y-%m-%d"), "machine": machine, "root": {}, "not root": {}}
    results["docker version"] = command("docker", "version", "-f", "{{.Server.Version}}")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        os.chmod(top := Path(directory), 0o755)
        (top / "home").mkdir()
        results["docker"] = docker_baseline.measure(top, FILES, rounds=16 if names else 64)
        print(time.strftime("%T"), "docker", json.dumps(results["docker"]), file=sys.stderr)
        for name in names or MEASURES:
            for who, user in (("root", 0), ("not root", NOBODY)):
                results[who] |= (found := measure(name, user, top))
                print(time.strftime("%T"), name, who, json.dumps(found), file=sys.stderr)
        print(f"{machine}. Ratio (our median [99th percentile] : their median), in ms.\n\n{table(results)}", flush=True)
        if not names:
            (HERE / "results/speed.json").write_text(json.dumps(results, indent=1) + "\n")
            plot(results, HERE / "results/speed.png")


if __name__ == "__main__":
    main(sys.argv[1:])
