"""Every error that Shepherd raises on purpose: a cause, and a next step."""

from collections.abc import Sequence


class ShepherdError(Exception):
    """Something went wrong. `cause` says what, and `hint` says what to do next."""

    _recorded_as = ""  # For a class that has moved: the `module:Class` by which stored steps name it.

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.cause}\n{self.hint}" if self.hint else self.cause

    def __reduce__(self) -> tuple[object, ...]:
        return Exception.__new__, (type(self), *self.args), self.__dict__


class Denied(ShepherdError):
    """An effect was refused. A handler raises this to veto one, and the task reads the reason."""


class Exhausted(ShepherdError):
    """A task used up its steps, tokens or time."""


class Invalid(ShepherdError):
    """A value does not fit its annotation."""

    _recorded_as = "shepherd.runtime.values:Invalid"


class NoSuchStep(ShepherdError, IndexError):
    """A run has no step of that number."""

    _recorded_as = "shepherd.runtime.line:NoSuchStep"


class Unavailable(ShepherdError):
    """This host cannot set up a sandbox."""

    _recorded_as = "shepherd.sandbox.launcher:Unavailable"


class Conflict(ShepherdError):
    """Two sets of changes cannot be merged. Nothing was written."""

    conflicts: tuple[object, ...] = ()  # Stays empty where the error is read from a record.

    def __init__(self, cause: str, hint: str = "", conflicts: Sequence[object] = ()) -> None:
        super().__init__(cause, hint)
        self.conflicts = tuple(conflicts)


class Diverged(ShepherdError):
    """A task did not do at `step` what its record says. `None` stands for the task's end."""

    def __init__(self, step: int, expected: object, actual: object) -> None:
        how = f"expected {expected or 'its end'}, got {actual or 'its end'}"
        if str(expected) == str(actual) and (fields := _differing(expected, actual)):
            how = f"{actual} differs in its {', '.join(fields)}"
        super().__init__(
            f"The task diverged from its record at step {step}: {how}.",
            "Make the body deterministic, or call replay(task=...) to go live from that step.",
        )
        self.step = step
        self.expected = expected
        self.actual = actual


def _differing(one: object, other: object) -> list[str]:
    """The fields in which two effects differ, of which their short text shows only some."""
    ours, theirs = getattr(one, "__dict__", {}), getattr(other, "__dict__", {})
    return [name for name, value in ours.items() if theirs.get(name) != value]


class Damaged(ShepherdError):
    """The store lacks something, or holds something that it never wrote."""

    def __init__(self, what: str, hint: str = "Run `shepherd check` to see what is affected.") -> None:
        super().__init__(f"The store is damaged: {what}.", hint)
