"""Steps, files and diffs as the page takes them, each cut to a size that it can show."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.history import diffs
from shepherd.sandbox.checkpoint import processes
from shepherd.store.store import Store
from shepherd.trace import images, lines, summary, tree
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit, state, work_tree
from shepherd.trace.objects import Blob, is_id
from shepherd.trace.tree import Entry

OUTPUT, TEXT, _FILES, _ENTRIES, _IMAGE = 200_000, 2_000_000, 300, 2000, 20_000_000
Json = dict[str, Any]


def brief(commit: Commit) -> Json:
    found = summary.brief(commit)
    return found._replace(title=found.title[:300])._asdict() | {"id": commit.id, "step": commit.step}


def sections(commit: Commit) -> list[tuple[str, str, list[str]]]:
    """Each with its title, its text, and the images that the text mentions, in order."""
    found, pictures = [], {summary.mention(oid): oid for oid in summary.pictures(commit)}
    for title, text in summary.sections(commit, OUTPUT):
        mentioned = sorted((mention for mention in pictures if mention in text), key=text.index)
        found.append((title, text[: 2 * OUTPUT], [pictures[mention] for mention in mentioned]))
    return found


def results(commit: Commit, later: Sequence[Commit]) -> list[tuple[str, str, list[str]]]:
    """The answers to a reply's tool calls, as sections, from the first of the `later` requests that has any."""
    names = {call.id: call.name for call in getattr(commit.outcome, "tool_calls", ())}
    for step in later:
        if answers := [message for message in summary.sent(step) if message.role == "tool" and message.call_id in names]:
            return [
                (
                    f"result of {names[one.call_id or '']}",
                    Blob(summary.said(one)).excerpt(OUTPUT),
                    [i.id for i in one.images],
                )
                for one in answers
            ]
    return []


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


def _image_id(store: Store, entry: Entry | None) -> str | None:
    fits = entry and entry.kind == tree.FILE and entry.size <= _IMAGE
    return entry.id if entry and fits and images.format_of(_start(store, entry.id, 12)) else None


def image(store: Store, oid: str) -> tuple[str, bytes]:
    """A stored picture, after its media type. No SVG is one, as it can hold a script."""
    found = _start(store, oid, _IMAGE) if is_id(oid) and store.objects.has(oid) else b""
    if not (name := images.format_of(found)):
        raise ShepherdError("There is no such picture.")
    return f"image/{name}", found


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
        sides = [_image_id(store, side) for side in (change.before, change.after)] if "\n@@ " not in text else []
        about = {"path": change.path, "kind": change.kind, "images": sides if any(sides) else None}
        listed.append(about | {"diff": shown, "cut": shown != text})
    return {"changes": listed, "more": len(found) - len(listed)}
