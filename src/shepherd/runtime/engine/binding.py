"""What a run needs that the store cannot hold: its task's code, its model and its handlers."""

from dataclasses import dataclass
from typing import Any

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.models import Model
from shepherd.runtime.tasks.handlers import Handler
from shepherd.runtime.tasks.task import Task
from shepherd.store.runs import RunInfo


@dataclass
class Binding:
    """`error` is the very exception that ended the run, where this process saw it."""

    task: Task[..., Any] | None = None
    arguments: dict[str, Any] | None = None
    model: Model | str | None = None
    handlers: tuple[Handler, ...] = ()
    error: BaseException | None = None

    def require_model(self) -> None:
        if self.task and not (self.model or self.task._has_body or self.task._program):
            raise no_model(self.task.name)

    def noted_in(self, info: RunInfo) -> RunInfo:
        """`info` with what the store keeps of this binding."""
        name = models.name_of(self.model) if self.model else None
        required = tuple(handler.name for handler in self.handlers if handler.required)
        if self.task and "tags" in self.task._options:
            info = info._replace(tags={**info.tags, **self.task._options["tags"]})
        return info._replace(model=name, models=tuple(sorted({*info.models, *filter(None, [name])})), handlers=required)


def no_model(task: str) -> ShepherdError:
    return ShepherdError(
        f"The task {task} needs a model.", 'Give one to the workspace or the task, as in model="anthropic:NAME".'
    )
