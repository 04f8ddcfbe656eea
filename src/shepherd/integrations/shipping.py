"""A call and the runs in it, on their way to another store and back. It knows nothing of Ray.

The far side works on copies, and nothing at home changes until the whole result has arrived. So a call that is cut
off leaves no trace, and may be made again. Both sides are the user's own, so this trusts what a bundle would not.
"""

import io
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import cloudpickle

from shepherd.errors import ShepherdError
from shepherd.history.history import History
from shepherd.runtime import internal
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.runtime.run import Run
from shepherd.runtime.workspace import Workspace, connect
from shepherd.store.bundles import bundle
from shepherd.store.runs import RunRecord, new_run_id
from shepherd.store.store import Store
from shepherd.trace.commit import Commit

# Gives a bundle of the first commits, less all that the second reach.
Fetch = Callable[[list[str], list[str]], IO[bytes]]
_LAST_START = "shipping"


@dataclass
class Job:
    """`lines` has the ids from step 0 to each commit that the call needs."""

    payload: bytes
    rows: list[RunRecord]
    lines: list[list[str]]
    workspace: tuple[Path, str, bool]


@dataclass
class Result:
    """`copies` gives the id at home of each copy."""

    payload: bytes
    rows: list[RunRecord]
    copies: dict[str, str]
    commits: list[str]
    bundle: bytes


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Runs and commits go by id."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.runs: list[Run] = []
        self.commits: set[str] = set()

    def persistent_id(self, value: object) -> tuple[str, str] | None:
        if isinstance(value, Run):
            self.runs += [value] if value not in self.runs else []
            return "run", value.id
        if isinstance(value, Commit):
            self.commits.add(value.id)
            return "commit", value.id
        if isinstance(value, Workspace):
            raise ShepherdError("A workspace cannot go to another machine.", "Pass a run from ws.prepare() or ws.open().")
        return None

    def add(self, value: object) -> None:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError) as error:
            hint = "Tasks, models, handlers and verifiers must be picklable: make clients and locks inside them."
            raise ShepherdError(f"Something cannot go to another machine: {error}.", hint) from None


class _Unpacker(pickle.Unpickler):
    def __init__(self, payload: bytes, dispatcher: Dispatcher, ids: dict[str, str]) -> None:
        super().__init__(io.BytesIO(payload))
        self._dispatcher, self._ids = dispatcher, ids

    def persistent_load(self, key: tuple[str, str]) -> Run | Commit:
        return Run(self._dispatcher, self._ids[key[1]]) if key[0] == "run" else self._dispatcher.history.store.commit(key[1])


def pack(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Dispatcher, Job]:
    packer = _Packer()
    packer.add((function, args, kwargs))
    if not packer.runs:
        raise ShepherdError("The call has no run among its arguments.", "Pass a run from ws.prepare() or ws.open().")
    dispatcher, rows = internal.dispatcher(packer.runs[0]), []
    for run in packer.runs:  # A binding may add to the list.
        if internal.history(run).directory != dispatcher.history.directory:
            raise ShepherdError("The runs of one call must be in one store.", "Submit a call for each.")
        if run.status == "running":
            raise ShepherdError(f"The run {run.name} is still going.", "Wait for it, or pass a fork.")
        binding = replace(internal.dispatcher(run).session.binding(run.id), error=None)
        packer.add((binding, None if binding.model else dispatcher.session.model))
        rows.append(internal.record(run))
    lines = [dispatcher.history.store.ancestry(head) for head in {*(row.head for row in rows), *packer.commits}]
    return dispatcher, Job(
        packer.file.getvalue(),
        rows,
        lines,
        (dispatcher.history.root, dispatcher.session.backend_name, dispatcher.session.unenforced),
    )


def send(directory: Path, heads: list[str], have: list[str], file: IO[bytes]) -> None:
    """At home: the answer to a `Fetch`."""
    store = Store(directory)
    try:
        bundle.write(store, [], file, [oid for oid in have if store.commits_like(oid)], heads)
    finally:
        store.db.close()


def _stock(store: Store, lines: list[list[str]], fetch: Fetch) -> None:
    """Fetch what this store lacks. A run from an earlier call often has most of the files."""
    if all(store.commits_like(line[-1]) for line in lines):
        return
    with store.lock("shipping"):  # Of many workers that need one image, one fetches it.
        if not (heads := [line[-1] for line in lines if not store.commits_like(line[-1])]):
            return
        have = [next((oid for oid in reversed(line) if store.commits_like(oid)), store.root(_LAST_START)) for line in lines]
        with store.batch() as batch, fetch(heads, [oid for oid in have if oid and store.commits_like(oid)]) as file:
            bundle.read(store, batch, file)
            with batch.publish():
                for head in heads:
                    bundle.index(store, batch, head, None)
                store.set_root(_LAST_START, "records", lines[0][0])


def work(job: Job, directory: Path, fetch: Fetch) -> Result:
    """On the far side: make the call. Its runs are dropped from that store afterwards, and their steps stay."""
    root, backend, unenforced = job.workspace
    dispatcher = connect(History(root, directory), None, backend, unenforced)
    store, ids, packer = dispatcher.history.store, {row.id: new_run_id() for row in job.rows}, _Packer()
    try:
        _stock(store, job.lines, fetch)
        for row in job.rows:
            store.add_run(ids[row.id], None, row.name, row.head, row.status, row.info)
        unpacker = _Unpacker(job.payload, dispatcher, ids)
        function, args, kwargs = unpacker.load()
        for row in job.rows:
            dispatcher.session.bindings[ids[row.id]], model = unpacker.load()
            dispatcher.session.model = dispatcher.session.model or model
        try:
            outcome: tuple[Any, Exception | None] = function(*args, **kwargs), None
        except Exception as error:
            error.add_note("".join(["On the node:\n", *traceback.format_tb(error.__traceback__)]))
            outcome = None, error
        dispatcher.close()
        packer.add(outcome)
        rows = [found for run in dispatcher.session.bindings if (found := store.run(run))]
        commits = sorted(packer.commits)
        bundle.write(store, rows, file := io.BytesIO(), [line[-1] for line in job.lines], commits)
        return Result(packer.file.getvalue(), rows, {copy: run for run, copy in ids.items()}, commits, file.getvalue())
    finally:
        dispatcher.close()
        for run in {*dispatcher.session.bindings, *ids.values()}:
            store.remove_run(run)
        store.db.close()


def land(dispatcher: Dispatcher, job: Job, result: Result) -> tuple[Any, BaseException | None]:
    """At home: enter the runs, in one transaction. Gives what the call returned, and what it raised."""
    store, sent, ids = dispatcher.history.store, {row.id: row for row in job.rows}, dict(result.copies)
    with store.batch() as batch:
        bundle.read(store, batch, io.BytesIO(result.bundle))
        with batch.publish():
            for commit in result.commits:
                bundle.index(store, batch, commit, None)
            for row in result.rows:
                before = sent.get(ids.setdefault(row.id, row.id))
                if before and before[2:] == row[2:]:
                    continue
                if before and (store.run(before.id) != before or store.lock(before.id).taken()):
                    ids[row.id], before = row.id, None  # It has moved at home too, so both are kept.
                bundle.index(store, batch, row.head, run := ids[row.id])
                source = row.info.source and row.info.source._replace(
                    run=result.copies.get(row.info.source.run, row.info.source.run)
                )
                info = row.info._replace(source=source)
                if before:
                    if before.head not in store.ancestry(row.head):
                        store.shelve(run, before.head)
                    store.set_head(run, row.head)
                    store.set_status(run, "open", "running", row.status, change=lambda _: info)  # As it went there.  # noqa: B023
                else:
                    store.add_run(run, None, row.name, row.head, row.status, info)
                    origin = sent.get(result.copies.get(row.id) or (source.run if source else ""))
                    if origin and origin.info.task == info.task:
                        dispatcher.session.bindings[run] = replace(dispatcher.session.binding(origin.id), error=None)
    dispatcher.session.announce()
    outcome: tuple[Any, BaseException | None] = _Unpacker(result.payload, dispatcher, ids).load()
    return outcome
