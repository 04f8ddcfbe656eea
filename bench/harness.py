"""What the speed benchmarks share: timing, and trees of files to work on."""

from __future__ import annotations

import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import shepherd as sp

Figure = dict[str, float]
TOOLS = Path(os.environ.get("SHEPHERD_TOOLS", Path(__file__).parents[1] / ".cache/tools"))


def took(work: Callable[[], object]) -> float:
    """Milliseconds."""
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def figure(samples: Iterable[float]) -> Figure:
    ordered = sorted(samples)
    p99 = ordered[min(len(ordered) - 1, int(0.99 * len(ordered)))]
    return {"median": round(statistics.median(ordered), 3), "p99": round(p99, 3), "n": len(ordered)}


def command(*argv: object, cwd: Path | None = None) -> str:
    return subprocess.run(list(map(str, argv)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def git(root: Path, *argv: object) -> str:
    return command("git", "-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0", *argv, cwd=root)


def file_name(number: int) -> str:
    return f"p{number // 1000}/m{number // 50 % 20}/f{number % 50}.py"


def make_tree(root: Path, files: int) -> Path:
    """Distinct files of 0.2 to 4 KB, 50 to a directory."""
    rng = random.Random(files)
    for number in range(files):
        path = root / file_name(number)
        if number % 50 == 0:
            path.parent.mkdir(parents=True)
        path.write_text(rng.randbytes(rng.randrange(100, 2000)).hex())
    return root


def edit(rng: random.Random, files: int) -> str:
    """The command of one step: it appends to a file that is chosen at random."""
    return f"echo {rng.random()} >>{file_name(rng.randrange(files))}"


def sh(run: sp.Run, line: str) -> str:
    result = run.sh(line)
    assert result.exit_code == 0, result.stderr + result.stdout
    return result.stdout


def grow(run: sp.Run, steps: int, files: int) -> None:
    rng = random.Random(run.head.step)
    for _ in range(steps - run.head.step):
        sh(run, edit(rng, files))


def fork_once(run: sp.Run, at: int, pause: float = 0.03) -> float:
    """From the call until the child's first command has returned. A `pause` is the time between a user's forks."""
    time.sleep(pause)
    began = time.perf_counter()
    sh(child := run.fork(at=at), "true")
    elapsed = (time.perf_counter() - began) * 1000
    child.discard()
    return elapsed
