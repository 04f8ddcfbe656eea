"""An MCP server whose tools work in a run, so that its client can fork and revert all that they do."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.integrations import toolbox
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit
from shepherd.trace.objects import Blob

try:
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations
except ImportError as error:
    raise toolbox.missing(error, "mcp") from error

_INSTRUCTIONS = (
    "These tools work on a private copy of the project, in a sandbox. Each call of shell, read, write or edit is a "
    "numbered step. `revert` undoes steps, shell commands included, and `fork` tries another way from any step. "
    "The user's own files do not change until the run is applied."
)
_SHOWN = 60_000  # Bytes of a diff.
_LOOKS = ("read", "log", "diff", "blame")


class _Branches:
    """The runs that one client has made, and the one that its tools work in. The first is made when it is needed."""

    def __init__(self, first: Callable[[], Run]) -> None:
        self._first = first
        self._runs: list[Run] = []

    def current(self) -> Run:
        self._runs = self._runs or [self._first()]
        return self._runs[-1]

    def log(self, limit: int = 40) -> str:
        """List the last `limit` steps of the current run, with the files that each changed."""
        run = self.current()
        others = f" Other runs: {', '.join(other.name for other in self._runs[:-1])}." if self._runs[:-1] else ""
        return "\n".join([f"Run {run.name}.{others}", *map(_describe, run.trace[-max(limit, 1) :])])

    def diff(self) -> str:
        """Show all that the current run has changed, as a unified diff."""
        return Blob(self.current().diff()).excerpt(_SHOWN) or "No changes."

    def blame(self, path: str) -> str:
        """Show each line of a file after the step that wrote it. Step 0 is the user's."""
        return (
            Blob("\n".join(f"{line.step} {line.text}" for line in self.current().blame(path))).excerpt(_SHOWN) or "[empty]"
        )

    def bisect(self, command: str) -> str:
        """Find the first step after which a bash command fails. It runs in forks. Exit code 125 skips a step."""
        return f"It first fails after: {_describe(self.current().bisect(command))}"

    def sync(self, markers: bool = False) -> str:
        """Merge what the user has changed since into the current run. `markers` writes conflicts into its files."""
        commit, conflicts = internal.sync(self.current(), markers)
        if commit is None:
            return "The user has changed nothing."
        return "\n".join([_describe(commit), *(f"Resolve the conflict in {text}" for _, text in conflicts)])

    def undo(self, count: int = 1) -> str:
        """Take back the last `count` steps that changed files. What was applied of them leaves the user's directory too."""
        return f"Now at step {self.current().undo(count).head.step}."

    def redo(self) -> str:
        """Take the last `undo` back."""
        return f"Now at step {self.current().redo().head.step}."

    def fork(self, at: int | str | None = None, name: str | None = None) -> str:
        """Continue in a new run, from after step `at` (default: the last). The current run is kept: see `switch`."""
        old = self.current()
        self._runs.append(new := old.fork(_step(at), name))
        return f"Now in run {new.name}, forked from {old.name} after step {new.head.step}."

    def revert(self, to: int | str) -> str:
        """Put the files, the shell and background processes back as they were after a step: its number or commit id."""
        run = self.current()
        old = run.head
        return f'Run {run.name} is at step {run.revert(_step(to)).head.step}. To undo this, revert to "{old.id[:16]}".'

    def switch(self, run: str) -> str:
        """Continue in another of the runs that `log` lists."""
        self.current()
        if (found := next((one for one in self._runs if run in (one.name, one.id)), None)) is None:
            raise ShepherdError(f"There is no run {run} here.", f"There are: {', '.join(one.name for one in self._runs)}.")
        self._runs.sort(key=lambda one: one == found)
        return f"Now in run {found.name}, at step {found.head.step}."

    def apply(self, paths: list[str] | None = None, dry_run: bool = False) -> str:
        """Merge the current run's changes into the user's own directory: all of them, or those at `paths`."""
        made = self.current().apply(paths=paths, dry_run=dry_run)
        return f"{'Would apply' if dry_run else 'Applied'}: {_paths(made) or 'nothing'}."


def _step(given: Any) -> Any:
    """Models often quote a number."""
    return int(given) if isinstance(given, str) and given.isdecimal() and len(given) < 8 else given


def _paths(changes: list[Change]) -> str:
    more = [f"and {len(changes) - 8} more"] if len(changes) > 8 else []
    return ", ".join([*(f"{change.kind} {change.path}" for change in changes[:8]), *more])


def _describe(commit: Commit) -> str:
    changed = f" ({_paths(list(commit.changes))})" if commit.changes else ""
    return f"{commit.step} {commit.id[:12]} {' '.join(str(commit.effect)[:200].split())}{changed}"


def server(first: Callable[[], Run], *, allow_apply: bool = False) -> MCPServer:
    """`first` gives the run to begin in. Unless `allow_apply`, there is no tool that changes the user's files."""
    branches, turn = _Branches(first), threading.Lock()
    made = MCPServer("shepherd", instructions=_INSTRUCTIONS, log_level="WARNING")

    def offer(function: Callable[..., str]) -> None:
        @functools.wraps(function)
        def tool(**arguments: Any) -> str:
            try:
                with turn:
                    return function(**arguments).encode(errors="backslashreplace").decode()
            except ShepherdError as error:
                raise ToolError(str(error).encode(errors="backslashreplace").decode()) from error

        name = function.__name__
        hints = ToolAnnotations(read_only_hint=name in _LOOKS, destructive_hint=name in ("apply", "undo", "redo"))
        made.tool(annotations=hints, structured_output=False)(tool)

    steering: list[Callable[..., str]] = [branches.log, branches.diff, branches.fork, branches.revert, branches.switch]
    steering += [branches.blame, branches.bisect, branches.sync]
    steering += [branches.apply, branches.undo, branches.redo] if allow_apply else []
    for function in (*toolbox.functions(branches.current), *steering):
        offer(function)
    return made
