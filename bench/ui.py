"""How long the page takes, from navigation until it is painted: to open a run, to search one, and to show a large file.

    python bench/ui.py [STEPS]

Each sample has a new `shepherd ui` process and a new browser context, so that no cache of either is warm.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from harness import Figure, figure
from playwright.sync_api import Browser, sync_playwright

import shepherd as sp
from shepherd.trace import tree
from shepherd.trace.commit import Origin, State, state, write_commit

SAMPLES, TARGET_MS = 5, 1000
TARGET_RATIO = 2  # For a search or a large file, against opening a short run.
_PAINTED = """
const wait = () => document.querySelector(%s) && document.querySelector(".row[aria-selected=true]")
  ? requestAnimationFrame(() => { window.painted = performance.now(); }) : requestAnimationFrame(wait);
wait();
"""


class Case(NamedTuple):
    """The page at `place` is painted once `selector` is there, and then shows `text`."""

    steps: int
    place: str
    selector: str
    text: str


def record(root: Path, steps: int) -> None:
    """A run of shell steps that each change one of 500 files, a fork of its middle, and a run with 600 kB of Python.

    The commits are written straight to the store, as the page cannot tell, and running them would take most of the time.
    """
    with sp.workspace(root) as ws:
        run, store = ws.open(name="long"), ws._history.store
        head, made = run.head, []
        with store.batch() as batch:
            for number in range(steps):
                path, text = f"d{number % 20}/f{number % 500}.txt", f"line {number}.\n"
                entry = tree.Entry(tree.FILE, 0o644, batch.put(text.encode()), len(text))
                after = State(tree.graft(batch, state(head).tree, {f"work/{path}".encode(): entry}))
                step = sp.Shell(f"./make {number}"), sp.ShellResult(stdout=text)
                oid, data = write_commit(batch, head, *step, after, Origin(), time=time.time())
                made.append((oid, head.id, number + 1))
                head = sp.Commit(batch, oid, data)
            with batch.publish():
                for row in made:
                    store.index_commit(*row, run.id, None)
                store.set_head(run.id, head.id)
        run.fork(at=steps // 2).say("Try another way.")
        large = "".join(f"value_{number:05} = compute({number:05}, 'some text')\n" for number in range(14_700))
        ws.open(name="large").write("large.py", large)


def painting(browser: Browser, root: Path, case: Case) -> float:
    command = [sys.executable, "-m", "shepherd", "ui", "--json"]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout
            with browser.new_context() as context:
                page = context.new_page()
                page.add_init_script(_PAINTED % json.dumps(case.selector))
                page.goto(json.loads(server.stdout.readline())["url"] + case.place)
                deadline = time.monotonic() + 60
                while not (painted := page.evaluate("window.painted")):
                    if time.monotonic() > deadline:
                        sys.exit(f"The page did not open in a minute. It shows: {page.inner_text('body')[:500]}")
                    page.wait_for_timeout(200)
                assert case.text in page.inner_text("#panel")
                return float(painted)
        finally:
            server.terminate()


def main(steps: int = 10_000) -> None:
    cases = {
        "short run": Case(10, "#long", "#panel .file", "Step 10"),
        "long run": Case(steps, "#long", "#panel .file", f"Step {steps}"),
        # Only an early step has this output, so every step is read.
        "search of output": Case(steps, "#long?view=Search&query=line+17.", ".snippet", "1 step found"),
        "search of paths": Case(steps, "#long?view=Search&query=f17.txt", ".snippet", f"{steps // 500} steps found"),
        # The page then compares the files of every step, for any that came and went. That has no target.
        "every step's files": Case(steps, "#long?view=Search&query=f17.txt", "#found[aria-busy=false]", "d17/f17.txt"),
        "600 kB file": Case(10, "#large?view=Files&path=large.py", "td.code .t-string", "value_00000"),
        "600 kB diff": Case(10, "#large", "td.code .t-string", "+14700"),
    }
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        roots = {count: Path(directory, str(count)) for count in (10, steps)}
        for count, root in roots.items():
            root.mkdir()
            record(root, count)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rounds = [{name: painting(browser, roots[one.steps], one) for name, one in cases.items()} for _ in range(SAMPLES)]
    found: dict[str, Figure] = {name: figure(one[name] for one in rounds) for name in cases}
    limit = TARGET_RATIO * found["short run"]["median"]
    targets = {"long run": TARGET_MS} | {name: limit for name in cases if name.startswith(("search", "600"))}
    for name, one in found.items():
        print(f"{name:<20}{one['median']:6.0f} ms{one['median'] / found['short run']['median']:6.2f} x")
    results = Path(__file__).parent / "results"
    results.mkdir(exist_ok=True)
    (results / "ui.json").write_text(json.dumps({"steps": steps, "paint_ms": found, "target_ms": targets}, indent=2) + "\n")
    if missed := [name for name, target in targets.items() if found[name]["median"] >= target]:
        sys.exit(f"The target was missed for: {', '.join(missed)}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
