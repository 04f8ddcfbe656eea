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
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from harness import Figure, figure
from playwright.sync_api import Browser, sync_playwright

import shepherd as sp
from shepherd.runtime.agent.tools import SYSTEM
from shepherd.trace import tree
from shepherd.trace.commit import Origin, State, few_changes, state, write_commit
from shepherd.trace.messages import Conversation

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


class Step(NamedTuple):
    """`files` has the new text of each path that it changes, or `None` for one that it deletes."""

    effect: sp.Effect
    outcome: sp.Outcome
    files: dict[str, str | None]
    by: Origin = Origin()


def command(number: int) -> Step:
    text = f"line {number}.\n"
    files: dict[str, str | None] = {f"d{number % 20}/f{number % 500}.txt": text}
    if number in (3, 4):  # A file that comes and goes, and so is in no diff of the run.
        files["scratch.log"] = text if number == 3 else None
    return Step(sp.Shell(f"./make {number}"), sp.ShellResult(stdout=text), files)


def turns(*, wrapped: bool) -> Iterator[Step]:
    """The same commands, each after the model call that asks for it. A wrapped agent's are within those calls."""
    messages, by = Conversation().plus(sp.Message("user", "Make it all.")), Origin("agent", "work", "")
    for number in count():
        step = command(number)
        reply = sp.Reply(tool_calls=[sp.ToolCall(f"call_{number}", "bash", json.dumps({"command": f"./make {number}"}))])
        if wrapped:  # With a system prompt as long as Claude Code's.
            yield Step(sp.ModelCall("scripted", messages, "Be careful. " * 600), reply, step.files, Origin("agent"))
        else:
            yield Step(sp.ModelCall("scripted", messages, SYSTEM), reply, {}, by)
            yield step._replace(by=by._replace(call=0))
        messages = messages.plus(reply.message, sp.Message("tool", f"line {number}.", call_id=f"call_{number}"))


def write(run: sp.Run, steps: Iterable[Step]) -> None:
    """Straight to the store, with the rows that a recorder writes. Running them would take most of the time."""
    store, head = run._history.store, run.head
    with store.batch() as batch:
        made = []
        for step in steps:
            entries = {
                f"work/{path}".encode(): tree.Entry(tree.FILE, 0o644, batch.put(text.encode()), len(text)) if text else None
                for path, text in step.files.items()
            }
            after = State(tree.graft(batch, state(head).tree, entries))
            commit = sp.Commit(
                batch, *write_commit(batch, head, step.effect, step.outcome, after, step.by, time=time.time())
            )
            made.append((commit, head.id, few_changes(commit, head)))
            head = commit
        with batch.publish():
            for commit, parent, paths in made:
                store.index_commit(commit.id, parent, commit.step, run.id, None)
                store.index_paths(commit.id, paths)
            store.set_head(run.id, head.id)


def record(root: Path, steps: int) -> None:
    """A run of commands that each change one of 500 files, a fork of its middle, two agents' runs, and 600 kB of Python."""
    with sp.workspace(root) as ws:
        for name in ("agent", "wrapped"):
            write(ws.open(name=name), islice(turns(wrapped=name == "wrapped"), steps))
        write(run := ws.open(name="long"), map(command, range(steps)))
        run.fork(at=steps // 2).say("Try another way.")
        large = "".join(f"value_{number:05} = compute({number:05}, 'some text')\n" for number in range(14_700))
        ws.open(name="large").write("large.py", large)


def painting(browser: Browser, root: Path, case: Case) -> float:
    argv = [sys.executable, "-m", "shepherd", "ui", "--json"]
    with subprocess.Popen(argv, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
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
        "search of a lost file": Case(steps, "#long?view=Search&query=scratch.log", ".snippet", "2 steps found"),
        "search of an agent": Case(steps, "#agent?view=Search&query=line+17.", ".snippet", "1 step found"),
        "search of a wrap": Case(steps, "#wrapped?view=Search&query=line+17.", ".snippet", "1 step found"),
        "600 kB file": Case(10, "#large?view=Files&path=large.py", "td.code .t-string", "value_00000"),
        "600 kB diff": Case(10, "#large", "td.code .t-string", "+14700"),
    }
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        roots = {length: Path(directory, str(length)) for length in (10, steps)}
        for length, root in roots.items():
            root.mkdir()
            record(root, length)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rounds = [{name: painting(browser, roots[one.steps], one) for name, one in cases.items()} for _ in range(SAMPLES)]
    found: dict[str, Figure] = {name: figure(one[name] for one in rounds) for name in cases}
    limit = TARGET_RATIO * found["short run"]["median"]
    targets = {"long run": TARGET_MS} | {name: limit for name in cases if name.startswith(("search", "600"))}
    for name, one in found.items():
        print(f"{name:<22}{one['median']:6.0f} ms{one['median'] / found['short run']['median']:6.2f} x")
    results = Path(__file__).parent / "results"
    results.mkdir(exist_ok=True)
    (results / "ui.json").write_text(json.dumps({"steps": steps, "paint_ms": found, "target_ms": targets}, indent=2) + "\n")
    if missed := [name for name, target in targets.items() if found[name]["median"] >= target]:
        sys.exit(f"The target was missed for: {', '.join(missed)}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
