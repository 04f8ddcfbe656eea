"""A simulation of Anthropic's documented rules, on the scripted server: `providers.serve(script, kind=Strict)`.

The prompt is tools, system and messages, in blocks. Entries are written only at the four breakpoints at most, if
the prefix there has the minimum length, and only once the response has begun. A read looks at 20 positions back from
each breakpoint. Every tool call is answered first in the next message. A thinking block comes back unchanged, to
its own model, after the blocks that led to it. A token is four bytes of JSON.

On all three protocols, an image stands only where the provider takes one, is within its limits, and decodes as its type.
"""

import base64
import hashlib
import json
import re
import time
from itertools import groupby

import pictures
from providers import Server, Status

LOOKBACK, BREAKPOINTS = 20, 4
_LIFETIMES = {"5m": 300, "1h": 3600}


def blocks(body):
    """The prompt in the order that it is read: (role, block) pairs."""
    found = [(part, block) for part in ("tools", "system") for block in body.get(part, ())]
    return found + [(turn["role"], block) for turn in body["messages"] for block in turn["content"]]


def prefixes(body):
    """For each block, the hash and the number of tokens of the prompt up to its end."""
    digest, tokens, found = hashlib.sha256(json.dumps([body["model"], body.get("thinking")]).encode()), 0, []
    for role, block in blocks(body):
        text = json.dumps([role, {key: value for key, value in block.items() if key != "cache_control"}])
        digest.update(text.encode())
        tokens += len(text) // 4
        found.append((digest.hexdigest(), tokens))
    return found


def require(condition, message):
    if not condition:
        raise Status(400, message, "invalid_request_error")


def check(body):
    runs = groupby(body["messages"], lambda turn: turn["role"])  # Turns of one role in a row count as one.
    turns = [{"role": role, "content": [block for turn in run for block in turn["content"]]} for role, run in runs]
    seen, asked = set(), []
    require(turns and turns[0]["role"] == "user" == turns[-1]["role"], "the first and last messages must be the user's")
    for turn in turns:
        content = turn["content"]
        require(content and all(block.get("text", "x").strip() for block in content), "content must not be empty")
        answers = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        require(sorted(answers) == sorted(asked), f"tool_use ids {asked} must be answered in the next message")
        require(all(block["type"] == "tool_result" for block in content[: len(answers)]), "tool results must come first")
        require(content[-1]["type"] != "thinking", "a message cannot end in thinking")
        uses = [block for block in content if block["type"] == "tool_use"]
        for use in uses:
            require(re.fullmatch(r"[\w-]+", use["id"], re.ASCII) and use["id"] not in seen, "a bad or repeated tool_use id")
            require(isinstance(use["input"], dict), "tool_use.input must be an object")
            seen.add(use["id"])
        asked = [use["id"] for use in uses]
    marked = [block for _, block in blocks(body) if "cache_control" in block]
    require(len(marked) <= BREAKPOINTS, "too many cache_control blocks")
    require(all(block.get("type") != "thinking" for block in marked), "thinking cannot be marked")


def check_images(request):
    turns = request.body.get("messages") or request.body["input"]
    for before, turn in zip([{}, *turns], turns, strict=False):
        role = turn.get("role", turn.get("type"))
        if role == "tool":
            require(before.get("role") in ("tool", "assistant"), "a tool's message must follow its call")
        parts = turn.get("content") or turn.get("output")
        parts = parts if isinstance(parts, list) else []
        parts = [*parts, *(inner for part in parts if isinstance(part.get("content"), list) for inner in part["content"])]
        for part in (part for part in parts if "image" in part["type"]):
            require(role in ("user", "function_call_output"), f"a message of the role {role} cannot hold an image")
            match request.provider, part:
                case "anthropic", {"type": "image", "source": {"type": "base64", "media_type": named, "data": text}}:
                    pass
                case ("openai", {"type": "input_image", "image_url": str(url), "detail": _}) | (
                    "openai-chat",
                    {"type": "image_url", "image_url": {"url": url}},
                ):
                    named, text = re.fullmatch(r"data:(.*?);base64,(.*)", url).groups()
                case _:
                    require(False, "an image is malformed")
            found, size = pictures.opened(base64.b64decode(text, validate=True))
            require(found == named and len(text) <= 5 << 20 and max(size) <= 8000, "an image is too large, or misnamed")


class Strict(Server):
    minimum = 1024
    reading = 0.0  # Seconds before a response begins.

    def __init__(self, script):
        super().__init__(script)
        self.entries = {}  # A prefix's hash, to when it expires.
        self.skipped = 0  # Seconds by which a test has put the clock forward.

    def answer(self, request):
        check_images(request)
        if request.provider != "anthropic":
            return super().answer(request)
        check(body := request.body)
        prompt, ends, now = [block for _, block in blocks(body)], prefixes(body), time.monotonic() + self.skipped
        for index, block in enumerate(prompt):
            if block.get("type") == "thinking":
                require(block["signature"] == _signature(ends[index - 1], block), "invalid signature in a thinking block")
        marks = [index for index, block in enumerate(prompt) if "cache_control" in block]
        reachable = {ends[index] for mark in marks for index in range(max(mark - LOOKBACK + 1, 0), mark + 1)}
        read = max((tokens for name, tokens in reachable if self.entries.get(name, 0) > now), default=0)
        response = super().answer(request)
        time.sleep(self.reading)
        kept = [mark for mark in marks if ends[mark][1] >= self.minimum]
        for mark in kept:
            self.entries[ends[mark][0]] = now + _LIFETIMES[prompt[mark]["cache_control"].get("ttl", "5m")]
        written = ends[kept[-1]][1] - read if kept else 0
        response["usage"] |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        response["usage"]["input_tokens"] = ends[-1][1] - read - written
        for block in response["content"]:
            if block["type"] == "thinking":
                block["signature"] = _signature(ends[-1], block)
        return response


def _signature(before, block):
    return hashlib.sha256((before[0] + block["thinking"]).encode()).hexdigest()
