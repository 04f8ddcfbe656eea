"""Where hosted services differ on Chat Completions. Each is known by its address, so a gateway gets the plain form."""

from collections.abc import Callable
from fnmatch import fnmatch
from urllib.parse import urlsplit

from shepherd.models.settings import Settings, warn_once
from shepherd.models.wire import Json


def _openai(body: Json, settings: Settings) -> Json:
    """GPT-5.6 reasons by default, and on this protocol refuses to do so with tools."""
    if not (body["model"].startswith("gpt-5.6") and body.get("tools") and settings.thinking is None):
        return body
    warn_once(f"openai-chat:{body['model']} cannot think when it has tools. For thinking, use openai:{body['model']}.")
    return body | {"reasoning_effort": "none"}


def _openrouter(body: Json, settings: Settings) -> Json:
    """Claude caches only when asked. At the top of a request, the mark follows the end of the conversation."""
    if not (settings.cache and body["model"].removeprefix("~").startswith("anthropic/")):
        return body
    return body | {"cache_control": settings.cache_control}


def _gemini(body: Json, settings: Settings) -> Json:
    """It refuses any field that it does not know, and caches without being asked."""
    return {key: value for key, value in body.items() if not key.startswith("prompt_cache_")}


def _ollama(body: Json, settings: Settings) -> Json:
    """It ignores the newer name of the limit."""
    return body | {"max_tokens": settings.max_tokens, "max_completion_tokens": None}


def _deepseek(body: Json, settings: Settings) -> Json:
    """It wants `reasoning_content` on every turn of the assistant's, even one that had none or was another model's."""
    turns = [{"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn for turn in body["messages"]]
    return _ollama(body, settings) | {"messages": turns}


BY_ADDRESS: dict[str, Callable[[Json, Settings], Json]] = {
    "*api.openai.com:*": _openai,
    "*.openai.azure.com:*": _openai,
    "*openrouter.ai:*": _openrouter,
    "generativelanguage.googleapis.com:*": _gemini,
    "api.deepseek.com:*": _deepseek,
    "ollama.com:*": _ollama,
    "*:11434": _ollama,
}


def adapted(body: Json, settings: Settings, url: str) -> Json:
    """`body` as the service at `url` wants it."""
    parts = urlsplit(url)
    for pattern, adapt in BY_ADDRESS.items():
        if fnmatch(f"{parts.hostname}:{parts.port}", pattern):
            return adapt(body, settings)
    return body
