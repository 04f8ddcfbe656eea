"""The copy backend: plain directories and no namespaces, for macOS, containers and hosts that forbid them.

A run's files are at another path in each directory of the pool, it shares the host's ports, and no
process comes back with its memory.
"""

import fcntl
import marshal
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.sandbox import confine, hidden, launcher, shell, wire
from shepherd.sandbox.base import Entrance, Sandbox
from shepherd.sandbox.cache import budget
from shepherd.sandbox.checkpoint import processes
from shepherd.sandbox.copy.pool import Pool, Slot, work_place
from shepherd.sandbox.keeper import narrowing, stage
from shepherd.sandbox.kernel import spawning
from shepherd.sandbox.launcher import Keeper
from shepherd.sandbox.rootfs import host, settings
from shepherd.store.database import disk_error
from shepherd.store.files import checkout
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.trace import tree
from shepherd.trace.changes import HOME, SYSTEM, WORK
from shepherd.trace.commit import State
from shepherd.trace.effects import Shell, Start
from shepherd.trace.grants import Policy, within
from shepherd.trace.outcomes import ShellResult

_LOOPBACK_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\]):(\d{1,5})")
_NO_MEMORY = "the copy backend keeps no memory"
_forker: tuple[int, subprocess.Popen[bytes], socket.socket] | None = None
_starting = threading.Lock()


def _new_keeper(places: dict[str, str], lock: int) -> Keeper:
    """A new keeper, forked from a lean process that this one starts once."""
    global _forker
    with _starting:
        if _forker is None or _forker[0] != os.getpid() or _forker[1].poll() is not None:
            _forker = os.getpid(), *launcher.start("shepherd.sandbox.keeper.copy_keeper")
        ours, theirs = socket.socketpair()
        with theirs:
            wire.send(_forker[2], places, [theirs.fileno(), lock])
            with suppress(EOFError):  # macOS can empty a socket whose only descriptor is in flight, so ours waits.
                wire.receive(_forker[2])
    return Keeper(ours)


class CopyBackend:
    name = "copy"

    def __init__(self, store: Store, *, unenforced: bool = False) -> None:
        self.store, self.pool, self.unenforced = store, Pool(store), unenforced

    def sandbox(self, start: Start, first: str, state: State, anchor: str | None) -> Sandbox:
        self.enforcement(start)  # The run may have begun on another backend.
        return Copy(self, start, first, state, anchor)

    def launch(self, argv: list[str], env: dict[str, str], fds: Sequence[int]) -> None:
        with open(os.devnull, "rb") as nothing:
            copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for fd in (nothing.fileno(), *fds)]
        try:
            spawning.spawn(argv, env, copies)
        finally:
            for fd in copies:
                os.close(fd)

    def enforcement(self, start: Start, user: str | None = None) -> dict[str, Any]:
        return confine.enforcement(start, unenforced=self.unenforced)

    def close(self) -> None:
        """Its pool is kept for the next process."""


def _plain(batch: Batch, start: Start, world: str) -> str:
    """A commit's tree as a plain directory can hold it: with nothing that hides a file of the host's."""

    def stripped(node: str) -> str:
        edits = {
            name: entry._replace(kind=tree.DIR, id=stripped(entry.id)) if entry.is_dir else None
            for name, entry in tree.entries(batch, node).items()
            if entry.is_dir or entry.kind == tree.WHITEOUT
        }
        return tree.update(batch, node, edits)

    home = tree.child(batch, world, HOME)
    assert home
    work = {WORK: None} | {work_place(start): tree.child(batch, world, WORK)}
    return tree.graft(batch, world, {HOME: home._replace(id=stripped(home.id)), **work})


def _volumes(batch: Batch, start: Start, plain: str) -> str:
    """The tree of a plain directory, with the root as a volume of its own."""
    if (place := work_place(start)) == WORK:
        return plain
    empty = tree.Entry(tree.DIR, 0o755, tree.EMPTY)
    return tree.graft(batch, plain, {place: empty, WORK: tree.lookup(batch, plain, place) or empty})


class Copy(Sandbox):
    def __init__(self, backend: CopyBackend, start: Start, first: str, state: State, anchor: str | None) -> None:
        super().__init__(backend.store, start, first, state, anchor)
        self._backend = backend
        self._slot: Slot | None = None
        self._keeper: Keeper | None = None
        self._last: str | None = None
        self._mapped: set[bytes] = set()  # Names of files that processes can write with no new time.
        self._was_busy = self._serving = self._entered = False

    def _taken(self) -> Slot:
        if self._slot is None:
            try:
                slot = self._backend.pool.take(
                    self.start, lambda batch: _plain(batch, self.start, self.state.tree), self._last
                )
            except OSError as error:
                raise disk_error(error, self.store.cache.directory) from error
            self._slot, self._last = slot, slot.path
            self.generation += 1
        return self._slot

    def _verify(self) -> None:
        if (slot := self._slot) and not (self.busy or self._entered) and slot.has_rested():
            with self.store.batch() as batch, suppress(OSError):
                if (known := slot.tree) == slot.scan(batch):
                    return
                slot.move(batch, known)
                return
            self.dirty = True
            self.down()

    def _live_keeper(self) -> Keeper:
        if self._keeper is None:
            slot = self._taken()
            places = {name: f"{slot.path}/{name}" for name in ("spool", "exchange")}
            for path in places.values():
                checkout.remove(path)
                os.mkdir(path, 0o700)
            os.mkdir(self._settings_directory)
            stage.write_files(self._settings_directory, self._settings.files(self._settings_directory))
            self._keeper = _new_keeper(places, slot.fd)
            if not self._serving:  # Services outlast a restore, as a task's process is confined to their ports.
                self._came_up()
                self._serving = True
            if self.state.processes:
                self._restart(processes.read(self.store.objects, self.state.processes))
        return self._keeper

    def _restart(self, record: processes.Report) -> None:
        self._call("resume", logs=record["logs"])
        if record["processes"]:
            reasons = {one["pid"]: _NO_MEMORY for one in record["processes"]}
            processes.bring_back(self, record, reasons, lambda: self._call("look"))

    def look(self) -> processes.Report | None:
        return self._call("look") if self._keeper else None

    def tcp_socket_if_up(self) -> socket.socket | None:
        return wire.dialer() if self._keeper else None

    def up(self) -> tuple[str, str]:
        self._live_keeper()
        return self._taken().work, f"{self._taken().path}/exchange"

    @property
    def _settings(self) -> settings.Settings:
        return settings.of(host.home(), self.start.root)

    @property
    def _settings_directory(self) -> str:
        return f"{self._taken().path}/exchange/settings"

    def environment(self, policy: Policy) -> dict[str, str]:
        slot, home, directory = self._taken(), host.home(), self._settings_directory
        env = host.environment(self._settings.variables(settings.HOME))
        env = {name: os.fsdecode(slot.repointer.inward(os.fsencode(value))) for name, value in env.items()}
        env = {name: value.replace(settings.HOME, directory) for name, value in env.items()}
        # These tools would look in the run's own home, which is empty.
        for name, path in host.MANAGERS.items():
            if os.path.isdir(f"{home}/{path}"):
                env.setdefault(name, f"{home}/{path}")
        env = self._settings.pointers(directory) | env
        if hooks := self._settings.local_hooks:
            hooks = os.fsdecode(slot.repointer.inward(os.fsencode(hooks)))
            env |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.hooksPath", "GIT_CONFIG_VALUE_0": hooks}
        return env | {"HOME": f"{slot.files}/home", "TMPDIR": f"{slot.files}/tmp", "GIT_CEILING_DIRECTORIES": slot.files}

    def _rules(self, policy: Policy, more: Sequence[str] = ()) -> confine.Rules:
        if not self._backend.unenforced:
            confine.require(policy)
        slot, home, root = self._taken(), host.home(), self.start.root
        kept = [f"{home}/{path}" for path in host.HOME_KEEP]
        shown = (*confine.system_paths(), *kept)
        readable = [path for path in (*shown, *host.toolchains(self.start, shown)) if not within(path, root)]
        paths: list[tuple[str, bool | None]] = [(path, False) for path in (*readable, *more)]
        paths += [
            (path, None) for path in (root, *self.store.private_paths, *(f"{home}/{p}" for p in host.home_hidden(home)))
        ]
        paths += [("/dev/tty", True)] if self.start.agent else []  # Its own, as it has a session of its own.
        paths += [(path, None) for path in hidden.secrets()]
        paths += [(f"{slot.files}/{name}", True) for name in ("tmp", "home")] + [(f"{slot.path}/exchange", True)]
        if work_place(self.start) == WORK:
            paths.append((f"{slot.files}/git", any(can for _, can in policy.paths)))
        else:  # The root lies inside it.
            paths.append((f"{slot.files}/git", policy.access(".")))
        for path, writable in policy.paths:
            target = os.path.normpath(f"{slot.work}/{path}")
            if os.path.realpath(target) != target:
                raise ShepherdError(f"The granted path {path} goes through a symbolic link.", "Grant where it leads.")
            narrowing.make_missing(target)
            paths.append((target, writable))
        # The loopback is the host's, so even a run's own server is reached only at a port that the grant names.
        ports = [int(found[1]) for name in policy.hosts if (found := _LOOPBACK_PORT.fullmatch(name))]
        ports += [service.port for service in self.services if service is not self.proxy or policy.hosts]
        return {"root": root, "paths": paths, "ports": ports, "policy": policy.to_json()}

    def _call(self, op: str, **arguments: Any) -> dict[str, Any]:
        try:
            return self._live_keeper().call(op, **arguments)[0]
        except OSError as error:
            raise self._failure(error) from error

    def _run(self, policy: Policy, **command: Any) -> tuple[dict[str, Any], str]:
        slot, files = self._taken(), command["files"]
        if shell.STATE in files:
            command["files"] = files | {shell.STATE: slot.repointer.inward(files[shell.STATE])}
        reply = self._call("run", rules=self._rules(policy), root=slot.work, **command)
        return reply, f"{slot.path}/spool"

    def shell(self, batch: Batch, effect: Shell, policy: Policy) -> ShellResult:
        before, result = self.state.shell, super().shell(batch, effect, policy)
        if (after := self.state.shell) and after != before:
            self.state = self.state._replace(shell=batch.put(self._taken().repointer.outward(batch.get(after))))
        return result

    def entrance(self, policy: Policy) -> Entrance:
        root, self._entered = self.up()[0], True
        imports = [path for path in map(os.path.realpath, filter(None, sys.path[1:])) if not within(host.home(), path)]
        imports = [path for path in imports if not within(path, self.start.root) or path.endswith("site-packages")]
        # With no mounts to enter, the way in is a file that holds the rules by which to confine itself.
        with tempfile.TemporaryFile(dir=self._taken().path) as rules:
            rules.write(marshal.dumps(self._rules(policy, [*imports, str(Path(__file__).parents[2])])))
            rules.seek(0)
            return Entrance(root, [os.dup(rules.fileno())])

    def tcp_socket(self) -> socket.socket:
        return socket.socket()

    def _capture(self, batch: Batch) -> State:
        if self._slot is None:
            return self.state
        record, mapped = self.state.processes, self._mapped
        if self._keeper and (self.busy or record):
            report = self._call("freeze")
            self.busy, self._mapped = report["busy"], report["mapped"]
            record = processes.write(batch, self, self._slot.work, report, **({"why": _NO_MEMORY} if self.busy else {}))
        before = self.state.tree if self._slot.tree == self.state.tree else _plain(batch, self.start, self.state.tree)
        after = self._slot.scan(batch, mapped | self._mapped)
        found = tree.compare(batch, _volumes(batch, self.start, before), _volumes(batch, self.start, after))
        edits = {name: entry for name, _, entry in found if name != SYSTEM}
        return self.state._replace(tree=tree.update(batch, self.state.tree, edits), processes=record)

    def release(self, *, may_move: bool) -> None:
        was_busy, self._was_busy = self._was_busy, False
        if self.busy:
            self._call("thaw")
        elif was_busy and self.state.processes:  # A veto ended them.
            self._live_keeper()

    def _end_processes(self) -> bool:
        """Tells whether they are known to be gone."""
        keeper, self._keeper = self._keeper, None
        if keeper is None:
            return True
        try:
            if self.busy or self.dirty:
                keeper.call("kill")
        except ShepherdError:
            return False
        finally:
            keeper.close()
        return True

    def _restore(self, batch: Batch, state: State, anchor: str | None) -> None:
        """In place, since a task's process is confined to this directory and cannot follow to another."""
        self.anchor = anchor
        if slot := self._slot:
            stale, self.dirty = self.dirty or self.busy, True
            if not self._end_processes():
                self._leave(gone=False)
                return
            self.busy, self._was_busy = False, self.busy or self._was_busy
            if stale:
                slot.scan(batch, self._mapped)
            slot.move(batch, _plain(batch, self.start, state.tree))

    def put(self, batch: Batch, target: str) -> None:
        if self._slot:
            self._slot.move(batch, _plain(batch, self.start, target))
        self.state = self.state._replace(tree=target)

    def abort(self) -> None:
        if keeper := self._keeper:
            keeper.abort()

    def down(self) -> None:
        self._leave(gone=self._end_processes())

    def _leave(self, *, gone: bool) -> None:
        self._going_down()
        slot, self._slot, self._serving, self._entered = self._slot, None, False, False
        if slot:
            with suppress(OSError, ShepherdError):
                slot.give_back(self.store, exact=gone and not (self.dirty or self.busy), idle=gone)
            self.generation += 1
            budget.soon(self.store.cache)
        self.dirty = self.busy = self._was_busy = False
