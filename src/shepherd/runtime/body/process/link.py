"""Inside a task's process: its connection to the driver, which performs every effect on its behalf."""

import json
import os
import random
import resource
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn

from shepherd.errors import Invalid
from shepherd.runtime.body import pickling
from shepherd.runtime.body.process.clock import Clock
from shepherd.runtime.body.process.enter import Footing, Visitor
from shepherd.runtime.run import Run, in_body
from shepherd.runtime.tasks import task as tasks
from shepherd.runtime.tasks import values
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import Task
from shepherd.sandbox import wire
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Effect
from shepherd.trace.messages import Message, Tool
from shepherd.trace.outcomes import Failed, Reply

_ASKS = 3


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


class Link:
    """It is also the `Source` of the commits that a body is given: their objects are fetched on demand."""

    handle = staticmethod(in_body)

    def __init__(self) -> None:
        self.root = ""
        self.clock = Clock()
        self._visitor = Visitor()
        self._channel: socket.socket | None = None
        self._lock = threading.Lock()
        self._waiting: dict[int, Future[Any]] = {}
        self._numbers, self._calls = count(), count()
        self._parked: deque[int] = deque()
        self._memory = 0, 0

    def wait_to_be_copied(self, channel: socket.socket, *, outlived: bool = True) -> Any:
        """Fork for each request on `channel`. Returns in each copy, with its first message; never here.

        Unless it is to be `outlived`, its copies end when `channel` closes: a busy one would never notice.
        """
        self._use(channel)
        with suppress(OSError):
            channel.send(b"\0")
        state, on_child = random.getstate(), signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        copies: list[int] = []
        while True:
            try:
                message, fds = wire.receive(channel)
            except EOFError:
                for pid in () if outlived else filter(_is_running, copies):
                    with suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                os._exit(0)
            if (child := os.fork()) == 0:
                break
            copies = [*filter(_is_running, copies), child]
            for fd in fds:
                os.close(fd)
        os.setsid()
        signal.signal(signal.SIGCHLD, on_child)
        random.setstate(state)  # A fork seeds it anew.
        for number, fd in enumerate(fds[1:], start=1):
            os.dup2(fd, number)
            os.close(fd)
        self._use(socket.socket(fileno=fds[0]))
        self._parked.clear()
        self._memory = _memory()
        assert self._channel
        wire.send(self._channel, self._visitor.host_pid())
        return message

    def _use(self, channel: socket.socket) -> None:
        if self._channel:
            self._visitor.ours.discard(self._channel.fileno())
            self._channel.close()
        self._channel = channel
        self._visitor.ours.add(channel.fileno())

    # Requests

    def _send(self, op: str, payload: bytes, fds: list[int], **header: Any) -> int:
        assert self._channel
        wire.send(self._channel, {"op": op, "id": (number := next(self._numbers)), "payload": payload, **header}, fds)
        return number

    def _receive(self, footing: Footing | None) -> dict[str, Any]:
        assert self._channel
        try:
            message, fds = wire.receive(self._channel)
        except EOFError:
            self.end()
        reply: dict[str, Any] = message
        if "root" in reply:
            self._visitor.ours.update(fds)
            footing = footing or (self._visitor.footing() if self.root else None)
            self._visitor.ours.difference_update(fds)
            self._visitor.enter(reply["root"], fds, footing)
            os.environ.update(reply["env"])
            self.root = reply["root"]
        if "clock" in reply:
            self.clock.expect(reply["clock"])
        return reply

    def _is_alone(self) -> bool:
        return threading.active_count() == 1 and not self._waiting

    def request(self, op: str, *payload: Any) -> dict[str, Any]:
        """Ask the driver for a step. On the way, leave a copy of this process parked, from which a fork can continue."""
        if not self._is_alone():
            return self.submit(op, *payload).result()
        data, clock, footing = pickling.to_driver(payload), self.clock.take(), self._visitor.footing()
        flush()
        if footing.pinned:
            self._send(op, data, [], clock=clock, alone=True)
            return self._receive(footing)
        (ours, theirs), drawn = socket.socketpair(), random.getstate()
        earlier, self._memory = self._memory, _memory()
        cost = max(now - then for now, then in zip(self._memory, earlier, strict=True))
        with theirs:  # The request goes first, so that the step is done while this process is copied.
            self._send(op, data, [theirs.fileno()], clock=clock, alone=True, still=True, cost=cost, size=self._memory[1])
        pid = _fork_apart()
        if pid == 0:
            random.setstate(drawn)
            self.wait_to_be_copied(ours)
            self._send(op, data, [], clock=clock, alone=True, still=True)
        else:
            ours.close()
            self._reap(pid)
        return self._receive(footing)

    def _reap(self, new: int | None) -> None:
        """Parked copies that the driver has dropped are our zombies. Look at two for each that we add."""
        for _ in range(min(2, len(self._parked))):
            with suppress(ChildProcessError):
                if not os.waitpid(pid := self._parked.popleft(), os.WNOHANG)[0]:
                    self._parked.append(pid)
        self._parked.extend([new] if new else [])

    def submit(self, op: str, *payload: Any) -> Future[dict[str, Any]]:
        """The same from a thread or a coroutine. Replies come in the order of their commits."""
        future: Future[dict[str, Any]] = Future()
        future.set_running_or_notify_cancel()
        data = pickling.to_driver(payload)
        with self._lock:
            if not self._waiting:
                threading.Thread(target=self._pump, daemon=True).start()
            self._waiting[self._send(op, data, [], clock=[] if op == "get" else self.clock.take())] = future
        return future

    def _pump(self) -> None:
        more = True
        while more:
            reply = self._receive(None)
            with self._lock:
                future, more = self._waiting.pop(reply["id"]), bool(self._waiting)
            future.set_result(reply)

    def plain(self, op: str, *payload: Any) -> dict[str, Any]:
        """A request that is no step."""
        if not self._is_alone():
            return self.submit(op, *payload).result()
        self._send(op, pickling.to_driver(payload), [], alone=True)
        return self._receive(None)

    def end(self, *outcome: Any) -> NoReturn:
        """Hand in the outcome, if there is one, and end this process with all that it started."""
        flush()
        with suppress(OSError), self._lock:
            if outcome:
                self._send("end", pickling.to_driver(outcome), [], clock=self.clock.take(), alone=True)
        os.killpg(0, signal.SIGKILL)
        os._exit(0)

    # What a body calls

    def outcome(self, reply: dict[str, Any]) -> Any:
        outcome = Failed(*reply["error"]) if "error" in reply else Commit(self, *reply["commit"]).outcome
        if isinstance(outcome, Failed):
            raise outcome.exception()
        return outcome

    def perform(self, effect: Effect) -> Any:
        return self.outcome(self.request("effect", effect))

    def call(self, target: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        signature = target._signature
        arguments = signature.bind(args, kwargs)
        if not target._async:
            return signature.load_result(self.outcome(self.request("call", target, arguments, next(self._calls))).value)

        async def wait() -> Any:
            import asyncio

            reply = await asyncio.wrap_future(self.submit("call", target, arguments, next(self._calls)))
            return signature.load_result(self.outcome(reply).value)

        return wait()

    def steer(self, verb: str, run: Run, arguments: dict[str, Any]) -> Any:
        return self.outcome(self.request("steer", verb, run, arguments)).value

    def start(self, task: Task[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Run:
        tasks.require(task)
        made = self.outcome(self.request("start", task, task._signature.bind(args, kwargs))).value
        return in_body(made["id"], made["name"], True, task._signature)

    def ask(self, messages: list[Message], returns: Any, model: Any, settings: dict[str, Any], tools: list[Tool]) -> Any:
        schema = None if returns in (str, Reply) else values.schema({"result": returns}, ["result"])
        for attempt in range(1, _ASKS + 1):
            reply = self.outcome(self.request("ask", messages, schema, model, settings, tools))
            if schema is None:
                return reply if returns is Reply else reply.text
            try:
                return values.load(returns, _answer(reply), "The model's answer")
            except Invalid as error:
                if attempt == _ASKS:
                    raise
                complaints = [Message("tool", error.cause, call_id=call.id, is_error=True) for call in reply.tool_calls]
                messages += [reply.message, *(complaints or [Message("user", f"{error.cause} Call `finish` again.")])]

    def fetch(self, *what: Any) -> Any:
        """Something from the store that never changes, and so needs no record."""
        if "error" in (reply := self.plain("get", *what)):
            raise Failed(*reply["error"]).exception()
        return reply["data"]

    def get(self, oid: str) -> bytes:
        return bytes(self.fetch("object", oid))

    def stream(self, oid: str) -> Iterator[bytes]:
        yield self.get(oid)

    def has(self, oid: str) -> bool:
        return True


def _answer(reply: Any) -> Any:
    """The result from a call of `finish`, or else from JSON in the text."""
    text = reply.tool_calls[0].arguments if reply.tool_calls else reply.text.strip()
    try:
        data = json.loads(text.removeprefix("```json").strip("`"))
    except ValueError:
        return text
    return data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data


def _fork_apart() -> int | None:
    """A copy in a process group of its own by the time that either side continues, so that it outlasts this one's."""
    try:
        pid = os.fork()
    except OSError:  # Out of memory or processes: a fork of this step will replay.
        return None
    with suppress(OSError):
        os.setpgid(pid, 0)
    return pid


def _is_running(child: int) -> bool:
    with suppress(ChildProcessError):
        return not os.waitpid(child, os.WNOHANG)[0]
    return False


def _memory() -> tuple[int, int]:
    """Roughly the bytes that this process has made its own, and the most that it has held.

    What either gains after a fork, the copy costs. The first alone would count a huge page as a small one.
    """
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt * resource.getpagesize(), usage.ru_maxrss << 10
