"""What an apply would write, and applying no more than that."""

import os
from collections.abc import Sequence
from hashlib import sha256

from shepherd.errors import ShepherdError
from shepherd.history import reports
from shepherd.history.history import History
from shepherd.store.files.merge import Clash
from shepherd.store.runs import RunRecord
from shepherd.store.worktree import applying
from shepherd.store.worktree.applying import Applied, Options
from shepherd.trace import patch, tree
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit
from shepherd.trace.objects import Scratch, canonical
from shepherd.ui.content import TEXT, Json

_BESIDE = "~theirs"  # Where markers cannot show a conflict, the run's version is written under the name with this.


class Plan:
    """For a run's work up to `head`, however far the run has gone since."""

    def __init__(self, history: History, run: RunRecord, head: Commit) -> None:
        self._history, self._run, self._trace = history, run, history.trace(run).to(head)
        if self._trace.ids[0] != run.info.start or reports.shared(history, run, head) < head.step:
            raise ShepherdError(f"The run {run.name} no longer has that step.", "Read its changes again.")

    def _apply(self, options: Options) -> Applied:
        return applying.apply(self._history.store, self._history.root, self._run, self._trace, options)

    def show(self) -> Json:
        found = self._apply(Options(markers=True, dry_run=True))
        clashes = {one.path: one for one in found.conflicts}
        written = {one.path for one in found.changes}
        files = [one for one in found.changes if one.path.partition(_BESIDE)[0] not in clashes]
        conflicts = [
            {"path": path, "reason": one.reason, "diff": self._versions(one), "beside": path + _BESIDE in written}
            for path, one in clashes.items()
        ]
        listed = {"files": [{"path": one.path, "kind": one.kind} for one in files], "conflicts": conflicts}
        return listed | {"step": self._trace.head.step, "id": sha256(canonical(listed).encode()).hexdigest()}

    def _versions(self, clash: Clash) -> str:
        """From the user's file to the run's, as a diff."""
        sink = Scratch(self._history.store.objects)
        ours, theirs = (
            None if text is None else tree.Entry(tree.FILE, 0o644, sink.put(text), len(text))
            for text in (clash.ours, clash.theirs)
        )
        return patch.patch(sink, Change(os.path.basename(clash.path), "modified", ours, theirs), False)[: TEXT // 10]

    def carry_out(self, shown: str, paths: Sequence[str], markers: bool) -> Applied:
        """All of it, or only `paths`. `shown` is the id that `show` gave, if the plan has to be that one still."""
        if shown and shown != self.show()["id"]:
            raise ShepherdError("Your files have changed since this list was made.", "Nothing was applied. Read it again.")
        options = Options(paths=paths or None, markers=markers)
        if paths:
            written = [one.path for one in self._apply(options._replace(dry_run=True)).changes]
            chosen = set(paths)
            if more := [path for path in written if not {path, path.partition(_BESIDE)[0]} & chosen]:
                raise ShepherdError(f"Those files cannot be applied without {patch.listed(more)}.", "Choose these too.")
        return self._apply(options)
