"""What the page asks and does. It is the page's own, and no public interface."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shepherd.errors import ShepherdError
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.runtime.workspace import Workspace
from shepherd.ui.content import Json
from shepherd.ui.plans import Plan
from shepherd.ui.previews import Previews
from shepherd.ui.reading import Reading

ROUTES = {"runs", "facts", "changes", "compare", "rows", "place", "neighbour", "outline", "prompts", "span"}
ROUTES |= {"step", "results", "browse", "blame", "history", "search"}
ROUTES |= {"say", "fork", "revert", "resume", "pause", "stop", "preview", "unpreview", "bisect"}
ROUTES |= {"plan", "apply", "unapply", "undo", "redo", "sync"}


class Api(Reading):
    """Adds the routes that change something. `resume` resumes a run in this process."""

    def __init__(self, ws: Workspace, resume: Callable[[Run], object] = Run.resume) -> None:
        super().__init__(ws)
        self._resume, self._previews = resume, Previews()

    def close(self) -> None:
        self._previews.close_all()

    @contextmanager
    def _steered(self, run: str) -> Iterator[Run]:
        """Afterwards the run is let go, unless it is at work, so that a terminal can take it up."""
        found = self._ws.get(run)
        try:
            yield found
        finally:
            if driver := internal.dispatcher(found).local(found.id):
                driver.close_if_idle()

    def _resumed(self, run: Run) -> str:
        """Why it could not continue, if so. The fork or the note stands, so this is no failure."""
        try:
            self._resume(run)
        except ShepherdError as error:
            return f"It could not continue. {error}"
        return ""

    def say(self, run: str, text: str, resume: bool) -> Json:
        with self._steered(run) as found:
            found.say(text)
            return {"warning": self._resumed(found) if resume and found.status not in ("running", "open") else ""}

    def fork(self, run: str, ref: str, name: str, text: str, resume: bool) -> Json:
        source, commit = self._ws.get(run), self._ws.commit(ref)
        with _warnings() as said, self._steered(source.fork(commit, name.strip() or None).id) as fork:
            warnings = [said["warning"]]
            if text.strip():
                fork.say(text)
            if resume and fork.status == "paused":
                warnings.append(self._resumed(fork))
        return {"run": fork.id, "name": fork.name, "warning": " ".join(filter(None, warnings))}

    def revert(self, run: str, ref: str) -> Json:
        with self._steered(run) as found, _warnings() as said:
            found.revert(self._ws.commit(ref))
        return said

    def resume(self, run: str) -> Json:
        with self._steered(run) as found:
            self._resume(found)
        return {}

    def pause(self, run: str) -> Json:
        self._ws.get(run).pause()
        return {}

    def stop(self, run: str) -> Json:
        self._ws.get(run).stop()
        return {}

    def preview(self, run: str, ref: str, port: int) -> Json:
        return {"url": self._previews.url(self._ws.get(run), self._ws.commit(ref), port)}

    def unpreview(self, ref: str) -> Json:
        self._previews.close(self._ws.commit(ref).id)
        return {}

    def bisect(self, run: str, command: str) -> Json:
        found = self._ws.get(run).bisect(command)
        return {"id": found.id, "step": found.step}

    # The user's directory

    def _plan(self, run: str, head: str) -> Plan:
        return Plan(self._history, self._history.record(run), self._ws.commit(head or run))

    def plan(self, run: str, head: str) -> Json:
        with _warnings() as said:
            return self._plan(run, head).show() | said

    def apply(self, run: str, head: str = "", paths: Sequence[str] = (), markers: bool = False, plan: str = "") -> Json:
        with _warnings() as said:
            return {"files": len(self._plan(run, head).carry_out(plan, paths, markers).changes)} | said

    def unapply(self, run: str) -> Json:
        with _warnings() as said:
            return {"files": len(self._ws.get(run).unapply())} | said

    def undo(self, run: str, prompt: int, before: str, files_only: bool) -> Json:
        """Only if the last prompt is still the one that was shown: number `prompt`, which came after `before`."""
        with self._steered(run) as found, _warnings() as said:
            asked = found.prompts
            if len(asked) != prompt or [one.before.id for one in asked[-1:]] != [before]:
                raise ShepherdError(f"That is no longer the last prompt of {found.name}.", "Cancel, and choose Undo again.")
            return internal.undo(found, 1, files_only) | said

    def redo(self, run: str) -> Json:
        with self._steered(run) as found, _warnings() as said:
            return internal.redo(found) | said

    def sync(self, run: str, markers: bool) -> Json:
        with self._steered(run) as found, _warnings() as said:
            commit = found.sync(markers)
            return {"files": len(commit.changes) if commit else 0} | said


@contextmanager
def _warnings() -> Iterator[Json]:
    """Gathers what this thread logs as `warning`, since whoever uses the page does not watch the terminal."""
    said, texts, thread = {"warning": ""}, dict[str, None](), threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.WARNING:
            texts[record.getMessage()] = None
            said["warning"] = "\n".join(texts)
        return True

    logger = logging.getLogger("shepherd")
    logger.addFilter(note)
    try:
        yield said
    finally:
        logger.removeFilter(note)
