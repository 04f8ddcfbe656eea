"""Values against annotations: validation, JSON and schemas. Pydantic is imported only when one is needed."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from shepherd.errors import Invalid, ShepherdError
from shepherd.trace import images

if TYPE_CHECKING:
    from pydantic import TypeAdapter


@lru_cache(maxsize=512)
def _cached(kind: Any, spelling: str) -> TypeAdapter[Any]:
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter

    config = ConfigDict(
        arbitrary_types_allowed=True, ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )
    try:
        # In a tuple, as a model or a dataclass would refuse a configuration from outside.
        boxed: Any = tuple.__class_getitem__((kind,))
        return TypeAdapter(boxed, config=config)
    except PydanticUserError as error:
        raise ShepherdError(f"Values cannot be checked against {kind!r}.", error.message) from None


def _adapter(kind: Any) -> TypeAdapter[Any]:
    kind = type(None) if kind is None else kind
    try:
        return _cached(kind, repr(kind))  # `int | str` equals `str | int`, but their schemas differ.
    except TypeError:
        return _cached.__wrapped__(kind, "")


def _invalid(what: str, error: ValueError) -> Invalid:
    problems: Any = getattr(error, "errors", lambda: [{"loc": (), "msg": error}])()
    reasons = [f"{'.'.join(map(str, one['loc'][1:]))}: {one['msg']}".lstrip(": ") for one in problems[:10]]
    return Invalid(f"{what} is not valid: {'; '.join(reasons)}.", "Give a value that fits its annotation.")


def validate(kind: Any, value: Any, what: str) -> Any:
    try:
        return _adapter(kind).validate_python((value,))[0]
    except ValueError as error:
        raise _invalid(what, error) from None


def load(kind: Any, data: Any, what: str) -> Any:
    """The value that `dump` gave `data` for."""
    try:
        with images.at_hand(images.by_id(data)) as held:
            value = _adapter(kind).validate_json(json.dumps([data]))[0]
        return images.replaced(value, held, lambda image: image)  # Those under `Any`.
    except ValueError as error:
        raise _invalid(what, error) from None


def dump(kind: Any, value: Any, what: str) -> Any:
    """A valid value as JSON data."""
    try:
        with images.at_hand({}) as held:
            text = _adapter(kind).dump_json((value,), by_alias=True, round_trip=True, warnings=False, fallback=images.refer)
        return images.replaced(json.loads(text)[0], held)
    except ValueError as error:
        hint = "Use plain data, a dataclass or a Pydantic model."
        raise Invalid(f"{what} cannot be recorded as JSON ({error}).", hint) from None


def schema(fields: dict[str, Any], required: list[str]) -> dict[str, Any]:
    """The JSON Schema of an object with these fields."""
    from pydantic import PydanticUserError

    whole: dict[str, Any] = {"type": "object", "properties": {}, "required": required}
    for name, kind in fields.items():
        try:
            found = _adapter(kind).json_schema()
        except PydanticUserError:
            raise ShepherdError(f"A model cannot write a {kind!r}.", "Annotate it with a type that JSON can hold.") from None
        whole["properties"][name] = found["prefixItems"][0]
        if "$defs" in found:
            whole["$defs"] = whole.get("$defs", {}) | found["$defs"]
    return whole


def check_schema(expected: dict[str, Any], data: Any, what: str) -> None:
    """For a task that is known from its record alone."""
    import jsonschema
    from referencing import Registry

    # An empty registry, so that no reference in a stored schema is ever fetched.
    errors = jsonschema.Draft202012Validator(expected, registry=Registry()).iter_errors(data)
    if error := jsonschema.exceptions.best_match(errors):
        raise Invalid(f"{what} is not valid: {error.json_path}: {error.message}.", "Give a value that fits its schema.")
