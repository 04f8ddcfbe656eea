"""A function's parameters and result, as tasks and effect functions both need them."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from shepherd.errors import Invalid, ShepherdError
from shepherd.runtime.tasks import handles, references, values
from shepherd.runtime.tasks.handles import GitRepo, Network, System
from shepherd.trace.grants import Access, Hosts, ReadOnly, ReadWrite

OPAQUE = "$opaque"


class Parameter(NamedTuple):
    """`kind` is the annotation, less the `grant` if it has one."""

    kind: Any
    grant: Access | Hosts | None = None

    @property
    def is_handle(self) -> bool:
        return self.kind in (GitRepo, Network, System)


def _parameter(annotation: Any, where: str) -> Parameter:
    annotation = references.checked(annotation, where)
    kind, *extras = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else [annotation]
    grants = [extra for extra in extras if isinstance(extra, Access | Hosts)]
    if kind is GitRepo or kind is Network or kind is System or grants:
        fits = all(
            grant in (ReadOnly, ReadWrite)
            if kind is System
            else (kind, type(grant)) in ((GitRepo, Access), (Network, Hosts))
            for grant in extras
        )
        if len(extras) > 1 or not fits:
            hint = 'Write May[GitRepo, ReadOnly], May[Network, Hosts("example.com")] or list[May[Run, ReadOnly]].'
            raise ShepherdError(f"{where} has a grant that does not fit its type.", hint)
        return Parameter(kind, grants[0] if grants else None)
    if _holds_handle(annotation):
        raise ShepherdError(f"{where} has a handle inside another type.", "Give each handle a parameter of its own.")
    return Parameter(annotation)


def _holds_handle(kind: Any) -> bool:
    return any(part in (GitRepo, Network, System) or _holds_handle(part) for part in typing.get_args(kind))


class Signature:
    """`scope` holds the names around the function's definition, for annotations that are strings."""

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any] | None) -> None:
        self.name = function.__name__
        try:
            hints = typing.get_type_hints(function, localns=dict(scope or {}), include_extras=True)
        except NameError as error:
            hint = "Define or import it before the function is called."
            raise ShepherdError(f"The annotations of {self.name} cannot be read: {error}.", hint) from None
        self.shape = inspect.signature(function)
        self.returns = references.checked(hints.get("return", Any), f"The result of {self.name}", tasks=False)
        self.parameters = {}
        for name, parameter in self.shape.parameters.items():
            kind = hints.get(name, Any)
            if parameter.kind is parameter.VAR_POSITIONAL:
                kind = tuple.__class_getitem__((kind, ...))
            elif parameter.kind is parameter.VAR_KEYWORD:
                kind = dict.__class_getitem__((str, kind))
            self.parameters[name] = _parameter(kind, f"`{name}` of {self.name}")

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name: validated, with defaults, and each handle narrowed to its grant."""
        try:
            bound = self.shape.bind(*args, **kwargs)
        except TypeError as error:
            hint = f"It takes: {', '.join(self.parameters) or 'nothing'}."
            raise Invalid(f"Cannot call {self.name}: {error}.", hint) from None
        given = set(bound.arguments)
        bound.apply_defaults()
        return {
            name: self._checked(name, value) if name in given or isinstance(value, handles.Handle) else value
            for name, value in bound.arguments.items()
        }

    def _checked(self, name: str, value: Any) -> Any:
        parameter, what = self.parameters[name], f"`{name}` of {self.name}"
        if parameter.is_handle and not isinstance(value, parameter.kind):
            hint = "Pass a handle: ws.repo(path), ws.network(...) or ws.system()."
            raise Invalid(f"{what} must be a {parameter.kind.__name__}, not {value!r:.60}.", hint)
        if isinstance(value, handles.Handle):
            if not parameter.is_handle:
                hint = f"Annotate it, as in `{name}: {type(value).__name__}`, so that the signature shows the grant."
                raise Invalid(f"{what} was given a handle.", hint)
            return handles.narrowed(value, parameter.grant)
        if parameter.kind is Any and isinstance(value, references.RunRef):
            hint = f"Annotate it, as in `{name}: May[Run, ReadOnly]`, so that the signature shows the grant."
            raise Invalid(f"{what} was given a run.", hint)
        return values.validate(parameter.kind, value, what)

    def dump(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments as the trace has them. Of one that JSON cannot hold, only the type is kept."""
        data = {}
        for name, value in arguments.items():
            try:
                parameter = self.parameters[name]
                data[name] = handles.to_json(value) if parameter.is_handle else values.dump(parameter.kind, value, name)
            except Invalid:
                data[name] = {OPAQUE: type(value).__name__}
        return data

    def load(self, data: Mapping[str, Any], root: str, known: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Arguments from the trace, or from a model. `known` ones are taken as they are."""
        loaded = {}
        for name, value in data.items():
            parameter, what = self.parameters.get(name), f"`{name}` of {self.name}"
            if parameter is None:
                raise Invalid(f"{self.name} takes no `{name}`.", f"It takes: {', '.join(self.parameters)}.")
            if known and name in known:
                loaded[name] = known[name]
            elif isinstance(value, dict) and OPAQUE in value:
                raise ShepherdError(f"{what} was a {value[OPAQUE]}, which the store cannot hold.", "Start a new run.")
            elif value is not None or self.shape.parameters[name].default is not None:
                loaded[name] = (
                    handles.from_json(value, root) if parameter.is_handle else values.load(parameter.kind, value, what)
                )
        if all(one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY) for one in self.shape.parameters.values()):
            return self.bind((), loaded)
        return self.bind(*self.spread(loaded))

    def spread(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = self.shape.bind_partial()
        bound.arguments.update(arguments)
        return bound.args, bound.kwargs

    def schema(self) -> dict[str, Any]:
        """What a model must give to call the function as a tool. Handles come from its caller."""
        fields = {name: parameter.kind for name, parameter in self.parameters.items() if not parameter.is_handle}
        required = [name for name in fields if self.shape.parameters[name].default is inspect.Parameter.empty]
        return values.schema(fields, required)

    def dump_result(self, value: Any) -> Any:
        what = f"The result of {self.name}"
        return values.dump(self.returns, values.validate(self.returns, value, what), what)

    def load_result(self, data: Any) -> Any:
        return values.load(self.returns, data, f"The result of {self.name}")


class Function:
    """What tasks and effect functions share: a Python function, a name, and a signature read once."""

    # For a function that waits: gives, for its arguments, a test that the wait is over. See `Execution.perform`.
    _ready: Callable[..., Callable[[], bool]] | None = None

    _undo: Callable[..., Any] | None = None

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any] | None = None) -> None:
        if not inspect.isroutine(function):
            raise ShepherdError(f"{function!r} is not a function.", "Put the decorator on a `def`; give options by name.")
        self._function = function
        self.name: str = function.__name__
        self.__name__, self.__qualname__ = function.__name__, function.__qualname__
        self.__module__, self.__doc__ = function.__module__, inspect.getdoc(function)
        self._async = inspect.iscoroutinefunction(function)
        self._scope: Mapping[str, Any] | None = None
        self._read: Signature | None = None
        try:
            self._read = Signature(function, scope)
        except ShepherdError as error:
            if not isinstance(error.__context__, NameError):
                raise
            self._scope = scope  # It may name something that is defined further down.

    @property
    def __signature__(self) -> inspect.Signature:
        return self._signature.shape

    @property
    def _signature(self) -> Signature:
        if self._read is None:
            self._read, self._scope = Signature(self._function, self._scope), None
        return self._read
