"""The tools of a task with no body that takes runs or tasks. Its record is enough to make them."""

import inspect
from collections.abc import Callable
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.runtime.agent.transcript import render
from shepherd.runtime.run import Run
from shepherd.runtime.steering import Steering
from shepherd.runtime.tasks.calls import EffectFunction
from shepherd.runtime.tasks.references import Named
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import Task
from shepherd.runtime.verbs.declaration import VERBS, Tool, Verb
from shepherd.trace.commit import Commit
from shepherd.trace.effects import Merge
from shepherd.trace.objects import Blob
from shepherd.trace.outcomes import Reply

_STEPS, _LINE, _SHOWN = 40, 300, 30_000
# A prompt keeps its cache only while its tools keep their order. Any other comes after these, by name.
_ORDER = "trace step diff read wait conflicts say pause resume stop revert fork merge start".split()


def tools(steering: Steering) -> dict[str, Function]:
    """As many tools as the task's grants allow: the verbs that declare one, and those that only a model needs."""
    frame = steering.frame
    runs, tasks = (frame.spec.get(key, {}) for key in ("runs", "tasks"))
    if not (runs or tasks):
        return {}
    steers = bool(tasks) or any(run["writable"] for run in runs.values())
    own = Tools(steering)
    offered: list[Callable[..., str]] = [own.run_trace, own.run_step, own.run_wait, own.run_conflicts]
    offered += [own.of(verb, verb.tool) for verb in VERBS.values() if verb.tool and (steers or verb.needs == "watch")]
    if steers or any(writable for _, writable in frame.policy.paths):
        offered.append(own.run_merge)
    if tasks:
        offered.append(own.run_start)
    ranks = {f"run_{name}": rank for rank, name in enumerate(_ORDER)}
    offered.sort(key=lambda function: (ranks.get(function.__name__, len(ranks)), function.__name__))
    found: dict[str, Function] = {function.__name__: EffectFunction(function) for function in offered}
    found["run_wait"]._ready = own.ready
    return found


def _cut(text: str, most: int) -> str:
    return Blob(text).excerpt(most)


def _step(commit: Commit, most: int) -> str:
    outcome = commit.outcome
    if isinstance(outcome, Reply):
        calls = [f"{call.name}({call.arguments})" for call in outcome.tool_calls]
        return f"{commit.step}. model: {_cut(' '.join(filter(None, [outcome.text, *calls])), most)}"
    changed = ", ".join(f"{change.kind} {change.path}" for change in commit.changes)
    parts = [str(commit.effect), f"-> {render(outcome)}", changed and f"[{changed}]"]
    return f"{commit.step}. " + " ".join(_cut(part, most) for part in parts if part)


def _status(run: Run) -> str:
    status = run.status
    end = f" Result: {run._record.info.result!r}" if status == "finished" else f" {run.error.cause}" if run.error else ""
    return f"{run.name} is {status} at step {run.head.step}.{_cut(end, _SHOWN)}"


class Tools:
    """Each docstring is what the model reads."""

    def __init__(self, steering: Steering) -> None:
        self._steering, self._frame = steering, steering.frame

    def _run(self, name: str) -> Run:
        return self._steering.reach(self._frame.held(Named(name, True, True)))

    def of(self, verb: Verb, tool: Tool) -> Callable[..., str]:
        """The function that a model calls for a verb."""

        def call(run: str, *given: Any) -> str:
            value = self._steering.do(verb, self._run(run), *given)
            return _status(value) if isinstance(value, Run) else Blob(value).excerpt(_SHOWN) or tool.empty

        kinds, shape = {"run": str, **tool.parameters}, inspect.Parameter
        defaults = {name: None if isinstance(None, kind) else shape.empty for name, kind in kinds.items()}
        parameters = [shape(name, shape.POSITIONAL_OR_KEYWORD, default=default) for name, default in defaults.items()]
        call.__name__, call.__doc__, call.__annotations__ = f"run_{verb.name}", tool.description, kinds | {"return": str}
        vars(call)["__signature__"] = inspect.Signature(parameters)
        return call

    def ready(self, run: str, steps: int | None = None, timeout: float | None = None) -> Callable[[], bool]:
        try:
            target = self._run(run)
        except ShepherdError:
            return lambda: True
        goal = float("inf") if steps is None else target.head.step + steps
        return self._steering.until(target, lambda: target.head.step >= goal, timeout)

    def run_trace(self, run: str, since: int | None = None) -> str:
        """A run's status and its latest steps, or those after step `since`."""
        target = self._run(run)
        trace = target.trace
        first = max(1, len(trace) - _STEPS if since is None else since + 1)
        return "\n".join([_status(target), *(_step(commit, _LINE) for commit in trace[first : first + _STEPS])])

    def run_step(self, run: str, step: int) -> str:
        """One step of a run, in full."""
        return _step(self._run(run).trace[step], _SHOWN)

    def run_wait(self, run: str, steps: int | None = None, timeout: float | None = None) -> str:
        """Wait until a run stops running, or has taken `steps` more steps, or for `timeout` seconds."""
        return _status(self._run(run))

    def run_conflicts(self, run: str, other: str) -> str:
        """Where the changes of two runs conflict."""
        return _cut("\n".join(map(str, self._run(run).conflicts(self._run(other)))), _SHOWN) or "No conflicts."

    def run_merge(self, run: str, into: str | None = None) -> str:
        """Merge a run's changes into another run, or else into your own files. On a conflict nothing changes."""
        other, execution = self._run(run), self._frame.execution
        if into is None:
            effect = Merge(other.name, self._steering.mergeable(other, False), False)
            commit = Run(self._steering.dispatcher, execution.recorder.run)._step(effect)
        else:
            commit = self._run(into).merge(other)
        return f"Merged. It changed: {_cut(', '.join(change.path for change in commit.changes), _SHOWN) or 'nothing'}."

    def run_start(self, task: str, arguments: dict[str, Any] | None = None) -> str:
        """Start a task as a separate run, from your files as they are now. Directories are passed for you."""
        frame = self._frame
        target: Task[..., Any] = frame.held(Named(task, False))
        given, root = (arguments or {}) | frame.handles_for(target), frame.execution.recorder.start.root
        loaded = frame.with_held(target._signature.load(given, root))
        return _status(self._steering.start(*frame.subtask(target, loaded)))
