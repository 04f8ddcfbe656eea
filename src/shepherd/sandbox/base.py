"""What every backend's sandbox does, and what each must supply."""

from __future__ import annotations

import errno
import os
import shlex
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from shepherd.errors import ShepherdError
from shepherd.sandbox import limits, refusals, shell
from shepherd.sandbox.rootfs import host
from shepherd.store.database import disk_error
from shepherd.store.files.scan import MAX_FILE
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.trace.commit import State
from shepherd.trace.effects import Shell, Start
from shepherd.trace.grants import Policy
from shepherd.trace.objects import Blob
from shepherd.trace.outcomes import ShellResult

if TYPE_CHECKING:
    from shepherd.sandbox.net.proxy import Proxy

MOVE_AT_MOST = 24  # Entries to rewrite in place; more, and new mounts are cheaper.


class Entrance(NamedTuple):
    """How a task's process gets in: the root's path there, and descriptors for `body/process/enter.py`."""

    root: str
    fds: list[int]


class Backend(Protocol):
    name: str

    def sandbox(self, start: Start, first: str, state: State, anchor: str | None) -> Sandbox:
        """A sandbox at `state`, not yet up. `first` is the run's tree at step 0."""

    def launch(self, argv: list[str], env: dict[str, str], fds: Sequence[int]) -> None:
        """Start a task process that can enter these sandboxes, with `fds` as descriptors 1, 2, 3."""

    def enforcement(self, start: Start, user: str | None = None) -> dict[str, Any]:
        """What a run that begins so will be held to. Raises if its grants cannot be enforced.

        `user` is the `Sandbox.user` of the run that it continues, if there is one.
        """

    def close(self) -> None:
        """Let go of what was made ahead of time. Every sandbox is down."""


class Service(Protocol):
    """Something of the driver's that listens in a run's network, which is new each time the sandbox comes up."""

    @property
    def port(self) -> int: ...

    def attach(self, sandbox: Sandbox) -> None: ...

    def detach(self) -> None: ...


class Sandbox(ABC):
    """One run's world. It costs nothing until something runs in it, and then comes up by itself.

    A step goes: `shell` or `execute`; `capture`, which leaves background processes frozen; then
    `release` once it is committed, or `restore` if it is not. One thread uses it at a time.
    """

    def __init__(self, store: Store, start: Start, first: str, state: State, anchor: str | None) -> None:
        self.store, self.start, self.first = store, start, first
        self.state = state
        # A hint that is stored with each commit, and handed back with it.
        self.anchor = anchor
        # Goes up whenever earlier entrances have stopped leading here.
        self.generation = 0
        # How background processes came back: "memory", "restarted", "lost" or "none".
        self.restored = "none"
        # Why they did not come back with their memory.
        self.why_restored: str | None = None
        # The same for each process: its `pid` now, its `command`, `how` and `why`.
        self.fates: list[dict[str, Any]] = []
        # The id that commands have, where a backend can choose: "own", or "root" for 0. It is set before coming up.
        self.user = "own"
        # Whether anything ran since the last capture, and whether anything is still running.
        self.dirty = self.busy = False
        self.no_images: str | None = None  # Why no process's memory may be kept, if so.
        self.services: list[Service] = []
        self.proxy: Proxy | None = None
        if start.policy.hosts:
            from shepherd.sandbox.net import proxy

            self.proxy = proxy.Proxy(start)
            self.services.append(self.proxy)
        self._shell: tuple[str | None, bytes] = None, b""

    @abstractmethod
    def up(self) -> tuple[str, str]:
        """Be ready to run commands. Gives the paths of the root and the exchange directory, inside."""

    @abstractmethod
    def _verify(self) -> None:
        """Before a command: put right whatever changed the run's files since the last capture, if it was not the run."""

    @abstractmethod
    def _run(self, policy: Policy, **command: Any) -> tuple[dict[str, Any], str]:
        """Have the keeper do `Commands.run`. Gives its reply, and the path of the spool directory.

        A backend's `_call("run")` arrives at `_Keeper.run`, in `keeper/overlay_keeper.py` or `keeper/copy_keeper.py`.
        """

    @abstractmethod
    def _capture(self, batch: Batch) -> State:
        """Freeze what runs, and give `state` with the tree and the processes as they are now."""

    @abstractmethod
    def release(self, *, may_move: bool) -> None:
        """The captured state is committed. With `may_move`, task processes can follow to new mounts."""

    @abstractmethod
    def _restore(self, batch: Batch, state: State, anchor: str | None) -> None:
        """Be at `state`, now or on coming up. `self.state` is still the last capture."""

    def has_layers(self, anchor: str) -> bool:
        """Whether a cache has an anchor's files, so that coming up near it reads only the difference from the store."""
        return False

    @abstractmethod
    def put(self, batch: Batch, target: str) -> None:
        """Just after a capture, change the files to the tree `target` and leave the processes as they are."""

    @abstractmethod
    def entrance(self, policy: Policy) -> Entrance:
        """A way in for a task's process. The caller closes the descriptors."""

    @abstractmethod
    def tcp_socket(self) -> socket.socket:
        """A new socket in the run's network, for the driver to listen or connect with."""

    @abstractmethod
    def abort(self) -> None:
        """End what is running, from any thread. `down` must follow."""

    @abstractmethod
    def down(self) -> None:
        """End every process and drop what was not captured. The sandbox can come up again."""

    def look(self) -> dict[str, Any] | None:
        """The background processes and their output as they are now: a `processes.Report`, or `None` if it is down."""
        return None

    def tcp_socket_if_up(self) -> socket.socket | None:
        """A `wire.dialer` in the run's network, from any thread, or `None` if the sandbox would have to come up."""
        return None

    def _failure(self, error: OSError) -> ShepherdError:
        """What an error of the keeper's means to the user."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return disk_error(error, self.store.directory)
        return ShepherdError(f"The sandbox failed: {error.strerror}.", "Run `shepherd doctor`.")

    def _came_up(self) -> None:
        """A backend calls this once its network exists, and before any process starts in it."""
        for service in self.services:
            service.attach(self)

    def _going_down(self) -> None:
        for service in self.services:
            service.detach()

    @abstractmethod
    def environment(self, policy: Policy) -> dict[str, str]:
        """What programs start with, but for `network_environment` and an image's own variables."""

    def network_environment(self, policy: Policy) -> dict[str, str]:
        """The variables that lead to the proxy, once the sandbox is up."""
        return self.proxy.environment(policy.hosts) if self.proxy else {}

    def command_environment(self, policy: Policy) -> dict[str, str]:
        env = {"SHELL": self.bash()} | self.environment(policy)  # Or else bash reads the user database each time.
        return (host.in_image(env, self.start.image) if self.start.image else env) | self.network_environment(policy)

    def bash(self) -> str:
        return str(self.start.image["bash"]) if self.start.image else host.bash()

    def capture(self, batch: Batch) -> State:
        if self.dirty or self.busy:
            self.state = self._capture(batch)
            self.dirty = False
        return self.state

    def restore(self, batch: Batch, state: State, anchor: str | None) -> None:
        """Go to another state. `anchor` is the hint that was stored with it."""
        if self.dirty or self.busy or state != self.state:
            self._restore(batch, state, anchor)
        self.state, self.dirty = state, False

    def _ready(self) -> tuple[str, str]:
        if not self.dirty:
            self._verify()
        return self.up()

    def shell(self, batch: Batch, effect: Shell, policy: Policy) -> ShellResult:
        root, exchange = self._ready()
        if self._shell[0] != self.state.shell:
            self._shell = self.state.shell, batch.get(self.state.shell) if self.state.shell else b""
        files = {shell.COMMAND: os.fsencode(effect.command), shell.STATE: shell.script(self._shell[1])}
        argv = shell.argv(self.bash(), exchange, root, effect.cwd)
        result, dump = self._command(batch, policy, argv, effect.timeout, files, shell.DUMP)
        after = shell.next_state(dump, self._shell[1], root, exchange, moved=effect.cwd is None)
        if after != self._shell[1]:
            self._shell = batch.put(after), after
            self.state = self.state._replace(shell=self._shell[0])
        return result

    def execute(
        self, batch: Batch, script: str, policy: Policy, data: bytes | None = None, timeout: float = 120.0
    ) -> ShellResult:
        """Run a script of ours at the root, in the jail, with `data` as its input and no shell state."""
        _, exchange = self._ready()
        files = {"input": data or b""}
        argv = [self.bash(), "--norc", "-c", f"PATH=/usr/bin:/bin:$PATH; exec <{shlex.quote(exchange)}/input; {script}"]
        return self._command(batch, policy, [*argv, "shepherd"], timeout, files, None)[0]

    def _command(
        self,
        batch: Batch,
        policy: Policy,
        argv: list[str],
        timeout: float | None,
        files: dict[str, bytes],
        collect: str | None,
    ) -> tuple[ShellResult, bytes | None]:
        """Only a user's command has a shell state to `collect`. It alone gets the proxy's notes and the limit on output."""
        most, env = limits.current(), self.command_environment(policy)
        if not collect:
            most = most._replace(output=MAX_FILE)
        self.dirty = True
        command = {"argv": argv, "env": env, "files": files, "collect": collect}
        reply, spool = self._run(
            policy, **command, timeout=timeout or most.time, max_output=most.output, limits=most._asdict()
        )
        self.busy, code = reply["busy"], 124 if reply["timed_out"] else reply["code"]
        stdout, stderr = (_blob(batch, spool, output) for output in reply["output"])
        notes = [*reply.get("notes", ()), *(self.proxy.take() if self.proxy and collect else ())]
        if reply["timed_out"] and not timeout:
            notes.append({"kind": "limit", "limit": "time", "text": f"the command was killed after {most.time:g} s"})
        if max(reply["sizes"]) > most.output:
            notes.append({"kind": "limit", "limit": "output", "text": f"output was cut after {most.output:,} bytes"})
        told = [output[-4096:] for output in reply["output"][0 if code else 1 :] if isinstance(output, bytes) and output]
        notes += refusals.notes(b"\n".join(told), policy) if told else ()
        return ShellResult(code, stdout, stderr, reply["timed_out"], tuple(notes)), reply["collected"]


def _blob(batch: Batch, spool: str, output: bytes | str) -> Blob:
    if isinstance(output, bytes):
        return Blob(output)
    with open(path := f"{spool}/{output}", "rb") as file:
        os.unlink(path)
        return Blob.stored(batch, *batch.put_stream(file.read))
