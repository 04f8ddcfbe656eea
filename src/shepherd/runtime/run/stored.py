"""What the store knows of a run: its status, its steps and its result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from shepherd.errors import Denied, ShepherdError
from shepherd.history import notebook, reports
from shepherd.history.events import Events
from shepherd.history.history import History
from shepherd.history.trace import Trace
from shepherd.models.usage import RunUsage
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.tasks import ambient, references
from shepherd.runtime.tasks.references import Named, RunRef
from shepherd.runtime.tasks.signature import Signature
from shepherd.runtime.tasks.task import loaded
from shepherd.runtime.verbs import results
from shepherd.runtime.verbs.declaration import verb
from shepherd.runtime.verbs.results import Restored
from shepherd.store.runs import RunRecord
from shepherd.trace import images
from shepherd.trace.commit import Commit, state
from shepherd.trace.outcomes import Failed

if TYPE_CHECKING:
    from shepherd.store.bundles.bundle import Sent


class Stored(RunRef):
    def __init__(self, dispatcher: Dispatcher | None, run: str, signature: Signature | None = None) -> None:
        """In a body there is no dispatcher, and the `signature` of the run's task gives its result a type."""
        self._connection, self.id, self._signature = dispatcher, run, signature

    @property
    def _dispatcher(self) -> Dispatcher:
        if self._connection is None:
            raise ShepherdError(f"A body cannot do that to the run {self._name}.", "Do it in an @sp.effect function.")
        return self._connection

    @property
    def _history(self) -> History:
        return self._dispatcher.history

    @property
    def _record(self) -> RunRecord:
        return self._history.record(self.id)

    @property
    def _trace(self) -> Trace:
        return results.trace_in_body(self.head.id) if ambient.link else self._history.trace(self._record)

    def _handle(self, run: str) -> Self:
        return type(self)(self._dispatcher, run)

    def _other(self, other: Self | str) -> Self:
        return self._handle(self._history.record(other.id if isinstance(other, Stored) else other).id)

    def _require_user(self, name: str) -> None:
        if self._writable is not None:
            raise Denied(f"A task cannot {name} a run.", "Return the run, or take its changes with repo.merge(run).")

    # The record

    @property
    def name(self) -> str:
        return self._name or self._record.name

    @property
    @verb("watch")
    def status(self) -> str:
        """`open`, `running`, `paused`, `finished`, `failed`, `exhausted`, `stopped` or `interrupted`."""
        return self._history.status(self.id)

    @property
    def trace(self) -> Sequence[Commit]:
        """The commits so far. `trace[n]` is the one after step n."""
        return self._trace

    @property
    @verb("watch", results.COMMIT)
    def head(self) -> Commit:
        return self._trace.head

    @property
    @verb("watch", results.USAGE)
    def usage(self) -> RunUsage:
        """The tokens of every step, those shared with its parent too. `.fork` tells what a fork reused and saved."""
        return self._history.usage(self._record)

    @verb("watch")
    def _result(self) -> list[Any]:
        record = self._record
        return [images.attached(record.info.result, self._history.store.objects)] if record.status == "finished" else []

    @property
    def result(self) -> Any:
        """The task's value once it has finished: typed if this process has the task, or else JSON data and images."""
        found = self._result()
        signature = self._task_signature() if found else None
        if signature is None:
            return images.resolved(found[0]) if found else None
        value = references.replaced(signature.load_result(found[0]), Named, self._returned_run)
        if self._writable is None:
            return value
        # A run in the result has no more than this one's grant.
        return references.replaced(value, type(self), lambda run: run._granted(self._writable))

    def _task_signature(self) -> Signature | None:
        if ambient.link:
            return self._signature
        record = self._history.store.run(self.id)
        spec = record and self._history.task(record)
        task = self._dispatcher.session.binding(self.id).task or (loaded(spec) if spec else None)
        return task._signature if task else None

    def _returned_run(self, named: Named) -> Self:
        return self._handle(named.data["$run"]) if isinstance(named.data, dict) else self._other(named.data)

    @verb("watch", results.FAILURE)
    def _error(self) -> Failed | None:
        return self._record.info.error

    @property
    def error(self) -> ShepherdError | None:
        """Why the run failed, or what it ran out of."""
        stored = self._error()
        seen = None if ambient.link else self._dispatcher.session.binding(self.id).error
        if seen and (Failed.of(seen) != stored if stored else self._record.status not in ("running", "interrupted")):
            seen = None  # Another process has resumed the run since.
        if isinstance(seen, ShepherdError):
            return seen
        error = stored.exception() if stored else None
        if error:
            error.__cause__ = seen
        return error

    @property
    @verb("watch", results.RESTORED)
    def restored(self) -> Restored:
        session, record = self._dispatcher.session, self._record
        came_back = record.info.source or self._history.store.shelved(self.id)
        if came_back and state(self.head).processes and not record.info.restored.processes:
            self._dispatcher.call(self.id, Driver.wake)
        known, spec = self._record.info.restored, self._history.task(record)
        if came_back and spec and known.task is None:
            top = session.binding(self.id).task
            parked = top and any(session.parking.find((commit.id, "", top)) for commit in reversed(self._trace))
            known = known._replace(task="transcript" if not spec["body"] else "process" if parked else "replay")
        return Restored(known.task, known.processes or "none")

    @property
    @verb("watch")
    def enforced(self) -> dict[str, Any]:
        """The backend, and what it held this run to."""
        return dict(self._record.info.enforced)

    @property
    @verb("watch")
    def tags(self) -> dict[str, Any]:
        """Its task's labels, and those of the run that it came from."""
        return dict(self._record.info.tags)

    @property
    @verb("watch", results.COMMITS)
    def dropped(self) -> list[Commit]:
        """The steps by hand that an edited replay left out, because they came after it went live."""
        return list(map(self._history.store.commit, self._record.info.dropped))

    def events(self, since: int = 0) -> Events:
        """Intents and outcomes after step `since`, first the recorded ones and then as they happen."""
        if ambient.link:
            return cast(Events, results.EventsInBody(self, since))
        return Events(self._history, self.id, since, self._dispatcher.is_driven, self._dispatcher.recent_commits)

    def export(self, path: str | os.PathLike[str], *, since: Sequence[str | Commit] = ()) -> Sent:
        """Write the run to one file, for `ws.load`. What the refs in `since` reach is left out: the reader has it."""
        from shepherd.store.bundles import bundle

        self._require_user("export")
        if not isinstance(path, str | os.PathLike) or "\0" in str(path) or not Path(path).name:
            raise ShepherdError(f"{path!r:.60} is not the path of a file.", "Say where to write the bundle.")
        refs: Sequence[Any] = since if isinstance(since, list | tuple) else [since]
        have = [self._history.commit(ref.id if isinstance(ref, Commit) else ref).id for ref in refs]
        return bundle.export(self._history.store, [self._record], Path(path), have)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stored) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _repr_html_(self) -> str:
        if self._history.store.run(self.id) is None:
            return f"<i>The run {self.id} was discarded.</i>"
        return notebook.of_run(self.name, self.status, reports.facts(self._history, self._record), self.trace)

    def __repr__(self) -> str:
        if self._connection is None:
            return f"<Run {self._name}>"
        if self._history.store.run(self.id) is None:
            return f"<Run {self.id}, discarded>"
        return f"<Run {self.name}: {self.status} at step {self.head.step}>"
