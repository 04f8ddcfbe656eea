"""Models: one adapter for each wire protocol, behind one small interface."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from shepherd.errors import ShepherdError
from shepherd.models.interface import PROVIDERS, wanted
from shepherd.trace.effects import ModelCall
from shepherd.trace.outcomes import Reply

_FORMS = "anthropic:NAME, openai:NAME (Responses) or openai-chat:NAME (Chat Completions: vLLM, llama.cpp, Ollama...)"


@runtime_checkable
class Model(Protocol):
    """Anything that answers a request. It keeps no conversation: a fork may send it any history."""

    @property
    def name(self) -> str: ...

    def complete(self, call: ModelCall) -> Reply: ...


class Recorded(str):
    """A name read from a trace. It may be that of a model object, which is missed only if it is called."""


def is_model(value: object) -> bool:
    """Stricter than `isinstance(value, Model)`, which holds for anything with a `name` and a `complete`."""
    if not (callable(getattr(type(value), "complete", None)) and isinstance(value, Model) and isinstance(value.name, str)):
        return False
    try:
        signature = inspect.signature(value.complete)
        [argument] = signature.bind(None).arguments
    except (TypeError, ValueError):
        return False
    declared = ((signature.parameters[argument].annotation, "ModelCall"), (signature.return_annotation, "Reply"))
    return all(
        annotation is signature.empty or any(word in str(annotation) for word in (expected, "Any", "object"))
        for annotation, expected in declared
    )


def is_remote(name: str) -> bool:
    provider, _, model = name.partition(":")
    return provider in PROVIDERS and model.split() == [model]


def name_of(model: Model | str) -> str:
    """What the trace calls a model. Raises if `model` is none."""
    if isinstance(model, str):
        if not (isinstance(model, Recorded) or is_remote(model)):
            raise ShepherdError(f"{model!r} is not a model's name.", f"Write {_FORMS}.")
        return str(model)
    if not isinstance(model, Model):
        raise ShepherdError(f"{model!r} is not a model.", "Give a name, or an object with `name` and `complete(call)`.")
    return model.name


def resolve(model: Model | str) -> Model:
    if not isinstance(model, str):
        return model
    if not is_remote(model):
        hint = f"Pass the model itself, as in resume(model=...), or choose {_FORMS}."
        raise ShepherdError(f"No model named {model} can be made here.", hint)
    from shepherd.models.remote import Remote

    return Remote(model)


@contextmanager
def unless(check: Callable[[], None]) -> Iterator[None]:
    """Model calls in the block are given up as soon as `check` raises."""
    token = wanted.set(check)
    try:
        yield
    finally:
        wanted.reset(token)
