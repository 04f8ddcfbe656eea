"""Shepherd makes an AI agent's run reversible: any step can be forked, replayed or reverted.

Names are imported on first use, so that the command line and the sandbox's helpers start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shepherd._exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        functions = "agent", "ask", "ask_async", "effect", "handle", "mcp", "start", "task", "workspace"
        if name[0].isupper() or name in ("__all__", *functions):
            exports = import_module("shepherd._exports")
            if name == "__all__" or name in exports.__all__:
                return globals().setdefault(name, getattr(exports, name))
        raise AttributeError(f"module 'shepherd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
