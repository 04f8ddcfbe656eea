"""Work on caches that no caller should wait for. Losing it, to a kill or an error, costs only space or speed."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from shepherd.errors import ShepherdError

_BACKLOG = 32  # Past this the caller does its own, since each job may hold descriptors and mounts.
_GRACE = 0.025  # Seconds. A command often follows at once, and should not have to share the processor.
_jobs: deque[Callable[[], object]] = deque()
_done = threading.Condition()
_given = _awaited = 0


def later(job: Callable[[], object]) -> None:
    global _given
    with _done:
        if len(_jobs) < _BACKLOG:
            _jobs.append(job)
            _given += 1
            if len(_jobs) > 1:
                return
            with suppress(RuntimeError):  # No thread can start while Python exits.
                threading.Thread(target=_work, name="shepherd-janitor").start()
                return
            _jobs.pop()
    with suppress(OSError, ShepherdError):
        job()


def _work() -> None:
    with _done:
        _done.wait_for(lambda: _awaited > _given - len(_jobs), _GRACE)
    more = True
    while more:
        try:
            _jobs[0]()
        except (OSError, ShepherdError):
            pass
        except Exception:
            logging.getLogger("shepherd").exception("Tidying a cache failed.")
        with _done:
            _jobs.popleft()
            more = bool(_jobs)
            _done.notify_all()


def wait() -> None:
    """Until all that was asked for so far is done."""
    global _awaited
    with _done:
        asked = _awaited = _given
        _done.notify_all()
        _done.wait_for(lambda: _given - len(_jobs) >= asked)


def _forget() -> None:
    global _done
    _done = threading.Condition()
    _jobs.clear()


os.register_at_fork(after_in_child=_forget)
