"""The public surface. Whatever is listed here keeps working in every later release."""

from shepherd.errors import Conflict, Denied, Diverged, Exhausted, ShepherdError
from shepherd.history.events import Event
from shepherd.models import Model
from shepherd.runtime.run import Run
from shepherd.runtime.tasks.calls import ask, ask_async, effect
from shepherd.runtime.tasks.handlers import handle
from shepherd.runtime.tasks.handles import GitRepo, May, Network, System
from shepherd.runtime.tasks.programs import agent
from shepherd.runtime.tasks.servers import mcp
from shepherd.runtime.tasks.task import Task, task
from shepherd.runtime.workspace import Workspace, start, workspace
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit
from shepherd.trace.effects import (
    EditFile,
    Effect,
    Finish,
    FunctionCall,
    McpCall,
    Merge,
    ModelCall,
    ReadFile,
    Say,
    Shell,
    Start,
    TaskCall,
    WriteFile,
)
from shepherd.trace.grants import Hosts, ReadOnly, ReadWrite
from shepherd.trace.images import Image
from shepherd.trace.messages import Message, ToolCall, Usage
from shepherd.trace.outcomes import Content, Failed, Outcome, Reply, Returned, ShellResult

__all__ = [
    "Change", "Commit", "Conflict", "Content", "Denied", "Diverged", "EditFile", "Effect", "Event", "Exhausted",
    "Failed", "Finish", "FunctionCall", "GitRepo", "Hosts", "Image", "May", "McpCall", "Merge", "Message", "Model",
    "ModelCall", "Network", "Outcome", "ReadFile", "ReadOnly", "ReadWrite", "Reply", "Returned", "Run", "Say", "Shell",
    "ShellResult", "ShepherdError", "Start", "System", "Task", "TaskCall", "ToolCall", "Usage", "Workspace", "WriteFile",
    "agent", "ask", "ask_async", "effect", "handle", "mcp", "start", "task", "workspace",
]  # fmt: skip
