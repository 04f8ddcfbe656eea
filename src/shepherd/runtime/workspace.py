"""A workspace: a directory of the user's, and the store of the runs that began from it."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Self

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.models import Model
from shepherd.runtime import ambient, handles
from shepherd.runtime.handles import GitRepo, Handle, Network, System
from shepherd.runtime.run import Run
from shepherd.runtime.site import Site
from shepherd.store import location
from shepherd.store.store import new_run_id
from shepherd.trace.commit import Commit, Origin, State, write_commit
from shepherd.trace.effects import Start
from shepherd.trace.grants import Access, Hosts, Policy, ReadWrite
from shepherd.trace.outcomes import Returned

if TYPE_CHECKING:
    from shepherd.runtime.binding import Binding
    from shepherd.runtime.task import Task

P = ParamSpec("P")
_Path = str | os.PathLike[str]
BACKENDS = ("auto", "overlay", "copy")


def workspace(
    root: _Path = ".",
    *,
    model: Model | str | None = None,
    image: _Path | None = None,
    store: _Path | None = None,
    backend: str = "auto",
    unenforced: bool = False,
) -> Workspace:
    """Open a directory for runs. It needs no set-up, and changes only in `apply`.

    `unenforced` lets runs go ahead on a host that cannot enforce their grants.
    """
    backend = (os.environ.get("SHEPHERD_BACKEND") or backend) if backend == "auto" else backend
    if not isinstance(root, str | os.PathLike) or not os.path.isdir(root):
        raise ShepherdError(f"{root} is not a directory.", "Give the root of the project that runs are to work on.")
    if backend not in BACKENDS:
        raise ShepherdError(f"There is no backend {backend!r}.", f"Choose one of: {', '.join(BACKENDS)}.")
    if model is not None:
        models.name_of(model)
    path = Path(root).resolve()
    site = Site(path, location.find(path, store) if store else None, model, backend, unenforced)
    if site.exists and not site.store.db.read_only:  # A newer or a damaged one is refused now.
        site.store.free_unfinished()
        if (site.directory / "cache").exists():
            from shepherd.runtime import upkeep

            upkeep.move_caches_out(site.store)
        if site.store.root("applying"):
            from shepherd.runtime import applying

            applying.recover(site.store, path)
    return Workspace(site, Path(image).resolve() if image else None)


class Workspace:
    """As a context manager, it is also where a plain call of a task runs. Leaving it stops its runs."""

    def __init__(self, site: Site, image: Path | None) -> None:
        self._site, self._image = site, image
        self._outer: list[Workspace | None] = []

    @property
    def root(self) -> Path:
        return self._site.root

    @property
    def backend(self) -> str:
        """`"overlay"` or `"copy"`."""
        return self._site.backend.name

    def __enter__(self) -> Self:
        self._outer.append(ambient.entered.get())
        ambient.entered.set(self)
        ambient.open_workspaces.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        ambient.entered.set(self._outer.pop())
        ambient.open_workspaces.remove(self)
        self._site.close("interrupted" if kind is KeyboardInterrupt else "stopped")

    def close(self) -> None:
        """Stop this workspace's runs, and end their processes. They revive on demand."""
        self._site.close()

    # Handles

    def repo(self, path: _Path = ".", grant: Access = ReadWrite) -> GitRepo:
        """A handle on a directory under the root."""
        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise ShepherdError(f"{path!r} is not a path.", "Give a directory under the workspace root.")
        full = (self.root / path).resolve()
        if not full.is_relative_to(self.root) or full.is_relative_to(self._site.directory) or not full.is_dir():
            raise ShepherdError(f"{path} is not a directory of {self.root}.", "Give a path under the workspace root.")
        if not isinstance(grant, Access):
            raise ShepherdError(f"{grant!r} is not a grant.", "Give ReadOnly, ReadWrite or ReadWrite.only(...).")
        return GitRepo(str(self.root), full.relative_to(self.root).as_posix(), grant)

    def network(self, *hosts: str) -> Network:
        """A handle on these hosts, or on any public host."""
        return Network(Hosts(*hosts).names)

    def system(self) -> System:
        return System()

    # Runs

    def open(self, *granted: Handle, name: str | None = None) -> Run:
        """A run with no task, which the caller drives. Unless a directory is granted, the whole root is."""
        from shepherd.runtime.binding import Binding
        from shepherd.runtime.handlers import current

        if wrong := [one for one in granted if not isinstance(one, Handle)]:
            raise ShepherdError(f"{wrong[0]!r} is not a handle.", "Pass ws.repo(...); name the run with name=...")
        granted += () if any(isinstance(one, GitRepo) for one in granted) else (self.repo(),)
        return self._begin(name, self._policy(granted), None, Binding(handlers=current()))

    def start(self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """Start a task, and give its run while it is still going."""
        run = self.prepare(task, *args, **kwargs)
        self._site.do(run.id, "resume", self._site.binding(run.id), here=True)
        return run

    def prepare(self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """A run of a task that is paused at step 0, ready to be forked or resumed."""
        from shepherd.runtime import references
        from shepherd.runtime.binding import Binding
        from shepherd.runtime.handlers import current
        from shepherd.runtime.task import Task, describe

        if not isinstance(task, Task):
            raise ShepherdError(f"{task!r} is not a task.", "Mark the function with @task.")
        arguments = references.found(task._signature.bind(args, kwargs), self._site)
        binding = Binding(task, arguments, task._options.get("model") or self._site.model, current())
        binding.require_model()
        policy = self._policy(tuple(arguments.values()))
        return self._begin(task._options.get("name"), policy, describe(task, arguments), binding)

    def run(self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """Run a task to its end. A failure is the run's status, not an exception."""
        return self.start(task, *args, **kwargs)._finish()

    def _policy(self, values: tuple[object, ...]) -> Policy:
        if any(isinstance(value, GitRepo) and value._root != str(self.root) for value in values):
            raise ShepherdError("A handle belongs to another workspace.", "Make it with this one's repo().")
        return handles.policy_of(values)

    def _begin(
        self, name: str | None, policy: Policy, spec: dict[str, Any] | None, binding: Binding, agent: tuple[str, ...] = ()
    ) -> Run:
        """Snapshot the user's files, and commit step 0."""
        import logging

        from shepherd.store.snapshot import snapshot

        site, store, run = self._site, self._site.store, new_run_id()
        if name is not None:
            store.check_name(name)
        store.keep_reserve()
        location.point(self.root, store.directory)
        if store.directory == self.root / location.NAME and location.in_git(self.root):
            say = "`git clean -x` would delete the runs in %s. `shepherd migrate` moves them to a safe place."
            logging.getLogger("shepherd").warning(say, store.directory)
        with store.batch() as batch:
            image = None
            if self._image:
                from shepherd.sandbox import unpack

                image = unpack.load(store, batch, self._image, site.progress)
            start = Start(str(self.root), policy, spec, int.from_bytes(os.urandom(6)), image, agent=agent)
            enforced = site.backend.enforcement(start)
            first = snapshot(store, batch, self.root, policy, site.progress, alone=bool(image))
            start = replace(start, outside=first.outside)
            oid, _ = write_commit(batch, None, start, Returned(), State(first.tree), Origin(), time=time.time())
            info = {"start": oid, "enforced": enforced, **binding.info()}
            with batch.publish():
                store.index_commit(oid, None, 0, run, None)
                stem = spec["name"] if spec else os.path.basename(agent[0]) if agent else "run"
                store.add_run(run, name, stem, oid, "paused" if spec else "open", info)
        site.bindings[run] = binding
        return Run(site, run)

    # The record

    def get(self, id_or_name: str) -> Run:
        return Run(self._site, self._site.row(id_or_name).id)

    def runs(self) -> list[Run]:
        """Every stored run, oldest first."""
        return [Run(self._site, row.id) for row in self._site.store.runs()] if self._site.exists else []

    def commit(self, ref: str | Commit) -> Commit:
        """A run's head, `RUN@8`, or the commit whose id starts with `ref`."""
        return self._site.commit(ref.id if isinstance(ref, Commit) else ref)

    def __repr__(self) -> str:
        return f"<Workspace {self.root}>"
