"""Starting a wrapped agent's process in the sandbox, under its relay, or finding the one that a step had."""

import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from shepherd.errors import ShepherdError
from shepherd.integrations.wrap import relay
from shepherd.integrations.wrap.console import lend_terminal
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.program import home
from shepherd.runtime.run import Run
from shepherd.trace import tree
from shepherd.trace.commit import Commit, state
from shepherd.trace.outcomes import ShellResult

_IN_AN_IMAGE = "/tmp/.shepherd/wrap"


def _script(driver: Driver, script: str, data: bytes | None = None) -> ShellResult:
    return driver.recorder.sandbox.execute(driver.recorder.batch, script, driver.policy, data)


def take_home(driver: Driver, commit: Commit) -> None:
    """Begin with the home directory that another run had, in the same image or with none."""
    batch, sandbox, place = driver.recorder.batch, driver.recorder.sandbox, home.place(driver.recorder.start)
    batch.hold_gc()
    theirs = {place: tree.lookup(batch, state(commit).tree, place)}
    sandbox.put(batch, tree.graft(batch, sandbox.capture(batch).tree, theirs))


def relays(run: Run) -> list[int]:
    return [one.pid for one in run.processes() if any(word.endswith("wrap/relay.py") for word in one.argv)]


def end_earlier_agent(driver: Driver, run: Run) -> None:
    """The head's servers come back, and an agent that is among them is ended."""
    driver.recorder.reset()
    driver.wake()
    if found := relays(run):
        ids = [*map(str, found), *(f"-{one.pid}" for one in run.processes() if one.parent in found)]
        _script(driver, f"kill -KILL -- {' '.join(ids)}")


def command(driver: Driver, script: ModuleType) -> list[str]:
    """What runs one of our scripts in the sandbox. An image has none of this machine's files, so it gets a copy."""
    source = Path(str(script.__file__))
    if not driver.recorder.start.image:
        return [os.path.realpath(sys.executable), "-IS", str(source)]
    copy = f"{_IN_AN_IMAGE}/{source.name}"
    probe = "python3 -ISc 'import sys; sys.version_info < (3, 9) or print(sys.executable)'"
    found = _script(driver, f"mkdir -p {_IN_AN_IMAGE} && cat >{copy} && {probe}", source.read_bytes())
    if not found.stdout.startswith("/"):
        hint = "Use an image that has them, or `sp.agent` from Python, which needs no Python there."
        raise ShepherdError("`wrap` needs `python3`, 3.9 or later, and the core utilities in the image.", hint)
    return [found.stdout.strip(), "-IS", copy]


def start(
    driver: Driver, argv: Sequence[str], env: dict[str, str], size: bytes, link: dict[str, object], *, private: bool
) -> None:
    """`size` is the terminal's, if the agent is to have one. `link` tells the relay how to reach the console."""
    sandbox = driver.recorder.sandbox
    terminal = {name: os.environ[name] for name in ("TERM", "COLORTERM", "NO_COLOR") if size and name in os.environ}
    env = {**terminal, "PATH": sandbox.command_environment(driver.policy)["PATH"], **env}
    lender = lend_terminal(sandbox.up()[1]) if size and not private and sys.platform == "linux" else None
    spec = {"argv": list(argv), "env": env, "size": list(size), "lender": lender, **link}
    # Restarted from its command line, an agent would do all its work again.
    script = f"SHEPHERD_RESTART=0 exec {shlex.join(command(driver, relay))}"
    if (done := _script(driver, script, json.dumps(spec).encode())).exit_code:
        hint = "Check that it runs outside Shepherd. SHEPHERD_SHOW lists more directories to show in the sandbox."
        hint = "The agent must be installed in the image." if driver.recorder.start.image else hint
        raise ShepherdError(f"Cannot start {argv[0]}: {done.stderr.strip()}.", hint)
