"""A task's `settings=`, checked. They mean the same on every protocol, so that a fork may change provider."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.models.interface import PROVIDERS

LIFETIMES = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200, "24h": 86_400}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def _number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e9


def _count(value: Any) -> bool:
    return type(value) is int and value > 0


def _flag(value: Any) -> bool:
    return type(value) is bool


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (_number, "a number, 0 or more"),
    "top_p": (lambda value: _number(value) and value <= 1, "a number from 0 to 1"),
    "max_tokens": (_count, "a number of tokens"),
    "seed": (lambda value: type(value) is int, "a whole number"),
    "thinking": (lambda v: _flag(v) or _count(v) or v in _EFFORTS, f"True, False, tokens, or one of {', '.join(_EFFORTS)}"),
    "cache": (lambda value: value is False or value in list(LIFETIMES), f"False or one of {', '.join(LIFETIMES)}"),
    "compact_at": (lambda value: value is False or _count(value), "False or a number of tokens"),
    "tokens": (_flag, "True or False"),
    "stream": (_flag, "True or False"),
    "retries": (lambda value: type(value) is int and value >= 0, "a whole number, 0 or more"),
    "timeout": (lambda value: _number(value) and value > 0, "a number of seconds"),
    "extra": (
        lambda value: isinstance(value, dict) and all(isinstance(value.get(name, {}), dict) for name in PROVIDERS),
        "a dict of request fields",
    ),
}


@dataclass(frozen=True)
class Settings:
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    thinking: bool | int | str | None = None
    cache: str | bool = "5m"
    compact_at: int | None = None
    tokens: bool = False
    stream: bool = True
    retries: int = 8
    timeout: float = 600
    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Settings:
        for name, value in given.items():
            if name not in _RULES:
                hint = f'There are: {", ".join(_RULES)}. A provider\'s own fields go under "extra".'
                raise ShepherdError(f"There is no model setting {name!r}.", hint)
            if value is not None and not _RULES[name][0](value):
                raise ShepherdError(f"The model setting {name} cannot be {value!r:.60}.", f"Give {_RULES[name][1]}.")
        return cls(**{name: value for name, value in given.items() if value is not None})

    @property
    def lifetime(self) -> int:
        """How long a cache entry is asked to live, in seconds."""
        return LIFETIMES.get(str(self.cache), 0)

    @property
    def cache_control(self) -> dict[str, str]:
        """Anthropic's mark for a cache entry of that lifetime."""
        return {"type": "ephemeral"} | ({"ttl": "1h"} if self.lifetime > 300 else {})

    def effort(self, provider: str) -> str | None:
        """`thinking`, for a protocol that takes no budget."""
        if type(self.thinking) is int:
            left_out(provider, "a thinking budget")
            return None
        return {True: "medium", False: "none"}[self.thinking] if isinstance(self.thinking, bool) else self.thinking  # type: ignore[return-value]

    def extra_for(self, provider: str) -> dict[str, Any]:
        own: dict[str, Any] = self.extra.get(provider, {})
        return {key: value for key, value in self.extra.items() if key not in PROVIDERS} | own


def left_out(provider: str, what: str) -> None:
    warn_once(f"{provider}: models do not take {what}, so it is left out.")


@cache
def warn_once(text: str) -> None:
    logging.getLogger("shepherd").warning("%s", text)
