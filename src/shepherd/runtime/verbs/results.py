"""How the value of a verb is recorded as JSON in the driver, and made again from that in a body."""

import base64
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

from shepherd.history.events import Event, between
from shepherd.history.trace import Trace
from shepherd.runtime.tasks import ambient
from shepherd.runtime.tasks.references import RunRef
from shepherd.runtime.tasks.threads import in_thread
from shepherd.store.files.merge import Clash
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit
from shepherd.trace.messages import Usage
from shepherd.trace.objects import load_record
from shepherd.trace.outcomes import Failed, ShellResult, as_list, raw

_KEPT = 1 << 16  # A command's output is recorded by the watcher too, up to this many bytes.


class Restored(NamedTuple):
    """How a run's task and its background processes came back, after its fork or its last revert."""

    task: Literal["process", "replay", "transcript"] | None
    processes: Literal["memory", "restarted", "lost", "none"]


class Result(NamedTuple):
    """`decode` is given the JSON, and the run and the arguments of the call."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any, Any, dict[str, Any]], Any]


def _result(encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> Result:
    return Result(encode, lambda data, run, arguments: decode(data))


def pack(data: bytes) -> str | list[str]:
    """Bytes as JSON."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return [base64.b64encode(data).decode()]


def unpack(data: str | list[str]) -> bytes:
    return data.encode() if isinstance(data, str) else base64.b64decode(data[0])


class _Fetched(Commit):
    """A commit in a body. It is read only when it is looked into, so that a replay which does not needs only its id."""

    def __init__(self, oid: str) -> None:
        self.id, self._source = oid, ambient.body("A commit of another run")

    @cached_property
    def _data(self) -> dict[str, Any]:  # type: ignore[override]
        return cast("dict[str, Any]", load_record(self._source, self.id))


class _Commits:
    def commit(self, oid: str) -> Commit:
        return _Fetched(oid)

    def ancestry(self, head: str, since: int = 0) -> list[str]:
        return list(ambient.body("A trace").fetch("ancestry", head, since))


def trace_in_body(head: str) -> Trace:
    return Trace(_Commits(), _Fetched(head))


class EventsInBody:
    """One step of the watcher's for each batch of commits. An intent comes with its outcome, not before it."""

    def __init__(self, run: RunRef, since: int) -> None:
        self._events = self._watch(run, since)

    def _watch(self, run: RunRef, after: int | str) -> Iterator[Event]:
        going = True
        while going:
            seen, head, going = ambient.body("run.events").steer("events", run, {"after": after})
            yield from between(trace_in_body(seen), trace_in_body(head), {})
            after = head

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        return next(self._events)

    async def __aiter__(self) -> AsyncIterator[Event]:
        while event := await in_thread(lambda: next(self._events, None)):
            yield event


def _encode_shell(done: ShellResult) -> dict[str, Any]:
    data: dict[str, Any] = {"commit": done.commit.id}
    if raw(done, "stdout").size + raw(done, "stderr").size <= _KEPT and not done.notes:
        stdout, stderr = pack(done.stdout_bytes), pack(done.stderr_bytes)
        if isinstance(stdout, str) and isinstance(stderr, str):
            data |= {"stdout": stdout, "stderr": stderr, "exit_code": done.exit_code, "timed_out": done.timed_out}
    return data


def _decode_shell(data: dict[str, Any]) -> Any:
    commit = _Fetched(data.pop("commit"))
    return ShellResult(**data)._bound(lambda: commit.changes, commit) if data else commit.outcome


def _decode_new_run(data: dict[str, str], source: Any, arguments: dict[str, Any]) -> Any:
    signature = (arguments.get("task") or source)._signature
    return ambient.body("A new run").handle(data["id"], data["name"], True, signature)


PLAIN = _result(lambda value: value, lambda data: data)
SAME_RUN = Result(lambda run: None, lambda data, run, arguments: run)
NEW_RUN = Result(lambda run: {"id": run.id, "name": run.name}, _decode_new_run)
NEW_RUNS = Result(
    lambda runs: list(map(NEW_RUN.encode, runs)),
    lambda rows, source, arguments: [_decode_new_run(row, source, arguments) for row in rows],
)
BYTES = _result(pack, unpack)
SHELL = _result(_encode_shell, _decode_shell)
USAGE = _result(vars, lambda data: Usage(**data))
RESTORED = _result(list, lambda data: Restored(*data))
FAILURE = _result(lambda failed: failed and as_list(failed), lambda data: data and Failed(*data))
COMMIT = _result(lambda commit: commit.id, _Fetched)
COMMITS = _result(lambda commits: [commit.id for commit in commits], lambda ids: list(map(_Fetched, ids)))
CHANGES = _result(lambda changes: [[one.path, one.kind] for one in changes], lambda rows: [Change(*row) for row in rows])
CLASHES = _result(
    lambda clashes: [[one.path, one.reason, list(map(list, one.lines))] for one in clashes],
    lambda rows: [Clash(path, reason, tuple(map(tuple, lines))) for path, reason, lines in rows],
)
