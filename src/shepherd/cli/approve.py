"""A person as the handler: each staged write is shown as a diff, and lands only if they say so."""

import os
import select
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from shepherd.cli import output, render
from shepherd.cli.watch import Watcher
from shepherd.errors import Denied
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.runtime.tasks.handlers import handle
from shepherd.trace import summary
from shepherd.trace.changes import Change
from shepherd.trace.effects import Effect
from shepherd.trace.patch import patch

NAME = "approval on Effect"
_SHOWN = 200  # Lines of a diff, until the person asks for the rest.


class Person:
    """It asks on the task's own thread, and gives up when the task is halted, so that Ctrl-C and `stop` work."""

    def __init__(self) -> None:
        self._attending = threading.Event()
        self._always = False
        self._typed = b""

    def installed(self) -> AbstractContextManager[None]:
        return handle(Effect, self.approval)

    def attend(self, run: Run, watcher: Watcher) -> None:
        self._run, self._watcher = run, watcher
        self._attending.set()

    def approval(self, effect: Effect, proceed: Callable[[Effect], Any]) -> Any:
        outcome = proceed(effect)
        if outcome.changes and not self._always:
            if not self._attending.wait(30):
                raise Denied("Nobody is there to approve this change.")
            with self._watcher.terminal:
                self._watcher.catch_up()
                self._decide(effect, outcome.changes)
        return outcome

    def _decide(self, effect: Effect, changes: Sequence[Change]) -> None:
        driver = internal.dispatcher(self._run).local(self._run.id)
        assert driver
        execution = driver.execution
        text = "".join(patch(driver.recorder.batch, change, binary=False) for change in changes)
        lines = render.diff(text, sys.stderr).split("\n")
        output.note(f"\n{output.clean(' '.join(summary.heading(effect)))}", "bold")
        if len(changes) > 1 or not text:
            output.note(render.changes(changes, _SHOWN, sys.stderr))
        output.note("\n".join(lines[:_SHOWN]))
        rest = lines[_SHOWN:]
        while True:
            more = f", [m]ore ({output.count(len(rest), 'line')})" if rest else ""
            question = f"Keep this? [y]es, [n]o (then a reason, if you like), [a]ll from now on{more}: "
            answer = self._ask(question, lambda: bool(execution and execution.halted))
            word, _, reason = answer.strip().partition(" ")
            word = word.lower().rstrip(",:.")
            if word in ("n", "no"):
                raise Denied(f"The user refused this change{f': {reason.strip()}' if reason else '.'}", "It was undone.")
            if word in ("y", "yes", "a", "all") and not reason:
                self._always = word in ("a", "all")
                return
            if word in ("m", "more") and rest:
                output.note("\n".join(rest))
                rest = []

    def _ask(self, question: str, halted: Callable[[], bool]) -> str:
        terminal = os.isatty(0)
        if terminal:
            import termios

            termios.tcflush(0, termios.TCIFLUSH)  # What was typed before the diff came up is no answer to it.
        print(output.paint(question, "bold cyan", sys.stderr), end="", file=sys.stderr, flush=True)
        while b"\n" not in self._typed:
            if halted():
                output.note("")
                raise Denied("The run was stopped.")
            if select.select([0], [], [], 0.05)[0]:
                self._typed += os.read(0, 4096) or (b"\n" if self._typed else b"no nobody is there to approve it\n")
        answer, _, self._typed = self._typed.partition(b"\n")
        if not terminal:
            output.note(output.line(answer.decode(errors="replace")))
        return answer.decode(errors="replace")
