"""Bringing back a program whose memory was not kept: it is run again from its start, on the replies in the record."""

from collections.abc import Sequence

from shepherd.errors import ShepherdError
from shepherd.runtime.engine import relaying
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.program import home
from shepherd.runtime.program.inbox import Held
from shepherd.runtime.program.process import Process
from shepherd.runtime.step.recorder import Recorder
from shepherd.trace import changes, summary, tree
from shepherd.trace.commit import Commit, asked, is_turn, state
from shepherd.trace.effects import ModelCall
from shepherd.trace.objects import Source
from shepherd.trace.outcomes import ShellResult

_HINT = "A fork keeps the program's memory on the overlay backend with CRIU: see `shepherd doctor`."


def catch_up(frame: Frame, process: Process, steps: Sequence[Commit]) -> None:
    """Leave the program waiting as it did after `steps`, with the head's files. The caller has the turn."""
    recorder, name = frame.execution.recorder, frame.spec["name"]
    sandbox, before = recorder.sandbox, steps[0].parent
    why = sandbox.why_restored if sandbox.restored in ("lost", "restarted") else "it did not ask again"
    if outside := next((step for step in steps if summary.outside(step)), None):
        cause = f"{name} cannot be revived ({why}), and to run it again would repeat the network traffic of"
        raise ShepherdError(f"{cause} step {outside.step}.", f"Fork a step before that. {_HINT}")

    def request(turn: Commit | None, step: Commit) -> Held:
        call = asked(turn) if turn else None
        if held := process.wait(call if isinstance(call, ModelCall) else None):
            return held
        did = "asked for something else" if process.inbox else "ended"
        cause = f"{name} cannot be revived ({why}). Run again on its recorded replies, it {did} by step {step.step}."
        raise ShepherdError(cause, f"Fork an earlier step. {_HINT}")

    assert before
    sandbox.dirty = True
    sandbox.restore(recorder.batch, state(before), recorder.store.anchor(before.id))
    kept, sandbox.no_images = sandbox.no_images, "the program is being run again"
    try:
        process.start()
        turn = None
        for step in steps[1:]:
            if is_turn(step):
                turn = step
            elif turn and step.parent and isinstance(step.outcome, ShellResult):
                held = request(turn, step)
                _take_files(recorder, step.parent)
                process.inbox.answer(held, relaying.response(held.request, turn))
        request(None, steps[-1])
        process.output(ended=False)  # The record has it.
        _take_files(recorder, recorder.trace.head)
    finally:
        sandbox.no_images = kept
    sandbox.state = sandbox.state._replace(shell=state(recorder.trace.head).shell)
    sandbox.restored, sandbox.why_restored, sandbox.fates = "restarted", f"{name} was run again, as {why}", []


def _take_files(recorder: Recorder, commit: Commit) -> None:
    """Commands may not do the same twice, and the user may have made steps. The program keeps its own home and /tmp."""
    batch, sandbox, start = recorder.batch, recorder.sandbox, recorder.start
    sandbox.dirty = True
    now = sandbox.capture(batch).tree
    scratch = [changes.SYSTEM + b"/tmp", changes.SYSTEM + b"/var/tmp"] if start.image else [changes.TMP]
    own = {path: tree.lookup(batch, now, path) for path in (home.place(start), *scratch)}
    target = tree.graft(batch, state(commit).tree, own)
    # A system holds only what differs from the files beneath it, so not every difference can be written through its mount.
    left = [change for change in _in_system(batch, now, target) if not _is_plain(change)]
    if not left:
        sandbox.put(batch, target)
        sandbox.dirty = True
        left = _in_system(batch, sandbox.capture(batch).tree, target)
    sandbox.release(may_move=False)
    if left:
        cause = f"The program was run again, and /{left[0].path} cannot be made as it was at step {commit.step}."
        raise ShepherdError(cause, f"Fork an earlier step. {_HINT}")


def _in_system(source: Source, *worlds: str) -> list[changes.Change]:
    old, new = (tree.inside(tree.child(source, world, changes.SYSTEM)) for world in worlds)
    return list(changes.changes(source, old, new))


def _is_plain(change: changes.Change) -> bool:
    return not any(entry.kind in (tree.WHITEOUT, tree.OPAQUE) for entry in (change.before, change.after) if entry)
