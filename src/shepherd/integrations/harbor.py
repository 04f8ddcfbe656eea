"""Tasks in the Harbor (Terminal-Bench 2) folder format, as problems for `rollouts`; and an `Environment` for Harbor."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

import shepherd as sp
from shepherd.integrations import harbor_folder
from shepherd.integrations.harbor_folder import Folder
from shepherd.meta import Problem
from shepherd.meta.scores import Score
from shepherd.runtime import internal
from shepherd.runtime.tasks import programs
from shepherd.testing import Scripted, call

__all__ = ["problems"]  # And `Environment`, which needs Harbor, and so is imported on first use.

_Files = list[tuple[str, bytes, bool]]
_OUTPUT = 20_000  # Characters, from the end of what a verifier prints.
_TEMPLATE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)
# A new shell with the variables that this one was born with, and none of the agent's functions, aliases or exports.
# In POSIX mode, no function can stand in for `unset` or `exec`.
_FRESH_SHELL = (
    r"POSIXLY_CORRECT=1; \unset -f builtin; \builtin mapfile -d '' __born </proc/$$/environ; "
    r'\exec /usr/bin/env -i "${__born[@]}" "$BASH" -c '
)


def __getattr__(name: str) -> Any:
    if name != "Environment":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shepherd.integrations.harbor_environment import Environment

    return Environment


@sp.task
def solve(system: sp.May[sp.System, sp.ReadWrite]) -> None:
    """The task's instruction.md takes the place of this."""


@sp.task
def solve_online(system: sp.May[sp.System, sp.ReadWrite], network: sp.Network) -> None:
    """The task's instruction.md takes the place of this."""


def problems(
    ws: sp.Workspace,
    path: str | os.PathLike[str],
    *,
    model: sp.Model | str | None = None,
    images: str | os.PathLike[str] | None = None,
    settings: dict[str, object] | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    agent: sp.Task[..., str] | None = None,
) -> list[Problem]:
    """The task in the folder `path`, or all those beneath it. Their runs are kept in `ws`, and see none of its files.

    `model` may also be `"oracle"`, which runs the reference solution, or `"idle"`, which does nothing.
    `images` is a directory that may hold a task's image, as NAME.tar or a root directory NAME.
    `include` and `exclude` are glob patterns for the tasks' names.
    `agent`, from `sp.agent`, works in place of the built-in one, and must be in each image by the time that it starts.
    """
    if agent is not None and model in ("oracle", "idle"):
        raise sp.ShepherdError(f"The {model} takes the place of an agent.", "Leave out agent=, or give a real model.")
    own = None if agent is None else programs.for_image(agent)
    patterns = ([given] if isinstance(given, str) else given for given in (include, exclude))
    return prepare(ws, harbor_folder.find(Path(path), *patterns), model, images, settings or {}, own)


def prepare(
    ws: sp.Workspace,
    folders: Sequence[Folder],
    model: sp.Model | str | None,
    images: str | os.PathLike[str] | None,
    settings: dict[str, object],
    agent: sp.Task[..., str] | None = None,
) -> list[Problem]:
    ready, made = harbor_folder.ready_images(images), []
    with ExitStack() as undo:
        for folder in folders:
            made.append(_problem(ws, folder, model, ready, settings, agent))
            undo.callback(made[-1].start.discard)
        undo.pop_all()
    return made


def _problem(
    ws: sp.Workspace,
    folder: Folder,
    model: sp.Model | str | None,
    images: Path | None,
    settings: dict[str, object],
    agent: sp.Task[..., str] | None,
) -> Problem:
    config, name, solution = folder.config, folder.path.name, []
    if model == "oracle":
        if not (folder.path / "solution/solve.sh").is_file():
            raise sp.ShepherdError(f"The task {name} has no solution/solve.sh.", "The oracle runs that script.")
        solution = list(folder.files("solution"))
        command = f"({_exports(config.solution.env)}{_script('/solution/solve.sh')})"
        model = Scripted([call("bash", command=command), "Done."], name="oracle")
    elif model == "idle":
        model = Scripted(["Done."], name="idle")
    tests = list(folder.files("tests"))
    inside = internal.with_image(ws, harbor_folder.image(folder, images))
    network = [ws.network(*folder.hosts)] if folder.hosts else []
    task: sp.Task[..., Any] = agent or (solve_online if network else solve).options(instruction=folder.instruction)
    task = task.options(model=model or task.model, settings=task.settings | settings, image=None)
    task = task.options(timeout=config.agent.timeout_sec) if config.agent.timeout_sec else task
    start = inside.prepare(task, ws.system(), *([folder.instruction] if agent else []), *network)
    workdir = quote(config.environment.workdir or ".")
    setup = f"{_exports(config.environment.env)}mkdir -p {workdir} && cd {workdir} && "
    try:
        done = start.sh(f"{setup}mkdir -p /logs/agent /logs/verifier && pwd")
        if done.exit_code:
            raise sp.ShepherdError(
                f"The task {name} cannot be set up: {done.stderr.strip()}", "Check its image and task.toml."
            )
        _upload(start, done.stdout.rstrip(), folder.loose_files())
        _upload(start, "/solution", solution)
    except BaseException:
        start.discard()
        raise
    start.close()
    setup = f"{_exports(config.environment.env | config.verifier.env)}cd {quote(done.stdout.rstrip())} && "
    return Problem(name, start, _Verifier(tests, setup, config.verifier.timeout_sec or 600.0))


def _exports(variables: dict[str, str]) -> str:
    """`${NAME}` is looked up in the run, which has only those of the host's variables that `SHEPHERD_ENV` names."""
    lines = []
    for name, value in variables.items():
        match = _TEMPLATE.fullmatch(value)
        if match and match[2] is None:
            lines.append(f"export {name}=${{{match[1]}:?pass it with SHEPHERD_ENV}}; ")
        else:
            lines.append(f"export {name}={f'${{{match[1]}:-{quote(match[2])}}}' if match else quote(value)}; ")
    return "".join(lines)


def _script(path: str) -> str:
    return f"chmod +x {path} && {path}"


def _upload(run: sp.Run, directory: str, files: _Files) -> None:
    for path, data, _ in files:
        run.write(f"{directory}/{path}", data)
    if scripts := [quote(f"{directory}/{path}") for path, _, executable in files if executable]:
        run.sh(_FRESH_SHELL + quote(f"chmod +x {' '.join(scripts)}"))


@dataclass
class _Verifier:
    """It holds the tests' bytes, so that it works on any machine."""

    tests: _Files
    setup: str
    timeout: float

    def __call__(self, leaf: sp.Run) -> float:
        def sh(script: str, timeout: float = 60.0) -> sp.ShellResult:
            return leaf.sh(_FRESH_SHELL + quote(script), timeout)

        if sh("rm -rf /tests /logs/verifier && mkdir -p /logs/verifier").exit_code:  # With any reward of the agent's making.
            return Score(0, "The agent left /tests or /logs/verifier so that they cannot be cleared.")
        _upload(leaf, "/tests", self.tests)
        tested = sh(self.setup + _script("/tests/test.sh"), self.timeout)
        output = (tested.stdout + tested.stderr)[-_OUTPUT:]
        if tested.timed_out:
            return Score(0, f"{output}\nThe verifier timed out after {self.timeout:g} seconds.".lstrip())
        found = sh("cd /logs/verifier; cat reward.json || cat reward.txt")  # In Harbor's order.
        if found.exit_code:
            cause = f"test.sh wrote no reward. It ended: {output.strip()[-500:]}"
            raise sp.ShepherdError(cause, "It must write /logs/verifier/reward.txt or reward.json.")
        return Score(_reward(found.stdout.removeprefix("\ufeff")), output)


def _reward(text: str) -> float:
    try:
        if not text.lstrip().startswith("{"):
            return float(text)
        named = json.loads(text)
        (value,) = [named["reward"]] if "reward" in named else named.values()
        return float(value)
    except (ValueError, TypeError):
        hint = 'Write one number, or a JSON object with one number or the key "reward".'
        raise sp.ShepherdError(f"{text.strip()!r:.80} is not a reward.", hint) from None
