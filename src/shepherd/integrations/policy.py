"""A Transformers language model in this process, as a model for tasks. It reports the exact ids that it sampled."""

import inspect
import json
import os
import re
import threading
from dataclasses import dataclass, field
from typing import Any

import shepherd as sp

try:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ImportError as error:
    raise sp.ShepherdError(f"Training needs {error.name}.", "Install Shepherd's `train` extra.") from None

_PROTOCOL = "transformers"
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_BATCH = 32


@dataclass(eq=False)
class _Draw:
    prompt: list[int]
    random: torch.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    stop: str | None = None


class Policy:
    """`source` is a directory or a name on the Hugging Face Hub, or a network and its tokenizer that are loaded already.

    Requests that arrive together are sampled as a batch.

    With `chat`, the model sees its own chat template, and calls tools in `<tool_call>` tags. Without, it sees a
    terminal: each line that it writes is a command, and `exit` ends the task. The default is by its tokenizer.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | tuple[Any, Any],
        *,
        chat: bool | None = None,
        temperature: float = 1.0,
        max_new_tokens: int = 512,
        command_timeout: float = 60.0,
        device: str | None = None,
    ) -> None:
        if not (temperature > 0 and max_new_tokens > 0):
            raise sp.ShepherdError("A policy must sample some tokens.", "Give a temperature and max_new_tokens above 0.")
        self.temperature, self.max_new_tokens, self.command_timeout = temperature, max_new_tokens, command_timeout
        self.network: Any
        self.tokenizer: Any
        if isinstance(source, tuple):
            self.network, self.tokenizer = source
            self.device, path = str(self.network.device), self.network.name_or_path or "policy"
        else:
            self.device, path = device or ("cuda" if torch.cuda.is_available() else "cpu"), source
            self.load(source)
        self.name = f"transformers:{os.path.basename(os.path.normpath(path))}"
        self.chat = bool(self.tokenizer.chat_template) if chat is None else chat
        self._lock = threading.Lock()
        self._waiting: list[_Draw] = []

    def load(self, source: str | os.PathLike[str]) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(source)
            self.network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        except (OSError, ValueError) as error:
            hint = "Give a directory with a causal language model and its tokenizer, or a name on the Hub."
            raise sp.ShepherdError(f"Cannot load {source}: {str(error).splitlines()[0]}", hint) from error
        self.network.to(self.device).eval()  # For good: dropout would change the probabilities that were sampled from.

    def save(self, directory: str | os.PathLike[str]) -> None:
        self.network.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_lock", "_waiting")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _waiting=[])

    def complete(self, call: sp.ModelCall) -> sp.Reply:
        prompt = self._chat(call) if self.chat else self._terminal(call)
        if len(prompt) + self.max_new_tokens > (context := getattr(self.network.config, "max_position_embeddings", 1 << 60)):
            raise sp.Exhausted(f"The conversation has filled the model's {context} tokens.", "Lower max_new_tokens.")
        draw = _Draw(prompt, torch.Generator().manual_seed(call.settings.get("seed", int.from_bytes(os.urandom(7)))))
        self._waiting.append(draw)
        with self._lock, torch.inference_mode():
            while draw.stop is None:
                batch = self._waiting[:_BATCH]
                del self._waiting[: len(batch)]
                self._sample(batch or [draw])  # Alone again, if the batch that it was in failed.
        text = self.tokenizer.decode(draw.ids, skip_special_tokens=True)
        details = {"prompt_token_ids": prompt, "token_ids": draw.ids, "logprobs": draw.logprobs, "entropies": draw.entropies}
        usage = sp.Usage(len(prompt), 0, len(draw.ids))
        native = {"protocol": _PROTOCOL, "model": self.name, "text": text, "token_ids": draw.ids}
        found = self._calls(text) if draw.stop == "end" else []
        calls = [sp.ToolCall(f"call_{len(call.messages)}_{n}", *one) for n, one in enumerate(found)]
        return sp.Reply(_TOOL_CALL.sub("", text).strip(), calls, usage, draw.stop, native, details)

    def _calls(self, text: str) -> list[tuple[str, str]]:
        if not self.chat:
            command = text.strip().partition("\n")[0]
            return (
                []
                if command in ("exit", "")
                else [("bash", json.dumps({"command": command, "timeout": self.command_timeout}))]
            )
        calls = []
        for written in _TOOL_CALL.findall(text):
            try:
                parsed = json.loads(written)
                calls.append((str(parsed["name"]), json.dumps(parsed["arguments"])))
            except (ValueError, KeyError, TypeError):
                calls.append(("bash", written))  # The agent loop tells the model what is wrong with it.
        return calls

    def _own(self, message: sp.Message) -> dict[str, Any]:
        """What this policy wrote, if it wrote the message."""
        native = message.native or {}
        return native if (native.get("protocol"), native.get("model")) == (_PROTOCOL, self.name) else {}

    def _terminal(self, call: sp.ModelCall) -> list[int]:
        """Earlier turns keep the ids that were sampled, so a whole rollout is one sequence."""
        ids: list[int] = []
        for message in call.messages:
            if "token_ids" in (own := self._own(message)):
                ids += own["token_ids"]
            else:
                text = f" {message.text}\n" if message.role == "assistant" else f"{message.text}\n$"
                ids += self.tokenizer.encode(text, add_special_tokens=not ids)
        return ids

    def _chat(self, call: sp.ModelCall) -> list[int]:
        messages: list[dict[str, Any]] = [{"role": "system", "content": call.system}] if call.system else []
        for message in call.messages:
            tags = (f'<tool_call>{{"name": "{c.name}", "arguments": {c.arguments}}}</tool_call>' for c in message.tool_calls)
            messages.append({"role": message.role, "content": self._own(message).get("text", message.text + "".join(tags))})
        tools = [{"type": "function", "function": vars(tool)} for tool in call.tools]
        text = self.tokenizer.apply_chat_template(messages, tools=tools or None, add_generation_prompt=True, tokenize=False)
        if tools and call.tools[0].description not in text:
            hint = "Use a model that was trained to call tools, or Policy(..., chat=False)."
            raise sp.ShepherdError(f"The chat template of {self.name} leaves tools out.", hint)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _sample(self, draws: list[_Draw]) -> None:
        """Plain sampling with a temperature. Top-k or top-p would make the log-probabilities those of another policy."""
        width = max(len(draw.prompt) for draw in draws)
        ids = torch.tensor([[0] * (width - len(draw.prompt)) + draw.prompt for draw in draws], device=self.device)
        mask = torch.tensor(
            [[0] * (width - len(draw.prompt)) + [1] * len(draw.prompt) for draw in draws], device=self.device
        )
        ends = self.network.generation_config.eos_token_id
        ends, cache = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}, None
        key = "cache" if "cache" in inspect.signature(self.network.forward).parameters else "past_key_values"
        for draw in draws:
            draw.ids, draw.logprobs, draw.entropies = [], [], []
        while any(draw.stop is None for draw in draws):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, key: cache}
            out = self.network(**inputs, use_cache=True, logits_to_keep=1)
            rows = torch.log_softmax(out.logits[:, -1].float() / self.temperature, -1).cpu()
            for draw, row in zip(draws, rows, strict=True):
                if draw.stop is None:
                    draw.ids.append(token := int(torch.multinomial(row.exp(), 1, generator=draw.random)))
                    draw.logprobs.append(float(row[token]))
                    draw.entropies.append(float(torch.special.entr(row.exp()).sum()))
                    if token in ends or (not self.chat and "\n" in self.tokenizer.decode([token])):
                        draw.stop = "end"
                    elif len(draw.ids) == self.max_new_tokens:
                        draw.stop = "length"
            ids, cache = torch.tensor([draw.ids[-1:] for draw in draws], device=self.device), out[key]
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
