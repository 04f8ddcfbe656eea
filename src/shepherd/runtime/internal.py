"""What the command line, the web page and the integrations need beyond the public API. It may change in any release."""

from collections.abc import Sequence
from pathlib import Path

from shepherd.history.history import History
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.run import Run
from shepherd.runtime.tasks.handles import Handle
from shepherd.runtime.workspace import Workspace
from shepherd.store.runs import RunRecord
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


def open_for_agent(ws: Workspace, name: str | None, granted: Sequence[Handle], argv: tuple[str, ...]) -> Run:
    """A run for an external agent, which `Driver.attach` then takes."""
    return ws._create(name, tuple(granted), Binding(), agent=argv)


def with_image(ws: Workspace, image: Path) -> Workspace:
    """The same workspace, whose new runs have this image."""
    return Workspace(ws._dispatcher, image)
