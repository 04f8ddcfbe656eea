"""A workspace's runs, for reading."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.history.trace import Trace
from shepherd.models import usage
from shepherd.store import location
from shepherd.store.directory import Followed
from shepherd.store.runs import APPLYING, TRANSITIONS, RunRecord, Status, TaskSpec
from shepherd.store.store import Store
from shepherd.trace import images
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Start
from shepherd.trace.grants import Policy

_TRACES = 1024  # Runs whose steps' ids stay in memory.


def open_history(root: str | os.PathLike[str], store: str | os.PathLike[str] | None = None) -> History:
    """Open a directory's runs, and clear up after any process that was killed. A newer or a damaged store is refused."""
    if not isinstance(root, str | os.PathLike) or not os.path.isdir(root):
        raise ShepherdError(f"{root} is not a directory.", "Give the root of the project that runs are to work on.")
    path = Path(root).resolve()
    history = History(path, location.find(path, store) if store else None)
    if history.exists and not history.store.db.read_only:
        history.store.free_unfinished()
        if (history.directory / "cache").exists() or history.store.root(APPLYING):
            from shepherd.store.migrate import catch_up  # Seldom needed, and it writes files.

            catch_up(history.store, path)
    return history


class History:
    """The runs that began from the directory `root`. The store is made when it is first used."""

    def __init__(self, root: Path, directory: Path | None) -> None:
        self._root, self._directory = Followed(root), directory
        _ = self.root  # From here on, it is followed.
        self._traces: OrderedDict[str, Trace] = OrderedDict()
        self._first: Commit | None = None
        self._opening = threading.Lock()

    @property
    def root(self) -> Path:
        return self._root.path

    @property
    def directory(self) -> Path:
        """The store's."""
        if "store" in vars(self):
            return self.store.directory
        return self._directory or location.find(self.root)

    @cached_property
    def store(self) -> Store:
        with self._opening:  # Threads may come here together, and must all get one store.
            if "store" not in vars(self):
                store = Store(self.directory)
                location.point(self.root, store.directory)
                self.store = store
            return self.store

    @property
    def exists(self) -> bool:
        return "store" in vars(self) or location.has_store(self.directory)

    def close(self) -> None:
        """Give the descriptors back. The next use opens them again."""
        if "store" in vars(self):
            self.store.db.close()
        self._root.close()

    def records(self) -> list[RunRecord]:
        return [record for record in self.store.runs() if not record.info.throwaway] if self.exists else []

    def matching(self, tags: Mapping[str, object], status: str | Collection[str] | None) -> list[RunRecord]:
        statuses = [status] if isinstance(status, str) or not isinstance(status, Collection) else list(status)
        if status is not None and (wrong := [one for one in statuses if one not in list(TRANSITIONS)]):
            raise ShepherdError(f"{wrong[0]!r:.60} is not a status.", f"Choose from: {', '.join(TRANSITIONS)}.")
        found = [record for record in self.records() if record.info.has_tags(tags)]
        return found if status is None else [record for record in found if self._status(record) in statuses]

    def _status(self, record: RunRecord) -> Status:
        return self.status(record.id) if record.status == "running" else record.status

    def record(self, id_or_name: str) -> RunRecord:
        record = self.store.run(id_or_name) if self.exists and isinstance(id_or_name, str) else None
        if record is None:
            from difflib import get_close_matches

            close = get_close_matches(str(id_or_name), [one.name for one in self.records()], 1)
            hint = f"Did you mean {close[0]}?" if close else "`shepherd ls` lists the runs."
            raise ShepherdError(f"There is no run {id_or_name} in {self.directory}.", hint)
        return record

    def trace(self, record: RunRecord) -> Trace:
        trace = self._traces.get(record.id)
        if trace is None or trace.head.id != record.head:
            head = self.store.commit(record.head)
            trace = trace.to(head) if trace else Trace(self.store, head)
            self.remember(record.id, trace)
        return trace

    def remember(self, run: str, trace: Trace | None) -> None:
        self._traces.pop(run, None)
        if trace:
            self._traces[run] = trace
        if len(self._traces) > _TRACES:
            self._traces.popitem(last=False)

    def first(self, record: RunRecord) -> Commit:
        """Step 0. A family of forks asks for the same one again and again."""
        first = self._first
        if first is None or first.id != record.info.start:
            first = self._first = self.store.commit(record.info.start)
        return first

    def start(self, record: RunRecord) -> Start:
        """With the grants that the user has added to the run since, and the agent that they have put in it."""
        effect, more = self.first(record).effect, record.info.granted
        assert isinstance(effect, Start)
        effect = replace(effect, agent=record.info.agent, task=None) if record.info.agent else effect
        return replace(effect, policy=effect.policy | Policy.from_json(dict(more))) if more else effect

    def task(self, record: RunRecord) -> TaskSpec | None:
        return images.attached(record.info.task, self.store.objects) or self.start(record).task

    def require_task(self, record: RunRecord) -> TaskSpec:
        spec = self.task(record)
        if spec is None:
            raise ShepherdError(f"The run {record.name} has no task.", "Drive it by hand: run.sh(...) or `shepherd exec`.")
        return spec

    def is_locked(self, run: str) -> bool:
        """Whether any process, this one included, holds a run."""
        return self.store.lock(run).taken()

    def status(self, run: str) -> Status:
        """A run that is marked as running, and whose lock nobody holds, was interrupted."""
        status = self.record(run).status
        if status == "running" and not self.is_locked(run):
            status = self.record(run).status  # It may have ended just now.
            return "interrupted" if status == "running" and not self.is_locked(run) else status
        return status

    def is_driven(self, run: str) -> bool:
        """Whether a process holds the run, and may add steps to it."""
        record = self.store.run(run)
        return bool(record and record.status in ("running", "paused", "open") and self.is_locked(run))

    def commit(self, ref: str) -> Commit:
        """A run's head, `RUN@STEP`, or the commit whose id starts with `ref`."""
        if not isinstance(ref, str) or not ref:
            raise ShepherdError(f"{ref!r} is not a ref.", "Give a run, RUN@STEP, or the start of a commit's id.")
        name, at, step = ref.partition("@")
        if at:
            if not (step.isascii() and step.removeprefix("-").isdigit() and len(step) < 19):
                raise ShepherdError(f"{step!r} is not a step.", f"Give a number, as in {name}@8.")
            return self.trace(self.record(name))[int(step)]
        looks_like_id = len(ref) >= 4 and not ref.strip("0123456789abcdef")
        if looks_like_id and self.exists and not self.store.run(ref):
            found = self.store.commits_like(ref)
            if len(found) == 1:
                return self.store.commit(found[0])
            if found:
                raise ShepherdError(f"More than one commit starts with {ref}.", "Give more of the id.")
            raise ShepherdError(f"There is no run or commit {ref}.", "`shepherd ls` and `shepherd log` list them.")
        return self.trace(self.record(ref)).head

    def usage(self, record: RunRecord) -> usage.RunUsage:
        trace, source = self.trace(record), record.info.source

        def of_fork() -> usage.Fork | None:
            if not source or source.how != "fork":
                return None
            parent = self.store.run(source.run)
            return usage.of_fork(trace, self.store.commit(source.commit), self.trace(parent) if parent else ())

        return usage.RunUsage.of(trace, of_fork)
