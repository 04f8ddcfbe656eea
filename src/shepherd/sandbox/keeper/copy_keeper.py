"""The copy backend's keeper. With no PID namespace to hold a run's processes, it keeps track of them itself."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from shepherd.sandbox import confine, wire
from shepherd.sandbox.keeper.commands import Commands, Log
from shepherd.sandbox.kernel import darwin, linux, procfs, seatbelt, spawning
from shepherd.trace.grants import Policy


def _table() -> dict[int, tuple[int, str]]:
    """The parent and the state of every process."""
    if confine.MAC:
        lines = subprocess.run(["/bin/ps", "-axo", "pid=,ppid=,state=,comm="], capture_output=True, text=True).stdout
        rows = [line.split() for line in lines.splitlines() if not line.endswith("/bin/ps")]
        return {int(row[0]): (int(row[1]), row[2][0]) for row in rows}
    table = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b") ")[2].split()[:2]
            table[int(name)] = int(parent), state.decode()
    return table


class _Keeper:
    """Each public method is a request."""

    def __init__(self, driver: socket.socket, spool: str, exchange: str) -> None:
        if not confine.MAC:
            linux.prctl(linux.SUBREAPER, 1)  # Orphans come to us, so even a daemon stays a descendant.
            linux.prctl(linux.DUMPABLE, 0)
        self.commands = Commands(driver, os.open(spool, os.O_RDONLY), os.open(exchange, os.O_RDONLY))
        self._jails: dict[str, ThreadPoolExecutor] = {}
        self._sessions: dict[int, dict[str, Any]] = {}  # Each command's policy, since nothing last ran.
        self._known: set[int] = set()
        self._frozen = False

    def _ours(self) -> dict[int, str]:
        """Our live descendants. On macOS an orphan is known by its session, and one that left it is lost."""
        if not self.commands.reap() and not confine.MAC:
            self._sessions.clear()
            return {}
        table, found = _table(), {os.getpid()}
        for pid in table if confine.MAC else ():
            with suppress(OSError):
                found |= {pid} if os.getsid(pid) in self._sessions else set()
        while more := {pid for pid, (parent, _) in table.items() if parent in found} - found:
            found |= more
        if len(found) == 1:
            self._sessions.clear()  # Their numbers may be given to strangers now.
        return {pid: table[pid][1] for pid in found - {os.getpid()} if table[pid][1] != "Z"}

    def _spawn(self, rules: confine.Rules, argv: list[str], env: dict[str, str], fds: Sequence[int]) -> int:
        pid = self._jailed(rules, argv, env, fds)
        self._sessions[pid] = rules["policy"]
        return pid

    def _jailed(self, rules: confine.Rules, argv: list[str], env: dict[str, str], fds: Sequence[int]) -> int:
        if confine.MAC:
            jail = [seatbelt.EXECUTABLE, "-p", confine.profile(rules)] if confine.mechanism() else []
            return spawning.spawn([*jail, *argv], env, fds)
        # One confined thread starts all of a policy's commands, so that they can signal each other.
        # Its rules follow inodes, so a granted directory that was made anew needs another.
        inodes = [os.stat(path).st_ino for path, can in rules["paths"] if can is not None and os.path.exists(path)]
        if (key := repr((rules, inodes))) not in self._jails:
            (thread := ThreadPoolExecutor(1)).submit(confine.apply, rules).result()
            self._jails[key] = thread
        return self._jails[key].submit(spawning.spawn, argv, env, fds).result()

    def run(self, rules: confine.Rules, root: str, **command: Any) -> dict[str, Any]:
        self.thaw()
        os.chdir(root)
        reply = self.commands.run(partial(self._spawn, rules), **command)
        return reply | {"busy": bool(self._ours())}

    def _signal_until(self, number: int, done: Callable[[str], bool]) -> bool:
        deadline = time.monotonic() + 5
        while (ours := self._ours()) and not all(map(done, ours.values())) and time.monotonic() < deadline:
            for pid in ours:
                with suppress(OSError):
                    os.kill(pid, number)
            time.sleep(0.001)
        return bool(ours)

    def freeze(self) -> dict[str, Any]:
        self._let_start()
        self._frozen = self._signal_until(signal.SIGSTOP, lambda state: state in "Tt")
        return self.look() | {"busy": self._frozen}

    def _let_start(self) -> None:
        """A new process gets a moment to become what it was started as."""
        deadline = time.monotonic() + 1
        while (
            any(state in "RD" for pid, state in self._ours().items() if pid not in self._known)
            and time.monotonic() < deadline
        ):
            time.sleep(0.005)
        self._known = set(self._ours())

    def look(self) -> dict[str, Any]:
        self._let_start()
        pids = sorted(self._known)
        described = list(map(darwin.describe, pids)) if confine.MAC else procfs.describe(pids)
        policies = list({repr(policy): policy for policy in self._sessions.values()}.values())
        for one in described:  # One that left its session may be any command's, so among several it gets no grant.
            one["policy"] = policies[0] if len(policies) == 1 else Policy().to_json()
            with suppress(OSError, KeyError):
                one["policy"] = self._sessions[os.getsid(one["pid"])]
        return {"processes": described, "logs": self.commands.written(described), "mapped": procfs.mapped(pids).writable}

    def resume(self, logs: list[dict[str, Any]]) -> dict[str, Any]:
        self.commands.logs = [Log(**log) for log in logs]
        return {}

    def thaw(self) -> dict[str, Any]:
        if self._frozen:
            self._frozen = False
            self._signal_until(signal.SIGCONT, lambda state: state != "T")
        return {}

    def kill(self) -> dict[str, Any]:
        self._signal_until(signal.SIGKILL, lambda state: False)
        return {}


def _keep(zygote: socket.socket, fd: int, places: dict[str, str]) -> None:
    zygote.close()
    driver = socket.socket(fileno=fd)
    keeper = _Keeper(driver, places["spool"], places["exchange"])
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                while not keeper.commands.turn():
                    pass
                (op, arguments), _ = wire.receive(driver)
                try:
                    reply = getattr(keeper, op)(**arguments)
                except OSError as error:
                    reply = {"error": (error.errno, str(error.strerror or error))}
                wire.send(driver, reply)
    finally:
        keeper.kill()


def main(fd: int) -> None:
    """Fork a keeper for each request. It keeps the descriptors sent with it, the directory's lock among them."""
    driver = socket.socket(fileno=fd)
    driver.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            places, fds = wire.receive(driver)
            wire.send(driver, None)
            spawning.fork(partial(_keep, driver, fds[0], places))
            for one in fds:
                os.close(one)
