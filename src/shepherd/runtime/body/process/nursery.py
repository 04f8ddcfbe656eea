"""The first task process. It imports what every body needs, and each body begins as a fork of it."""

import asyncio
import gc
import os
import pickle
import socket
import sys
import traceback
from importlib import import_module
from typing import Any

import shepherd
from shepherd.errors import ShepherdError
from shepherd.runtime.body.process import clients
from shepherd.runtime.body.process.link import Link
from shepherd.runtime.tasks import ambient, values
from shepherd.trace.outcomes import Failed, Returned


def main(fd: int) -> None:
    import_module("shepherd._exports")
    values.validate(int, 0, "")  # Has Pydantic load its parts.
    gc.freeze()
    os.environ.pop("GLIBC_TUNABLES", None)  # It was for this process, and not for what a body starts.
    os.set_inheritable(fd, False)
    link = Link()
    start = link.wait_to_be_copied(socket.socket(fileno=fd), outlived=False)
    try:
        link.end(Returned(_run(link, start)))
    except BaseException as error:
        link.end(_failure(error))


def _run(link: Link, start: dict[str, Any]) -> Any:
    sys.path[:] = start["path"]
    link.clock.install(start["seed"])
    clients.install(link)
    try:
        task, arguments = pickle.loads(start["task"])
    except Exception as error:
        hint = "What it uses must be importable, or be defined in the task's own file."
        raise ShepherdError(f"The task cannot be loaded in its process: {type(error).__name__}: {error}.", hint) from None
    link.clock.take()
    link.plain("enter")
    ambient.link = link
    args, kwargs = task._signature.spread(arguments)
    value = task._function(*args, **kwargs)
    return task._signature.dump_result(asyncio.run(value) if task._async else value)


def _failure(error: BaseException) -> Failed:
    failed = Failed.of(error)
    ours = os.path.dirname(shepherd.__file__), os.path.dirname(os.__file__), "<frozen"
    places = [place for place in traceback.extract_tb(error.__traceback__) if not place.filename.startswith(ours)]
    if failed.hint or not places:
        return failed
    last = places[-1]
    where = f"line {last.lineno}" if last.filename.startswith("<") else f"{last.filename}:{last.lineno}"
    return Failed(failed.error, failed.message, f"It was raised in {last.name}, at {where}.")
