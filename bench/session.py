"""Real work beside a server: a whole session on a Vite project, and a step after a large installation."""

from __future__ import annotations

import os
import random
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import TOOLS, Figure, command, edit, figure, make_tree, sh, took

import shepherd as sp

_FILES = {
    "index.html": '<div id="root"></div><script type="module" src="/src/main.jsx"></script>',
    "src/main.jsx": 'import React from "react";\nimport { createRoot } from "react-dom/client";\n'
    'import { step } from "./step.js";\ncreateRoot(document.getElementById("root")).render(<p>{step}</p>);\n',
    "src/step.js": "export const step = 0;\n",
    "src/step.test.js": 'import { expect, test } from "vitest";\nimport { step } from "./step.js";\n'
    'test("step", () => expect(step).toBe(Number(process.env.STEP)));\n',
}
_GET = "curl -sf --noproxy '*' http://127.0.0.1:5173/src"
_INSTALL = 'npm install --offline --no-audit --no-fund --cache .npm/node_modules --registry "$(<registry)"'
_SERVE = (
    f"node_modules/.bin/vite --host 127.0.0.1 --strictPort &>/tmp/vite.$UID & until {_GET}/main.jsx; do sleep 0.05; done"
)


def _project(root: Path) -> Path:
    command("cp", "-r", TOOLS / "vite", root)
    (root / "src").mkdir()
    for name, text in _FILES.items():
        (root / name).write_text(text)
    return root


def vite(scratch: Path, rounds: int = 50) -> dict[str, Figure]:
    """The two sessions take turns, round by round. Each step of ours lasts until its image of the server is complete."""
    bare, groups = _project(scratch / "bare"), []
    times: dict[str, dict[str, float]] = {"session": {}, "bare session": {}}

    def on_host(line: str) -> None:
        env = {"PATH": os.environ["PATH"], "HOME": str(scratch)}
        shell = subprocess.Popen(["bash", "-c", line], cwd=bare, env=env, stdout=subprocess.DEVNULL, process_group=0)
        groups.extend([shell.pid] if line == _SERVE else [])
        assert shell.wait() == 0, line

    def timed(who: str, part: str, work: Callable[[], object]) -> None:
        times[who][part] = times[who].get(part, 0) + took(work)

    parts = [("install", [_INSTALL]), ("server", [_SERVE])]
    for n in range(1, rounds + 1):
        test = f"STEP={n} node_modules/.bin/vitest run && {_GET}/step.js | grep -q 'step = {n};'"
        parts.append(("rounds", [f"echo 'export const step = {n};' >src/step.js", test]))
    os.sync()
    with sp.workspace(_project(scratch / "ours"), backend="overlay") as ws:
        timed("session", "install", ws.open)
        run = ws.runs()[0]
        try:
            for part, lines in parts:
                for line in lines:
                    timed("bare session", part, partial(on_host, line))
                for line in lines:
                    timed("session", part, partial(sh, run, line))
                    timed("session", "images", run.processes)  # The keeper answers once it has dumped.
        finally:
            for group in groups:
                os.killpg(group, signal.SIGKILL)
        sh(fork := run.fork(), f"{_GET}/step.js")
        assert fork.restored.processes == "memory", fork.restored
    found = {f"{who}, {part}": figure([ms]) for who, spent in times.items() for part, ms in spent.items()}
    found["session, but for images"] = figure([sum(times["session"].values()) - times["session"]["images"]])
    return found | {who: figure([sum(spent.values())]) for who, spent in times.items()}


def installed(scratch: Path, files: int = 42_000) -> dict[str, Figure]:
    """Two runs take turns. Each has an idle server, and one has unpacked the files beside it."""
    root, rng = make_tree(scratch / "tree", 1000), random.Random(8)
    command("tar", "-cf", root / "packages.tar", "-C", make_tree(scratch / "packages", files), ".")
    with sp.workspace(root, backend="overlay") as ws:
        runs = {"step beside an idle server": ws.open(), "that step after an installation": ws.open()}
        for run in runs.values():
            sh(run, "/usr/bin/python3 -c 'import socket; socket.create_server((\"\", 8000)).accept()' &>server.log &")
        sh(run, "mkdir node_modules && tar -xf packages.tar -C node_modules")
        os.sync()
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(100):
            for name, run in runs.items():
                time.sleep(0.02)
                samples[name].append(took(partial(sh, run, edit(rng, 1000))))
        assert all(run.processes() for run in runs.values()), "a server has ended"
    return {name: figure(values) for name, values in samples.items()}
