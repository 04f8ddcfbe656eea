"""A workspace: a directory of the user's, and the store of the runs that began from it."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ParamSpec, Self

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.history.history import History, open_history
from shepherd.models import Model
from shepherd.runtime.agent import loop
from shepherd.runtime.body import server
from shepherd.runtime.control import creating
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.engine.session import Session
from shepherd.runtime.run import Run
from shepherd.runtime.steering import Steering
from shepherd.runtime.tasks import ambient, handlers, handles
from shepherd.runtime.tasks import task as tasks
from shepherd.runtime.tasks.handles import GitRepo, Handle, Network, System
from shepherd.runtime.tasks.run_options import Tag, checked_tags, image_source
from shepherd.runtime.tasks.task import Task
from shepherd.runtime.tasks.threads import in_thread
from shepherd.sandbox.rootfs import unpack
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Start
from shepherd.trace.grants import Access, Hosts, ReadWrite
from shepherd.trace.outcomes import Failed, Returned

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
    """Open a directory for runs. It needs no set-up, and changes only when the user asks, as in `apply` or `undo`.

    `unenforced` lets runs go ahead on a host that cannot enforce their grants.
    """
    backend = (os.environ.get("SHEPHERD_BACKEND") or backend) if backend == "auto" else backend
    if backend not in BACKENDS:
        raise ShepherdError(f"There is no backend {backend!r}.", f"Choose one of: {', '.join(BACKENDS)}.")
    if model is not None:
        models.name_of(model)
    source = image_source(image) if image else None
    if source:
        unpack.locate(source)  # A wrong name is refused before there is a store.
    return Workspace(connect(open_history(root, store), model, backend, unenforced), source)


def connect(history: History, model: Model | str | None, backend: str, unenforced: bool) -> Dispatcher:
    """Put the runtime together. The engine is given what lies above it: `Run`, and the ways to run a task."""

    def run_task(frame: Frame) -> Returned | Failed:
        if frame.spec.get("agent"):
            from shepherd.runtime.program import runner

            return runner.run(frame)
        return (server.run if frame.spec["body"] else loop.run)(Steering(dispatcher, frame))

    dispatcher: Dispatcher = Dispatcher(
        Session(history, model, backend, unenforced, lambda run: Run(dispatcher, run)), run_task
    )
    return dispatcher


def start(task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
    """Start a separate run, and give it while it is still going.

    In a body it begins from the caller's files as they are now, with its handlers and no more than its grants.
    """
    link = ambient.link
    run: Run = link.start(task, args, kwargs) if link else ambient.workspace("sp.start()").start(task, *args, **kwargs)
    return run


class Workspace:
    """As a context manager, it is also where a plain call of a task runs. Leaving it stops its runs."""

    def __init__(self, dispatcher: Dispatcher, image: str | None) -> None:
        self._dispatcher, self._image = dispatcher, image
        self._session, self._history = dispatcher.session, dispatcher.history
        self._outer: list[ambient.Workspace | None] = []

    @property
    def root(self) -> Path:
        return self._history.root

    @property
    def backend(self) -> str:
        """`"overlay"` or `"copy"`."""
        return self._session.backend.name

    def __enter__(self) -> Self:
        self._outer.append(ambient.entered.get())
        ambient.entered.set(self)
        ambient.open_workspaces.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        ambient.entered.set(self._outer.pop())
        ambient.open_workspaces.remove(self)
        self._dispatcher.close("interrupted" if kind is KeyboardInterrupt else "stopped")

    def close(self) -> None:
        """Stop this workspace's runs, and end their processes. They revive on demand."""
        self._dispatcher.close()

    # Handles

    def repo(self, path: _Path = ".", grant: Access = ReadWrite) -> GitRepo:
        """A handle on a directory under the root."""
        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise ShepherdError(f"{path!r} is not a path.", "Give a directory under the workspace root.")
        full = (self.root / path).resolve()
        if not full.is_relative_to(self.root) or full.is_relative_to(self._history.directory) or not full.is_dir():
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

    def open(self, *granted: Handle, name: str | None = None, tags: Mapping[str, Tag] | None = None) -> Run:
        """A run with no task, which the caller drives. Unless a directory is granted, the whole root is.

        With `System` and no directory, it works in an image's own working directory, if that holds anything.
        """
        if wrong := [one for one in granted if not isinstance(one, Handle)]:
            raise ShepherdError(f"{wrong[0]!r} is not a handle.", "Pass ws.repo(...); name the run with name=...")
        in_image = self._image and any(isinstance(one, System) for one in granted)
        if not any(isinstance(one, GitRepo) for one in granted):
            granted += () if in_image and creating.has_own_files(self._session, str(self._image)) else (self.repo(),)
        return self._create(
            name, granted, Binding(handlers=handlers.current()), tags=checked_tags({} if tags is None else tags)
        )

    def start(self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """Start a task, and give its run while it is still going."""
        run = self.prepare(task, *args, **kwargs)
        self._dispatcher.call_here(run.id, Driver.resume, self._session.binding(run.id))
        return run

    def prepare(self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """A run of a task that is paused at step 0, ready to be forked or resumed."""
        tasks.require(task)
        arguments = self._session.look_up(task._signature.bind(args, kwargs))
        binding = Binding(task, arguments, tasks.model_for(task, self._session.model), handlers.current())
        binding.require_model()
        spec = tasks.describe(task, arguments)
        return self._create(task._options.get("name"), tuple(arguments.values()), binding, task=spec)

    def run(self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """Run a task to its end. A failure is the run's status, not an exception."""
        return self.start(task, *args, **kwargs)._finish()

    async def run_async(self, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """`run`, with the event loop left free. Cancelling it leaves the run interrupted, as Ctrl-C does."""
        import asyncio

        starting = asyncio.ensure_future(in_thread(lambda: self.start(task, *args, **kwargs)))
        try:
            return await (await asyncio.shield(starting))._through(("running", "paused"), None)
        except asyncio.CancelledError:
            run = await starting
            await in_thread(lambda: self._dispatcher.call(run.id, Driver.close, "interrupted", True))
            raise

    def _create(
        self, name: str | None, values: tuple[object, ...], binding: Binding, tags: Mapping[str, Tag] = {}, **fields: Any
    ) -> Run:
        """The run is granted the handles among `values`. `fields` are more of its `Start`."""
        if any(isinstance(value, GitRepo) and value._root != str(self.root) for value in values):
            raise ShepherdError("A handle belongs to another workspace.", "Make it with this one's repo().")
        start = Start(str(self.root), handles.policy_of(values), **fields)
        own = binding.task._options.get("image") if binding.task else None
        image = os.fspath(own) if own else self._image
        return Run(self._dispatcher, creating.from_directory(self._session, name, start, binding, image, tags))

    def load(self, path: _Path, *, name: str | None = None, trust: bool = False, max_size: int = 16 << 30) -> Run:
        """Add the run in a bundle to this workspace, once all of it is checked. It may unpack to `max_size` bytes.

        It can be read at once. Continuing with its network grant, its processes or its agent takes `trust`.
        """
        from shepherd.store.bundles import bundle

        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise ShepherdError(f"{path!r:.60} is not a path.", "Give a file that run.export() wrote.")
        if not (isinstance(max_size, int | float) and max_size > 0):
            raise ShepherdError(f"{max_size!r:.60} is not a size.", "Give a number of bytes above 0.")
        [record, *_] = bundle.load(self._history.store, Path(path), name=name, trust=trust, limit=max_size)
        return Run(self._dispatcher, record.id)

    # The record

    def get(self, id_or_name: str) -> Run:
        return Run(self._dispatcher, self._history.record(id_or_name).id)

    def runs(self, tags: Mapping[str, Tag] | None = None, status: str | Collection[str] | None = None) -> list[Run]:
        """The stored runs, oldest first: those that have all of `tags`, and that `status` or one of several."""
        found = self._history.matching(checked_tags({} if tags is None else tags), status)
        return [Run(self._dispatcher, record.id) for record in found]

    def commit(self, ref: str | Commit) -> Commit:
        """A run's head, `RUN@8`, or the commit whose id starts with `ref`."""
        return self._history.commit(ref.id if isinstance(ref, Commit) else ref)

    def __repr__(self) -> str:
        return f"<Workspace {self.root}>"
