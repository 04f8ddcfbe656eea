"""An MCP server made with the official SDK, for the tests to start in a sandbox."""

import os
import time
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("counter")
total = 0


@server.tool()
def add(amount: int) -> str:
    """Add to a total that is only in memory, and write it to a file."""
    global total
    total += amount
    Path("total").write_text(str(total))
    return f"total {total}"


@server.tool()
def show(path: str) -> Image:
    """Give a picture."""
    return Image(path=path)


@server.tool()
def echo(text: str, times: int = 1) -> str:
    return text * times


@server.tool()
def misbehave(how: str) -> str:
    if how == "exit":
        os._exit(3)
    if how == "hang":
        time.sleep(999)
    Path(how).write_text("")
    return "written"


server.run()
