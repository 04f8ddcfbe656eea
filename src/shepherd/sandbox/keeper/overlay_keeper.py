"""A keeper: PID 1 of one live run's namespaces. It does what its driver asks, and ends with it.

Once it has entered the run's root it can import nothing, so all that it needs is imported here.
"""

import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress
from typing import Any

from shepherd.sandbox import wire
from shepherd.sandbox.keeper import clock, hostview, imaging, jail, mounts, owners, stage, volatile
from shepherd.sandbox.keeper.commands import Commands
from shepherd.sandbox.keeper.criu import Criu, spawn_capable
from shepherd.sandbox.keeper.freezer import Background
from shepherd.sandbox.keeper.jail import Jail
from shepherd.sandbox.kernel import linux

_SET_INTERFACE_FLAGS = 0x8914
_TMPFS_SIZE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2  # What the kernel gives a new one.
_POSTED = ("warm", "arrange", "expect", "dump", "thaw")  # These have no reply: the driver continues meanwhile.
_LEAVE_SHELL = ("run", "entrance", "volumes")  # Any other request would take a waiting shell for one of the run's processes.
_Reply = tuple[dict[str, Any], list[int]]


class _Keeper:
    """Each public method is a request. It takes the descriptors sent with it, and gives some back."""

    def __init__(self, driver: socket.socket) -> None:
        self.driver = driver
        self.commands: Commands | None = None
        self._jails: dict[str, Jail] = {}
        self._policies: dict[str, dict[str, Any]] = {}  # Each jail's, by its mount namespace.
        self._failure: OSError | None = None
        self._is_up = False
        self._last_pid: int | None = None
        self._memory = _TMPFS_SIZE
        with suppress(OSError):  # The run's /proc/sys is read-only.
            self._last_pid = os.open("/proc/sys/kernel/ns_last_pid", os.O_WRONLY)
        try:
            linux.unshare(linux.NEWNS | linux.NEWNET | linux.NEWIPC)
            with socket.socket() as probe:
                fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", 1))
            with suppress(OSError), open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
                setting.write("0")  # The network is the run's own, so port 80 is too.
            self._network = os.open("/proc/self/ns/net", os.O_RDONLY)
            stage.prepare()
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
        with suppress(OSError):  # `arrange` tries again, and knows what to do if it fails.
            if not self._failure:
                hostview.host_home(home)

    def _set_clocks(self, readings: list[int], last: int) -> None:
        """Set the clocks back to an image's, where the kernel has time namespaces."""
        if self._last_pid is not None and os.path.exists("/proc/self/timens_offsets"):
            jail.end_spares()
            os.pwrite(self._last_pid, b"%d" % last, 0)  # The next thread must take no id of the image's.
            clock.turn_to(readings)

    def _limit(self, limits: dict[str, float]) -> None:
        """Files in memory stay within the run's limit even when no process is left to kill."""
        if self._memory != (size := min(int(limits["memory"]), _TMPFS_SIZE)):
            self._memory = size
            with suppress(OSError):  # They are larger already.
                linux.mount("", volatile.SHARED, flags=linux.REMOUNT | stage.PLAIN, options=f"size={size}")

    def arrange(self, fds: list[int], plan: dict[str, Any]) -> None:
        """Mount all but the workspace. If that fails, `mount` says so."""
        self._plan, self._side = plan, socket.socket(fileno=os.dup(fds[0]))
        try:
            if not self._failure:
                self._spool = os.open(f"{plan['cache']}/{plan['scratch']}", os.O_PATH)
                self._arranged = mounts.Root(plan)
        except OSError as error:
            self._failure = error

    def mount(self, fds: list[int], since: tuple[list[int], int] | None, *, spare: bool, **workspace: Any) -> _Reply:
        """`since` has the clocks and the highest process id of an image that is to be restored."""
        if self._failure:
            raise self._failure
        if spare and not self._arranged.is_current():
            raise OSError(errno.ESTALE, "the host has changed since this keeper was made")
        if since:
            self._set_clocks(*since)
        self._volumes = self._arranged.enter(**workspace)
        self._loan = owners.Loan(self._spool)
        self._root: str = self._plan["root"]
        self.commands = Commands(self.driver, self._spool, os.open(stage.EXCHANGE, os.O_PATH))
        self.commands.watch.shared = volatile.SHARED
        linux.prctl(linux.DUMPABLE, 0)  # Commands share our user id, and must not reach our descriptors.
        self.commands.others[self._side.fileno()] = lambda: self._give_socket(self._side)
        self._background = Background(self.commands, self._last_pid)
        self._widest = self._jail(self._plan["policy"])
        self._is_up = True
        return {}, []

    def volumes(self, fds: list[int]) -> _Reply:
        return {"names": list(self._volumes)}, list(map(os.dup, self._volumes.values()))

    def expect(self, fds: list[int], argv: list[str], env: dict[str, str]) -> None:
        """Start the shell that the first command is likely to want, while the driver is still writing files."""
        if self._is_up and self.commands:
            with suppress(OSError):  # The command will meet the same error, and report it.
                self.commands.expect(self._widest.spawn, argv, env)

    def run(self, fds: list[int], policy: dict[str, Any], **command: Any) -> _Reply:
        assert self.commands
        self.thaw(fds)
        self._limit(command["limits"])
        reply = self.commands.run(self._jail(policy).spawn, **command)
        return reply | {"shared": bool(os.listdir(volatile.SHARED))}, []

    def entrance(self, fds: list[int], policy: dict[str, Any]) -> _Reply:
        return {}, [os.dup(self._jail(policy).root_fd), os.dup(self._network)]

    def _give_socket(self, side: socket.socket) -> None:
        """The driver asks for these on a channel of their own, so that it need not wait for a command."""
        (op, _), _ = wire.receive(side)
        with wire.dialer() if op == "dialer" else socket.socket() as new:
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

    def dump(
        self, fds: list[int], criu: dict[str, Any] | None, bash: str, watched: list[str], barred: dict[int, str], budget: int
    ) -> None:
        def hold() -> int:
            with open(os.devnull, "r+b") as null:
                return self._widest.spawn([bash, "--norc", "-c", "kill -STOP $$"], {}, [null.fileno()] * 3)

        host, cache, image = fds
        tool = Criu(criu, host, cache) if criu else None
        self._background.dump(imaging.Job(tool, os.dup(cache), os.dup(image), budget, hold, watched, barred))

    def lend(self, fds: list[int]) -> _Reply:
        return {"owners": self._loan.lend()}, []

    def thaw(self, fds: list[int]) -> None:
        self._loan.end()
        self._background.thaw()

    def outdate(self, fds: list[int]) -> _Reply:
        self._background.outdate()
        return {}, []

    def restore(
        self,
        fds: list[int],
        criu: dict[str, Any] | None,
        notes: imaging.Notes,
        logs: list[dict[str, Any]],
        limits: dict[str, float],
    ) -> _Reply:
        """CRIU starts in the jail, since Landlock is no part of an image, and puts each process's capabilities back."""
        host, cache, image = fds
        tool = Criu(criu, host, cache) if criu else None
        self._limit(limits)
        failed = self._background.restore(
            tool, lambda *how: self._widest.call(lambda: spawn_capable(*how)), image, notes, logs
        )
        assert self.commands
        self.commands.watch.hold_to(limits)
        return {"failed": failed}, []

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
            if keeper.commands and op not in _LEAVE_SHELL:
                keeper.commands.dismiss()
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
