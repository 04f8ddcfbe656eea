"""The kernel tells nobody but the refused program. So refusals are read off what that program printed."""

import os
import re
from functools import cache
from typing import Any

from shepherd.trace.grants import Policy

_WRITE = ("Read-only file system", "EROFS")
_ACCESS = ("Permission denied", "Operation not permitted", "EACCES")
_NETWORK = (
    "Temporary failure in name resolution",
    "Temporary failure resolving",
    "Could not resolve host",
    "Network is unreachable",
    "EAI_AGAIN",
)
_LOCALE = ("LANGUAGE", "LC_ALL", "LANG")


@cache
def _pattern(messages: tuple[str, ...], locales: tuple[str, ...]) -> re.Pattern[bytes]:
    """Matches each message in English, and as the C library translates it."""
    import gettext

    libc = gettext.translation("libc", "/usr/share/locale", locales, fallback=True)
    return re.compile(b"|".join(re.escape(text.encode()) for text in {*messages, *map(libc.gettext, messages)}))


def notes(output: bytes, policy: Policy) -> list[dict[str, Any]]:
    """One note for each kind of refusal in the end of a command's output, with the line that tells of it."""
    network = "only programs that use $https_proxy reach the network" if policy.hosts else "no Network was granted"
    kinds = ((_WRITE, "a write was refused"), (_ACCESS, "access was refused"), (_NETWORK, network))
    locales = tuple(locale for name in _LOCALE for locale in os.environ.get(name, "").split(":") if locale)
    found, tail = [], output[-8192:]
    for messages, meaning in kinds:
        if match := _pattern(messages, locales).search(tail):
            line = tail[tail.rfind(b"\n", 0, match.start()) + 1 :].partition(b"\n")[0].decode(errors="replace").strip()
            found.append({"kind": "refused", "inferred": True, "text": f"{meaning}: {line[-200:]}"})
    return found
