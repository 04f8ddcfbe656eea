"""The requests that take a run to other files: sync, undo, redo and revert."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shepherd.runtime.engine import compensation, undoing
from shepherd.runtime.engine.driver import Driver, request
from shepherd.runtime.step.recorder import unless_failed
from shepherd.store.runs import Restoration, RunInfo
from shepherd.trace.commit import Commit
from shepherd.trace.effects import EARLIER_FILES, NOTICE, Merge
from shepherd.trace.patch import listed


@request
def sync(driver: Driver, markers: bool) -> tuple[Commit | None, list[list[Any]]]:
    """The step, and the path and the description of each conflict that was marked."""
    with driver.turn():
        driver.settle()
        commit, clashes = driver.directory.sync(markers=markers)
        return commit, [[clash.path, str(clash)] for clash in clashes]


@request
def undo(driver: Driver, count: int, files_only: bool) -> dict[str, Any]:
    with _rewinding(driver) as moves:
        return undoing.undo(driver.history, driver.run, moves, count, files_only)


@request
def redo(driver: Driver) -> dict[str, Any]:
    with _rewinding(driver) as moves:
        return undoing.redo(driver.history, driver.run, moves)


@contextmanager
def _rewinding(driver: Driver) -> Iterator[undoing.Moves]:
    """A task is halted. An external agent is let go only once nothing can be refused any more."""

    def go_back(to: Commit) -> None:
        agent = driver.agent
        revert(driver, to)
        if agent:
            agent.rewound()

    def take_files(of: Commit) -> Commit:
        commit = unless_failed(driver.step(Merge(EARLIER_FILES, of.id)))
        if paths := [change.path for change in commit.changes]:
            driver.tell(f"{NOTICE}The user has put {listed(paths, 50)} back to another version. Read before you edit.")
        return commit

    with driver.turn() if driver.agent else driver.halted():
        driver.settle()
        yield undoing.Moves(go_back, take_files)


@request
def revert(driver: Driver, to: Commit) -> None:
    recorder, store = driver.recorder, driver.history.store
    recorder.require(to)
    with driver.halted():
        driver.notes.land()
        with store.db.transaction():
            if recorder.trace.head != to:
                store.shelve(driver.run, recorder.trace.head.id)
            compensation.leave(driver.session, driver.run, recorder.trace.head)
            store.set_head(driver.run, to.id)
            for key in store.intents(driver.run):
                store.remove_intent(driver.run, key)
            driver.note_restored(Restoration())
            store.set_status(driver.run, "paused" if recorder.start.task else "open", change=RunInfo.without_end)
        driver.session.announce()  # Not in the transaction: a waiter reads the store while it holds the condition.
        driver.session.binding(driver.run).error = None
        recorder.trace = recorder.trace.to(to)
        driver.history.remember(driver.run, recorder.trace)
        recorder.behind, recorder.sandbox.restored = True, "none"
        try:
            recorder.come_back()
            recorder.batch.abandon()  # No commit follows, and the batch may be holding `gc` off.
        except BaseException:
            recorder.reset()
            raise
        if driver.directory.live:
            driver.directory.follow()
