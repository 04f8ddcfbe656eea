"""`shepherd demo`. Only the model is scripted: each thing that it says of the run is read from the run."""

import os
import shlex
import shutil
import sys
import tempfile
import textwrap
import time
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from shepherd import GitRepo, Run, ShepherdError, Workspace, task
from shepherd.cli import common, output, render, running
from shepherd.cli.output import paint
from shepherd.cli.start import demo_project
from shepherd.cli.watch import Watcher
from shepherd.history import diffs, reports
from shepherd.runtime import internal
from shepherd.trace import summary

_PACE = 0.25  # Seconds for each of the model's turns, on a terminal, so that the eye can follow.
_NEXT = [
    ("log retry --graph", "both branches"),
    (f"show fix@{demo_project.LAST_GOOD + 1}", "the step that ruined session.py"),
    (f"cat fix@{demo_project.LAST_GOOD} session.py", "that file, one step earlier"),
    ("diff fix retry", "the two results, compared"),
    ("fork fix@20 --say 'Put the tests back.'", "fork another step"),
    (f"shell fix@{demo_project.LAST_GOOD}", f"look around; try: {demo_project.WHO}"),
    ("replay retry", "run it again with no model"),
    ("unapply retry", "take the fix back out"),
    ("ui", "all of this in a browser"),
]


@task
def fix(repo: GitRepo) -> str:  # type: ignore[empty-body]
    """Fix the issue."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", nargs="?", help="where to make its project (default: a temporary one)")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    if not shutil.which("python3"):
        raise ShepherdError("The demo's project needs `python3` on PATH.", "Activate an environment that has it.")
    args.root = _project(args.directory or args.root)
    ws = running.workspace(args)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        told = _tell(ws, _PACE if sys.stdout.isatty() else 0)
        program = _program() + (f" --store {shlex.quote(str(internal.history(ws).directory))}" if args.store else "")
        commands = [f"cd {shlex.quote(str(ws.root))}", *(f"{program} {words}" for words, _ in _NEXT)]
        _heading("Explore it yourself")
        print(f"  {output.clean(commands[0])}")
        print(output.table([f"  {program} {words}", paint(f"# {why}", "dim")] for words, why in _NEXT))
    output.result(args, {"directory": str(ws.root), "backend": ws.backend, **told, "commands": commands})


def _project(directory: str | None) -> Path:
    root = Path(directory or tempfile.mkdtemp(prefix="shepherd-demo-"))
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise ShepherdError(f"{root} is not an empty directory.", "Give a new one, or none.")
    root.mkdir(parents=True, exist_ok=True)
    for name, text in demo_project.FILES.items():
        (root / name).write_text(text)
    return root


def _program() -> str:
    """How to start Shepherd from any directory: it may be in a virtual environment that is not active."""
    if shutil.which("shepherd"):
        return "shepherd"
    script = Path(sys.executable).with_name("shepherd")
    return shlex.quote(str(script)) if os.access(script, os.X_OK) else f"{shlex.quote(sys.executable)} -m shepherd"


def _heading(text: str) -> None:
    output.status("")
    print(f"\n{paint(text, 'bold cyan')}\n", flush=True)


def _say(text: str, end: str = "\n") -> None:
    output.status("")
    print(
        textwrap.fill(output.clean(text), min(output.columns() or 100, 100) - 1, break_on_hyphens=False), end=end, flush=True
    )


def _watch(run: Run, since: int) -> None:
    Watcher(internal.history(run), run.id, since, to_stdout=True).follow(lambda: run.status == "running")
    if run.status != "finished":
        raise run.error or ShepherdError(f"The run {run.name} was {run.status}.", "Run the demo again.")


def _tell(ws: Workspace, pace: float) -> dict[str, Any]:
    good = demo_project.LAST_GOOD
    _say(f"The model here is scripted, and all else is real. The project is {ws.root}, and the backend is {ws.backend}.")

    _heading("1. An agent works on a private copy of the project")
    first = ws.start(fix.options(instruction=demo_project.ISSUE, model=demo_project.model(pace)), ws.repo())
    _watch(first, -1)
    first.close()
    time.sleep(4 * pace)

    _heading(f"2. It says “{first.result}” But it turned two of them off, after it ruined a good file at step {good + 1}")
    print(render.diff("".join(diffs.patch(internal.history(ws).store, first.trace[good + 1].changes, binary=False))))
    time.sleep(8 * pace)

    _heading(f"3. Fork step {good}, and give a hint")
    began = time.perf_counter()
    retry = first.fork(at=good, name="retry")
    restored = retry.restored
    took = time.perf_counter() - began
    _say(
        f"The fork took {summary.seconds(took)}. Restored: {reports.restored(internal.record(retry)) or 'files'}.",
        end="\n\n",
    )
    retry.say(demo_project.HINT).resume()
    _watch(retry, good)
    time.sleep(4 * pace)

    _heading("4. What does the development server remember?")
    signed_in, lost = first.trace[demo_project.SIGN_IN].outcome.stdout.strip(), first.trace[-2].outcome.stdout.strip()
    asked = retry.sh(demo_project.WHO)
    now = (asked.stdout or asked.stderr).strip()
    rows = [
        (f"fix@{demo_project.SIGN_IN}, as Ada signs in", signed_in),
        (f"fix@{first.head.step - 1}, after a restart", lost),
    ]
    print(render.facts((f"  {where}", what) for where, what in [*rows, (f"retry@{asked.commit.step}, in the fork", now)]))
    remembered = signed_in.startswith("ok") and signed_in.split()[-1] in now
    print()
    if remembered:
        _say(f"That token was never in a file. The server's process came back as it was at step {good}, memory and all.")
    else:
        how = reports.restored(internal.record(retry)) or "no processes"
        _say(f"The server's memory did not come back on this machine. Restored: {how}. To fix that, run: shepherd setup")
    time.sleep(8 * pace)

    _heading("5. Apply the fork. Only now do the project's own files change")
    print(render.diff("".join(diffs.patch(internal.history(ws).store, retry.apply(), binary=False))))
    time.sleep(4 * pace)
    return {"runs": [first.name, retry.name], "restored": restored._asdict(), "remembered": remembered}
