"""What a body can call besides its handles: effect functions and a model."""

import contextvars
import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

from shepherd.models import Model
from shepherd.runtime.tasks import ambient
from shepherd.runtime.tasks.signature import Function

P = ParamSpec("P")
R = TypeVar("R")


class EffectFunction(Function, Generic[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = ambient.link.call(self, args, kwargs) if ambient.link else self._function(*args, **kwargs)
        return result


def effect(function: Callable[P, R], /) -> Callable[P, R]:
    """Make each call of a function, from a task, a step.

    It runs in the caller's process, outside the jail. Its result is recorded, so a fork or a replay
    does not call it again. Outside a task it is an ordinary function.
    """
    return cast("Callable[P, R]", EffectFunction(function, sys._getframe(1).f_locals))


@overload
def ask(prompt: str, *, model: Model | str | None = None, settings: Mapping[str, Any] | None = None) -> str: ...
@overload
def ask(
    prompt: str, returns: type[R], *, model: Model | str | None = None, settings: Mapping[str, Any] | None = None
) -> R: ...
def ask(
    prompt: str, returns: Any = str, *, model: Model | str | None = None, settings: Mapping[str, Any] | None = None
) -> Any:
    """Ask the task's model one question, with no tools. An answer that does not fit `returns` is sent back."""
    return ambient.body("sp.ask()").ask(prompt, returns, model, dict(settings or {}))


def in_thread(work: Callable[[], R]) -> Coroutine[Any, Any, R]:
    """Like `asyncio.to_thread`, with a thread of its own: a pool would limit how many runs go at once."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def wait() -> R:
        pool = ThreadPoolExecutor(1)
        try:
            return await asyncio.wrap_future(pool.submit(contextvars.copy_context().run, work))
        finally:
            pool.shutdown(wait=False)

    return wait()
