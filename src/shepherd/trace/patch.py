"""Changes as a unified diff, in the form that `git apply` takes."""

import hashlib
import os
import re
import zlib
from base64 import b85encode
from collections.abc import Iterator, Sequence
from string import ascii_letters

from shepherd.trace import lines, tree
from shepherd.trace.changes import Change
from shepherd.trace.objects import Source
from shepherd.trace.tree import Entry

_CONTEXT = 3
_ESCAPES = {"\t": "\\t", "\n": "\\n", '"': '\\"', "\\": "\\\\"}
_LENGTHS = ascii_letters.swapcase()  # How a line of a binary patch says that it holds 1 to 52 bytes.


def is_in_git(path: str) -> bool:
    return ".git" in path.lower().split("/")


def patch(source: Source, change: Change, binary: bool) -> str:
    """One path's diff. It is empty for what Git cannot hold: a directory, a FIFO, a mode other than `+x`, a `.git`.

    Without `binary` it is only for reading: a binary file is named, and bytes that are not UTF-8 are escaped.
    """
    old, new = _held(change.before), _held(change.after)
    if is_in_git(change.path):
        return ""
    pairs = [(old, None), (None, new)] if old and new and old.kind != new.kind else [(old, new)]
    return "".join(text for pair in pairs for text in _file(source, change.path, *pair, binary))


def line_counts(source: Source, change: Change) -> tuple[int, int] | None:
    """The lines added and removed, or `None` for a binary file."""
    texts = _texts(source, _held(change.before), _held(change.after))
    if texts is None:
        return None
    hunks = lines.hunks(*map(lines.split, texts))
    return sum(hunk.new_end - hunk.new_start for hunk in hunks), sum(hunk.end - hunk.start for hunk in hunks)


def quoted(path: str) -> str:
    """A path on one line, quoted as Git does if it holds anything that would not show."""

    def escape(char: str) -> str:
        return _ESCAPES.get(char) or (char if char.isprintable() else "".join(f"\\{b:03o}" for b in os.fsencode(char)))

    return path if path.isprintable() and not re.search(r'["\\]', path) else f'"{"".join(map(escape, path))}"'


def _held(entry: Entry | None) -> Entry | None:
    return entry if entry and entry.kind in (tree.FILE, tree.LINK) else None


def git_mode(entry: Entry) -> str:
    return "120000" if entry.kind == tree.LINK else "100755" if entry.mode & 0o100 else "100644"


def _texts(source: Source, *entries: Entry | None) -> list[bytes] | None:
    if any(entry and entry.size > lines.MAX_TEXT for entry in entries):
        return None
    texts = [source.get(entry.id) if entry else b"" for entry in entries]
    return texts if all(map(lines.is_text, texts)) else None


def _file(source: Source, path: str, old: Entry | None, new: Entry | None, binary: bool) -> Iterator[str]:
    a, b = quoted(f"a/{path}"), quoted(f"b/{path}")
    if old and new:
        modes = f"old mode {git_mode(old)}\nnew mode {git_mode(new)}\n" if git_mode(old) != git_mode(new) else ""
    else:
        modes = f"new file mode {git_mode(new)}\n" if new else f"deleted file mode {git_mode(old)}\n" if old else ""
    differs = (old.id if old and old.size else None) != (new.id if new and new.size else None)
    if modes or differs:
        yield f"diff --git {a} {b}\n{modes}"
    if not differs:
        return
    a, b = a if old else "/dev/null", b if new else "/dev/null"
    if texts := _texts(source, old, new):
        try:
            body = b"".join(_unified(*map(lines.split, texts))).decode(errors="strict" if binary else "backslashreplace")
        except UnicodeDecodeError:
            pass
        else:
            a, b = (name + "\t" * (" " in name) for name in (a, b))
            yield f"--- {a}\n+++ {b}\n{body}"
            return
    if binary:
        yield f"index {git_id(source, old)}..{git_id(source, new)}\nGIT binary patch\n"
        yield from _literal(source, new)
        yield from _literal(source, old)
    else:
        yield f"Binary files {a} and {b} differ\n"


def _unified(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    groups: list[list[lines.Hunk]] = []
    for hunk in lines.hunks(old, new):
        if not groups or hunk.start - groups[-1][-1].end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(hunk)
    for group in groups:
        first, last = group[0], group[-1]
        above, below = min(_CONTEXT, first.start), min(_CONTEXT, len(old) - last.end)
        at = first.start - above
        yield b"@@ -%s +%s @@\n" % (_span(at, last.end + below), _span(first.new_start - above, last.new_end + below))
        for hunk in group:
            yield from _marked(b" ", old[at : hunk.start])
            yield from _marked(b"-", old[hunk.start : hunk.end])
            yield from _marked(b"+", new[hunk.new_start : hunk.new_end])
            at = hunk.end
        yield from _marked(b" ", old[at : at + below])


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, some: list[bytes]) -> Iterator[bytes]:
    for line in some:
        yield mark + (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")


def git_id(source: Source, entry: Entry | None, algorithm: str = "sha1") -> str:
    if entry is None:
        return "0" * 40
    digest = hashlib.new(algorithm, b"blob %d\0" % entry.size, usedforsecurity=False)
    for piece in source.stream(entry.id):
        digest.update(piece)
    return digest.hexdigest()


def _literal(source: Source, entry: Entry | None) -> Iterator[str]:
    packer = zlib.compressobj(1)
    data = b"".join(map(packer.compress, source.stream(entry.id) if entry else ())) + packer.flush()
    yield f"literal {entry.size if entry else 0}\n"
    for at in range(0, len(data), 52):
        piece = data[at : at + 52]
        yield f"{_LENGTHS[len(piece) - 1]}{b85encode(piece, pad=True).decode()}\n"
    yield "\n"


def listed(paths: Sequence[str], most: int = 5) -> str:
    """Some paths, for a message."""
    shown = ", ".join(map(quoted, paths[:most]))
    return f"{shown} and {len(paths) - most} more" if len(paths) > most else shown
