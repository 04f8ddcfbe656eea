"""A keeper: PID 1 of one live run's namespaces. It does what its driver asks, and ends with it.

Once it has entered the run's root it can import nothing, so all that it needs is imported here.
"""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from typing import Any

from shepherd.sandbox import wire
from shepherd.sandbox.keeper import jail, mounts
from shepherd.sandbox.keeper.commands import Commands
from shepherd.sandbox.keeper.criu import Criu
from shepherd.sandbox.keeper.freezer import Background
from shepherd.sandbox.keeper.jail import Jail
from shepherd.sandbox.kernel import linux
from shepherd.sandbox.kernel.spawning import spawn

_SET_INTERFACE_FLAGS = 0x8914
_POSTED = ("dump", "thaw", "warm")  # These have no reply: the driver continues meanwhile.
_Reply = tuple[dict[str, Any], list[int]]


class _Keeper:
    """Each public method is a request. It takes the descriptors sent with it, and gives some back."""

    def __init__(self, driver: socket.socket) -> None:
        self.driver = driver
        self.commands: Commands | None = None
        self._jails: dict[str, Jail] = {}
        self._policies: dict[str, dict[str, Any]] = {}  # Each jail's, by its mount namespace.
        self._failure: OSError | None = None
        self._last_pid: int | None = None
        with suppress(OSError):  # The run's /proc/sys is read-only.
            self._last_pid = os.open("/proc/sys/kernel/ns_last_pid", os.O_WRONLY)
        try:
            linux.unshare(linux.NEWNS | linux.NEWNET | linux.NEWIPC)
            with socket.socket() as probe:
                fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", 1))
            with suppress(OSError), open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
                setting.write("0")  # The network is the run's own, so port 80 is too.
            self._network = os.open("/proc/self/ns/net", os.O_RDONLY)
            mounts.prepare()
            jail.prepare()
        except OSError as error:
            self._failure = error

    def _jail(self, policy: dict[str, Any]) -> Jail:
        if (key := repr(policy)) not in self._jails:
            self._jails[key] = Jail(self._root, policy, narrower=bool(self._jails))
        (found := self._jails[key]).refresh()
        self._policies[found.namespace] = policy
        return found

    def warm(self, fds: list[int], home: dict[str, Any]) -> None:
        with suppress(OSError):  # `mount` tries again, and knows what to do if it fails.
            if not self._failure:
                mounts.host_home(home)

    def mount(self, fds: list[int], plan: dict[str, Any]) -> _Reply:
        if self._failure:
            raise self._failure
        spool = os.open(f"{plan['cache']}/{plan['scratch']}", os.O_PATH)
        volumes = mounts.compose(plan)
        self._root: str = plan["root"]
        self.commands = Commands(self.driver, spool, os.open(mounts.EXCHANGE, os.O_PATH))
        linux.prctl(linux.DUMPABLE, 0)  # Commands share our user id, and must not reach our descriptors.
        side = socket.socket(fileno=os.dup(fds[0]))
        self.commands.others[side.fileno()] = lambda: self._give_socket(side)
        self._background = Background(self.commands, self._last_pid)
        self._widest = self._jail(plan["policy"])
        return {"volumes": list(volumes)}, list(volumes.values())

    def run(self, fds: list[int], policy: dict[str, Any], **command: Any) -> _Reply:
        assert self.commands
        self._background.thaw()
        return self.commands.run(self._jail(policy).spawn, **command), []

    def entrance(self, fds: list[int], policy: dict[str, Any]) -> _Reply:
        return {}, [os.dup(self._jail(policy).root_fd), os.dup(self._network)]

    def _give_socket(self, side: socket.socket) -> None:
        """The driver asks for these on a channel of their own, so that it need not wait for a command."""
        wire.receive(side)
        with socket.socket() as new:
            wire.send(side, {}, [new.fileno()])

    def _with_policies(self, report: dict[str, Any]) -> _Reply:
        """Say which processes a nested task started. One that left for mounts of its own gets no grant."""
        for one in report["processes"] if len(self._policies) > 1 else ():
            if one["mounts"] != self._widest.namespace:
                one["policy"] = self._policies.get(one["mounts"], {"paths": {}, "hosts": [], "system": False})
        return report, []

    def look(self, fds: list[int]) -> _Reply:
        return self._with_policies(self._background.look())

    def freeze(self, fds: list[int]) -> _Reply:
        return self._with_policies(self._background.freeze())

    def dump(self, fds: list[int], criu: dict[str, Any], bash: str, watched: list[str]) -> None:
        def hold() -> int:
            with open(os.devnull, "r+b") as null:
                return self._widest.spawn([bash, "--norc", "-c", "kill -STOP $$"], {}, [null.fileno()] * 3)

        host, cache, image = fds
        self._background.dump(Criu(criu, host, cache), os.dup(image), hold, watched)

    def thaw(self, fds: list[int]) -> None:
        self._background.thaw()

    def outdate(self, fds: list[int]) -> _Reply:
        self._background.outdate()
        return {}, []

    def restore(self, fds: list[int], criu: dict[str, Any], logs: list[dict[str, Any]], limits: dict[str, float]) -> _Reply:
        """CRIU starts in the jail, since Landlock is no part of an image, and puts each process's capabilities back."""
        host, cache, image = fds
        self._background.restore(Criu(criu, host, cache), lambda *how: self._widest.call(lambda: spawn(*how)), image, logs)
        assert self.commands
        self.commands.watch.hold_to(limits)
        return {}, []

    def resume(self, fds: list[int], logs: list[dict[str, Any]], last: int) -> _Reply:
        self._background.resume(logs, last)
        return {}, []

    def kill(self, fds: list[int]) -> _Reply:
        self._background.kill()
        return {}, []


def main(driver: socket.socket) -> None:
    keeper = _Keeper(driver)
    with suppress(EOFError, ConnectionError):
        while True:
            while keeper.commands and not keeper.commands.turn():
                pass
            (op, arguments), sent = wire.receive(driver)
            try:
                reply = getattr(keeper, op)(sent, **arguments)
            except OSError as error:
                where = f" ({error.filename})" if error.filename else ""
                reply = {"error": (error.errno, f"{error.strerror or error}{where}")}, []
            for fd in sent:
                os.close(fd)
            if op not in _POSTED:
                wire.send(driver, *reply)
                for fd in reply[1]:
                    os.close(fd)
