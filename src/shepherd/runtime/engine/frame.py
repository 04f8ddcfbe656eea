"""One call of a task: its arguments, its grants and its budgets."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shepherd import models
from shepherd.errors import Denied, Exhausted
from shepherd.models import Model
from shepherd.runtime.engine.binding import no_model
from shepherd.runtime.replay.playback import Ended
from shepherd.runtime.tasks import handles, references
from shepherd.runtime.tasks.references import Named
from shepherd.runtime.tasks.signature import Function
from shepherd.runtime.tasks.task import Task
from shepherd.store.runs import TaskSpec
from shepherd.trace.commit import Commit, Origin
from shepherd.trace.grants import Policy
from shepherd.trace.outcomes import Failed

if TYPE_CHECKING:
    from shepherd.runtime.engine.execution import Execution


class Halted(BaseException):
    """The execution is over, and this thread is to go without a trace."""


@dataclass
class Frame:
    """One call of a task. `task` is `None` where the record is all that is known of it."""

    execution: Execution
    name: str
    spec: TaskSpec
    task: Task[..., Any] | None
    arguments: Mapping[str, Any]
    policy: Policy
    model: Model | str | None
    parent: Frame | None = None
    steps: int = 0
    tokens: int = 0
    began: float = field(default_factory=time.monotonic)

    def chain(self) -> Iterator[Frame]:
        yield self
        if self.parent:
            yield from self.parent.chain()

    def check(self) -> None:
        if self.execution.halted:
            raise Halted

    def _left(self) -> float | None:
        limit: float | None = self.spec["timeout"]
        return limit and self.began + limit + self.execution.paused_for() - time.monotonic()

    def time_left(self) -> float | None:
        limits = [left for frame in self.chain() if (left := frame._left()) is not None]
        return max(min(limits), 0.001) if limits else None

    def check_budgets(self, *, only_time: bool = False) -> None:
        for frame in reversed(list(self.chain())):
            left = frame._left()
            spent = {"timeout": left is not None and left <= 0}
            for key, used in () if only_time else (("max_steps", frame.steps), ("max_tokens", frame.tokens)):
                spent[key] = frame.spec[key] is not None and used >= frame.spec[key]
            if key := next((key for key, gone in spent.items() if gone), ""):
                cause = f"The task {frame.spec['name']} reached its {key} of {frame.spec[key]}."
                raise Ended(frame.name, Failed.of(Exhausted(cause, "Resume the run to give it as much again.")))

    def tools(self) -> dict[str, Function]:
        """The task's own tools."""
        standing = self.subtasks()
        own = self.task._tools.items() if self.task else ()
        return {name: standing.get(name, one) if isinstance(one, Task) else one for name, one in own}

    def subtasks(self) -> dict[str, Task[..., Any]]:
        """The tasks that stand in for others here. An outer caller's choice wins."""
        tasks = (frame.task for frame in self.chain() if frame.task)
        return {name: other for task in tasks for name, other in task._options.get("subtasks", {}).items()}

    def subtask(self, task: Task[..., Any], arguments: dict[str, Any]) -> tuple[Task[..., Any], dict[str, Any]]:
        """What really runs when this task calls another."""
        other = self.subtasks().get(task.name, task)
        return other, arguments if other is task else other._signature.bind(*task._signature.spread(arguments))

    @property
    def mark(self) -> tuple[str, str]:
        """What is kept with each run that this call makes. Forks of the caller share it."""
        return self.execution.recorder.trace.ids[0], self.name

    def held(self, named: Named) -> Any:
        """What a model means by a name: one of its task's arguments, or a run that it made. Nothing else is in reach."""
        session, given = self.execution.session, self.spec.get("runs" if named.is_run else "tasks", {})
        if data := given.get(named.name):
            known: list[Task[..., Any]] = []
            references.replaced(dict(self.arguments), Task, known.append)
            task = None if named.is_run else next((one for one in known if one._reference() == data["$task"]), None)
            trusted = not session.history.record(self.execution.recorder.run).info.imported
            return task or session.look_up(Named(data, named.is_run, named.writable), trusted=trusted)
        record = session.history.store.run(named.name) if named.is_run else None
        if record and record.info.maker == self.mark:
            return session.handle(record.id)._granted(named.writable)
        kind = "run" if named.is_run else "task"
        raise Denied(f"You hold no {kind} named {named.name}.", f"You were given: {', '.join(given) or 'none'}.")

    def handles_for(self, tool: Function) -> dict[str, Any]:
        """A model cannot make a handle. A tool gets its caller's: of the same name, or else the first of its kind."""
        ours, found = self._handles(), {}
        for name, parameter in tool._signature.parameters.items():
            if parameter.is_handle:
                fitting = [one for one in (ours.get(name), *ours.values()) if one and type(one) is parameter.kind]
                default = tool._signature.shape.parameters[name].default
                if isinstance(default, handles.Handle) and handles.policy_of([default]) == handles.policy_of([]):
                    fitting.append(default)  # It grants nothing, so the tool can do without.
                if not fitting:
                    raise Denied(f"{tool.name} needs a {parameter.kind.__name__}.", "This task was granted none.")
                found[name] = handles.to_json(fitting[0])
        return found

    def _handles(self) -> dict[str, handles.Handle]:
        """Stored data may merely look like a handle. Without the task's types, it counts only within the frame's grants."""
        if self.task:
            return {name: value for name, value in self.arguments.items() if isinstance(value, handles.Handle)}
        stored = {name: handle for name, data in self.spec["arguments"].items() if (handle := handles.recorded(data, ""))}
        grants = {name: handles.policy_of([handle]) for name, handle in stored.items()}
        return {name: stored[name] for name, policy in grants.items() if policy & self.policy == policy & policy}

    def with_held(self, value: Any) -> Any:
        """What a model gave, with each name of a run or a task looked up."""
        return references.replaced(value, Named, self.held)

    def spend(self, commit: Commit) -> None:
        usage = commit.usage
        for frame in self.chain():
            frame.steps += 1
            frame.tokens += (usage.input_tokens or 0) + (usage.output_tokens or 0)

    def origin(self, **more: Any) -> Origin:
        return Origin("body" if self.spec["body"] else "agent", self.spec["name"], self.name, **more)

    def model_name(self, model: Model | str | None = None) -> str:
        if not (chosen := model or self.model):
            raise no_model(self.spec["name"])
        return models.name_of(chosen)
