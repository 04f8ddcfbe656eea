"""What a task does to other runs. Each is a `FunctionCall` of its own run, so it is recorded and can be handled."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shepherd import models
from shepherd.errors import Denied, ShepherdError
from shepherd.history import diffs
from shepherd.runtime.control import creating
from shepherd.runtime.control.dispatcher import Dispatcher
from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.engine.driver import Driver
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.run import Run
from shepherd.runtime.tasks import references
from shepherd.runtime.tasks.handlers import using
from shepherd.runtime.tasks.handles import policy_of
from shepherd.runtime.tasks.run_options import require_image
from shepherd.runtime.tasks.task import Task, describe, model_for
from shepherd.runtime.verbs import results
from shepherd.runtime.verbs.declaration import VERBS, Verb
from shepherd.store.runs import RunInfo
from shepherd.trace import changes, tree
from shepherd.trace.commit import Commit
from shepherd.trace.effects import FunctionCall
from shepherd.trace.grants import within
from shepherd.trace.outcomes import Failed, Outcome, Returned

MAX_DEPTH = 20
_POLL = 0.02


class Steering:
    """The runs within reach of one call of a task."""

    def __init__(self, dispatcher: Dispatcher, frame: Frame) -> None:
        self.dispatcher, self.frame = dispatcher, frame
        self._history, self._recorder = dispatcher.history, frame.execution.recorder

    def reach(self, run: Run) -> Run:
        """A run that the task holds, as the driver can use it."""
        record, own = self._history.record(run.id), self._history.record(self._recorder.run)
        if own.info.imported and record.info.maker != self.frame.mark:
            raise Denied(f"An imported run has no say over {record.name}.", "Start the task anew, and pass it that run.")
        if record.id == own.id:
            raise Denied("A task cannot watch or steer its own run.", "Give it another run.")
        return Run(self.dispatcher, record.id)._granted(run._writable is not False, record.name)

    def do(self, verb: Verb, run: Run, /, *args: Any, **kwargs: Any) -> Any:
        """The runs that a task makes get its handlers and its mark. Those that it only steers keep their own."""
        makes_runs, theirs = verb.result in (results.NEW_RUN, results.NEW_RUNS), run._record.info.handlers
        with using([one for one in self._recorder.handlers if makes_runs or one.name in theirs]):
            value = verb.method(run, *args, **kwargs)
        if makes_runs:
            with self._history.store.db.transaction():
                for made in value if isinstance(value, list) else [value]:
                    self._history.store.update_info(made.id, lambda info: info._replace(maker=self.frame.mark))
        return value

    def until(self, run: Run, moved: Callable[[], bool], timeout: float | None) -> Callable[[], bool]:
        """A test for `Execution.perform` to wait on: the run has stopped running, or `moved`, or the time is up."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

        def ready() -> bool:
            try:
                return moved() or time.monotonic() >= deadline or self.reach(run).wait(_POLL).status != "running"
            except ShepherdError:  # The effect itself reports it.
                return True

        return ready

    def mergeable(self, other: Run, everything: bool) -> str:
        """The commit to merge: the run may move on. A merge into a task's own files passes no jail, so it is checked."""
        trace, frame = other._trace, self.frame
        for change in diffs.changes(self._history.store, trace, everything):
            if not frame.policy.access(change.path):
                cause = f"{other.name} changes {change.path}, which {frame.spec['name']} may not write."
                raise Denied(cause, "Check the task's grants.")
        return trace.head.id

    # A body's requests

    def perform(self, name: str, run: Run, given: Mapping[str, Any], **by: Any) -> Commit:
        """A verb that a body called, as a step."""
        effect = FunctionCall(f"run_{name}", {"run": run.name} | {key: _shown(value) for key, value in given.items()})

        def do(chosen: FunctionCall) -> Any:
            same = {key: given[key] for key in given if chosen.arguments.get(key) == effect.arguments[key]}
            arguments = chosen.arguments | same
            wanted = arguments.pop("run")
            target = self.reach(run if wanted == run.name else Run(self.dispatcher, self._history.record(wanted).id))
            if "other" in same:
                if not isinstance(same["other"], Run):
                    raise ShepherdError(
                        f"{same['other']!r:.60} is not a run.", "Give a run that the task holds, not its name."
                    )
                arguments["other"] = self.reach(same["other"])
            ref = arguments.get("at", arguments.get("to"))
            if isinstance(ref, str) and not self._history.commit(ref).id.startswith(ref):
                raise Denied(f"A task cannot reach {ref} by its name.", "Give a step number, a commit or its id.")
            if arguments.get("unguarded"):
                raise Denied(f"A task cannot take the handlers off {target.name}.", "Leave `unguarded` out.")
            return self._answer(name, target, arguments)

        ready = None
        if name == "wait":
            ready = self.until(run, lambda: False, given["timeout"])
        elif name == "events":
            ready = lambda: self._has_more(run, given["after"])  # noqa: E731
        return self.frame.execution.perform(self.frame, effect, _outcome_of(do), ready=ready, **by)

    def _answer(self, name: str, run: Run, arguments: dict[str, Any]) -> Any:
        if name == "wait":  # The waiting is over by now.
            return run.status
        if name == "mergeable":
            return self.mergeable(run, arguments["all"])
        if name == "events":
            going, trace, after = self.dispatcher.is_driven(run.id), run.trace, arguments["after"]
            return [trace[min(after, len(trace) - 1)].id if isinstance(after, int) else after, trace[-1].id, going]
        if name not in VERBS:
            raise ShepherdError(f"A run has no verb `{name}`.", "See the documentation of `Run`.")
        verb = VERBS[name]
        if verb.binary:
            arguments[verb.binary] = results.unpack(arguments[verb.binary])
        return verb.result.encode(self.do(verb, run, **arguments))

    def _has_more(self, run: Run, after: int | str) -> bool:
        try:
            head = self.reach(run).head
        except ShepherdError:
            return True
        has_moved = head.step > after if isinstance(after, int) else head.id != after
        if has_moved or not self.dispatcher.is_driven(run.id):
            return True
        time.sleep(_POLL)
        return False

    def perform_start(self, task: Task[..., Any], arguments: dict[str, Any], **by: Any) -> Commit:
        """`sp.start` in a body, as a step."""
        task, arguments = self.frame.subtask(task, arguments)
        ours = references.placeless(task._signature.dump(arguments))
        effect = FunctionCall("run_start", {"task": _shown(task), "arguments": ours})

        def do(chosen: FunctionCall) -> Any:
            if chosen.arguments["task"] != effect.arguments["task"]:
                raise ShepherdError("A handler cannot start another task in its place.", "Change only its arguments.")
            theirs, given = chosen.arguments["arguments"], arguments
            if theirs != ours:
                same = {name: arguments[name] for name in arguments if theirs.get(name) == ours[name]}
                given = self.dispatcher.session.look_up(task._signature.load(theirs, str(self._history.root), same))
            return results.NEW_RUN.encode(self.start(task, given))

        return self.frame.execution.perform(self.frame, effect, _outcome_of(do), **by)

    def start(self, task: Task[..., Any], arguments: dict[str, Any]) -> Run:
        """A separate run from the caller's files as they are now, with its handlers and no more than its authority."""
        frame, session, recorder, batch = self.frame, self.dispatcher.session, self._recorder, self._recorder.batch
        arguments = references.replaced(arguments, Run, self.reach)
        if subtasks := frame.subtasks():
            task = task.options(subtasks=subtasks)
        binding = Binding(task, arguments, model_for(task, frame.model), tuple(recorder.handlers))
        binding.require_model()
        require_image(recorder.start, task.name, task._options.get("image"))
        ours = self._history.record(recorder.run).info
        if ours.depth >= MAX_DEPTH:
            raise ShepherdError(f"Runs start one another more than {MAX_DEPTH} deep.", "Use a loop instead.")
        start = replace(recorder.start, policy=policy_of(arguments.values()) & frame.policy, task=describe(task, arguments))
        info = RunInfo(
            "", enforced=session.backend.enforcement(start), maker=frame.mark, depth=ours.depth + 1, tags=ours.tags
        )
        with recorder.turn:
            frame.check()
            recorder.come_back()
            world, tops = recorder.settle().tree, start.policy.tops()
            if tops != ["."]:  # Or the caller could read through its child what it cannot see itself.
                hidden = {changes.WORK: tree.Entry(tree.DIR, 0o755, tree.EMPTY)}
                if any(within(start.root, path) for path in start.outside):  # The repository's history has every file.
                    start = replace(start, outside=())
                paths = [changes.WORK + b"/" + os.fsencode(top) for top in tops]
                shown = {path: found for path in paths if (found := tree.lookup(batch, world, path))}
                world = tree.graft(batch, tree.update(batch, world, hidden), shown)
            name = task._options.get("name")
            run = creating.from_tree(session, batch, name, start, world, binding, info, recorder.sandbox.anchor)
        with using(binding.handlers):
            self.dispatcher.call_here(run, Driver.resume, binding)
        return Run(self.dispatcher, run)


def _shown(value: Any) -> Any:
    if isinstance(value, Task):
        return references.placeless(references.to_json(value))
    return value.name if isinstance(value, Run | models.Model) else value


def _outcome_of(do: Callable[[FunctionCall], Any]) -> Callable[[FunctionCall], Outcome]:
    def outcome(chosen: FunctionCall) -> Outcome:
        try:
            return Returned(do(chosen))
        except Exception as error:
            return Failed.of(error)

    return outcome
