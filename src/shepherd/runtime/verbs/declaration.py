"""`@verb`, which makes one method of `Run` serve the user, a task's body and a model's tools.

In a body the method itself does not run. The call goes to the driver by the verb's name, which runs the method there
and records it as a step of the body's own run, named `run_VERB`.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeVar, cast

from shepherd.errors import Denied, ShepherdError
from shepherd.runtime.tasks import ambient
from shepherd.runtime.tasks.references import RunRef
from shepherd.runtime.verbs import results
from shepherd.trace.commit import Commit
from shepherd.trace.effects import FunctionCall

Method = TypeVar("Method", bound=Callable[..., Any])
# A fork or a replay has all the authority of its source, so making one counts as steering.
Needs = Literal["watch", "steer"]
_NOT_VERBS = ("events", "mergeable", "start", "trace", "step")  # Other steps that concern another run.


class Tool(NamedTuple):
    """A verb as a model sees it. `parameters` are the method's first ones, in order, by the names that the model uses."""

    description: str
    parameters: Mapping[str, Any] = {}
    empty: str = ""  # What the model reads in place of an empty result.


class Verb(NamedTuple):
    name: str
    method: Callable[..., Any]
    needs: Needs
    result: results.Result
    tool: Tool | None
    binary: str | None  # A parameter that may hold bytes.


VERBS: dict[str, Verb] = {}


def verb(
    needs: Needs,
    result: results.Result = results.PLAIN,
    *,
    tool: Tool | None = None,
    binary: str | None = None,
    optional: str | None = None,
) -> Callable[[Method], Method]:
    """`needs` is the grant that a task must have on the run. `result` says how the value is recorded.

    The parameter `optional` is recorded only where it is not `None`, so that calls from before it existed still replay.
    """

    def declare(method: Method) -> Method:
        name, signature = method.__name__.lstrip("_"), inspect.signature(method)

        @wraps(method)
        def call(run: RunRef, /, *args: Any, **kwargs: Any) -> Any:
            if needs == "steer":
                require_writable(run, name)
            if ambient.link is None:
                return method(run, *args, **kwargs)
            bound = signature.bind(run, *args, **kwargs)
            bound.apply_defaults()
            given = {key: _plain(value, key == binary) for key, value in list(bound.arguments.items())[1:]}
            if optional and given[optional] is None:
                del given[optional]
            return result.decode(ambient.link.steer(name, run, given), run, given)

        VERBS[name] = Verb(name, call, needs, result, tool, binary)
        return cast(Method, call)

    return declare


def require_writable(run: RunRef, name: str) -> None:
    if run._writable is False:
        raise Denied(f"The run {run.name} may only be watched.", f"To {name} it, take it as May[Run, ReadWrite].")


def concerns_another_run(call: FunctionCall) -> bool:
    """Whether a recorded call is a task's use of another run, and so no function of the user's."""
    name = call.name.removeprefix("run_")
    return name != call.name and (name in VERBS or name in _NOT_VERBS) and (name == "start" or "run" in call.arguments)


def _plain(argument: Any, binary: bool) -> Any:
    if binary:
        if not isinstance(argument, str | bytes):
            raise ShepherdError(f"Cannot write a {type(argument).__name__}.", "Give text or bytes.")
        return results.pack(argument if isinstance(argument, bytes) else argument.encode(errors="surrogateescape"))
    if isinstance(argument, Commit):
        return argument.id
    return os.fspath(argument) if isinstance(argument, os.PathLike) else argument
