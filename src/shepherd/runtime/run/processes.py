"""A run's background processes."""

from __future__ import annotations

from shepherd.runtime.control import inspecting
from shepherd.runtime.control.forwarding import Forward
from shepherd.runtime.run.stored import Stored
from shepherd.runtime.verbs.declaration import require_writable
from shepherd.sandbox.checkpoint import processes as background
from shepherd.trace.commit import state


class Processes(Stored):
    def _report(self, *, ended: bool) -> background.Report:
        """As they are now if they are up, and else as at the head. With `ended`, as at the last step that had any."""
        live = self._dispatcher.call(self.id, inspecting.look) if self._dispatcher.is_held(self.id) else None
        if live and (live["logs"] or not ended):
            return live
        steps = reversed(self._trace) if ended else [self.head]
        oid = next(filter(None, (state(commit).processes for commit in steps)), None)
        return background.read(self._history.store.objects, oid) if oid else {"processes": [], "logs": []}

    def processes(self) -> list[background.Process]:
        """The background processes: as they are now if they are up, and otherwise as at the head."""
        return background.listed(self._report(ended=False))

    def logs(self) -> list[background.Output]:
        """The end of what background processes wrote after the commands that started them had returned."""
        return background.outputs(self._report(ended=True))

    def forward(self, port: int, local: int = 0) -> Forward:
        """Open one of the run's ports on this machine's loopback, at the result's `.port`, until that is closed."""
        require_writable(self, "forward")
        return Forward(self._dispatcher, self.id, port, local)
