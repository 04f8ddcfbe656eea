"""Doing an `McpCall`: the official SDK speaks the protocol, over the pipes of a server in the sandbox."""

import json
import os
from base64 import b64decode
from collections.abc import Iterator
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import ClientSession, MCPError, types
from mcp.shared.message import SessionMessage

from shepherd.errors import Invalid, ShepherdError
from shepherd.runtime.step.mcp_pipes import Broken, Pipes
from shepherd.trace import images
from shepherd.trace.effects import McpCall
from shepherd.trace.outcomes import Failed, Outcome, Returned

_MAX_BYTES = 64 << 20  # From a server in one step.
_MAX_STRAY_LINES = 1000
_MAX_TOOLS = 1000
_ANEW = "[The server had ended, and was started again for this call.]"


def perform(pipes: Pipes, effect: McpCall) -> Outcome:
    """A server that breaks the protocol is ended, so that the next call gets a new one."""
    greeting, channel = pipes.greeting(), _Channel(pipes)
    if greeting is None:
        pipes.start()
    try:
        return anyio.run(_converse, channel, effect, greeting)
    except Exception as caught:
        error: BaseException = caught
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ShepherdError | OSError):  # The sandbox's own trouble.
            raise error from None
        trouble = str(error) if isinstance(error, Broken) else f"broke the protocol ({' '.join(str(error).split()):.300})"
    cause = f"The MCP server `{effect.server}` {trouble}."
    cause += f" It wrote {channel.stray[0]!r}, which is no MCP message." if channel.stray else ""
    cause += f" Its stderr ends: {log}" if (log := pipes.stop()) else ""
    hint = "The next call starts it again." if effect.name else "Check that the command works in the sandbox, and resume."
    return Failed.of(ShepherdError(cause, hint))


async def _converse(channel: "_Channel", effect: McpCall, greeting: bytes | None) -> Outcome:
    to_session, inbox = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outbox, from_session = anyio.create_memory_object_stream[SessionMessage]()
    with to_session, inbox, outbox, from_session:
        async with anyio.create_task_group() as group:
            group.start_soon(channel.carry, from_session, to_session)
            async with ClientSession(inbox, outbox) as session:
                await _greet(session, channel.pipes, greeting)
                outcome = await _call(session, effect, greeting is None) if effect.name else await _list(session)
            group.cancel_scope.cancel()
    return outcome


async def _greet(session: ClientSession, pipes: Pipes, greeting: bytes | None) -> None:
    """A server takes one handshake in its life. Its answer is kept beside it, for the sessions of later steps."""
    if greeting:
        data = json.loads(greeting)
        session.adopt((types.InitializeResult if "protocolVersion" in data else types.DiscoverResult).model_validate(data))
        return
    answer: types.InitializeResult | types.DiscoverResult
    try:
        answer = await session.initialize()
    except MCPError:  # It may speak only the later versions, which have no `initialize`.
        answer = await session.discover()
    pipes.keep_greeting(answer.model_dump_json(by_alias=True, exclude_none=True).encode())


async def _list(session: ClientSession) -> Outcome:
    found: list[dict[str, Any]] = []
    cursor = None
    while len(found) <= _MAX_TOOLS:
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor) if cursor else None)
        for tool in page.tools:
            parameters = {"type": "object", "properties": {}} | tool.input_schema
            found.append({"name": tool.name, "description": tool.description or tool.name, "parameters": parameters})
        if not (cursor := page.next_cursor):
            return Returned(found)
    raise Broken(f"has over {_MAX_TOOLS:,} tools")


async def _call(session: ClientSession, effect: McpCall, is_new: bool) -> Outcome:
    request = types.CallToolRequest(params=types.CallToolRequestParams(name=effect.name, arguments=effect.arguments))
    try:
        result = await session.send_request(request, types.CallToolResult)
    except MCPError as error:
        return Failed.of(ShepherdError(f"The MCP server refused the call: {error}.", "Check its arguments."))
    parts = [_part(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    parts = [_ANEW] * is_new + parts
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        return Failed.of(ShepherdError(text or "The tool failed.", ""))
    return Returned(parts if images.by_id(parts) else text or None)


def _part(block: Any) -> str | dict[str, str]:
    """Text, or a reference to an image."""
    block = getattr(block, "resource", block)
    if (text := getattr(block, "text", None)) is not None:
        return str(text)
    encoded = getattr(block, "data", None) or getattr(block, "blob", None)
    if not (encoded and (block.mime_type or "").startswith("image/")):
        return f"[{' '.join(map(str, filter(None, [block.mime_type, getattr(block, 'uri', None)])))}: not shown]"
    try:
        return images.reference(images.Image(b64decode(encoded)))
    except (Invalid, ValueError) as error:
        return f"[An image is left out. {error.cause if isinstance(error, Invalid) else 'It is not valid Base64.'}]"


class _Channel:
    """The SDK's transport. A sandbox does one thing at a time, so it reads only while a request awaits its answer."""

    def __init__(self, pipes: Pipes) -> None:
        self.pipes = pipes
        self.stray: list[str] = []  # Lines that are no messages. Other clients pass over a banner too.
        self._received = 0

    async def carry(
        self,
        outgoing: MemoryObjectReceiveStream[SessionMessage],
        incoming: MemoryObjectSendStream[SessionMessage | Exception],
    ) -> None:
        awaited: dict[Any, types.RequestId] = {}  # By an id that no earlier step's session has used.
        owed = 0  # Answers to the server's own requests.
        async for sent in outgoing:
            message = sent.message
            if isinstance(message, types.JSONRPCRequest):
                awaited[fresh := os.urandom(8).hex()] = message.id
                message = message.model_copy(update={"id": fresh})
            elif not isinstance(message, types.JSONRPCNotification):
                owed -= 1
            line = message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
            if owed or not awaited:
                self.pipes.write(line)
            while awaited and not owed:
                for got in self._messages(line, awaited):
                    if isinstance(got, types.JSONRPCRequest):
                        owed += 1
                    elif isinstance(got, types.JSONRPCNotification) or got.id not in awaited:
                        continue
                    else:
                        got = got.model_copy(update={"id": awaited.pop(got.id)})
                    await incoming.send(SessionMessage(got))
                line = b""

    def _messages(self, question: bytes, awaited: dict[Any, types.RequestId]) -> Iterator[types.JSONRPCMessage]:
        """Reading stops only at the end of a line, as a later step could not have the rest."""
        data = bytearray()
        while not data.endswith(b"\n"):
            data += self.pipes.read(b"" if data else question)
            if self._received + len(data) > _MAX_BYTES:
                raise Broken(f"wrote over {_MAX_BYTES >> 20} MiB")
        self._received += len(data)
        for line in filter(bytearray.strip, data.splitlines()):
            try:
                yield types.jsonrpc_message_adapter.validate_json(line, by_name=False)
            except ValueError:
                self.stray.append(line[:100].decode(errors="replace"))
                if len(self.stray) > _MAX_STRAY_LINES or any(key.encode() in line for key in awaited):
                    raise Broken("broke the protocol") from None
