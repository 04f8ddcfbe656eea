"""What a model is told, and the tools that it is given."""

import json
from collections.abc import Mapping
from typing import Any

from shepherd.errors import Invalid
from shepherd.runtime.tasks import handles
from shepherd.trace import images
from shepherd.trace.effects import EditFile, Effect, ReadFile, WriteFile
from shepherd.trace.images import Image
from shepherd.trace.messages import Message, Tool, ToolCall

# Nothing that varies between runs may stand in a prompt, or forks would lose the cache.
SYSTEM = (
    "You are a software agent, working in a sandbox. Do the task with the tools. "
    "Paths are relative to the workspace root, where commands start. "
    "When the task is done, call `finish` with the result."
)
_SYSTEM_WITHOUT_FINISH = SYSTEM.replace("call `finish` with", "reply with")
NUDGE = "Go on with the tools. When the task is done, call `finish` with the result."
CUT_SHORT = "Your reply was cut off at the output limit. Give a shorter one, or do the work in smaller steps."


def _tool(name: str, description: str, *required: str, **optional: dict[str, str]) -> Tool:
    properties = {key: {"type": "string"} for key in required} | optional
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(required)})


BUILT_IN = {
    tool.name: tool
    for tool in (
        _tool(
            "bash",
            "Run a bash command. The directory and variables carry over, and so do processes started with &.",
            "command",
            timeout={"type": "number", "description": "seconds"},
        ),
        _tool("read", "Read a text file or an image.", "path"),
        _tool("write", "Write a whole file, making its directories.", "path", "content"),
        _tool("edit", "Replace `old`, which must stand exactly once in the file, with `new`.", "path", "old", "new"),
    )
}


def built_in(spec: Mapping[str, Any]) -> dict[str, Tool]:
    return {name: tool for name, tool in BUILT_IN.items() if name in spec.get("builtin", BUILT_IN)}


def has_finish(spec: Mapping[str, Any]) -> bool:
    """A task that chooses its tools gets `finish` only if it names it, or if plain text cannot be its result."""
    return "finish" in spec.get("builtin", ["finish"]) or not spec["plain"]


def system(spec: Mapping[str, Any]) -> str:
    own: str | None = spec.get("system")
    return own if own is not None else SYSTEM if has_finish(spec) else _SYSTEM_WITHOUT_FINISH


def finish(spec: Mapping[str, Any]) -> Tool:
    return Tool("finish", "End the task with its result.", spec["returns"])


def opening(spec: Mapping[str, Any]) -> Message:
    """The first message: the instruction, and each argument. Replays rely on how it begins; see `wording.py`."""
    given, shown = set_apart(spec["arguments"])
    lines = [f"{name}: {_argument(value)}" for name, value in given.items()]
    return Message("user", "\n\n".join(filter(None, [spec["instruction"], "\n".join(lines)])), images=shown)


def set_apart(data: Any) -> tuple[Any, list[Image]]:
    """`data` with a number in the place of each image, and the images."""
    shown = list(images.by_id(data).values())
    return images.in_words(data, lambda image: f"[image {shown.index(image) + 1}]"), shown


def _argument(value: Any) -> str:
    match value:
        case {"$run": _, "name": name, "writable": writable}:
            return f"the run {name} (you may {'watch and steer' if writable else 'only watch'} it)"
        case {"$task": task}:
            return (
                f"the task {task['name']}, which takes {json.dumps(task['takes'])}. Its instruction: {task['instruction']}"
            )
        case [{"$run": _} | {"$task": _}, *_]:
            return "; ".join(map(_argument, value))
        case {"$repo": path, "writable": writable}:
            access = "read-only" if not writable else "writable" if writable == ["."] else "writable only in "
            return f"the directory {path} ({access}{', '.join(part for part in writable if part != '.')})"
        case {"$network": hosts}:
            return f"network access to {'any public host' if hosts == ['*'] else ', '.join(hosts) or 'no host'}"
        case {"$system": writable}:
            return "you may install system packages" if writable else "the system is read-only"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def arguments(call: ToolCall) -> dict[str, Any]:
    try:
        data = json.loads(call.arguments.strip() or "{}", strict=False)
        json.dumps(data, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise Invalid(f"The arguments are not valid JSON: {error}.", "Call the tool again.") from None
    if not isinstance(data, dict):
        raise Invalid("The arguments are not a JSON object.", "Call the tool again.")
    return data


def effect(name: str, given: Mapping[str, Any]) -> Effect:
    """The effect that a call of a built-in tool stands for."""
    required = BUILT_IN[name].parameters["required"]
    if wrong := [key for key in required if not isinstance(given.get(key), str)]:
        raise Invalid(f"`{wrong[0]}` is missing, or is not a string.", f"{name} takes: {', '.join(required)}.")
    if name == "bash":
        return handles.shell(given["command"], given.get("timeout") or None)
    kinds: dict[str, type[Effect]] = {"read": ReadFile, "write": WriteFile, "edit": EditFile}
    return kinds[name](*(given[key] for key in required))
