"""The overlay backend: namespaces of its own for each live run, over shared read-only layers.

A step scans the upper directory, which stays mounted. Once that has grown, it is sealed as a layer
and the run comes up afresh on the taller stack. So a step pays for no mount, and a fork pays only
for what changed since the last seal.
"""

import errno
import logging
import os
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

from shepherd.errors import ShepherdError, Unavailable
from shepherd.sandbox import janitor, limits, shell
from shepherd.sandbox.base import MOVE_AT_MOST, Entrance, Sandbox
from shepherd.sandbox.cache import budget, versions
from shepherd.sandbox.cache.layers import Layers
from shepherd.sandbox.checkpoint import images, processes, program
from shepherd.sandbox.checkpoint.images import Images, left_out
from shepherd.sandbox.checkpoint.program import Missing, find_criu
from shepherd.sandbox.keeper import stage
from shepherd.sandbox.launcher import Keepers, zygote
from shepherd.sandbox.overlay import owners, plan
from shepherd.sandbox.overlay.mounted import Mounted
from shepherd.sandbox.overlay.spares import Spares
from shepherd.sandbox.overlay.tracking import TrackingScanner
from shepherd.sandbox.rootfs import host
from shepherd.store.database import disk_error
from shepherd.store.files import checkout
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.store.worktree.snapshot import Progress
from shepherd.trace import tree
from shepherd.trace.changes import OVER_HOST
from shepherd.trace.commit import State
from shepherd.trace.effects import Start
from shepherd.trace.grants import Policy

SEAL_AT = 40  # Entries in the upper directory.
_ANCHOR_AT = 200  # New entries in one that cannot be sealed.
_REST_NS = 50_000_000  # After so long with no command, the layers are checked again before the next.
_ATTEMPTS = 5  # To mount, each of which met a damaged layer or a stale spare.


class OverlayBackend:
    name = "overlay"

    def __init__(self, store: Store, progress: Progress | None = None) -> None:
        self.store = store
        self.layers = Layers(store, progress)
        self.spares = Spares(self.layers)

    def sandbox(self, start: Start, first: str, state: State, anchor: str | None) -> Sandbox:
        return Overlay(self, start, first, state, anchor)

    def launch(self, argv: list[str], env: dict[str, str], fds: Sequence[int]) -> None:
        shim = host.shim()
        zygote().launch(argv, env | ({"LD_PRELOAD": shim} if shim else {}), fds)

    def enforcement(self, start: Start, user: str | None = None) -> dict[str, Any]:
        return plan.enforcement(start, user or host.chosen_user())

    def close(self) -> None:
        self.spares.clear()


def _first_changes(batch: Batch, beneath: str, old: str, new: str) -> Iterator[str]:
    """The files that a step changed and that were till then as in the layers `beneath`, and so were copied from there."""
    for name, before, after in tree.compare(batch, old, new):
        if before and after and (lower := tree.child(batch, beneath, name)):
            if before.is_dir:
                inner = _first_changes(batch, tree.inside(lower), before.id, tree.inside(after))
                yield from (f"{os.fsdecode(name)}/{path}" for path in inner)
            elif before.kind == tree.FILE and lower == before:
                yield os.fsdecode(name)


class Overlay(Sandbox):
    def __init__(self, backend: OverlayBackend, start: Start, first: str, state: State, anchor: str | None) -> None:
        super().__init__(backend.store, start, first, state, anchor)
        self._layers, self._spares = backend.layers, backend.spares
        self._images = Images(self._layers.directory)
        self._mounted: Mounted | None = None
        self._was_busy = False  # Whether `restore` ended processes, so that `release` must bring the state's back.

    def environment(self, policy: Policy) -> dict[str, str]:
        return plan.environment(self.start, policy)

    def up(self) -> tuple[str, str]:
        self._live()
        return plan.root(self.start), stage.EXCHANGE

    def _live(self) -> Mounted:
        if self._mounted is None:
            guard = self._layers.guarded()
            try:
                if self.state.processes:
                    self._revive(processes.read(self.store.objects, self.state.processes))
                else:
                    self._mount_whole(None)
            except BaseException as error:
                self.dirty = True
                self.down()
                if not isinstance(error, OSError):
                    raise
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise disk_error(error, self.store.directory) from error
                raise Unavailable(f"Cannot set up the run's files: {error.strerror}.", "Run `shepherd doctor`.") from error
            finally:
                guard.release()
        assert self._mounted
        return self._mounted

    def _keepers(self) -> Keepers:
        return zygote() if plan.user(self.start, self.user) == "root" else zygote().as_user()

    @property
    def _has_other_users(self) -> bool:
        """Whether files can belong to subordinate ids."""
        return bool(self.start.policy.system) and zygote().has_subids

    def _mount_whole(self, since: tuple[list[int], int] | None) -> None:
        for attempt in range(_ATTEMPTS):
            try:
                if self._mount(since, fresh=attempt > 0):
                    self.anchor = self.state.tree
                    self.generation += 1
                    self._came_up()
                    return
            except (OSError, ShepherdError):  # If the fault is not the spare's, a new keeper meets it too.
                if not (self._mounted and self._mounted.arranged.is_spare):
                    raise
            self.dirty = True
            self.down()
        cause = f"Something keeps changing the files in {self._layers.directory}."
        raise ShepherdError(cause, "Stop it, or set XDG_CACHE_HOME.")

    def _mount(self, since: tuple[list[int], int] | None, *, fresh: bool) -> bool:
        """Tells whether the layers were whole. If not, the damaged ones were dropped."""
        objects, world, start = self.store.objects, self.state.tree, self.start
        is_late = plan.is_opened_late(start) and not self._has_other_users
        begun = self._layers.begin(objects, world, self.anchor) if is_late else None
        stack = begun or self._layers.stack(objects, world, [self.anchor], self.first)
        wanted = plan.for_keeper(self.store, self._layers, start, world, stack)
        mounted = self._mounted = Mounted(self._spares.take(self._keepers(), wanted, fresh=fresh), stack)
        given = owners.in_volumes(objects, world, plan.volumes(start)) if self._has_other_users else {}
        lowers, top = plan.lowers(stack, "work"), plan.top(objects, world, "work")
        mounted.keeper.post("mount", since=since, spare=mounted.arranged.is_spare, layers=lowers, top=top, given=given)

        # The rest is done while the keeper mounts.
        if not self.state.processes:
            self._expect(mounted)
        with open(f"{mounted.scratch}/layers", "w") as file:  # For `gc`, which cannot look until the guard is released.
            file.write("\n".join(layer.name for layer in stack))
        mounted.given = sum(map(len, given.values()))
        for name in plan.volumes(start):
            mounted.scanners[name] = TrackingScanner(
                f"{mounted.scratch}/upper/{name.decode()}", layer=True, over_host=name in OVER_HOST
            )
        if begun:
            mounted.stack = self._layers.fill(objects, begun)
        if self._layers.drop_damaged(objects, stack[:-1] if begun else stack):
            return False
        mounted.keeper.reply()
        return True

    def _expect(self, mounted: Mounted) -> None:
        """Have the first command's shell start while we continue."""
        if plan.may_start_early(self.start) and not self.services:
            argv = shell.argv(self.bash(), stage.EXCHANGE, plan.root(self.start), None)
            mounted.keeper.post("expect", argv=argv, env=self.command_environment(self.start.policy))

    def _verify(self) -> None:
        if (mounted := self._mounted) is None or self.busy or mounted.entered:
            return
        rested = time.time_ns() - max(mounted.scanned, mounted.made) > _REST_NS
        if not mounted.is_untouched() or (rested and self._layers.drop_damaged(self.store.objects, mounted.stack)):
            self.dirty = True
            self.down()

    def _revive(self, record: processes.Report) -> None:
        """Mount, and bring a record's processes back: each with its memory if that can be done, and else by a restart."""
        with ExitStack() as opened:
            try:
                image, notes = opened.enter_context(self._images.of(record))
            except Missing as missing:
                self._mount_whole(None)
                reasons = self._go_without(record, missing)
            else:
                self._mount_whole((notes["clock"], notes["last"]) if notes["groups"] else None)
                reasons = self._load(record, image, notes)
        if record["processes"]:
            keeper = self._live().keeper
            processes.bring_back(self, record, reasons, lambda: keeper.call("look")[0])

    def _load(self, record: processes.Report, image: int, notes: dict[str, Any]) -> dict[int, str]:
        """Restore what an image holds. Gives why not, for each process that is still to be brought back."""
        mounted, reasons = self._live(), left_out(record, notes)
        criu = find_criu() if len(reasons) < len(record["processes"]) else None
        try:
            with self._images.descriptors() as fds:
                request = {"criu": criu, "notes": notes, "logs": record["logs"], "limits": limits.current()._asdict()}
                failed = mounted.keeper.call("restore", [*fds, image], **request)[0]["failed"]
                os.utime(image)
        except OSError as error:
            return self._go_without(record, Missing(f"CRIU could not restore them ({error.strerror})"))
        reasons |= {one["pid"]: failed[one["pid"]] for one in record["processes"] if one["pid"] in failed}
        mounted.keeper.post("thaw")
        if not reasons:
            self._expect(mounted)
        self.busy = len(reasons) < len(record["processes"])
        return reasons

    def _go_without(self, record: processes.Report, missing: Missing) -> dict[int, str]:
        if "image" in record and not record["processes"]:
            logging.getLogger("shepherd").warning("The files in the run's /dev/shm did not come back: %s.", missing)
        last = max((one["pid"] for one in record["processes"]), default=0)
        self._live().keeper.call("resume", logs=record["logs"], last=last)
        return left_out(record, missing)

    def look(self) -> processes.Report | None:
        return self._call("look")[0] if self._mounted else None

    def _call(self, op: str, **arguments: Any) -> tuple[dict[str, Any], list[int]]:
        try:
            return self._live().keeper.call(op, **arguments)
        except OSError as error:
            raise self._failure(error) from error

    def _run(self, policy: Policy, **command: Any) -> tuple[dict[str, Any], str]:
        reply, _ = self._call("run", policy=policy.to_json(), **command)
        self._live().shared = reply["shared"]
        return reply, self._live().scratch

    def entrance(self, policy: Policy) -> Entrance:
        self._live().entered = True
        return Entrance(self.start.root, self._call("entrance", policy=policy.to_json())[1])

    def tcp_socket(self) -> socket.socket:
        return socket.socket(fileno=self._live().side.call("tcp_socket")[1][0])

    def tcp_socket_if_up(self) -> socket.socket | None:
        if mounted := self._mounted:
            with suppress(ShepherdError):
                return socket.socket(fileno=mounted.side.call("dialer")[1][0])
        return None

    def _capture(self, batch: Batch) -> State:
        if self._mounted is None:
            return self.state
        record, reread, report = None, set(), None
        if self.busy or self.state.processes or self._mounted.shared:
            report = self._call("freeze")[0]
        if self._has_other_users:
            lent = self._call("lend")[0]["owners"]
            for scanner in self._mounted.scanners.values():
                scanner.lent = lent
        if report:
            self.busy, reread = report["busy"], report["mapped"] | self._mounted.mapped
            self._mounted.mapped, self._mounted.shared = report["mapped"], report["shared"]
            memory = self._dump(report) if self.busy or report["shared"] else {}
            record = processes.write(batch, self, self.start.root, report, **memory)
        self._mounted.expect_scan(frozen=self.busy, being_written=report["being_written"] if report else ())
        return self.state._replace(tree=self._scan(batch, reread), processes=record)

    def _dump(self, report: processes.Report) -> dict[str, str]:
        """Have the keeper write an image while we continue. The processes stay frozen until it has."""
        mounted, criu, memory = self._live(), None, {}
        if self.no_images:
            mounted.image = None
            return {"why": self.no_images}
        nested = "a nested task's jail is around them, which an image cannot hold"
        barred = {one["pid"]: nested for one in report["processes"] if "policy" in one}
        try:
            criu = find_criu() if self.busy else None
        except Missing as missing:
            program.suggest_setup(missing)
            memory["why"] = str(missing)
            if not report["shared"]:
                mounted.image = None
                return memory
        if not (report["same"] and mounted.image and self._images.has(mounted.image)):
            watched = [plan.root(self.start), "/tmp", self.command_environment(self.start.policy)["HOME"]]
            job = {"criu": criu, "bash": self.bash(), "watched": watched, "barred": barred, "budget": images.limit()}
            try:
                with self._images.new() as (mounted.image, image), self._images.descriptors() as fds:
                    mounted.keeper.post("dump", [*fds, image], **job)
            except OSError as error:
                mounted.image = None
                return {"why": str(error)}
        assert mounted.image
        return memory | {"image": mounted.image}

    def _scan(self, batch: Batch, reread: Collection[bytes] = ()) -> str:
        mounted = self._live()
        beneath = mounted.stack[-1].tree
        found = {
            name: scanner.scan(batch, tree.inside(tree.child(batch, beneath, name)), reread)
            for name, scanner in mounted.scanners.items()
        }
        mounted.scanned = time.time_ns()
        world = tree.update(batch, self.state.tree, found)
        for path in _first_changes(batch, beneath, self.state.tree, world):
            if not self._layers.holds(batch, mounted.stack, path):
                self._layers.drop_damaged(batch, mounted.stack, now=True)
                cause = f"The cached copy of {path.partition('/')[2]} was changed from outside the run."
                raise ShepherdError(cause, "The step was dropped, and so was that cache. Run the step again.")
        return world

    def release(self, *, may_move: bool) -> None:
        was_busy, self._was_busy = self._was_busy, False
        if (mounted := self._mounted) and not mounted.followed:  # Only now, so that the step did not share the processor.
            mounted.followed = True
            with suppress(OSError):
                self._spares.prepare(mounted.arranged)
                mounted.arranged.source.prepare(lambda: plan.host_home(host.home()))
        if self.busy:
            self._live().keeper.post("thaw")
            self._anchor_anew()
        elif was_busy and self.state.processes:
            self._live()
        elif may_move and self._mounted and self._mounted.weight >= SEAL_AT + 2 * self._mounted.given:
            self.down()

    def _anchor_anew(self) -> None:
        """An upper directory that is in use cannot be sealed. Once much is new in it, forks get a copy to share."""
        if (mounted := self._live()).weight - mounted.anchored >= _ANCHOR_AT:
            mounted.anchored = mounted.weight
            with suppress(OSError, ShepherdError), self._layers.guarded():  # Layers are only a cache.
                self._layers.stack(self.store.objects, self.state.tree, [self.anchor], self.first)
                self.anchor = self.state.tree

    def _restore(self, batch: Batch, state: State, anchor: str | None) -> None:
        if self._mounted and not (self.busy or state.processes or self.state.processes or self._mounted.shared):
            with suppress(OSError, ShepherdError):
                if not self._has_other_users and self._move(batch, self.capture(batch).tree, state.tree):
                    return
            self.dirty = True
        busy = self.busy or self._was_busy
        self.down()
        self.anchor, self._was_busy = anchor, busy

    def _move(self, batch: Batch, old: str, new: str) -> bool:
        """Rewrite a few files through the mounts, which task processes then need not leave."""
        volumes = list(tree.compare(batch, old, new))
        size = sum(1 for _ in islice(tree.differences(batch, old, new), MOVE_AT_MOST))
        if size == MOVE_AT_MOST or any(name in OVER_HOST for name, _, _ in volumes):
            return False
        if not plan.may_move(batch, self.start, new):
            return False
        self._write(batch, volumes)
        return self._scan(batch) == new

    def _write(self, batch: Batch, volumes: Sequence[tree.Pair]) -> None:
        reply, fds = self._call("volumes")
        try:
            for name, before, after in volumes:
                checkout.move(batch, b"/proc/self/fd/%d/." % fds[reply["names"].index(name.decode())], before, after)
        finally:
            for fd in fds:
                os.close(fd)

    def has_layers(self, anchor: str) -> bool:
        return bool(self._layers.find(anchor))

    def put(self, batch: Batch, target: str) -> None:
        if self._mounted is None and not self.state.processes:
            self.state = self.state._replace(tree=target)
        else:
            self._call("outdate")
            self.dirty = True
            self._write(batch, list(tree.compare(batch, self.state.tree, target)))

    def abort(self) -> None:
        if mounted := self._mounted:
            mounted.keeper.abort()

    def down(self) -> None:
        mounted, self._mounted, self._was_busy = self._mounted, None, False
        if mounted is None:
            self.dirty = False
            return
        self._going_down()
        if self.busy or (mounted.shared and not self.dirty):  # The reply comes once the last image is complete.
            with suppress(ShepherdError):
                mounted.keeper.call("kill")
        if self.dirty:  # A command may be running.
            mounted.keeper.abort()
        with suppress(OSError, ShepherdError):  # Layers are only a cache.
            self._seal(mounted)
        janitor.later(mounted.clear_away)
        if mounted.weight:
            janitor.later(partial(versions.shed, self.store, self._layers, self.state.tree))
        budget.soon(self.store.cache)
        self.dirty = self.busy = False
        self.generation += 1

    def _seal(self, mounted: Mounted) -> None:
        scanners = mounted.scanners
        exact = not (self.dirty or self.busy or any(scanner.saw_socket for scanner in scanners.values()))
        if exact and mounted.weight and mounted.is_untouched() and self.store.objects.has(self.state.tree):
            used = [name.decode() for name, scanner in scanners.items() if scanner.count]
            upper = f"{mounted.scratch}/upper"
            self._layers.adopt(self.store.objects, mounted.stack, upper, self.state.tree, mounted.weight, used)
            self.anchor = self.state.tree
