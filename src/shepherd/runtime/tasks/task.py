"""Tasks: typed functions whose signature is their permission."""

from __future__ import annotations

import copy
import dis
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from shepherd import models
from shepherd.errors import ShepherdError
from shepherd.models import Model
from shepherd.runtime.tasks import ambient, references, run_options, values
from shepherd.runtime.tasks.calls import EffectFunction
from shepherd.runtime.tasks.servers import McpServer
from shepherd.runtime.tasks.signature import Function, Signature
from shepherd.runtime.tasks.threads import in_thread
from shepherd.trace.objects import object_id

P = ParamSpec("P")
R = TypeVar("R")
BUILT_IN_TOOLS = ("bash", "read", "write", "edit", "finish")
_BUDGETS = ("max_steps", "max_tokens", "timeout")
_SHAPE = ("system", "builtin")  # Recorded only where they are given.
_PREAMBLE = {"RESUME", "NOP", "RETURN_GENERATOR", "POP_TOP", "COPY_FREE_VARS", "MAKE_CELL"}


class Options(TypedDict, total=False):
    name: str
    instruction: str
    system: str | None
    builtin: Sequence[str] | None
    model: Model | str | None
    settings: Mapping[str, Any]
    tools: Sequence[Callable[..., Any] | McpServer]
    subtasks: Mapping[str, Task[..., Any]]
    image: str | os.PathLike[str] | None
    tags: Mapping[str, run_options.Tag]
    max_steps: int | None
    max_tokens: int | None
    timeout: float | None


def _has_body(function: Callable[..., Any]) -> bool:
    """By its bytecode, since a notebook or a closure may have no source to read."""
    steps = [(one.opname, one.argval) for one in dis.get_instructions(function) if one.opname not in _PREAMBLE]
    return steps[0] != ("RETURN_CONST", None) and steps[:2] != [("LOAD_CONST", None), ("RETURN_VALUE", None)]


class Task(Function, references.TaskRef, Generic[P, R]):
    """A function marked `@task`. With no body, a model fills it."""

    def __init__(self, function: Callable[P, R], scope: Mapping[str, Any] | None = None) -> None:
        super().__init__(function, scope)
        self._has_body = _has_body(function)
        file = function.__globals__.get("__file__")
        self._file = os.path.abspath(file) if file else None
        self._options: Options = {}
        self._tools: dict[str, Function] = {}
        self._program: dict[str, Any] | None = None  # For `sp.agent`: its `argv`, `home` and `env`.
        self._servers: list[McpServer] = []
        if not self._has_body and not self.__doc__:
            raise ShepherdError(
                f"The task {self.name} has no body and no docstring.", "Write the instruction as its docstring."
            )

    @property
    def instruction(self) -> str:
        """What its model is told. With a body, that is only the option, which is the system prompt of each `sp.ask`."""
        return self._options.get("instruction", "" if self._has_body else self.__doc__ or "")

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self._options.get("settings", {}))

    @property
    def model(self) -> Model | str | None:
        """Its own model, if it does not use its caller's."""
        return self._options.get("model")

    @property
    def subtasks(self) -> dict[str, Task[..., Any]]:
        """The tasks that its code and its tools name, at any depth, each with what stands in for it."""
        found: dict[str, Task[..., Any]] = {}
        standing = dict(self._options.get("subtasks", {}))
        todo: list[Task[..., Any]] = [self]
        while todo:
            caller = todo.pop(0)
            standing = dict(caller._options.get("subtasks", {})) | standing
            for named in _named([caller._function, *caller._tools.values()], caller.__module__, set()):
                if named.name not in found and named.name != self.name:
                    todo.append(found.setdefault(named.name, standing.get(named.name, named)))
        return found

    def options(self, **options: Unpack[Options]) -> Task[P, R]:
        """A variant of this task. `name` names its runs, and `instruction` stands in for its docstring.

        `subtasks` gives, by name, tasks to run in the place of those that it calls, at any depth.
        """
        if unknown := options.keys() - Options.__annotations__.keys():
            raise ShepherdError(f"A task has no option `{min(unknown)}`.", f"It has: {', '.join(Options.__annotations__)}.")
        for key in _BUDGETS:
            if (limit := options.get(key)) is not None and not (isinstance(limit, int | float) and limit > 0):
                raise ShepherdError(f"{key}={limit!r} is not a budget.", "Give a number above 0, or None for no limit.")
        if (model := options.get("model")) is not None:
            models.name_of(model)
        _check_shape(options)
        if self._program and (own := [key for key in ("tools", *_SHAPE) if options.get(key) not in (None, [])]):
            raise ShepherdError(f"`{own[0]}` shapes the built-in agent, and {self.name} is a program.", "Leave it out.")
        if (image := options.get("image")) is not None:
            options["image"] = run_options.image_source(image)
        if "tags" in options:
            options["tags"] = {**self._options.get("tags", {}), **run_options.checked_tags(options["tags"])}
        variant = copy.copy(self)
        vars(variant).pop("_token", None)
        variant._options = self._options | options
        if "subtasks" in options:
            if wrong := [one for one in options["subtasks"].values() if not isinstance(one, Task)]:
                raise ShepherdError(f"{wrong[0]!r:.60} is not a task.", 'Write subtasks={"draft": draft.options(...)}.')
            variant._options["subtasks"] = {**self._options.get("subtasks", {}), **options["subtasks"]}
        tools: list[Function] = []
        if "tools" in options:
            given = variant._options.pop("tools")
            if isinstance(given, McpServer):
                raise ShepherdError("`tools` is a list.", "Write tools=[sp.mcp(...)].")
            given = list(given)
            variant._servers = [one for one in given if isinstance(one, McpServer)]
            if variant._servers and self._has_body:
                hint = "Give it to a task with no body, and call that."
                raise ShepherdError(f"{self.name} has a body, so no model would use the MCP server's tools.", hint)
            functions = [one for one in given if not isinstance(one, McpServer)]
            tools = [one if isinstance(one, Function) else EffectFunction(one) for one in functions]
            variant._tools = {tool.name: tool for tool in tools}
        chosen = variant._options.get("builtin")
        taken = BUILT_IN_TOOLS if chosen is None else (*chosen, "finish")
        if variant._tools.keys() & taken or len(variant._tools) < len(tools):
            hint = f"Rename it. These names are taken: {', '.join(taken)}."
            raise ShepherdError(f"Two tools of {self.name} have the same name.", hint)
        return variant

    def _running(self, program: dict[str, Any]) -> Task[P, R]:
        """A variant that a program fills, in place of the built-in agent."""
        variant = self.options()
        variant._program, variant.name = program, os.path.basename(program["argv"][0])
        variant._read = copy.copy(self._signature)
        variant._read.name = variant.name  # For its errors.
        return variant

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the task and give its value: nested, in a body, and otherwise in the ambient workspace."""
        if ambient.link:
            result: R = ambient.link.call(self, args, kwargs)
            return result
        workspace = ambient.workspace(f"Calling the task {self.name}")

        def run() -> Any:
            ended = workspace.run(self, *args, **kwargs)
            if ended.status != "finished":
                raise ended.error or ShepherdError(f"The run {ended.name} was {ended.status}.", "Resume it to continue.")
            return ended.result

        return cast(R, in_thread(run) if self._async else run())

    def _reference(self) -> dict[str, Any]:
        """`takes` is what a model must give to start it."""
        try:
            takes = self._signature.schema()
        except ShepherdError:
            takes = {}
        return _identity(self) | {"takes": takes}

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


def _check_shape(options: Options) -> None:
    if not isinstance(system := options.get("system"), str | None):
        raise ShepherdError(f"system={system!r:.60} is not a prompt.", "Give a string.")
    names = options.get("builtin")
    if names is not None and not (isinstance(names, list | tuple) and all(name in BUILT_IN_TOOLS for name in names)):
        hint = f"Give a list of some of these: {', '.join(BUILT_IN_TOOLS[:-1])}."
        raise ShepherdError(f"builtin={names!r:.60} does not name built-in tools.", hint)


def _named(parts: Iterable[Any], module: str, seen: set[int]) -> Iterator[Task[..., Any]]:
    """The tasks among `parts`, in their collections, and in what the functions of `module` among them refer to."""
    for part in parts:
        if isinstance(part, Task):
            yield part
        elif isinstance(part, list | tuple | dict) and id(part) not in seen:
            seen.add(id(part))
            yield from _named(part.values() if isinstance(part, dict) else part, module, seen)
        elif isinstance(part, FunctionType) and part.__module__ == module and id(part) not in seen:
            seen.add(id(part))
            names = list(_names(part.__code__))
            used = [part.__globals__.get(name) for name in names]
            used += [vars(one).get(name) for one in used if isinstance(one, ModuleType) for name in names]
            for cell in part.__closure__ or ():
                with suppress(ValueError):  # It has no value yet.
                    used.append(cell.cell_contents)
            yield from _named([*used, part.__defaults__, part.__kwdefaults__], module, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


@overload
def task(function: Callable[P, R], /) -> Task[P, R]: ...
@overload
def task(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a function a task. It takes the same options as `Task.options`."""
    scope = sys._getframe(1).f_locals

    def make(function: Callable[P, R]) -> Task[P, R]:
        return Task(function, scope).options(**options)

    return make if function is None else make(function)


def _identity(task: Task[..., Any]) -> dict[str, Any]:
    """Where a task is defined, and its options."""
    options = task._options
    return {
        "name": task.name,
        "import": f"{task.__module__}:{task.__qualname__}",
        "file": task._file,
        "body": task._has_body,
        "instruction": task.instruction,
        "model": models.name_of(task.model) if task.model else None,
        "settings": task.settings,
        "subtasks": {name: _identity(other) for name, other in options.get("subtasks", {}).items()},
        **{key: options.get(key) for key in _BUDGETS},
        **({"agent": task._program} if task._program else {}),
        **({} if (system := options.get("system")) is None else {"system": system}),
        **({} if (builtin := options.get("builtin")) is None else {"builtin": list(builtin)}),
        **({"mcp": [server._asdict() for server in task._servers]} if task._servers else {}),
    }


def from_reference(data: Mapping[str, Any]) -> Task[..., Any]:
    task = imported(data)
    if _identity(task)["model"] == data["model"]:
        return task
    return task.options(model=data["model"] and models.Recorded(data["model"]))


def require(value: object) -> None:
    if not isinstance(value, Task):
        raise ShepherdError(f"{value!r} is not a task.", "Mark the function with @task.")


def model_for(task: Task[..., Any], inherited: Model | str | None) -> Model | str | None:
    """A program names its own models, so it inherits none."""
    return task.model or (None if task._program else inherited)


def has_body(task: Task[..., Any]) -> bool:
    return task._has_body


def signature_of(task: Task[..., Any]) -> Signature:
    return task._signature


def describe(task: Task[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A call of a task as plain data. For a task with no body and no tools, this is all there is to it."""
    signature = task._signature
    spec = _identity(task) | {"arguments": signature.dump(arguments)}
    if task._has_body:
        return spec
    returns = signature.returns
    plain = "text" if returns in (str, Any) else "none" if returns is type(None) else None
    return spec | {
        **references.holdings(arguments),
        "returns": values.schema({"result": str if returns is Any else returns}, [] if plain == "none" else ["result"]),
        "plain": plain,
        "tools": list(task._tools),
    }


def loaded(spec: Mapping[str, Any]) -> Task[..., Any] | None:
    """The task that `spec` names, if this process has imported it already."""
    module, _, name = spec["import"].partition(":")
    found: Any = sys.modules.get(module)
    if (file := getattr(found, "__file__", None)) != spec["file"] and os.path.abspath(file or "") != spec["file"]:
        return None
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, Task) else None


def imported(spec: Mapping[str, Any]) -> Task[..., Any]:
    """The task that `spec` names, imported if need be, with the options that it had."""
    module, _, name = spec["import"].partition(":")
    found, why = loaded(spec), "it is not defined at the top of a module"
    if found is None and "<locals>" not in name:
        try:
            if module != "__main__" and importlib.util.find_spec(module.partition(".")[0]):
                found = getattr(importlib.import_module(module), name, None)
            elif spec["file"]:
                found = from_file(spec["file"]).get(name)
            why = f"{spec['file'] or module} has no such task now"
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
    if not isinstance(found, Task):
        raise ShepherdError(f"Cannot import the task {spec['name']}: {why}.", "Pass it yourself, as task=...")
    found = found._running(spec["agent"]) if spec.get("agent") else found
    options: Any = {key: spec[key] for key in (*_BUDGETS, "settings", "instruction") if key in spec}
    options |= {key: spec.get(key) for key in _SHAPE}
    options["tools"] = [*found._tools.values(), *(McpServer(**server) for server in spec.get("mcp", ()))]
    return found.options(**options, subtasks={name: from_reference(one) for name, one in spec.get("subtasks", {}).items()})


def from_file(path: str) -> dict[str, Any]:
    """Run a Python file, but not as `__main__`, and give the names that it defines."""
    directory = os.path.dirname(path := os.path.abspath(path))
    if directory not in sys.path:
        sys.path.append(directory)
    module = ModuleType(name := f"_shepherd_{object_id(os.fsencode(path))[:12]}")
    module.__file__ = path
    sys.modules[name] = module
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec", dont_inherit=True), vars(module))
    return vars(module)
