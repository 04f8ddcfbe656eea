"""The driver's side of a task's body: start or revive its process, and serve its requests."""

import contextvars
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.runtime.body import asking, pickling
from shepherd.runtime.engine import parking
from shepherd.runtime.engine.parking import Parked
from shepherd.runtime.engine.relaying import Relay
from shepherd.runtime.steering import Steering
from shepherd.sandbox import wire
from shepherd.trace.commit import Commit, data, origin
from shepherd.trace.outcomes import Failed, Returned, as_list


def run(steering: Steering) -> Returned | Failed:
    body = Body(steering)
    try:
        outcome, clock = body.serve()
    finally:
        body.leave()
    steering.frame.execution.finish(steering.frame, clock)
    return outcome


class Body:
    """One call of a task with a body, as the driver sees its process."""

    def __init__(self, steering: Steering) -> None:
        self._steering, frame = steering, steering.frame
        self._frame, self._execution = frame, frame.execution
        self._recorder, self._session = frame.execution.recorder, frame.execution.session
        self._top = list(frame.chain())[-1].task
        self.name, self.still = frame.name, True
        self._generation: int | None = None
        self._parked: Parked | None = None
        self._family, self._relay = parking.Family(), Relay(frame)
        self._fault: BaseException | None = None
        self._crowded = False
        self._sending = threading.Lock()
        self._pid: int | None = None
        self._channel, self._pid = self._start()
        with self._recorder.turn:
            self._execution.bodies.add(self)
            self._recorder.guests.add(self)
            self._recorder.listeners.append(self._committed)

    def _key(self, commit: Commit) -> tuple[str, str, object]:
        return commit.id, self._frame.name, self._top

    def _start(self) -> tuple[socket.socket, int]:
        frame, lot = self._frame, self._session.parking
        with self._recorder.turn:
            frame.check()
            at = self._execution.playback.open_body(frame.name, lambda commit: bool(lot.find(self._key(commit))))
        if at:
            if (parked := lot.find(self._key(at))) and (revived := parked.copy(meanwhile=lambda: self._bring_up(at))):
                self._family = parked.family
                return revived
            raise ShepherdError("The task's parked process ended as it was being revived.", "Resume the run again.")
        assert frame.task
        start = {
            "task": pickling.to_body(frame.task, frame.arguments, self._family.held),
            "path": [os.path.realpath(path) for path in sys.path],
            "seed": f"{self._recorder.start.seed}{frame.name}",
        }
        return parking.newborn(self._session.backend, start)

    def _bring_up(self, at: Commit) -> None:
        """A process that is revived at the head will want the sandbox just as it is."""
        with self._recorder.turn, suppress(ShepherdError):  # Its entrance reports what is wrong.
            if at == self._recorder.trace.head and not (self._recorder.behind or self._execution.halted):
                self._recorder.sandbox.up()

    def _committed(self, commit: Commit) -> None:
        if origin(commit).frame == self._frame.name:
            self._execution.playback.untold[self._frame.name].append(commit.id)
        self._park(commit)

    def _park(self, commit: Commit) -> None:
        if self._parked:
            self._session.parking.add(self._key(commit), self._parked)
            self._parked = None

    def kill(self) -> None:
        with self._sending, suppress(OSError):
            pid, self._pid = self._pid, None
            if pid:
                os.killpg(pid, signal.SIGKILL)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def leave(self) -> None:
        self.kill()
        with self._recorder.turn:
            self._channel.close()
            self._execution.crowd -= self._crowded
            self._execution.bodies.discard(self)
            self._recorder.guests.discard(self)
            self._recorder.listeners.remove(self._committed)
            self._recorder.sandbox.dirty |= not self.still and not self._execution.halted

    def serve(self) -> tuple[Returned | Failed, list[int]]:
        while True:
            self._frame.check()
            try:
                request, fds = self._receive()
            except EOFError:
                self._frame.check()
                self._pid = None
                hint = "It may have crashed, or run out of memory. Resume the run to continue from its last step."
                raise self._fault or ShepherdError(f"The process of {self._frame.spec['name']} ended.", hint) from None
            parked = Parked(socket.socket(fileno=fds[0]), request["cost"], request["size"], self._family) if fds else None
            if request["op"] == "end":
                self._pid = None  # It ends itself.
                return pickling.from_body(request["payload"], self._family.held, self._session.handle)[0], request["clock"]
            if request.get("alone"):
                self._answer(request, parked)
            else:
                with self._recorder.turn:
                    self._execution.crowd += not self._crowded
                    self._crowded = True
                work = contextvars.copy_context().run
                threading.Thread(target=work, args=(self._answer_aside, request), daemon=True).start()

    def _receive(self) -> tuple[dict[str, Any], list[int]]:
        while (left := self._frame.time_left()) is not None:
            poll = select.poll()
            poll.register(self._channel, select.POLLIN)
            if poll.poll(left * 1000):
                break
            self._frame.check_budgets(only_time=True)
        return wire.receive(self._channel)

    def _answer_aside(self, request: dict[str, Any]) -> None:
        try:
            self._answer(request, None)
        except BaseException as error:
            self._fault = self._fault or error
            self.kill()

    def _answer(self, request: dict[str, Any], parked: Parked | None) -> None:
        recorder, op = self._recorder, request["op"]
        payload = pickling.from_body(request["payload"], self._family.held, self._session.handle)
        reply: dict[str, Any] = {"id": request["id"]}
        if op == "get":
            self._send(reply | self._fetch(*payload))
            return
        with recorder.turn:
            self._frame.check()
            recorder.sandbox.dirty |= not self.still
            self.still, self._parked = request.get("still", self.still and op == "enter"), parked
        if op == "http":
            commit, reply["http"] = asking.relay(self._relay, *payload, clock=request["clock"] or None)
        else:
            commit = None if op == "enter" else self._step(op, payload, request["clock"] or None)
        with recorder.turn:
            if commit:
                self._park(commit)  # One from the record is announced to no listener.
                reply["commit"] = commit.id, data(commit)
                self._wait_for_earlier(commit)
            self._frame.check()
            reply["clock"] = list(self._execution.playback.clock(self._frame.name))
            fds = self._entrance(reply)
            self.still = False
            self._send(reply, fds)

    def _fetch(self, what: str, oid: str, since: int = 0) -> dict[str, Any]:
        store = self._recorder.store
        try:
            return {"data": store.objects.get(oid) if what == "object" else store.ancestry(oid, since)}
        except ShepherdError as error:
            return {"error": as_list(Failed.of(error))}

    def _wait_for_earlier(self, commit: Commit) -> None:
        """Replies go in the order of their commits, so that a replay wakes a body's threads in the same order."""
        untold, moved = self._execution.playback.untold[self._frame.name], self._execution.playback.moved
        while untold and untold[0] != commit.id and commit.id in untold and moved.wait(1.0):
            pass
        with suppress(ValueError):
            untold.remove(commit.id)
        moved.notify_all()

    def _entrance(self, reply: dict[str, Any]) -> list[int]:
        sandbox = self._recorder.sandbox
        if self._generation == sandbox.generation:
            return []
        entrance = sandbox.entrance(self._frame.policy)
        self._generation = sandbox.generation
        reply |= {
            "root": entrance.root,
            "env": sandbox.environment(self._frame.policy) | sandbox.network_environment(self._frame.policy),
        }
        return entrance.fds

    def _send(self, reply: dict[str, Any], fds: list[int] | None = None) -> None:
        with self._sending, suppress(OSError):  # If the process is gone, the next read says so.
            wire.send(self._channel, reply, fds or ())
        for fd in fds or ():
            os.close(fd)

    def _step(self, op: str, payload: Any, clock: list[int] | None) -> Commit:
        execution, frame = self._execution, self._frame
        if op == "effect":
            return execution.perform(frame, payload[0], clock=clock)
        if op == "call":
            target, arguments, number = payload
            return execution.call(frame, target, arguments, str(number), clock=clock)
        if op == "steer":
            return self._steering.perform(*payload, clock=clock)
        if op == "start":
            return self._steering.perform_start(*payload, clock=clock)
        return asking.ask(frame, *payload, clock=clock)
