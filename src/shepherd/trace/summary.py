"""A step in a few words, as the command line, the web page and a notebook all show it. None of it is escaped."""

import json
import shlex
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from shepherd.trace import changes, images
from shepherd.trace.changes import Change
from shepherd.trace.commit import Commit, asked, data, objects, origin, work_tree
from shepherd.trace.effects import EditFile, Effect, ModelCall, Say, Shell, Start, WriteFile
from shepherd.trace.messages import Conversation, Message, ToolCall, Usage
from shepherd.trace.outcomes import Content, Failed, Reply, Returned, ShellResult, raw

MARKS = {"added": "+", "modified": "~", "deleted": "-"}
_COUNTED = 100
_TELLING = ("command", "cmd", "path", "file_path")


class Brief(NamedTuple):
    """`label` and `title` say what was done, and `trouble` how it went wrong. `outside` is what no revert undoes."""

    label: str
    title: str
    trouble: str
    files: str
    tokens: str
    outside: Sequence[str]


def heading(effect: Effect) -> tuple[str, str]:
    """An effect as one word, and the rest."""
    if isinstance(effect, ModelCall):
        return "model", effect.model
    if isinstance(effect, Shell):
        return "$", effect.command
    if isinstance(effect, Start) and effect.task and effect.task.get("instruction"):
        return "start", effect.task["instruction"]
    if isinstance(effect, Start) and effect.agent:
        return "start", shlex.join(effect.agent)
    return "call" if effect.kind == "function" else effect.kind, str(effect).removeprefix(effect.kind + " ")


def brief(commit: Commit) -> Brief:
    outcome = commit.outcome
    if isinstance(outcome, Reply):
        purpose = data(commit)["effect"].get("purpose", "turn")
        label = "model" if purpose == "turn" else purpose
        title = outcome.text.strip() or "→ " + (", ".join(call.name for call in outcome.tool_calls) or "nothing")
        if outcome.tool_calls and origin(commit).frame is None:  # A wrapped agent's calls have no steps of their own.
            title = "→ " + ", ".join(map(_called, outcome.tool_calls))
    else:
        label, title = heading(commit.effect)
    parent = commit.parent
    found = changes.changes(objects(commit), work_tree(parent), work_tree(commit)) if parent else ()
    return Brief(
        label, "" if title == label else title, trouble(outcome), files(found), tokens(commit.usage), outside(commit)
    )


def _called(call: ToolCall) -> str:
    """A call of a tool that we do not know, by the argument that says most: its command, or else its path, or its first."""
    try:
        given = json.loads(call.arguments)
    except (ValueError, RecursionError):
        given = call.arguments
    if isinstance(given, dict):
        given = next((given[name] for name in (*_TELLING, *given) if name in given), "")
    if isinstance(given, list) and all(isinstance(word, str) for word in given):
        given = shlex.join(given)
    return f"{call.name} {given if isinstance(given, str) else call.arguments}".strip()


def trouble(outcome: object) -> str:
    if isinstance(outcome, ShellResult):
        return "timed out" if outcome.timed_out else f"exit {outcome.exit_code}" if outcome.exit_code else ""
    if isinstance(outcome, Reply):
        return {"length": "cut off", "refusal": "refused", "full": "context full"}.get(outcome.stop, "")
    return ("denied" if outcome.denied else "failed") if isinstance(outcome, Failed) else ""


def files(found: Iterable[Change]) -> str:
    first = list(islice(found, _COUNTED + 1))
    if len(first) <= 2:
        return " ".join(MARKS[change.kind] + change.path for change in first)
    return f"over {_COUNTED} files" if len(first) > _COUNTED else f"{len(first)} files"


def tokens(usage: Usage) -> str:
    """Nothing, if the counts are unknown."""
    if not usage.input_tokens:
        return ""
    cached = "" if usage.reuse is None else f" ({int(usage.reuse * 100)}% cached)"
    written = "" if usage.output_tokens is None else f", {usage.output_tokens:,} out"
    return f"{usage.input_tokens:,} in{cached}{written}"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 else f"${amount:.4f}"


def seconds(span: float) -> str:
    if span < 1:
        return f"{span * 1000:.0f} ms"
    return f"{span:.1f} s" if span < 60 else f"{span // 60:.0f} min {span % 60 // 1:.0f} s"


def outside(commit: Commit) -> list[str]:
    """The hosts that a step reached."""
    outcome = data(commit)["outcome"]
    notes = outcome.get("notes") or outcome.get("details", {}).get("notes", ())  # A wrapped agent's are with its reply.
    return [*(note["host"] for note in notes if note.get("kind") == "contact"), *data(commit)["origin"].get("reached", ())]


def facts(commit: Commit) -> list[tuple[str, str]]:
    """What is short enough to stand beside its name."""
    effect, outcome, by = commit.effect, commit.outcome, origin(commit)
    actor = {"agent": "the agent", "body": "the body"}.get(by.actor, by.actor)
    found = [("by", f"{actor}, in the task {by.task}" if by.task else actor)]
    found.append(("took", seconds(commit.duration)))
    if isinstance(effect, Start):
        paths = (f"{path} ({'writable' if writable else 'read-only'})" for path, writable in effect.policy.paths)
        found = [("root", effect.root), ("files", ", ".join(paths)), ("network", ", ".join(effect.policy.hosts) or "none")]
        found.append(("system", "a private, writable copy" if effect.policy.system else "read-only"))
    if isinstance(effect, ModelCall):
        found += [("model", effect.model), ("tokens", tokens(commit.usage) or "unknown")]
        found.append(("cost", dollars(commit.usage.cost) if commit.usage.cost else ""))
    if isinstance(outcome, ShellResult):
        found += [("result", trouble(outcome) or "exit 0"), *(("note", note.get("text", "")) for note in outcome.notes)]
    if "asked" in data(commit):
        found.append(("in place of", str(asked(commit))))
    return [(name, value) for name, value in found if value]


def sections(commit: Commit, limit: int) -> list[tuple[str, str]]:
    """A step's intent and outcome, as titled texts. Long output loses its middle."""
    effect, outcome = commit.effect, commit.outcome
    found: list[tuple[str, str]] = []
    if isinstance(effect, Start) and effect.task:
        found += [
            ("instruction", effect.task.get("instruction", "")),
            ("arguments", plain_arguments(effect.task["arguments"])),
        ]
    elif isinstance(effect, Shell | Say):
        found.append(("command", effect.command) if isinstance(effect, Shell) else ("note", effect.text))
    elif isinstance(effect, EditFile) and isinstance(outcome, Failed):
        found += [("old", effect.old), ("new", effect.new)]
    elif isinstance(effect, WriteFile) and isinstance(outcome, Failed) and isinstance(effect.content, str):
        found.append(("content", effect.content))
    elif isinstance(effect, ModelCall):
        found += [("prompt" if message.role == "user" else "tool result", said(message)) for message in sent(commit)]
    elif arguments := getattr(effect, "arguments", None):
        found.append(("arguments", plain_arguments(arguments)))
    if isinstance(outcome, ShellResult):
        found += [(name, raw(outcome, name).excerpt(limit)) for name in ("stdout", "stderr")]
    elif isinstance(outcome, Content):
        picture = _picture_read(outcome)
        found.append(("content", mention(picture) if picture else raw(outcome, "text").excerpt(limit)))
    elif isinstance(outcome, Reply):
        found += [("reply", outcome.text), *((f"calls {call.name}", _arguments(call)) for call in outcome.tool_calls)]
    elif isinstance(outcome, Returned) and outcome.value is not None:
        found.append(("returned", text_of(outcome.value)))
    elif isinstance(outcome, Failed):
        found.append((trouble(outcome), f"{outcome.message if outcome.denied else outcome}\n{outcome.hint}"))
    return [(title, text.rstrip("\r\n")) for title, text in found if text.strip()]


def is_own_loop(commit: Commit) -> bool:
    """Whether a step is a model call of any loop but the built-in agent's, so that no other step has its messages."""
    effect, by = commit.effect, origin(commit)
    return isinstance(effect, ModelCall) and bool(effect.purpose == "ask" or by.frame is None or by.relayed)


def sent(commit: Commit) -> list[Message]:
    """What such a call added to its conversation."""
    effect = commit.effect
    return Conversation.of(effect.messages).unanswered() if isinstance(effect, ModelCall) and is_own_loop(commit) else []


def said(message: Message) -> str:
    return "\n".join([*(mention(image.id) for image in message.images), message.text]).rstrip("\n")


def _picture_read(outcome: object) -> str | None:
    blob = raw(outcome, "text") if isinstance(outcome, Content) else None
    return blob.id if blob and images.format_of_blob(blob) else None


def pictures(commit: Commit) -> list[str]:
    """The ids of the images that a step's sections `mention`."""
    held = [oid for part in ("effect", "outcome") for oid in data(commit)[part].get("images", ())]
    held += [image.id for message in sent(commit) for image in message.images]
    return list(dict.fromkeys(filter(None, [*held, _picture_read(commit.outcome)])))


def mention(image: str) -> str:
    return f"[image {image[:8]}]"


def text_of(value: Any) -> str:
    value = images.in_words(value, lambda image: mention(image.id))
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def plain_arguments(arguments: dict[str, Any]) -> str:
    """All but the handles, which `facts` has as grants."""
    return "\n".join(
        f"{name}: {text_of(value)}"
        for name, value in arguments.items()
        if not (isinstance(value, dict) and value.keys() & {"$repo", "$network", "$system"})
    )


def _arguments(call: ToolCall) -> str:
    try:
        return plain_arguments(dict(json.loads(call.arguments))) or "{}"
    except (ValueError, TypeError, RecursionError):
        return call.arguments
