"""Outcomes: what came of an effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from shepherd.errors import ShepherdError
from shepherd.trace.changes import Change
from shepherd.trace.messages import Message, ToolCall, Usage
from shepherd.trace.objects import Blob

if TYPE_CHECKING:
    from shepherd.trace.commit import Commit


@dataclass(frozen=True)
class Outcome:
    kind: ClassVar[str] = "outcome"

    def _bound(self, changes: Callable[[], Iterable[Change]], commit: Commit | None = None) -> Self:
        """A copy that knows what it changed and, once there is one, its commit."""
        other = object.__new__(type(self))
        vars(other).update({f.name: vars(self)[f.name] for f in fields(self)}, _changes=changes, _commit=commit)
        return other

    @cached_property
    def changes(self) -> Sequence[Change]:
        """The files that the effect changed, ignored ones too."""
        return list(vars(self).get("_changes", list)())

    @property
    def commit(self) -> Commit:
        commit: Commit | None = vars(self).get("_commit")
        if commit is None:
            raise ShepherdError("This outcome is not committed yet.", "Read `.commit` after its handlers return.")
        return commit

    def __getstate__(self) -> dict[str, Any]:
        return {f.name: vars(self)[f.name] for f in fields(self)} | {"changes": self.changes}


class _Text:
    """A field that keeps exact bytes, perhaps still in the store, and reads as text."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> str:
        blob: Blob = Blob() if instance is None else vars(instance)[self.name]
        return blob.read().decode(errors="replace")

    def __set__(self, instance: object, value: str | bytes | Blob) -> None:
        vars(instance)[self.name] = value if isinstance(value, Blob) else Blob(value)


def raw(outcome: Outcome, name: str) -> Blob:
    """The exact bytes behind one of an outcome's text fields."""
    blob: Blob = vars(outcome)[name]
    return blob


@dataclass(frozen=True)
class ShellResult(Outcome):
    """`notes` holds what the sandbox has to say: a limit that was hit, a host reached or refused."""

    kind = "shell"
    exit_code: int = 0
    stdout: _Text = _Text()
    stderr: _Text = _Text()
    timed_out: bool = False
    notes: Sequence[dict[str, Any]] = ()

    @property
    def stdout_bytes(self) -> bytes:
        return raw(self, "stdout").read()

    @property
    def stderr_bytes(self) -> bytes:
        return raw(self, "stderr").read()


@dataclass(frozen=True)
class Content(Outcome):
    """A file that was read."""

    kind = "content"
    text: _Text = _Text()


@dataclass(frozen=True)
class Reply(Outcome):
    """A model's turn. `stop` is `"end"`, `"length"`, `"refusal"`, or `"full"` if the prompt did not fit.

    `native` is as in `Message`. `details` holds what else the server said, such as token ids.
    """

    kind = "reply"
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    usage: Usage = Usage(None, None, None, None, None)
    stop: str = "end"
    native: dict[str, Any] | None = field(default=None, repr=False)
    details: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tool_calls", tuple(self.tool_calls))

    @property
    def message(self) -> Message:
        return Message("assistant", self.text, tuple(self.tool_calls), native=self.native)


@dataclass(frozen=True)
class Returned(Outcome):
    """The value of a function or a task, as JSON data. `None` for effects that give nothing."""

    kind = "returned"
    value: Any = None


@dataclass(frozen=True)
class Failed(Outcome):
    """An effect that was denied or raised. `error` is the exception's class, as `module:name`."""

    kind = "failed"
    error: str
    message: str
    hint: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Failed:
        name = _name(type(error))
        return cls(name, error.cause, error.hint) if isinstance(error, ShepherdError) else cls(name, str(error))

    @property
    def denied(self) -> bool:
        return self.error == "shepherd.errors:Denied"

    def __str__(self) -> str:
        ours = self.error.startswith("shepherd.") and not self.denied
        return self.message if ours else f"{self.error.rpartition(':')[2]}: {self.message}"

    def exception(self) -> ShepherdError:
        """The error again: always a `ShepherdError`, and of its own class too if this process has that."""
        found = _loaded(self.error, Exception) or ShepherdError
        if not issubclass(found, ShepherdError):
            names = {"__module__": found.__module__, "__qualname__": found.__qualname__, "_twin": True}
            try:
                found = type(found.__name__, (ShepherdError, found), names | {"__str__": lambda error: error.cause})
            except TypeError:
                found = ShepherdError
        try:
            error: Any = found.__new__(found)
        except TypeError:
            error = (found := ShepherdError).__new__(ShepherdError)
        error.cause, error.hint = str(self) if found is ShepherdError else self.message, self.hint
        error.args = (error.cause,)
        assert isinstance(error, ShepherdError)
        return error


def as_list(failed: Failed) -> list[str]:
    """What `Failed(*list)` takes back."""
    return [failed.error, failed.message, failed.hint]


def _name(kind: type[BaseException]) -> str:
    return vars(kind).get("_recorded_as") or f"{kind.__module__}:{kind.__qualname__}"


def _loaded(name: str, base: type[Exception]) -> type[Exception] | None:
    """The exception class of that name among those in memory. A record never causes an import."""
    if _name(base) == name and "_twin" not in vars(base):
        return base
    return next(filter(None, (_loaded(name, kind) for kind in reversed(type.__subclasses__(base)))), None)
