"""Where a call of a task or an effect goes: to the driver from inside a body, or else to a workspace."""

from contextvars import ContextVar
from typing import Any, Protocol

from shepherd.errors import ShepherdError
from shepherd.trace.effects import Effect
from shepherd.trace.messages import Message, Tool
from shepherd.trace.objects import Source


class Link(Source, Protocol):
    """A body's connection to the driver: `runtime.body.process.link`."""

    root: str

    def perform(self, effect: Effect) -> Any: ...
    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def start(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def ask(self, messages: list[Message], returns: Any, model: Any, settings: dict[str, Any], tools: list[Tool]) -> Any: ...
    def steer(self, verb: str, run: Any, arguments: dict[str, Any]) -> Any: ...
    def handle(self, run: str, name: str, writable: bool, signature: Any = None) -> Any: ...
    def fetch(self, *what: Any) -> Any: ...


class Workspace(Protocol):
    def run(self, task: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def start(self, task: Any, /, *args: Any, **kwargs: Any) -> Any: ...


link: Link | None = None  # Set only in a body's process.
entered: ContextVar[Workspace | None] = ContextVar("workspace", default=None)
open_workspaces: list[Workspace] = []  # For threads, which start with an empty context.


def workspace(what: str) -> Workspace:
    found = entered.get()
    if found not in open_workspaces:
        found = open_workspaces[-1] if open_workspaces else None
    if found is None:
        raise ShepherdError(f"{what} needs a workspace.", "Call it inside `with shepherd.workspace(...):`.")
    return found


def body(what: str) -> Link:
    if link is None:
        raise ShepherdError(f"{what} works only in a task's body.", "Call it from a function marked @task.")
    return link
