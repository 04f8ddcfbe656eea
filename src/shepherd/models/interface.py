"""What the runtime and every adapter agree on."""

from collections.abc import Callable
from contextvars import ContextVar

PROVIDERS = ("anthropic", "openai", "openai-chat")

# Adapters call this while they wait or stream. It raises once the reply is no longer wanted.
wanted: ContextVar[Callable[[], None]] = ContextVar("wanted", default=lambda: None)
