"""How a verb fails: the message, its form as JSON, and the exit code."""

import errno

from shepherd.cli import output
from shepherd.errors import Conflict, Diverged, ShepherdError

INTERRUPTED = 130


class UsageError(ShepherdError):
    """The command itself is wrong. It exits with 2."""


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which end a verb as Ctrl-C does."""


def explain(error: BaseException, as_json: bool) -> int:
    """Say what went wrong and what to do next, and give the exit code."""
    more: dict[str, object] = {}
    if isinstance(error, ShepherdError):
        cause, hint, code = error.cause, error.hint, 2 if isinstance(error, UsageError) else 1
    elif isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
        hint, code = "Free some space, and try again." if full else "Check the path and its permissions.", 1
    else:
        hint = error.args[0] if error.args else "Every step that had ended is kept: see `shepherd ls`."
        cause, code = "Interrupted.", INTERRUPTED
    if isinstance(error, Conflict):
        from shepherd.store.files.merge import Clash  # Here, so that `--help` does not load the store.

        more = {"conflicts": [getattr(one, "path", str(one)) for one in error.conflicts]}
        more["versions"] = {one.path: one.hunks for one in error.conflicts if isinstance(one, Clash) and one.hunks}
    if isinstance(error, Diverged):
        more = {"step": error.step}
    output.error(cause, hint)
    if as_json:
        output.print_json({"error": {"type": type(error).__name__, "cause": cause, "hint": output.in_flags(hint), **more}})
    return code
