"""A run's shell and files as plain functions, for a framework to offer to its model."""

from collections.abc import Callable
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.runtime import internal
from shepherd.runtime.agent import tools
from shepherd.runtime.agent.transcript import render
from shepherd.runtime.run import Run

TIMEOUT = 600.0


def functions(current: Callable[[], Run]) -> list[Callable[..., str]]:
    """Each makes one step of the `current()` run, and gives what a model should read, or raises `ShepherdError`."""

    def step(tool: str, **given: Any) -> str:
        return render(internal.step(current(), tools.effect(tool, given)).outcome)

    def shell(command: str, timeout: float = TIMEOUT) -> str:
        """Run a bash command, for at most `timeout` seconds. The directory, variables and background jobs carry over."""
        return step("bash", command=command, timeout=timeout or TIMEOUT)

    def read(path: str) -> str:
        """Read a file. Paths are relative to the workspace root."""
        return step("read", path=path)

    def write(path: str, content: str) -> str:
        """Write a whole file, making its directories."""
        return step("write", path=path, content=content)

    def edit(path: str, old: str, new: str) -> str:
        """Replace `old`, which must appear exactly once in the file, with `new`."""
        return step("edit", path=path, old=old, new=new)

    return [shell, read, write, edit]


def missing(error: ImportError, extra: str) -> ShepherdError:
    return ShepherdError(f"This needs the `{extra}` extra ({error}).", f'In Shepherd\'s checkout: pip install ".[{extra}]"')
