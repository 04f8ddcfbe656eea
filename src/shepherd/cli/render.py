"""Steps, runs and diffs as text for a terminal."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from shepherd.cli import output
from shepherd.cli.output import clean, paint
from shepherd.trace import summary
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit, origin

_STATUS = {"finished": "green", "running": "cyan", "open": "blue", "failed": "red", "exhausted": "red"}
_LABEL = {"model": "magenta", "ask": "magenta", "compact": "magenta", "say": "bold cyan", "start": "bold"}
_KIND = {"added": "green", "modified": "yellow", "deleted": "red"}
_LINE = {"+": "green", "-": "red", "@": "cyan", "\\": "dim"}
_PIPED_TITLE = 200


def status(name: str, stream: TextIO | None = None) -> str:
    return paint(clean(name), _STATUS.get(name, "yellow"), stream)


def step(commit: Commit, left: str = "", right: str = "", digits: int = 2, stream: TextIO | None = None) -> str:
    """One line. On a terminal, the title gives way so that all else fits."""
    brief = summary.brief(commit)
    nested = "  " * (origin(commit).frame or "").count("/")
    label = output.line(brief.label).ljust(0 if brief.label == "$" else 5)
    start = f"{left}{commit.step:>{digits}} {paint(commit.id[:8], 'yellow', stream)} {nested}"
    start += paint(label, _LABEL.get(brief.label, "blue"), stream)
    outside = f"outside: {', '.join(brief.outside)}" if brief.outside else ""
    tags = ((brief.trouble, "red"), (brief.files, "green"), (outside, "yellow"), (brief.tokens, "dim"))
    end = "".join(f"  {paint(output.line(text, 48), style, stream)}" for text, style in tags if text)
    end += f"  {right}" if right else ""
    width = output.columns(stream)
    room = max(width - output.length(start + end) - 2, 24) if width else _PIPED_TITLE
    title = paint(output.line(brief.title, room), "dim" if brief.label == "model" else "", stream)
    return f"{start} {title}{end}".rstrip()


def headline(run: dict[str, Any], stream: TextIO | None = None) -> str:
    return f"{paint(clean(run['name']), 'bold', stream)}: {status(run['status'], stream)} at step {run['step']}"


def changes(found: Sequence[Change], most: int | None = None, stream: TextIO | None = None) -> str:
    lines = [f"  {paint(f'{one.kind:<8}', _KIND[one.kind], stream)}  {path(one.path)}" for one in found[:most]]
    return "\n".join(lines + [f"  and {len(found) - len(lines):,} more"] * (len(lines) < len(found)))


def changes_json(found: Iterable[Change]) -> list[dict[str, str]]:
    return [{"path": one.path, "kind": one.kind} for one in found]


def path(name: str) -> str:
    return clean(name).replace("\n", "\\n").replace("\t", "\\t")


def diff(text: str, stream: TextIO | None = None) -> str:
    """A unified diff, clean and coloured."""
    lines, in_header = [], True
    for line in text.removesuffix("\n").split("\n"):
        in_header = line.startswith("diff ") or (in_header and not line.startswith("@@"))
        lines.append(paint(clean(line), "bold" if in_header else _LINE.get(line[:1], ""), stream))
    return "\n".join(lines)


def indented(text: str) -> str:
    return "\n".join(f"    {line}".rstrip() for line in clean(text.replace("\r\n", "\n")).split("\n"))


def facts(pairs: Iterable[tuple[str, str]], stream: TextIO | None = None) -> str:
    return output.table([paint(name, "dim", stream), output.line(value)] for name, value in pairs if value)


def left_out(ignored: int) -> None:
    if ignored:
        output.note(f"Left out: {output.count(ignored, 'Git-ignored file')}. --all takes those too.", "dim")


def suggest(*pairs: tuple[Sequence[str], str]) -> None:
    """Commands to try next, each with what it is for."""
    rows = [[f"  {clean(shlex.join(['shepherd', *words]))}", paint(f"# {why}", "dim", sys.stderr)] for words, why in pairs]
    output.note(output.table(rows))
