"""What the three protocols share.

Each of `messages`, `responses` and `chat` is pure functions over plain dicts: `request` makes a body from a
`ModelCall` and `call` reads one back, `gather` joins a stream's events into a whole response, and `reply` reads that.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from shepherd.errors import ShepherdError
from shepherd.models.settings import Settings
from shepherd.trace import images
from shepherd.trace.effects import ModelCall
from shepherd.trace.images import Image
from shepherd.trace.messages import Message, ToolCall

Json: TypeAlias = dict[str, Any]
NOTHING = "(nothing)"  # For an empty message, which providers refuse.


class Broken(ShepherdError):
    """A response that ended early, or in an error. `error` is the server's own account, if it gave one."""

    def __init__(self, error: Json | None = None) -> None:
        super().__init__(str((error or {}).get("message") or "the stream ended before the reply did"), "Ask again.")
        self.error = error or {}


def completed(body: Json, settings: Settings, provider: str) -> Json:
    """A request with the user's own fields laid over it. `None` takes a field out."""
    for key, value in settings.extra_for(provider).items():
        body[key] = body[key] | value if isinstance(body.get(key), dict) and isinstance(value, dict) else value
    return {key: value for key, value in body.items() if value is not None}


def native(provider: str, model: str, turn: Any) -> Json:
    """A turn as its provider will take it back."""
    return {"protocol": provider, "model": model, "turn": turn}


def history(call: ModelCall, provider: str, model: str) -> Iterator[tuple[Message, Any]]:
    """Each message, with its native form if this model wrote it.

    Another's turn loses its thinking, which only its author accepts, and its calls get ids that every provider does.
    """
    renamed: list[tuple[str, str]] = []
    for position, message in enumerate(call.messages):
        kept = message.native or {}
        if message.role == "tool":
            pair = next((pair for pair in renamed if pair[0] == message.call_id), None)
            if pair:
                renamed.remove(pair)
            yield replace(message, call_id=pair[1]) if pair else message, None
        elif (kept.get("protocol"), kept.get("model")) == (provider, model) and "turn" in kept:
            renamed = []
            yield message, kept["turn"]
        else:
            calls = [
                ToolCall(f"call_{position}_{index}", tool_name(one.name), valid_arguments(one.arguments))
                for index, one in enumerate(message.tool_calls)
            ]
            renamed = [(old.id, new.id) for old, new in zip(message.tool_calls, calls, strict=True)]
            yield replace(message, tool_calls=tuple(calls)), None


def tool_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


def valid_arguments(text: str) -> str:
    """Arguments that may stand in a history. Servers refuse, or fail on, any but a JSON object."""
    try:
        json.dumps(data := json.loads(text), allow_nan=False)
        if isinstance(data, dict):
            return text
    except (ValueError, RecursionError):
        pass
    return json.dumps({"malformed": text} if text.strip() else {}, ensure_ascii=False)


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def text_of(content: Any) -> str:
    """The text of a string, or of a list of parts. A file, or an image that is only an address, is named."""
    if not isinstance(content, list):
        return str(content or "")
    parts = (part for part in content if not _image(part))
    return "\n".join(str(part.get("text", part.get("refusal", f"[{part.get('type')}]"))) for part in parts)


def images_of(content: Any) -> tuple[Image, ...]:
    return tuple(filter(None, map(_image, content))) if isinstance(content, list) else ()


def _image(part: Json) -> Image | None:
    match part:
        case {"type": "image", "source": {"type": "base64", "data": str(text)}}:
            return images.from_base64(text)
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}} if url.startswith("data:"):
            return images.from_base64(url.partition(";base64,")[2])
    return None


def data_url(image: Image) -> str:
    return "data:{};base64,{}".format(*images.to_base64(image))


def family(call: ModelCall) -> str:
    """A cache key that a run shares with all its forks, in any process: a hash of how it opens."""
    opening = [call.system, [tool.name for tool in call.tools], [message.text for message in call.messages[:1]]]
    return hashlib.sha256(json.dumps(opening).encode()).hexdigest()[:32]


def count(data: Any, *path: str) -> int | None:
    """A token count, if the server gave it."""
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data if type(data) is int and data >= 0 else None
