"""Tools for LangGraph. Each checkpoint names a commit, so the graph's time travel moves the files too."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NotRequired

from shepherd.errors import ShepherdError
from shepherd.integrations import toolbox
from shepherd.runtime.run import Run

try:
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, StructuredTool, ToolException
    from langgraph.graph import MessagesState
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command
except ImportError as error:
    raise toolbox.missing(error, "langgraph") from error

__all__ = ["State", "Tools"]


class State(MessagesState):
    """A graph's messages, and the id of the commit that goes with them."""

    commit: NotRequired[str]


class Tools:
    """A node to use in place of `ToolNode`, with `shell`, `read`, `write`, `edit` and any `others` in `.tools`.

    A state that names no commit yet stands for the head that the run has now.
    """

    def __init__(self, run: Run, *others: BaseTool | Callable[..., Any]) -> None:
        self._run, self._first, self._turn = run, run.head.id, threading.RLock()
        self._node = ToolNode([*map(_tool, toolbox.functions(lambda: run)), *others])
        self.tools = list(self._node.tools_by_name.values())

    def sync(self, state: State) -> dict[str, str]:
        """Move the run to the commit of a state, or of a snapshot's `values`. Gives the update that names it."""
        commit = state.get("commit") or self._first
        with self._turn:
            if self._run.head.id != commit:
                self._run.revert(commit)
        return {"commit": commit}

    def __call__(self, state: State, config: RunnableConfig) -> Any:
        with self._turn:
            self.sync(state)
            done = self._node.invoke(state, {**config, "max_concurrency": 1})  # In the order that the model gave.
            update = {"commit": self._run.head.id}
        if isinstance(done, dict):
            return done | update
        return [one if isinstance(one, Command) else Command(update=one) for one in (*done, update)]


def _tool(function: Callable[..., str]) -> BaseTool:
    @functools.wraps(function)
    def call(**arguments: Any) -> str:
        try:
            return function(**arguments)
        except ShepherdError as error:
            raise ToolException(str(error)) from error

    return StructuredTool.from_function(call, handle_tool_error=True)
