"""The tools that a task's MCP servers offer. Asking a server for them is a step, made once for each call of the task."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from shepherd.errors import ShepherdError
from shepherd.models import wire
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.tasks.servers import McpServer
from shepherd.trace.commit import asked, kind, origin
from shepherd.trace.effects import McpCall
from shepherd.trace.messages import Tool
from shepherd.trace.outcomes import Failed, Returned


class Served(NamedTuple):
    """`call` lacks only its arguments."""

    tool: Tool
    call: McpCall


def tools(frame: Frame, taken: Collection[str]) -> dict[str, Served]:
    found: dict[str, Served] = {}
    for server in (McpServer(**one) for one in frame.spec.get("mcp", ())):
        listing = McpCall("", {}, server.command, server.timeout)
        for one in _listed(frame, listing):
            name = wire.tool_name(server.prefix + one["name"])
            if name in taken or name in found:
                cause = f"The MCP server `{server.command}` has a tool {name}, and so has the task already."
                raise ShepherdError(cause, 'Resume with a task that gives it a prefix: sp.mcp(..., prefix="x_").')
            found[name] = Served(Tool(name, one["description"], one["parameters"]), replace(listing, name=one["name"]))
    return found


def _listed(frame: Frame, listing: McpCall) -> Any:
    execution = frame.execution
    for commit in execution.recorder.trace if execution.playback.began(frame.name) else ():
        is_ours = kind(commit) == McpCall.kind and origin(commit).frame == frame.name
        if is_ours and asked(commit) == listing and isinstance(commit.outcome, Returned):
            return commit.outcome.value
    # A replay goes past the failures that the run was resumed from.
    while isinstance(outcome := execution.perform(frame, listing).outcome, Failed):
        if not execution.playback.is_replaying:
            raise outcome.exception()
    return outcome.value
