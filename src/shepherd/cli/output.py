"""Results go to standard output and progress to standard error. What an agent wrote passes through `clean` first."""

import codecs
import io
import json
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import TextIO

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
# Controls but for tab and newline, the marks that reorder text, and the bytes of a name that is not UTF-8.
_UNSAFE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_PAINT = "\x1b\\[[0-9;]*m"
_FLAGS = {
    "unenforced=True, or --unenforced": "--unenforced",
    "unguarded=True": "--unguarded",
    "force=True": "--force",
    "markers=True": "--markers",
    "commits=True": "--commits",
    "Pass the model itself, as in resume(model=...), or choose": "Give --model",
    "Pass it yourself, as task=...": "In Python, pass it as task=...",
}
_status = ""
_stdout: int | None = None
_last_progress = time.monotonic()


def clean(text: object) -> str:
    """Text that a terminal can only show: each control character is spelled out, as `\\x1b`."""
    plain = str(text)
    return plain if plain.isprintable() else re.sub(_UNSAFE, lambda found: ascii(found[0])[1:-1], plain)


def line(text: object, width: int | None = None) -> str:
    """`clean` text on one line, cut to `width`."""
    whole = str(text).strip()
    flat = clean(re.sub(r"\s*\n\s*", " ⏎ ", whole if width is None else whole[: width * 8]).replace("\t", " "))
    return flat if width is None or len(flat) <= width else flat[: max(width - 1, 0)] + "…"


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    """`text` in styles such as `"bold red"`, if `stream` (standard output) shows colour."""
    wanted = os.environ.get("FORCE_COLOR") or is_terminal(stream or sys.stdout)
    if not (text and style and wanted) or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{';'.join(str(_STYLES[name]) for name in style.split())}m{text}\x1b[0m"


def length(painted: str) -> int:
    return len(re.sub(_PAINT, "", painted))


def columns(stream: TextIO | None = None) -> int | None:
    """The terminal's width, or `None` if `stream` (standard output) is not one."""
    try:
        return os.get_terminal_size((stream or sys.stdout).fileno()).columns or 80
    except OSError:
        return None


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    """Aligned columns. The cells may be painted, and must be clean."""
    cells = [*([[paint(name, "dim") for name in header]] if header else []), *rows]
    widths = [max(map(length, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - length(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    """A number of bytes."""
    for unit in ("B", "kB", "MB", "GB"):
        if number < 1000:
            return f"{number:.{0 if unit == 'B' else 1}f} {unit}"
        number /= 1000
    return f"{number:.1f} TB"


def print_json(data: object) -> None:
    """One line of ASCII."""
    status("")
    _take_stdout_back()
    print(json.dumps(data), flush=True)


def result(args: Namespace, data: object, text: str = "") -> None:
    """Print a verb's result: `data` with --json, and otherwise `text`, which must be clean."""
    if args.json:
        print_json(data)
    elif text:
        status("")
        print(text, flush=True)


def keep_stdout_for_json(args: Namespace) -> None:
    """With --json, what a task or its file prints goes to standard error instead, until the result is printed."""
    global _stdout
    if args.json and _stdout is None:
        sys.stdout.flush()
        _stdout = os.dup(1)
        os.dup2(2, 1)
        args.cleanup.callback(_take_stdout_back)


def _take_stdout_back() -> None:
    global _stdout
    if _stdout is not None:
        sys.stdout.flush()
        os.dup2(_stdout, 1)
        os.close(_stdout)
        _stdout = None


def write(data: bytes | Iterable[bytes], stream: TextIO | None = None) -> None:
    """The exact bytes to a pipe or a file, and clean text to a terminal."""
    stream, pieces = stream or sys.stdout, [data] if isinstance(data, bytes) else data
    status("")
    stream.flush()
    if stream.isatty():
        last = "\n"
        for last in codecs.iterdecode(pieces, "utf-8", "backslashreplace"):
            stream.write(clean(last.replace("\r\n", "\n")))
        stream.write("" if last.endswith("\n") else "\n")
    else:
        stream.buffer.writelines(pieces)
    stream.flush()


def note(text: str, style: str = "") -> None:
    """A line for the person, on standard error. `text` must be clean."""
    status("")
    print(paint(text, style, sys.stderr), file=sys.stderr, flush=True)


def in_flags(hint: str) -> str:
    """The library's hints name Python's arguments."""
    for python, flag in _FLAGS.items():
        hint = hint.replace(python, flag)
    return hint


def error(cause: str, hint: str = "") -> None:
    note(f"{paint('error:', 'bold red', sys.stderr)} {clean(cause)}")
    if hint:
        note(f"{paint('hint:', 'cyan', sys.stderr)} {clean(in_flags(hint))}")


def status(text: str) -> None:
    """Show one line that the next output replaces, if standard error is a terminal."""
    global _status
    if text != _status and is_terminal(sys.stderr):
        _status = text
        sys.stderr.write("\r\x1b[K" + paint(line(text, (columns(sys.stderr) or 80) - 2), "dim", sys.stderr))
        sys.stderr.flush()


def progress(what: str, done: int) -> None:
    """A running count, as of files in a first snapshot."""
    global _last_progress
    if (now := time.monotonic()) - _last_progress > 0.1:
        _last_progress = now
        status(f"{what}: {done:,}")


def never_fail_to_encode() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def show_warnings() -> None:
    """The library's warnings may quote an agent, so they are cleaned too."""
    import logging

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            end = "\r" * sys.stderr.isatty()  # Under `wrap` the terminal is raw.
            note(clean(record.getMessage()).replace("\n", f"{end}\n") + end, "yellow")

    logging.getLogger("shepherd").handlers = [Notes(logging.WARNING)]
