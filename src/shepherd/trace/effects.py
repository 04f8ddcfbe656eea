"""Effects: what a run sets out to do. Each is frozen, and each makes one commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from shepherd.trace.grants import Policy
from shepherd.trace.messages import Conversation, Message, Tool
from shepherd.trace.objects import canonical

USERS_CHANGES, EARLIER_FILES = "your changes", "the files of another step"  # See `Merge`.
NOTICE = "Note from Shepherd: "  # Begins a `Say` that is not the user's.


@dataclass(frozen=True)
class Effect:
    """The parent of every effect. A handler for it sees them all."""

    kind: ClassVar[str] = "effect"


@dataclass(frozen=True)
class Start(Effect):
    """Step 0: all that a run begins with, besides its files.

    `task` describes the task and its arguments, or is `None` for a run driven by hand. `outside`
    lists the Git directories beyond the root that its `.git` files point to. `agent` is the command
    line of the program that `shepherd wrap` runs.
    """

    kind = "start"
    root: str
    policy: Policy
    task: dict[str, Any] | None = None
    seed: int = 0
    image: dict[str, Any] | None = None
    outside: Sequence[str] = ()
    agent: Sequence[str] = ()

    def __str__(self) -> str:
        return f"start {self.task['name']}" if self.task else "start"


@dataclass(frozen=True)
class ModelCall(Effect):
    """One whole request to a model. `purpose` is `"turn"`, `"ask"` or `"compact"`."""

    kind = "model"
    model: str
    messages: Sequence[Message]
    system: str = ""
    tools: Sequence[Tool] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    purpose: str = "turn"

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", Conversation.of(self.messages))
        object.__setattr__(self, "tools", tuple(self.tools))

    def __str__(self) -> str:
        return f"call {self.model} (conversation {str(Conversation.of(self.messages).id)[:8]})"


@dataclass(frozen=True)
class Shell(Effect):
    """A bash command. It starts in `cwd`, under the root, or else where the last one ended."""

    kind = "shell"
    command: str
    timeout: float | None = None
    cwd: str | None = None

    def __str__(self) -> str:
        return f"$ {self.command}"


@dataclass(frozen=True)
class ReadFile(Effect):
    kind = "read"
    path: str

    def __str__(self) -> str:
        return f"read {self.path}"


@dataclass(frozen=True)
class WriteFile(Effect):
    kind = "write"
    path: str
    content: str | bytes

    def __str__(self) -> str:
        return f"write {self.path}"


@dataclass(frozen=True)
class EditFile(Effect):
    """Replace the one place where `old` stands in a file."""

    kind = "edit"
    path: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"edit {self.path}"


@dataclass(frozen=True)
class _Call(Effect):
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={canonical(value)}' for key, value in self.arguments.items())})"


@dataclass(frozen=True)
class TaskCall(_Call):
    """A nested task. It commits after the effects that it made."""

    kind = "task"


@dataclass(frozen=True)
class FunctionCall(_Call):
    """A call of an `@effect` function, or of one of a task's own tools."""

    kind = "function"


@dataclass(frozen=True)
class McpCall(_Call):
    """A call of a tool of the MCP server that the command `server` starts. With no `name`, it lists the tools."""

    kind = "mcp"
    server: str = ""
    timeout: float = 120.0

    def __str__(self) -> str:
        return f"mcp {super().__str__()}" if self.name else f"mcp tools of {self.server}"


@dataclass(frozen=True)
class Say(Effect):
    """A note for the agent, which it reads at its next model call."""

    kind = "say"
    text: str

    def __str__(self) -> str:
        return f"say {self.text}"


@dataclass(frozen=True)
class Merge(Effect):
    """The changes of the run `other`, as of its commit `commit`, merged into this one.

    For a sync, and for an undo of files alone, `other` is a phrase, which no run can have as its name.
    """

    kind = "merge"
    other: str
    commit: str
    all: bool = False

    def __str__(self) -> str:
        return f"merge {self.other}"


@dataclass(frozen=True)
class Finish(Effect):
    """The files that a body wrote after its last effect."""

    kind = "finish"

    def __str__(self) -> str:
        return "finish"
