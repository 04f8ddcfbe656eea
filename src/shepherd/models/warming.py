"""Calls that start together on a cold prefix: one goes first and warms it, and the rest then read it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shepherd.models.interface import wanted
from shepherd.trace.effects import ModelCall

_SMALLEST = 4096  # Characters. A shorter prefix is not worth waiting for, and few providers would cache it.
_REMEMBERED = 4096

_changed = threading.Condition()
_warming: set[object] = set()
_warm_until: dict[object, float] = {}


def prefixes(call: ModelCall, server: str) -> list[object]:
    """What a sibling may share with a call: the request before it, and the call itself less its notes."""
    messages = call.messages
    last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    stem = max((index for index, message in enumerate(messages) if message.role == "tool"), default=0)
    head = (server, call.model, call.system, *(tool.name + tool.description for tool in call.tools))
    found: list[object] = []
    for end in (last, max(stem, last) + 1):
        size = sum(map(len, head)) + sum(len(m.text) + sum(len(c.arguments) for c in m.tool_calls) for m in messages[:end])
        if size >= _SMALLEST or any(m.images for m in messages[:end]):
            found.append((hash(head), hash(tuple((m.text, m.tool_calls, m.images) for m in messages[:end]))))
    return found


@contextmanager
def turn(keys: list[object], lifetime: float) -> Iterator[Callable[[], None]]:
    """Wait while another call warms any of `keys`. Call what this gives once the server has read the prompt."""
    with _changed:
        while _warming.intersection(keys):
            _changed.wait(0.1)
            wanted.get()()
        ours = {key for key in keys if _warm_until.get(key, 0) < time.monotonic()}
        _warming.update(ours)

    def let_go(warmed: bool = True) -> None:
        with _changed:
            for key in keys if warmed else ():
                _warm_until.pop(key, None)
                _warm_until[key] = time.monotonic() + lifetime
            while len(_warm_until) > _REMEMBERED:
                del _warm_until[next(iter(_warm_until))]
            _warming.difference_update(ours)
            ours.clear()
            _changed.notify_all()

    try:
        yield let_go
    finally:
        let_go(warmed=False)
