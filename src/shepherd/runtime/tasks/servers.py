"""Declaring an MCP server as a source of a task's tools."""

import re
import shlex
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

from shepherd.errors import Invalid, ShepherdError


class McpServer(NamedTuple):
    command: str
    prefix: str
    timeout: float


def mcp(command: str | Sequence[str], *, prefix: str = "", timeout: float = 120.0) -> McpServer:
    """For `tools=`: the tools of the MCP server that `command` starts in the sandbox, and that speaks on stdio.

    `prefix` goes before each tool's name. `timeout` is the seconds that it has to start, and for each call.
    """
    if isinstance(command, list | tuple) and all(isinstance(word, str) for word in command):
        command = shlex.join(command)
    if not isinstance(command, str) or not command.strip() or "\0" in command:
        raise Invalid(f"{command!r:.60} is not a command.", "Give a bash command, or a list of strings.")
    if re.match(r"https?://", command):
        raise Invalid("sp.mcp() takes a command, not an address.", "Give a program that relays stdio to that server.")
    if not (isinstance(prefix, str) and re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix)):
        raise Invalid(f"prefix={prefix!r:.60} cannot begin a tool's name.", "Give up to 32 letters, digits, _ and -.")
    if not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise Invalid(f"timeout={timeout!r:.60} is not a time.", "Give a number of seconds above 0.")
    return McpServer(command, prefix, float(timeout))


def require_sdk() -> None:
    if find_spec("mcp") is None:
        raise ShepherdError("An MCP server's tools need the MCP SDK.", 'In Shepherd\'s checkout: pip install ".[mcp]"')
