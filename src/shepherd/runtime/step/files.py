"""Reading, writing and editing files. A command does it, so that the jail decides what is allowed."""

import posixpath
import re
import shlex

from shepherd.sandbox.base import Sandbox
from shepherd.store.objects import Batch
from shepherd.trace.effects import EditFile, ReadFile, WriteFile
from shepherd.trace.grants import Policy
from shepherd.trace.outcomes import Content, Failed, Outcome, Returned, ShellResult, raw

_ERROR = "shepherd.errors:ShepherdError"
_REFUSALS = ("Read-only file system", "Permission denied", "Operation not permitted")
_MAX_EDITED = 64 << 20
_UTF_16 = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_LINE_END = re.compile(r"\r?\n")


def perform(sandbox: Sandbox, batch: Batch, effect: ReadFile | WriteFile | EditFile, policy: Policy) -> Outcome:
    if not effect.path or "\0" in effect.path:
        return Failed(_ERROR, f"{effect.path!r} is not a path.", "Give a path relative to the workspace root.")
    path = shlex.quote(posixpath.join(".", effect.path))
    # The reason for a failure is read from its message, which must be in English.
    regular = f"export LC_ALL=C; if [ -e {path} ] && [ ! -f {path} ]; then echo 'It is not a regular file' >&2; exit 1; fi"
    if isinstance(effect, WriteFile):
        data = effect.content if isinstance(effect.content, bytes) else effect.content.encode(errors="surrogateescape")
    else:
        found = sandbox.execute(batch, f"{regular}; exec cat {path}", policy)
        if found.exit_code:
            return _failure("read", effect.path, found)
        if isinstance(effect, ReadFile):
            return Content(raw(found, "stdout"))
        if raw(found, "stdout").size > _MAX_EDITED:
            return Failed(_ERROR, f"{effect.path} is too large to edit.", "Change it with a command.")
        edited = _edit(found.stdout_bytes, effect)
        if isinstance(edited, Failed):
            return edited
        data = edited
    parent = shlex.quote(posixpath.join(".", posixpath.dirname(effect.path)))
    done = sandbox.execute(batch, f"{regular}; [ -d {parent} ] || mkdir -p {parent} && exec cat >{path}", policy, data)
    return _failure("write", effect.path, done) if done.exit_code else Returned()


def _failure(verb: str, path: str, result: ShellResult) -> Failed:
    reason = result.stderr.strip().rpartition(": ")[2] or "it took too long"
    if reason in _REFUSALS:
        return Failed("shepherd.errors:Denied", f"Cannot {verb} {path}: {reason}.", "Check the task's grants.")
    return Failed(_ERROR, f"Cannot {verb} {path}: {reason}.", "Paths are relative to the workspace root.")


def _edit(data: bytes, effect: EditFile) -> bytes | Failed:
    """Replace text in the file's own encoding and line ends, and leave every other byte alone."""
    encoding = _UTF_16.get(data[:2], "utf-8")
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError:
        return Failed(_ERROR, f"{effect.path} begins as UTF-16 does, and is not valid UTF-16.", "Change it with a command.")
    is_legacy = encoding == "utf-8" and _UNDECODED.search(text)
    places = _places(text, effect.old)
    if is_legacy and not places:
        encoding, text = "latin-1", data.decode("latin-1")
        places = _places(text, effect.old)
    if not places:
        return Failed(_ERROR, f"`old` is not in {effect.path}.", "Read the file, and quote it exactly.")
    if len(places) > 1:
        return Failed(_ERROR, f"`old` appears {len(places)} times in {effect.path}.", "Quote more around it.")
    # Of a file in an unknown encoding, we know only how it spells ASCII and the characters that `old` matched.
    if is_legacy and (foreign := [c for c in effect.new if not c.isascii() and c not in effect.old]):
        cause = f"{effect.path} is not UTF-8, so {foreign[0]!r} cannot be written to it without mixing two encodings."
        return Failed(_ERROR, cause, "Use only ASCII, or convert the file with `iconv` first.")
    start, end = places[0]
    ending = _line_end_near(text, start)
    chooses_ends = "\r" in effect.old or ("\r" in effect.new and ending == "\n")  # The edit spells them out.
    is_exact = text[start:end] == effect.old
    new = effect.new if ending is None or (chooses_ends and is_exact) else _LINE_END.sub(ending, effect.new)
    return (text[:start] + new + text[end:]).encode(encoding, errors)


def _places(text: str, old: str) -> list[tuple[int, int]]:
    """Where `old` is in `text`, whichever way the lines of either end."""
    pattern = r"\r?\n".join(map(re.escape, _LINE_END.split(old)))
    return [found.span() for found in re.finditer(pattern, text)] if old else []


def _line_end_near(text: str, at: int) -> str | None:
    """How the line at `at` ends, or else the line before it. `None` for a file of one line."""
    newline = text.find("\n", at) if "\n" in text[at:] else text.rfind("\n")
    if newline < 0:
        return None
    return "\r\n" if text[newline - 1 : newline] == "\r" else "\n"
