"""Examples from JSON Lines or CSV, as editors and spreadsheets save them."""

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import shepherd as sp

Example = dict[str, Any]
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_SUMMARY = re.compile(r"(?i)((grand|sub)[ -]?)?(totals?|sum|average|mean|summe|gesamt|totale|итого|合計|合计) *:?")
_SPACE = re.compile(r"[\s,]*")


def load(path: str | os.PathLike[str], needed: Collection[str], optional: Collection[str] = ()) -> list[Example]:
    """The rows of a file. A table's header is its first row that has the `needed` columns."""
    text = _text(Path(path))
    is_json = Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith(("{", "["))
    return list(_json(text, path) if is_json else _table(text, path, needed, optional))


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise sp.ShepherdError(f"Cannot read {path}: {error.strerror}.", "Give a JSON Lines or CSV file.") from None
    try:
        text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig"))
        if "\0" not in text:
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    raise sp.ShepherdError(f"{path}, line {line}, is not UTF-8 text.", "Save it as JSON Lines or CSV, in UTF-8.")


def _json(text: str, path: object) -> Iterator[Example]:
    """One object after another, or one array of them."""
    decoder, at = json.JSONDecoder(), 0
    while (gap := _SPACE.match(text, at)) and (start := gap.end()) < len(text):
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{path}, line {error.lineno}, is not JSON: {error.msg}."
            raise sp.ShepherdError(cause, "Put one JSON object on each line.") from None
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                cause = f"{path}, line {text.count(chr(10), 0, start) + 1}, holds {row!r:.40}."
                raise sp.ShepherdError(cause, "Put one JSON object on each line.")
            yield row


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    limit = csv.field_size_limit(max(len(text), 1))
    try:
        return [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}, cannot be read: {error}") from None
    finally:
        csv.field_size_limit(limit)


def _table(text: str, path: object, needed: Collection[str], optional: Collection[str]) -> Iterator[Example]:
    wanted, tables, trouble = {_name(name) for name in needed}, [], None
    for delimiter in ",;\t|":
        try:
            rows = _rows(text, delimiter)
        except ValueError as error:
            trouble = trouble or error
            continue
        at = next((at for at, (_, row) in enumerate(rows) if wanted <= set(map(_name, row))), None)
        tables += [] if at is None else [rows[at:]]
    if not tables:
        cause = f"{path}, {trouble}." if trouble else f"{path} has no header with the columns: {', '.join(needed)}."
        raise sp.ShepherdError(cause, "Name a column for each parameter of the workflow, and close every quote.")
    (_, header), *rows = max(tables, key=lambda table: len(table[0][1]))
    spelled = {_name(name): name for name in (*needed, *optional)}
    names = [spelled.get(name, name) for name in map(_name, header)]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise sp.ShepherdError(f"{path} has two columns named {twice}.", "Rename one.")
    width = max(number for number, name in enumerate(names, 1) if name)
    for line, row in rows:
        if [spelled.get(name, name) for name in map(_name, row)] == names:
            continue  # Files that were joined repeat their header.
        if len(row) < width or any(cell.strip() for cell in row[len(names) :]):
            cause = f"{path}, line {line}, has {len(row)} cells, and its header has {width}."
            raise sp.ShepherdError(cause, "Give each row every column, and quote a cell that holds the separator.")
        example = {name: cell.strip().replace("\r\n", "\n") for name, cell in zip(names, row, strict=False) if name}
        if needed and not any(example[name] for name in needed):
            raise sp.ShepherdError(f"{path}, line {line}, has no {' or '.join(needed)}.", "Remove rows of totals or notes.")
        label = next(cell.strip() for cell in row if cell.strip())
        if line == rows[-1][0] and _SUMMARY.fullmatch(label):
            cause = f"{path}, line {line}, begins with {label!r}, and looks like a row of totals."
            raise sp.ShepherdError(cause, "Remove it. If it is an example, move it above the last row.")
        yield example
