"""Steps and runs as HTML, for Jupyter. Every string of the trace passes through `_text`."""

from collections.abc import Iterable, Sequence
from html import escape

from shepherd.trace import summary
from shepherd.trace.commit import Commit, objects
from shepherd.trace.patch import patch

_STEPS, _FILES, _TEXT = 40, 10, 6000
# Each reads on a light theme and on a dark one.
_RED, _GREEN, _BLUE, _GREY = "color:#e5484d", "color:#2f9e68", "color:#4c7ef3", "opacity:.65"
_MONO = "font-family:var(--jp-code-font-family,monospace)"
_LINES = {"+": "background:#2f9e6826", "-": "background:#e5484d26", "@": _GREY}


def _text(text: object, style: str = "") -> str:
    safe = escape(str(text).encode(errors="backslashreplace").decode())
    return f'<span style="{style}">{safe}</span>' if style else safe


def _table(rows: Iterable[Iterable[str]]) -> str:
    cells = ("".join(f'<td style="text-align:left;padding:1px 10px 1px 4px">{cell}</td>' for cell in row) for row in rows)
    return f'<table style="margin:6px 0">{"".join(f"<tr>{row}</tr>" for row in cells)}</table>'


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return _table([_text(name, _GREY), _text(value[:_TEXT])] for name, value in facts)


def _block(title: str, html: str) -> str:
    box = "margin:2px 0 8px;padding:6px 8px;background:#8881;max-height:24em;overflow:auto;white-space:pre-wrap"
    return f'<details open><summary>{_text(title)}</summary><pre style="{box}">{html}</pre></details>'


def _row(commit: Commit) -> list[str]:
    brief = summary.brief(commit)
    title = brief.title.partition("\n")[0][:100]
    what = f"{_text(brief.label, _BLUE)} {_text(title + '…' * (title != brief.title))}"
    tags = ((brief.trouble, _RED), (brief.files, _GREEN), (", ".join(brief.outside), _RED), (brief.tokens, _GREY))
    return [
        str(commit.step),
        _text(commit.id[:8], f"{_MONO};{_GREY}"),
        what,
        " ".join(_text(*tag) for tag in tags if tag[0]),
    ]


def _whole(*parts: str) -> str:
    """The classes keep MathJax away from the dollar signs of a shell."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def of_commit(commit: Commit) -> str:
    parts = [f"<b>Step {' '.join(_row(commit))}</b>", _facts(summary.facts(commit))]
    parts += [_block(title, _text(text[: 2 * _TEXT])) for title, text in summary.sections(commit, _TEXT)]
    for change in commit.changes[:_FILES]:
        text = patch(objects(commit), change, binary=False)
        text = text[text.find("\n@@") + 1 :]
        lines = (text if len(text) <= _TEXT else f"{text[:_TEXT]}\n…").removesuffix("\n").split("\n")
        parts.append(
            _block(f"{change.path} ({change.kind})", "\n".join(_text(one, _LINES.get(one[:1], "")) for one in lines))
        )
    if more := commit.changes[_FILES:]:
        parts.append(_text(f"and {len(more):,} more files", _GREY))
    return _whole(*parts)


def of_run(name: str, status: str, facts: Iterable[tuple[str, str]], trace: Sequence[Commit]) -> str:
    """A long run loses its middle."""
    hidden = max(len(trace) - _STEPS, 0)
    first = _STEPS // 4
    gap = [["⋮", "", _text(f"{hidden:,} more: see run.trace", _GREY), ""]] if hidden else []
    rows = [*map(_row, trace[:first]), *gap, *map(_row, trace[first + hidden :])]
    return _whole(f"<b>{_text(name)}</b>: {_text(status)} at step {len(trace) - 1}", _facts(facts), _table(rows))


# `trace` is plain data and cannot import this module, so commits get their view from here.
Commit._repr_html_ = of_commit  # type: ignore[attr-defined]
