"""Live progress: each step as it is committed, and below them what the run is doing now."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shepherd.cli import output, render
from shepherd.errors import Damaged
from shepherd.history import events, reports
from shepherd.history.history import History
from shepherd.trace import export, summary

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TICK = 0.05


class Watcher:
    """Prints the steps after `since`. Whoever else needs the terminal holds `terminal`."""

    def __init__(self, history: History, run: str, since: int, *, to_stdout: bool = False, as_json: bool = False) -> None:
        self._history, self._run, self.terminal = history, run, threading.RLock()
        self._seen = history.trace(history.record(run))[since] if since >= 0 else None
        self._stream, self._as_json = sys.stdout if to_stdout else sys.stderr, as_json

    def follow(self, going: Callable[[], bool]) -> None:
        while True:
            more = going()
            if self.terminal.acquire(blocking=not more):
                try:
                    self.catch_up()
                    output.status(self._doing() if more else "")
                finally:
                    self.terminal.release()
            if not more:
                return
            time.sleep(_TICK)

    def catch_up(self) -> None:
        history, record, seen = self._history, self._history.record(self._run), self._seen
        if seen and seen.id == record.head:
            return
        trace, kept = history.trace(record), reports.shared(history, record, seen) if seen else -1
        if seen and kept < seen.step:
            self._print(
                {"revert": trace[kept].id, "step": kept}, output.paint(f"↩ back to step {kept}", "yellow", self._stream)
            )
        for commit in trace[kept + 1 :]:
            self._print(
                export.outline(commit) if self._as_json else None, render.step(commit, digits=3, stream=self._stream)
            )
        self._seen = trace.head

    def _print(self, data: object, text: str) -> None:
        output.status("")
        if self._as_json:
            output.print_json(data)
        else:
            print(text, file=self._stream, flush=True)

    def _doing(self) -> str:
        if not output.is_terminal(sys.stderr):
            return ""
        status, name = self._history.status(self._run), self._history.record(self._run).name
        if status != "running":
            return f"    {status}" + f"; `shepherd resume {name}` continues it" * (status == "paused")
        spinner = _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]
        with suppress(Damaged):  # It has its commit by now, and `gc` took the record.
            pending = events.intents(self._history.store, self._run)
            if key := max((key for key, (_, effect) in pending.items() if effect.kind != "say"), default=""):
                waited = f"{time.time() - int(key) / 1e9:.0f} s" if key.isdigit() else ""
                return f"{spinner} {waited} {' '.join(summary.heading(pending[key][1]))}"
        return spinner
