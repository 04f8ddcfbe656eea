"""How much a run may use. `SHEPHERD_LIMITS` changes it, as in `time=2h,memory=8G`."""

import os
import re
from functools import cache
from typing import NamedTuple

from shepherd.errors import ShepherdError

_BYTES = {unit + end: 1 << 10 * power for power, unit in enumerate("kmgt", start=1) for end in ("", "b", "ib")}
_UNITS = {"time": {"s": 1, "m": 60, "h": 3600}, "output": _BYTES, "memory": _BYTES, "processes": {}}


class Limits(NamedTuple):
    """`time` is for a command that has no timeout, and `output` for each stream. The others are for a whole run."""

    time: float = 6 * 3600.0
    output: int = 1 << 30
    memory: int = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 9 // 10
    processes: int = 8192


def current() -> Limits:
    return _parse(os.environ.get("SHEPHERD_LIMITS", ""))


@cache
def _parse(text: str) -> Limits:
    limits = Limits()
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(\w+) *= *(\d{1,15}(?:\.\d+)?) *([a-z]*)", part.lower(), re.ASCII)
        scale = ({"": 1} | _UNITS[match[1]]).get(match[3]) if match and match[1] in _UNITS else None
        value = float(match[2]) * scale if match and scale else 0
        if not match or not (value if match[1] == "time" else int(value)):
            hint = "Give amounts above 0, as in SHEPHERD_LIMITS=time=2h,output=100M,memory=8G,processes=500."
            raise ShepherdError(f"{part!r} in SHEPHERD_LIMITS is not a limit.", hint)
        limits = limits._replace(time=value) if match[1] == "time" else limits._replace(**{match[1]: int(value)})
    return limits


def megabytes(variable: str, default: int) -> int:
    """The bytes that an environment variable gives in megabytes. `default` is in bytes."""
    text = os.environ.get(variable)
    if text and not (text.isascii() and text.isdigit()):
        raise ShepherdError(f"{variable} is {text!r}.", "Give a whole number of megabytes.")
    return int(text) << 20 if text else default
