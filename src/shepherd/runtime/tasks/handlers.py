"""Handlers: functions that stand between a task and its effects."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from shepherd.errors import Denied, ShepherdError
from shepherd.runtime.tasks import ambient
from shepherd.runtime.tasks.calls import EffectFunction
from shepherd.runtime.tasks.task import Task
from shepherd.trace.effects import Effect, FunctionCall, ModelCall, ReadFile, Shell, TaskCall
from shepherd.trace.objects import canonical
from shepherd.trace.outcomes import Content, Failed, Outcome, Reply, Returned, ShellResult

E = TypeVar("E", bound=Effect)
Proceed = Callable[[Effect], Any]
_OUTCOMES: dict[type[Effect], type[Outcome]] = {Shell: ShellResult, ModelCall: Reply, ReadFile: Content}


class Handler(NamedTuple):
    """`only` narrows calls of functions or tasks to one name. A run does not resume without a `required` one."""

    kind: type[Effect]
    function: Callable[[Any, Proceed], Any]
    only: str | None = None
    required: bool = True

    @property
    def name(self) -> str:
        named = self.function if hasattr(self.function, "__name__") else type(self.function)
        return f"{named.__name__} on {self.only or self.kind.__name__}"


installed: ContextVar[tuple[Handler, ...]] = ContextVar("handlers", default=())  # Outermost first.
_of_main_thread: list[Handler] = []


def current() -> tuple[Handler, ...]:
    """A new thread has an empty context. So that it does not make its runs unguarded, it gets the main thread's."""
    return installed.get(tuple(_of_main_thread))


def _covers_threads() -> bool:
    """Not in a coroutine, whose siblings' threads are outside its block."""
    asyncio = sys.modules.get("asyncio")
    return threading.current_thread() is threading.main_thread() and not (asyncio and asyncio._get_running_loop())


@contextmanager
def handle(
    kind: type[E] | Callable[..., Any], handler: Callable[[E, Proceed], Any], *, required: bool = True
) -> Iterator[None]:
    """Put `handler(effect, proceed)` before each effect of a kind, in the runs that are made in the block.

    `kind` is a class of effect, or one task or `@effect` function. The innermost handler goes first.
    Unless it is `required`, the runs can be resumed later without it.
    """
    if ambient.link:
        raise ShepherdError("A body cannot install a handler.", "Put `sp.handle` around the call that makes the run.")
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise ShepherdError(f"{handler!r} is not a handler.", "Give a plain function of (effect, proceed).")
    if isinstance(kind, Task | EffectFunction):
        new = Handler(TaskCall if isinstance(kind, Task) else FunctionCall, handler, kind.name, required)
    elif isinstance(kind, type) and issubclass(kind, Effect):
        new = Handler(kind, handler, None, required)
    else:
        raise ShepherdError(f"{kind!r} is not a kind of effect.", "Give a class such as sp.Shell, or sp.Effect for all.")
    inside = (*current(), new)
    if shared := required and _covers_threads():
        _of_main_thread.append(new)
    try:
        with using(inside):
            yield
    finally:
        if shared:
            _of_main_thread.remove(new)


@contextmanager
def using(handlers: Sequence[Handler]) -> Iterator[None]:
    """These handlers, and no others, for the runs that are made in the block."""
    token = installed.set(tuple(handlers))
    try:
        yield
    finally:
        installed.reset(token)


def with_installed(inherited: Sequence[Handler]) -> tuple[Handler, ...]:
    """A run's handlers, and inside them those of the current block that it lacks."""
    return (*inherited, *(one for one in current() if one not in inherited))


def dispatch(
    handlers: Sequence[Handler], effect: Effect, act: Callable[[Effect], Outcome], undo: Callable[[], None]
) -> Outcome:
    """Take an effect through its handlers to `act`. One that denies or crashes has `undo` called."""
    faults: list[BaseException] = []  # What `act` raised is the runtime's trouble, and no handler's.

    def through(count: int, effect: Effect) -> Outcome:
        if not isinstance(effect, Effect):
            raise TypeError(f"proceed() takes an effect, not {effect!r:.60}")
        for index in reversed(range(count)):
            kind, function, only, _ = handler = handlers[index]
            if isinstance(effect, kind) and only in (None, getattr(effect, "name", None)):
                try:
                    return _checked(effect, function(effect, lambda other: through(index, other)))  # noqa: B023
                except Exception as error:
                    if error in faults:
                        raise
                    undo()
                    if isinstance(error, Denied):
                        raise
                    cause = f"The handler {handler.name} failed ({type(error).__name__}: {error}), so nothing was done."
                    raise Denied(cause, "Fix the handler.") from error
        try:
            return act(effect)
        except BaseException as error:
            faults.append(error)
            raise

    try:
        return through(len(handlers), effect)
    except Denied as error:
        return Failed("shepherd.errors:Denied", error.cause, error.hint)


def _checked(effect: Effect, outcome: object) -> Outcome:
    wanted = _OUTCOMES.get(type(effect), Returned)
    if not isinstance(outcome, wanted | Failed):
        raise TypeError(f"it must return an sp.{wanted.__name__}, not {outcome!r:.60}")
    if isinstance(outcome, Returned):
        canonical(outcome.value)
    return outcome
