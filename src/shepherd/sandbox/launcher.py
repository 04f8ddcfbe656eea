"""The driver's end of the zygote, and of the keepers that it forks."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shepherd.errors import ShepherdError, Unavailable
from shepherd.sandbox import wire
from shepherd.sandbox.kernel import subids

PACKAGE_PARENT = str(Path(__file__).parents[2])


def start(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """A bare interpreter that calls `module.main` with one end of a channel, and the other end."""
    ours, theirs = socket.socketpair()
    code = f"import sys; sys.path.append({PACKAGE_PARENT!r}); from {module} import main; main({theirs.fileno()})"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", code],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            cwd="/",
            start_new_session=True,
        )
    return process, ours


class Keeper:
    """A connection to one keeper. Closing it ends the keeper and all that it started."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._lock = threading.RLock()

    def call(self, op: str, fds: Sequence[int] = (), **arguments: Any) -> tuple[dict[str, Any], list[int]]:
        with self._lock:
            self.post(op, fds, **arguments)
            return self.reply()

    def reply(self) -> tuple[dict[str, Any], list[int]]:
        with self._lock:
            try:
                reply, received = wire.receive(self._channel)
            except (EOFError, OSError) as error:
                hint = "Every recorded step is safe. Try again; if memory ran out, free some first."
                raise ShepherdError("The run's sandbox ended in the middle of a step.", hint) from error
            except BaseException:
                self.abort()  # Its reply would be taken for the next one's.
                raise
        if "error" in reply:
            raise OSError(*reply["error"])
        return reply, received

    def post(self, op: str, fds: Sequence[int] = (), **arguments: Any) -> None:
        """Send a request, and continue. If the keeper has gone, the next `reply` raises."""
        with self._lock:
            try:
                wire.send(self._channel, (op, arguments), fds)
            except BaseException as error:
                self.abort()  # Half of it may have been sent.
                if not isinstance(error, OSError):
                    raise

    def abort(self) -> None:
        """End the keeper, from any thread. A call that is waiting raises."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def wait_for_end(self) -> None:
        """Until the keeper has exited, if this is a channel on which it says nothing."""
        with suppress(OSError):
            self._channel.settimeout(5)
            self._channel.recv(1)

    def close(self) -> None:
        self.abort()
        self._channel.close()


class Keepers:
    """A source of keepers: one zygote, at the other end of `channel`."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._lock = threading.RLock()
        self._spares: list[Keeper] = []

    def _send(self, request: dict[str, Any], fds: Sequence[int]) -> None:
        with self._lock:
            wire.send(self._channel, request, fds)

    def _ask_for(self, op: str, **arguments: Any) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            self._send({"op": op, **arguments}, [theirs.fileno()])
        return ours

    def keeper(self) -> Keeper:
        """A keeper whose namespaces were, if possible, made ahead of time."""
        with self._lock:
            return self._spares.pop(0) if self._spares else Keeper(self._ask_for("keeper"))

    def prepare(self, home: Callable[[], dict[str, Any]]) -> None:
        """Have the next keeper made, while the caller continues."""
        with self._lock:
            if not self._spares:
                self._spares.append(spare := Keeper(self._ask_for("keeper")))
                spare.post("warm", home=home())


class Zygote(Keepers):
    """In its keepers the user is 0."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.process, channel = start("shepherd.sandbox.keeper.zygote")
        super().__init__(channel)
        self._nested: Keepers | None = None
        try:
            if not (refusal := wire.receive(channel)[0]):
                self.has_subids = _map_ids(self.process.pid)
                wire.send(channel, None)
                refusal = wire.receive(channel)[0]
        except (OSError, EOFError) as error:
            refusal = str(error) or "its helper process ended"
        if refusal:
            channel.close()
            self.process.wait()
            raise _refused(refusal)

    def as_user(self) -> Keepers:
        """Keepers in which the user has their own id."""
        if os.geteuid() == 0:
            return self
        with self._lock:
            if self._nested is None:
                channel = self._ask_for("nest", ids=(os.geteuid(), os.getegid()))
                try:
                    refusal = wire.receive(channel)[0]
                except (OSError, EOFError):
                    refusal = "its helper process ended"
                if refusal:
                    channel.close()
                    raise _refused(refusal)
                self._nested = Keepers(channel)
            return self._nested

    def launch(self, argv: list[str], env: dict[str, str], fds: Sequence[int]) -> None:
        """Start a program in the user namespace, with `fds` as its descriptors 1, 2, 3 and so on."""
        self._send({"op": "launch", "argv": argv, "env": env}, fds)


def _refused(why: str) -> Unavailable:
    return Unavailable(f"This host refuses a user namespace ({why}).", "Run `shepherd doctor`.")


def _map_ids(pid: int) -> bool:
    """Root keeps every id, so that packages and servers can have their own. Anyone else becomes 0.

    Tells whether subordinate ids were mapped beside that.
    """
    written = subids.map_into(pid) if os.geteuid() else set()
    if os.geteuid() != 0 and "gid_map" not in written:
        Path(f"/proc/{pid}/setgroups").write_text("deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = [line.split() for line in Path(f"/proc/self/{name}").read_text().splitlines()]
        every = "".join(f"{first} {first} {count}\n" for first, _, count in ranges)
        if name not in written:
            Path(f"/proc/{pid}/{name}").write_text(every if os.geteuid() == 0 else f"0 {own} 1\n")
    return bool(written)


_zygote: Zygote | None = None
_starting = threading.Lock()


def zygote() -> Zygote:
    """This process's zygote, started on first use."""
    global _zygote
    with _starting:
        if _zygote is None or _zygote.owner != os.getpid() or _zygote.process.poll() is not None:
            _zygote = Zygote()
        return _zygote
