"""Python objects on their way between the driver and a task's process. None of this is ever stored.

Code and arguments go by value. What must stay in the driver, such as a model or an effect function,
goes as a token, and is the same object again when it comes back.
"""

import dataclasses
import io
import os
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.runtime.run import Run, in_body
from shepherd.runtime.tasks.references import RunRef
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import Task
from shepherd.trace.effects import ModelCall
from shepherd.trace.outcomes import Reply

_SDK_CLIENTS = {("openai", "OpenAI"), ("anthropic", "Anthropic")}
_registry = threading.Lock()  # Cloudpickle keeps one list of the modules that go by value.


@dataclasses.dataclass
class _DriversModel:
    _token: int
    name: str

    def complete(self, call: ModelCall) -> Reply:
        raise ShepherdError("A body cannot call a model directly.", "Use sp.ask(prompt, model=...).")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # A copy of it would read as a default in a dataclass that goes by value.
            return getattr, (dataclasses, "MISSING")
        return super().reducer_override(value)


class _Outbound(_Pickler):
    def __init__(self, file: io.BytesIO, held: dict[int, Any]) -> None:
        super().__init__(file)
        self._held = held

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Function):
            self._held[id(value)] = value
            state = vars(value) | {"_read": value._signature, "_scope": None, "_token": id(value)}
            return (
                object.__new__,
                (type(value),),
                state if isinstance(value, Task) else state | {"_function": None, "_undo": None},
            )
        if isinstance(value, Run):  # One that no signature grants, as in a closure, can only be watched.
            return in_body, (value.id, value.name, bool(value._writable), value._task_signature())
        if models.is_model(value):
            self._held[id(value)] = value
            return _DriversModel, (id(value), value.name)
        if (type(value).__module__.partition(".")[0], type(value).__name__.removeprefix("Async")) in _SDK_CLIENTS:
            return _made_anew(value), ()
        return super().reducer_override(value)


def _made_anew(client: Any) -> Callable[[], Any]:
    """An SDK's client in a global or an argument is made again in the body, where it gets the gateway and no key."""
    from shepherd.models.gateway import requests, upstream

    kind: Callable[..., Any] = type(client)
    vendor = kind.__module__.partition(".")[0]
    key, url = f"{vendor.upper()}_API_KEY", f"{vendor.upper()}_BASE_URL"
    usual = os.environ.get(key), (os.environ.get(url) or upstream.VENDORS[vendor]).rstrip("/")
    if (client.api_key, str(client.base_url).rstrip("/")) != usual:
        hint = f"Make it with neither, and set {key} and {url}. Its calls are then recorded."
        raise ShepherdError(f"A body cannot be sent an {kind.__name__} client with a key or a URL of its own.", hint)
    features = {name: value for name, value in client.default_headers.items() if name.lower() in requests.FEATURES}
    return partial(kind, default_headers=features)


def to_body(task: Task[..., Any], arguments: Any, held: dict[int, Any]) -> bytes:
    """A task's own module goes by value if it can, so that its top-level code does not run again."""
    module = sys.modules.get(task.__module__)
    path = getattr(module, "__file__", None) or ""
    installed = task.__module__.startswith("shepherd.") or path.startswith(sysconfig.get_path("purelib"))
    failure = None
    for by_value in (True, False) if module and not installed else (False,):
        with _registry:
            by_value = by_value and task.__module__ not in cloudpickle.list_registry_pickle_by_value()
            if by_value:
                cloudpickle.register_pickle_by_value(module)
            try:
                _Outbound(file := io.BytesIO(), held).dump((task, arguments))
                return file.getvalue()
            except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
                failure = error
            finally:
                if by_value:
                    cloudpickle.unregister_pickle_by_value(module)
    hint = (
        "A body runs in a process of its own. Make locks, sockets and agents in it, or reach them by an @sp.effect function."
    )
    raise ShepherdError(f"The task {task.name} uses something that cannot be sent to it: {failure}.", hint)


class _Inbound(_Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Run):
            return value.id, value.name, value._writable
        if isinstance(value, Function | _DriversModel) and "_token" in vars(value):
            return vars(value)["_token"]
        if isinstance(value, Function) and id(getattr(sys.modules.get(value.__module__), value.name, None)) == id(value):
            return value.__module__, value.name
        return None


def to_driver(message: Any) -> bytes:
    try:
        _Inbound(file := io.BytesIO()).dump(message)
    except (pickle.PicklingError, TypeError) as error:
        raise ShepherdError(f"An argument cannot leave the task's process: {error}.", "Pass plain data.") from None
    return file.getvalue()


class _Arrival(pickle.Unpickler):
    persistent_load: Callable[[Any], Any]


def from_body(data: bytes, held: dict[int, Any], handle: Callable[[str], RunRef]) -> Any:
    def load(key: Any) -> Any:
        if isinstance(key, int):
            return held[key]
        if len(key) == 2:
            return arrival.find_class(*key)
        run, name, writable = key
        return handle(run)._granted(writable, name)

    arrival = _Arrival(io.BytesIO(data))
    arrival.persistent_load = load
    return arrival.load()
