"""What the command line, the web page and the integrations need beyond the public API. It may change in any release."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from shepherd.history.history import History
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.run import Run
from shepherd.runtime.tasks.handles import Handle
from shepherd.runtime.tasks.run_options import image_source as image_source
from shepherd.runtime.workspace import Workspace
from shepherd.store.runs import RunRecord
from shepherd.store.worktree.applying import Applied
from shepherd.store.worktree.applying import Options as Options
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Effect, Start


def dispatcher(owner: Run | Workspace) -> Dispatcher:
    return owner._dispatcher


def history(owner: Run | Workspace) -> History:
    return owner._history


def record(run: Run) -> RunRecord:
    return run._record


def start(run: Run) -> Start:
    return run._history.start(run._record)


def step(run: Run, effect: Effect) -> Commit:
    """Make any effect a step by hand. A failed one raises."""
    return run._step(effect)


def apply(run: Run, options: Options) -> Applied:
    """`Run.apply`, with the conflicts that it marked."""
    return run._apply(options)


def sync(run: Run, markers: bool) -> tuple[Commit | None, list[list[Any]]]:
    """`Run.sync`, with the path and the description of each conflict that it marked."""
    return run._sync(markers)


def undo(run: Run, count: int, files_only: bool) -> dict[str, Any]:
    """`Run.undo`. Gives the `prompts` that it took back, and its `changes` to the user's directory, as JSON."""
    return run._undo(count, files_only)


def redo(run: Run) -> dict[str, Any]:
    return run._redo()


def throwaway(run: Run, commit: Commit) -> AbstractContextManager[Run]:
    """A fork that is gone at the end of the block."""
    return run._throwaway(commit)


def make_live(run: Run) -> None:
    """Before its first step: have a run sync before each prompt, and apply after each step."""
    run._history.store.update_info(run.id, lambda info: info._replace(live=True))


def open_for_agent(ws: Workspace, name: str | None, granted: Sequence[Handle], argv: tuple[str, ...]) -> Run:
    """A run for an external agent, which `Driver.attach` then takes."""
    return ws._create(name, tuple(granted), Binding(), agent=argv)


def fork_for_agent(run: Run, commit: Commit, name: str | None, granted: Sequence[Handle], argv: tuple[str, ...]) -> Run:
    """A fork of any run, in which an external agent is to start anew."""
    fork = run.fork(commit, name, grant=granted)
    fork._history.store.set_status(fork.id, "open", change=lambda info: info._replace(agent=argv, task=None, handlers=()))
    return fork


def set_direct(run: Run, direct: bool) -> None:
    run._history.store.update_info(run.id, lambda info: info._replace(direct=direct))


def with_image(ws: Workspace, image: str | Path) -> Workspace:
    """The same workspace, whose new runs have this image."""
    return Workspace(ws._dispatcher, image_source(image))
