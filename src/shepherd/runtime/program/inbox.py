"""The gateway of a task's program: it holds each model call until the task has made it a step."""

import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from shepherd.models.gateway import server, upstream
from shepherd.models.gateway.relayed import Relayed
from shepherd.models.gateway.requests import Request, Response
from shepherd.runtime.program import listener
from shepherd.sandbox.base import Sandbox
from shepherd.trace.effects import ModelCall

if TYPE_CHECKING:
    from shepherd.models.gateway.passing import Passing


@dataclass
class Held:
    request: Request
    call: ModelCall
    is_wanted: Callable[[], bool]
    response: Future[Response | None] = field(default_factory=Future)


class Inbox(listener.Listener):
    """It stays with the sandbox when the task stops, so that the program can wait there for a resume."""

    def __init__(self, frame: str, private: bool) -> None:
        self.frame, self.key = frame, listener.dummy_key(private=private)
        self.number = 20_000 + zlib.crc32(frame.encode()) % 10_000  # Tells it from the run's other programs.
        serve = partial(server.serve, handle=self._handle, key=None if private else self.key)
        super().__init__(listener.address(self.number, private=private), serve)
        self._held: list[Held] = []
        self._arrived = threading.Condition()

    @classmethod
    def of(cls, sandbox: Sandbox, frame: str, private: bool) -> "Inbox":
        """The one that the sandbox has for this frame, or else a new one."""
        inbox = next((one for one in sandbox.services if isinstance(one, Inbox) and one.frame == frame), None)
        if inbox is None:
            inbox = cls(frame, private)
            if sandbox.look() is not None:
                inbox.attach(sandbox)
            sandbox.services.append(inbox)
        return inbox

    @property
    def url(self) -> str:
        return "http://{}:{}".format(*self.address)

    @cached_property
    def _passing(self) -> "Passing":
        from shepherd.models.gateway.passing import Passing  # Few agents need it, and it is slow to import.

        return Passing(upstream.configured())

    def _handle(self, incoming: server.Incoming) -> None:
        if incoming.request is None:
            return self._passing.send(incoming)
        held = Held(incoming.request, Relayed(incoming.request, {}).call, incoming.client.is_there)
        with self._arrived:
            self._held.append(held)
            self._arrived.notify_all()
        if response := held.response.result():
            incoming.client.answer(response)

    def __bool__(self) -> bool:
        return bool(self._held)

    def find(self, like: ModelCall | None, timeout: float = 0.0) -> Held | None:
        """The oldest request that is still wanted. With `like`, one for the same turn of the same conversation."""

        def oldest() -> Held | None:
            for held in [held for held in self._held if not held.is_wanted()]:
                self.answer(held, None)
            return next((held for held in self._held if like is None or _turn(held.call) == _turn(like)), None)

        with self._arrived:
            return self._arrived.wait_for(oldest, timeout)

    def answer(self, held: Held, response: Response | None) -> None:
        with self._arrived:
            if not held.response.done():
                self._held = [other for other in self._held if other is not held]
                held.response.set_result(response)

    def detach(self) -> None:
        super().detach()
        for held in self._held:
            self.answer(held, None)
        if passing := vars(self).pop("_passing", None):
            passing.close()


def _turn(call: ModelCall) -> tuple[object, ...]:
    """What stays the same when a program is run again, though its commands print other times and ids."""
    return [tool.name for tool in call.tools], sum(message.role == "assistant" for message in call.messages)
