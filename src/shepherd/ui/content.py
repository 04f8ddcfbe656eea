"""Steps, files and diffs as the page takes them, each cut to a size that it can show."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.history import diffs
from shepherd.sandbox.checkpoint import processes
from shepherd.store.store import Store
from shepherd.trace import lines, summary, tree
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit, data, kind, objects, origin, state, work_tree
from shepherd.trace.effects import ModelCall
from shepherd.trace.objects import is_id, load_record
from shepherd.trace.tree import Entry

OUTPUT, TEXT, _FILES, _ENTRIES, _IMAGE = 200_000, 2_000_000, 300, 2000, 20_000_000
# No SVG, which can hold a script.
_IMAGES = {"png": rb"\x89PNG\r\n\x1a\n", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8[79]a", "webp": rb"RIFF....WEBP"}
Json = dict[str, Any]


def brief(commit: Commit) -> Json:
    found = summary.brief(commit)
    return found._replace(title=found.title[:300])._asdict() | {"id": commit.id, "step": commit.step}


def sections(commit: Commit, limit: int) -> list[tuple[str, str]]:
    return [*_received(commit), *summary.sections(commit, limit)]


def _received(commit: Commit) -> list[tuple[str, str]]:
    """What a wrapped agent added to its conversation for this call. The output of its tools is recorded nowhere else."""
    found = []
    oid = data(commit)["effect"]["messages"] if kind(commit) == ModelCall.kind and origin(commit).frame is None else None
    while oid:
        link = load_record(objects(commit), oid)
        oid, message = link["before"], link["message"]
        if message["role"] == "assistant":
            break
        found.append(("prompt" if message["role"] == "user" else "tool result", message.get("text", "").rstrip("\n")))
    return [(title, text) for title, text in reversed(found) if text.strip()]


def background(store: Store, commit: Commit) -> Json:
    """The processes that ran after a step, and what they had written by then."""
    oid = state(commit).processes
    report = processes.read(store.objects, oid) if oid else {"processes": [], "logs": []}
    listed = [{"pid": one.pid, "command": shlex.join(one.argv), "ports": one.ports} for one in processes.listed(report)]
    logs = []
    for log in processes.outputs(report):
        writers = ", ".join(shlex.join(argv)[:80] for argv in log.writers.values()) or "a process that has ended"
        part = "the end of " if log.size > len(log.text) else ""
        logs.append((f"{part}{log.stream} of {writers}", log.text.decode(errors="replace").rstrip("\n")))
    return {"processes": listed, "logs": logs}


def _start(store: Store, oid: str, size: int) -> bytes:
    found = bytearray()
    for piece in store.objects.stream(oid):
        found += piece
        if len(found) >= size:
            break
    return bytes(found[:size])


def _image_type(start: bytes) -> str | None:
    return next((f"image/{name}" for name, mark in _IMAGES.items() if re.match(mark, start, re.DOTALL)), None)


def _image_id(store: Store, entry: Entry | None) -> str | None:
    fits = entry and entry.kind == tree.FILE and entry.size <= _IMAGE
    return entry.id if entry and fits and _image_type(_start(store, entry.id, 12)) else None


def image(store: Store, oid: str) -> tuple[str, bytes]:
    """A stored picture, after its media type."""
    found = _start(store, oid, _IMAGE) if is_id(oid) and store.objects.has(oid) else b""
    if not (media_type := _image_type(found)):
        raise ShepherdError("There is no such picture.")
    return media_type, found


def at_path(store: Store, commit: Commit, path: str) -> Json:
    """A directory's entries, a link's target or a file's text."""
    entry = tree.lookup(store.objects, work_tree(commit), path)
    if entry is None:
        return {"kind": "missing"}
    if entry.is_dir:
        listed = sorted(tree.entries(store.objects, entry.id).items(), key=lambda item: (not item[1].is_dir, item[0]))
        entries = [{"name": os.fsdecode(name), "kind": one.kind, "size": one.size} for name, one in listed[:_ENTRIES]]
        return {"kind": "directory", "entries": entries, "more": len(listed) - len(entries)}
    start = _start(store, entry.id, TEXT) if entry.kind in (tree.FILE, tree.LINK) else b""
    return {
        "kind": "link" if entry.kind == tree.LINK else "file",
        "text": start.decode(errors="backslashreplace") if lines.is_text(start) else None,
        "image": _image_id(store, entry),
        "size": entry.size,
        "cut": entry.size > TEXT,
    }


def changes(store: Store, found: Sequence[Change]) -> Json:
    listed, room = [], 2 * TEXT
    for change in found[:_FILES]:
        text = "".join(diffs.patch(store, [change], binary=False))
        shown = text[: max(min(room, TEXT), 0)]
        room -= len(shown)
        images = [_image_id(store, side) for side in (change.before, change.after)] if "\n@@ " not in text else []
        about = {"path": change.path, "kind": change.kind, "images": images if any(images) else None}
        listed.append(about | {"diff": shown, "cut": shown != text})
    return {"changes": listed, "more": len(found) - len(listed)}
