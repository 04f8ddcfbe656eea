"""What a body can call besides its handles: effect functions and a model."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from shepherd.errors import ShepherdError
from shepherd.models import Model
from shepherd.runtime.tasks import ambient
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.threads import in_thread
from shepherd.trace.messages import Message, Tool
from shepherd.trace.outcomes import Reply

P = ParamSpec("P")
R = TypeVar("R")
_Prompt = str | Sequence[Message]
_Settings = Mapping[str, Any] | None
_Tools = Sequence[Callable[..., Any]]


class EffectFunction(Function, Generic[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = ambient.link.call(self, args, kwargs) if ambient.link else self._function(*args, **kwargs)
        return result


@overload
def effect(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def effect(*, undo: Callable[..., Any] | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def effect(function: Callable[..., Any] | None = None, /, *, undo: Callable[..., Any] | None = None) -> Any:
    """Make each call of a function, from a task, a step.

    It runs in the caller's process, outside the jail. Its result is recorded, so a fork or a replay
    does not call it again. Outside a task it is an ordinary function. A revert that leaves the step
    behind calls `undo(result, **arguments)`.
    """
    scope = sys._getframe(1).f_locals

    def make(function: Callable[P, R]) -> EffectFunction[P, R]:
        made: EffectFunction[P, R] = EffectFunction(function, scope)
        if undo is not None:
            names = inspect.signature(function).parameters
            try:
                inspect.signature(undo).bind(None, **dict.fromkeys(names))
            except (TypeError, ValueError):
                hint = f"Give a function that takes the result, and then by name: {', '.join(names) or 'nothing'}."
                raise ShepherdError(f"{undo!r:.60} cannot be the undo of {made.name}.", hint) from None
            made._undo = undo
        return made

    return make if function is None else make(function)


@overload
def ask(prompt: _Prompt, *, model: Model | str | None = None, settings: _Settings = None) -> str: ...
@overload
def ask(prompt: _Prompt, returns: type[R], *, model: Model | str | None = None, settings: _Settings = None) -> R: ...
@overload
def ask(prompt: _Prompt, *, tools: _Tools, model: Model | str | None = None, settings: _Settings = None) -> Reply: ...
def ask(
    prompt: _Prompt,
    returns: Any = str,
    *,
    model: Model | str | None = None,
    settings: _Settings = None,
    tools: _Tools | None = None,
) -> Any:
    """Ask the task's model one question, or for the next turn of a conversation.

    An answer that does not fit `returns` is sent back. With `tools`, this gives the `Reply`, and runs none of its calls.
    """
    link = ambient.body("sp.ask()")
    messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, Sequence) and messages and all(isinstance(one, Message) for one in messages)):
        raise ShepherdError(f"{prompt!r:.60} is not a prompt.", "Give a string, or a list of sp.Message.")
    if tools is not None and returns not in (str, Reply):
        raise ShepherdError("sp.ask() cannot take both `returns` and `tools`.", "With tools, read the Reply that it gives.")
    offered = [as_tool(one if isinstance(one, Function) else Function(one)) for one in tools or ()]
    return link.ask(list(messages), returns if tools is None else Reply, model, dict(settings or {}), offered)


@overload
async def ask_async(prompt: _Prompt, *, model: Model | str | None = None, settings: _Settings = None) -> str: ...
@overload
async def ask_async(
    prompt: _Prompt, returns: type[R], *, model: Model | str | None = None, settings: _Settings = None
) -> R: ...
@overload
async def ask_async(
    prompt: _Prompt, *, tools: _Tools, model: Model | str | None = None, settings: _Settings = None
) -> Reply: ...
async def ask_async(prompt: _Prompt, returns: Any = str, **options: Any) -> Any:
    """`ask`, for an async body. Several can be under way at once."""
    return await in_thread(lambda: ask(prompt, returns, **options))


def as_tool(function: Function, name: str | None = None) -> Tool:
    """A function as a model sees it."""
    name = name or function.name
    return Tool(name, function.__doc__ or name, function._signature.schema())
