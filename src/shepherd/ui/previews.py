"""A step's servers, brought back in a throwaway fork for a browser to open."""

import secrets
import threading
from contextlib import ExitStack
from typing import NamedTuple

from shepherd.errors import ShepherdError
from shepherd.runtime import internal
from shepherd.runtime.control.forwarding import Forward
from shepherd.runtime.run import Run
from shepherd.trace.commit import Commit

_MOST = 4


class _Preview(NamedTuple):
    """Its `host` is its own, and not only its port: cookies and service workers would outlast it, and reach other ports."""

    fork: Run
    host: str
    forwards: dict[int, Forward]
    cleanup: ExitStack


class Previews:
    """One for each step, of which the oldest is closed when there are too many."""

    def __init__(self) -> None:
        self._open: dict[str, _Preview] = {}
        self._lock = threading.RLock()

    def url(self, run: Run, commit: Commit, port: int) -> str:
        with self._lock:
            if commit.id not in self._open:
                for oldest in list(self._open)[: 1 - _MOST]:
                    self.close(oldest)
                cleanup, host = ExitStack(), f"step-{commit.step}-{secrets.token_hex(4)}.localhost"
                self._open[commit.id] = _Preview(cleanup.enter_context(internal.throwaway(run, commit)), host, {}, cleanup)
            fork, host, forwards, cleanup = self._open[commit.id]
            try:
                if port not in forwards:
                    _require_server(fork, commit, port)
                    forwards[port] = fork.forward(port)
                    cleanup.callback(forwards[port].close)
            except ShepherdError:
                if not forwards:
                    self.close(commit.id)
                raise
            return f"http://{host}:{forwards[port].port}/"

    def close(self, commit: str) -> None:
        with self._lock:
            if preview := self._open.pop(commit, None):
                preview.cleanup.close()

    def close_all(self) -> None:
        for commit in list(self._open):
            self.close(commit)


def _require_server(fork: Run, commit: Commit, port: int) -> None:
    """Where runs share the host's network, the port may be another run's."""
    if fork.restored.processes == "none" or not any(port in one.ports for one in fork.processes()):
        cause = f"Nothing of step {commit.step} came back to listen on port {port}."
        raise ShepherdError(cause, "Fork the step, and see `shepherd logs` of the fork.")
