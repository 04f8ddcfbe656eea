"""How long the page takes to open a long run: from navigation until its last step and that step's diff are painted.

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

from harness import Figure, figure
from playwright.sync_api import Browser, sync_playwright

import shepherd as sp
from shepherd.trace import tree
from shepherd.trace.commit import Origin, State, state, write_commit

SAMPLES, TARGET_MS = 5, 1000
_PAINTED = """
const wait = () => document.querySelector("#panel pre, #panel .file") && document.querySelector(".row[aria-selected=true]")
  ? requestAnimationFrame(() => { window.painted = performance.now(); }) : requestAnimationFrame(wait);
wait();
"""


def record(root: Path, steps: int) -> None:
    """A run of shell steps that each change one of 500 files, and a fork of its middle.

    The commits are written straight to the store, as the page cannot tell, and running them would take most of the time.
    """
    with sp.workspace(root) as ws:
        run, store = ws.open(name="long"), ws._history.store
        head, made = run.head, []
        with store.batch() as batch:
            for number in range(steps):
                path, text = f"d{number % 20}/f{number % 500}.txt", f"{number}\n"
                entry = tree.Entry(tree.FILE, 0o644, batch.put(text.encode()), len(text))
                after = State(tree.graft(batch, state(head).tree, {f"work/{path}".encode(): entry}))
                step = sp.Shell(f"echo {number} | tee {path}"), sp.ShellResult(stdout=text)
                oid, data = write_commit(batch, head, *step, after, Origin(), time=time.time())
                made.append((oid, head.id, number + 1))
                head = sp.Commit(batch, oid, data)
            with batch.publish():
                for row in made:
                    store.index_commit(*row, run.id, None)
                store.set_head(run.id, head.id)
        run.fork(at=steps // 2).say("Try another way.")


def opening(browser: Browser, root: Path, run: str, step: int) -> float:
    command = [sys.executable, "-m", "shepherd", "ui", run, "--json"]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout
            with browser.new_context() as context:
                page = context.new_page()
                page.add_init_script(_PAINTED)
                page.goto(json.loads(server.stdout.readline())["url"])
                deadline = time.monotonic() + 60
                while not (painted := page.evaluate("window.painted")):
                    if time.monotonic() > deadline:
                        sys.exit(f"The page did not open in a minute. It shows: {page.inner_text('body')[:500]}")
                    page.wait_for_timeout(200)
                assert page.locator("#panel h2").inner_text().startswith(f"Step {step}")
                return float(painted)
        finally:
            server.terminate()


def main(steps: int = 10_000) -> None:
    found: dict[str, Figure] = {}
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        roots = {count: Path(directory, str(count)) for count in (10, steps)}
        for count, root in roots.items():
            root.mkdir()
            record(root, count)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for count, root in roots.items():
            found[str(count)] = figure(opening(browser, root, "long", count) for _ in range(SAMPLES))
            print(f"{count:>6,} steps open in {found[str(count)]['median']:.0f} ms")
    results = Path(__file__).parent / "results"
    results.mkdir(exist_ok=True)
    (results / "ui.json").write_text(json.dumps({"open_ms": found, "target_ms": TARGET_MS}, indent=2) + "\n")
    if found[str(steps)]["median"] >= TARGET_MS:
        sys.exit(f"The target of {TARGET_MS} ms was missed.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
