"""An executor that runs calls on a Ray cluster. Ray schedules and retries them; this only carries their runs."""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from shepherd.errors import ShepherdError
from shepherd.integrations import shipping
from shepherd.runtime.control.dispatcher import Dispatcher

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise ShepherdError("A cluster needs Ray.", "Install Shepherd's `ray` extra.") from None

__all__ = ["RayExecutor"]

P = ParamSpec("P")
R = TypeVar("R")
_PIECE = 32 << 20
_REMEMBERED = 200_000  # Commits whose node is known.


class _Home:
    """An actor beside the caller's store, from which nodes fetch what they lack."""

    def pieces(self, directory: Path, heads: list[str], have: list[str]) -> list[Any]:
        with tempfile.TemporaryFile(dir=directory) as file:
            shipping.send(directory, heads, have, file)
            file.seek(0)
            return [ray.put(piece) for piece in iter(lambda: file.read(_PIECE), b"")]


def _work(job: shipping.Job, stores: str, home: Any, directory: Path) -> tuple[str, shipping.Result]:
    node = ray.get_runtime_context().get_node_id()
    own = Path(stores).expanduser().resolve() / node[:16]

    def fetch(heads: list[str], have: list[str]) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=own)  # noqa: SIM115
        for piece in ray.get(home.pieces.remote(directory, heads, have)):
            file.write(ray.get(piece))
        file.seek(0)
        return file

    return node, shipping.work(job, own, fetch)


class RayExecutor(futures.Executor):
    """Give it as `executor=`, after `ray.init` on a node of the cluster.

    Each node keeps a store of its own under `stores`. `options` are those of a Ray task, such as `num_cpus`.
    """

    def __init__(self, stores: str | os.PathLike[str] = "~/.cache/shepherd/nodes", **options: Any) -> None:
        if not ray.is_initialized():
            raise ShepherdError("Ray is not connected.", 'Call ray.init("auto") first, on a node of the cluster.')
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3)(_Home)
        self._home = actor.options(scheduling_strategy=here, max_concurrency=8).remote()
        task: Any = ray.remote(_work)
        self._task, self._options, self._stores = task, options, os.fspath(stores)
        self._landing = futures.ThreadPoolExecutor(1)
        self._made_on: OrderedDict[str, str] = OrderedDict()
        self._going: set[futures.Future[Any]] = set()
        self._mutex = threading.Lock()

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[R]:
        """Call `fn` on a node. The runs among its arguments go with it, and those that it makes or moves come home."""
        if self._home is None:
            raise ShepherdError("The executor has been shut down.", "Make a new one.")
        dispatcher, job = shipping.pack(fn, args, kwargs)
        options = self._options
        if warm := next(filter(None, (self._made_on.get(oid) for line in job.lines for oid in reversed(line))), None):
            near = NodeAffinitySchedulingStrategy(warm, soft=True, _spill_on_unavailable=True)
            options = {"scheduling_strategy": near} | options
        ref = self._task.options(**options).remote(job, self._stores, self._home, dispatcher.history.directory)
        future: futures.Future[R] = futures.Future()

        def ended(_: object) -> None:
            with self._mutex:
                self._going.discard(future)
            if future.cancelled():
                ray.cancel(ref)

        with self._mutex:
            self._going.add(future)
        future.add_done_callback(ended)
        ref.future().add_done_callback(
            lambda far: future.cancelled() or self._landing.submit(self._land, dispatcher, job, far, future)
        )
        return future

    def _land(
        self, dispatcher: Dispatcher, job: shipping.Job, far: futures.Future[Any], future: futures.Future[Any]
    ) -> None:
        if not future.set_running_or_notify_cancel():
            return
        error: BaseException | None
        try:
            node, result = far.result()
            value, error = shipping.land(dispatcher, job, result)
            sent = {oid for line in job.lines for oid in line}
            self._made_on |= {
                oid: node for row in result.rows for oid in dispatcher.history.store.ancestry(row.head) if oid not in sent
            }
            while len(self._made_on) > _REMEMBERED:
                self._made_on.popitem(last=False)
        except ray.exceptions.RayError as failure:
            cause = getattr(failure, "cause", failure)
            hint = "Its runs are as they were. See that each node has Shepherd and your code, and try again."
            error = cause if isinstance(cause, ShepherdError) else ShepherdError(f"The call failed on Ray: {cause}", hint)
        except Exception as failure:
            error = failure
        if error:
            future.set_exception(error)
        else:
            future.set_result(value)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._mutex:
            going, self._home = list(self._going), None  # The actor ends with the last call that holds it.
        going = [future for future in going if not (cancel_futures and future.cancel())]
        if wait:
            futures.wait(going)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is not None)
