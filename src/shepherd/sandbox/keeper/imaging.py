"""Inside a keeper: write an image of the frozen processes, and bring them back from one.

An image has a folder for each group of processes that shares nothing with the rest. So one that CRIU refuses costs no
other its memory.
"""

import marshal
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from shepherd.sandbox.keeper import criu, groups, volatile
from shepherd.sandbox.keeper.groups import Part
from shepherd.sandbox.keeper.storage import pages, room
from shepherd.sandbox.kernel import procfs, spawning
from shepherd.sandbox.wire import FAILURE, NOTES

Notes = dict[str, Any]


class Job(NamedTuple):
    """One dump, into the directory `image` of `cache`, where all images may take `budget` bytes.

    `hold` starts a process that stops itself, and `barred` says why some processes are to be left out.
    """

    tool: criu.Criu | None
    cache: int
    image: int
    budget: int
    hold: Callable[[], int]
    watched: list[str]
    barred: dict[int, str]


class Earlier(NamedTuple):
    """An image that a new one shares pages with."""

    image: int
    notes: Notes

    def is_intact(self) -> bool:
        """Whether it is as it was completed. Damage would pass to every later image."""
        with suppress(OSError):
            done = os.stat(NOTES, dir_fd=self.image).st_mtime_ns
            files = _files(self.image)
            return self.notes.get("sizes") == _sizes(files) and all(one.st_mtime_ns <= done for one in files.values())
        return False


class _Refusal(NamedTuple):
    """CRIU failed on a part `times` in a row.

    It is tried again from dump number `due` if its `shape` is another, and from number `overdue` in any case.
    """

    why: str
    shape: list[object]
    times: int
    due: int
    overdue: int
    is_transient: bool


class Imager:
    def __init__(self) -> None:
        self._refusals: dict[int, _Refusal] = {}  # By the part's lowest id.
        self._dumps = 0
        self._described: dict[int, dict[str, Any]] = {}
        self._logs: list[str] = []
        self._packer = pages.Packer()
        self._earlier: Earlier | None = None
        self._unreadable: set[Part] = set()

    def dump(self, job: Job, earlier: Earlier | None, described: list[dict[str, Any]], logs: list[str]) -> Notes:
        """Gives the `groups` that the image holds, and why each other process is `missing`."""
        self._earlier = earlier if earlier and earlier.is_intact() else None
        self._dumps += 1
        self._described, self._logs = {one["pid"]: one for one in described}, logs
        parts = groups.parts(procfs.others(), logs)
        self._refusals = {min(part): self._refusals[min(part)] for part in parts if min(part) in self._refusals}
        missing = {part: why for part in parts if (why := self._why_not(job, part))}
        done: list[Notes] = []
        todo = groups.joined([part for part in parts if part not in missing], self._described)
        while todo:
            group, began = todo.pop(), time.monotonic()
            try:
                done.append(self._store(job, Part().union(*group)))
            except criu.Failure as error:
                culprits = {part: own for part in group if len(group) > 1 and (own := self._trial(job, part))}
                for part, failure in (culprits or dict.fromkeys(group, error)).items():
                    missing[part] = self._refuse(part, failure, time.monotonic() - began)
                todo += groups.joined([part for part in group if part not in missing], self._described)
            else:
                for part in group:
                    self._refusals.pop(min(part), None)
        return {"groups": done, "missing": {pid: why for part, why in missing.items() for pid in part}}

    @property
    def may_do_better(self) -> bool:
        """Whether another dump of the very same processes could hold more of them."""
        return any(refusal.is_transient for refusal in self._refusals.values())

    def _why_not(self, job: Job, part: Part) -> str | None:
        if not job.tool:
            return "there was no CRIU to dump them"
        for pid in sorted(part):
            if pid in job.barred:
                return job.barred[pid]
        for pid in sorted(part):
            if what := groups.obstacle(pid):
                name = os.fsdecode(procfs.read(f"{pid}/comm")).strip()
                return f"{name} {what}, which an image cannot hold"
        refusal = self._refusals.get(min(part))
        if refusal and self._dumps < (refusal.overdue if refusal.shape == _shape(part) else refusal.due):
            return refusal.why
        return None

    def _refuse(self, part: Part, failure: criu.Failure, seconds: float) -> str:
        """The more often a part has failed, and the longer that took, the more steps go by until its next try."""
        times = self._refusals[min(part)].times + 1 if min(part) in self._refusals else 1
        why, steps = f"CRIU could not dump them ({failure})", 4 ** (times - 1) + int(20 * seconds)
        soon, late = (min(times, 8),) * 2 if failure.is_transient else (steps, 8 * steps)
        self._refusals[min(part)] = _Refusal(
            why, _shape(part), times, self._dumps + soon, self._dumps + late, failure.is_transient
        )
        return why

    def _trial(self, job: Job, part: Part) -> criu.Failure | None:
        """Why a part cannot be dumped even by itself."""
        try:
            _remove(job.image, self._dump(job, part, pages.Plan(None, [], 0))["name"])
        except criu.Failure as error:
            return error
        return None

    def _plan(self, job: Job, pids: Part, opened: ExitStack) -> pages.Plan:
        """A group is likely to have its pages in files of the same numbers as in the earlier image."""
        share = job.budget * room.FILLED * len(pids) / max(len(pids), len(self._described))
        for group in self._earlier.notes["groups"] if self._earlier else ():
            if self._earlier and not pids.isdisjoint(group["pids"]):
                with suppress(FileNotFoundError):
                    folder = opened.enter_context(_folder(self._earlier.image, group["name"]))
                    return pages.Plan(folder, [] if pids in self._unreadable else group.get("private", []), share)
        return pages.Plan(None, [], share)

    def _store(self, job: Job, pids: Part) -> Notes:
        """Dump a group, and keep of its memory what the earlier image lacks."""
        with ExitStack() as opened:
            plan = self._plan(job, pids, opened)
            try:
                return self._dump(job, pids, plan)
            except pages.Unreadable as error:
                if error.__cause__:
                    self._unreadable.add(pids)
                return self._dump(job, pids, plan._replace(discarded=[]))

    def _dump(self, job: Job, pids: Part, plan: pages.Plan) -> Notes:
        assert job.tool
        members = [self._described[pid] for pid in pids if pid in self._described]
        ends = {ends for one in members for ends in one["connections"]}
        flags = ["--tcp-established" if any((far, near) in ends for near, far in ends) else "--tcp-close"]
        os.mkdir(name := str(min(pids)), 0o700, dir_fd=job.image)
        try:
            with _folder(job.image, name) as folder, _one_tree(pids, job.hold) as (root, holder):
                flags += ["--shell-job"] if procfs.status(root).session != root else []
                private = self._packer.pack(folder, plan, partial(job.tool.dump, folder, root, flags, job.watched))
        except (OSError, pages.Unreadable):
            _remove(job.image, name)
            raise
        pipes = [pipe for pipe in self._logs if any(pipe in one["pipes"] for one in members)]
        return {"name": name, "pids": sorted(pids), "flags": flags, "holder": holder, "pipes": pipes, "private": private}


def _shape(part: Part) -> list[object]:
    return [(pid, fd, link) for pid in sorted(part) for fd, link, _ in procfs.descriptors(pid)] + [part]


@contextmanager
def _folder(image: int, name: str) -> Iterator[int]:
    fd = os.open(name, os.O_RDONLY, dir_fd=image)
    try:
        yield fd
    finally:
        os.close(fd)


def _remove(image: int, name: str) -> None:
    for top, _, names, fd in os.fwalk(name, topdown=False, dir_fd=image):
        for file in names:
            os.unlink(file, dir_fd=fd)
        if top != ".":
            os.rmdir(top, dir_fd=image)


@contextmanager
def _one_tree(pids: Part, hold: Callable[[], int]) -> Iterator[tuple[int, int | None]]:
    roots = groups.roots(pids)
    if groups.is_one_job(pids):
        with criu.mappings_matched(pids):
            yield roots[0], None
        return
    holder = hold()
    try:
        os.waitid(os.P_PID, holder, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        with criu.adopted(holder, roots), criu.mappings_matched([holder, *pids]):
            yield holder, holder
    finally:
        os.kill(holder, signal.SIGKILL)
        os.waitpid(holder, 0)


def finish(job: Job, notes: Notes) -> None:
    """Write a new image's notes, which complete it, and make room for it."""
    with suppress(OSError):
        notes["sizes"] = _sizes(_files(job.image))
        _write(job.image, NOTES, marshal.dumps(notes))
    room.make(job.cache, job.image, job.budget)


def abandon(image: int, error: OSError) -> None:
    """Leave only the reason why this image will never be complete."""
    with suppress(OSError):
        _remove(image, ".")
        _write(image, FAILURE, str(error).encode(errors="replace"))


def check(image: int, notes: Notes) -> None:
    if notes["sizes"] != _sizes(_files(image)):  # CRIU would read on for ever at the end of a short file.
        raise criu.Failure("their image is damaged")
    if notes.get("user", os.geteuid()) != os.geteuid():
        raise criu.Failure("this run's commands have another user id")


def restore(
    tool: criu.Criu | None, spawn: spawning.Spawn, image: int, notes: Notes, follow: Callable[[str, int], None]
) -> dict[int, str]:
    """Bring back each group, frozen. Gives why not, for each process of those that failed."""
    failed: dict[int, str] = {}
    with ExitStack() as held:
        pipes = {}
        for name in notes["pipes"]:
            reader, pipes[name] = os.pipe()
            held.callback(os.close, pipes[name])
            follow(name, reader)
        volatile.load(image, notes["volatile"])
        for group in notes["groups"] if tool else ():
            assert tool
            before = set(procfs.others())
            try:
                with _folder(image, group["name"]) as folder:
                    tool.restore(spawn, folder, group["flags"], {name: pipes[name] for name in group["pipes"]})
            except OSError as error:
                failed |= dict.fromkeys(group["pids"], f"CRIU could not restore them ({error})")
                _end_all_but(before)
                continue
            if group["holder"]:
                os.kill(group["holder"], signal.SIGKILL)
                os.waitpid(group["holder"], 0)
    return failed


def _end_all_but(kept: Collection[int]) -> None:
    while left := set(procfs.others()).difference(kept):
        for pid in left:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.001)


def _files(image: int) -> dict[str, os.stat_result]:
    walk = os.fwalk(dir_fd=image)
    return {f"{top}/{name}": os.stat(name, dir_fd=fd) for top, _, names, fd in walk for name in names if name != NOTES}


def _sizes(files: dict[str, os.stat_result]) -> dict[str, int]:
    return {path: found.st_size for path, found in files.items()}


def _write(directory: int, name: str, data: bytes) -> None:
    with open(os.open("new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=directory), "wb") as file:
        file.write(data)
    os.rename("new", name, src_dir_fd=directory, dst_dir_fd=directory)
