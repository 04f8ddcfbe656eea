"""How much of a prompt came from the cache, why not more, and what a fork saved. All of it is read from the trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import islice

from shepherd.models.settings import LIFETIMES
from shepherd.trace.commit import Commit, kind, origin
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message, Usage

_LOW = 0.9  # Of the prefix. OpenAI and vLLM cache in whole blocks, so a little is always lost.
_MINIMUM = 4096  # No provider's shortest entry is longer.
_PART_OF_THE_PROMPT = ("thinking", "extra")


@dataclass(frozen=True)
class Reuse:
    """One model call. `shared_tokens` is the longest earlier request that it extends, and `why` explains a miss."""

    step: int
    input_tokens: int | None
    cached_tokens: int | None
    shared_tokens: int | None
    why: str | None

    def __str__(self) -> str:
        if not self.input_tokens or self.cached_tokens is None:
            return "cache reuse unknown: the model reported no count"
        share = 1000 * self.cached_tokens // self.input_tokens / 10
        text = f"{self.cached_tokens:,} of {self.input_tokens:,} input tokens from the cache ({share:g}%)"
        return f"{text}: {self.why}" if self.why else text


@dataclass(frozen=True)
class Fork:
    """A fork at step `at`. `saved` and `saved_seconds` are what the steps up to there took, as a restart would again.

    `own` is the usage of the steps since, and `first_call` is `None` until the fork has called a model.
    """

    at: int
    saved: Usage
    saved_seconds: float
    own: Usage
    first_call: Reuse | None

    def __str__(self) -> str:
        parts = [f"{self.at} step{'s' * (self.at != 1)}", f"{self.saved_seconds:.1f} s"]
        if self.saved.input_tokens and self.saved.output_tokens is not None:
            parts.append(f"{self.saved.input_tokens + self.saved.output_tokens:,} tokens")
        parts += [f"${self.saved.cost:.4f}"] if self.saved.cost else []
        saved = f"saved against a restart: {', '.join(parts)}"
        return f"{saved}\nfirst model call: {self.first_call}" if self.first_call else saved


class RunUsage(Usage):
    """A run's totals. They equal a plain `Usage` of the same counts."""

    __slots__ = ("_fork",)
    _fork: Callable[[], Fork | None]

    @classmethod
    def of(cls, trace: Iterable[Commit], fork: Callable[[], Fork | None]) -> RunUsage:
        total = cls(*astuple(_total(trace)))
        object.__setattr__(total, "_fork", fork)
        return total

    @property
    def fork(self) -> Fork | None:
        """What the run reused and saved by being a fork. `None` if it is not one."""
        return self._fork()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and vars(self) == vars(other)

    __hash__ = Usage.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return Usage, astuple(self)


def of_fork(trace: Sequence[Commit], base: Commit, parent: Sequence[Commit] = ()) -> Fork:
    """`base` is the commit that `trace` was forked at, and `parent` the trace of that run, if it is still there."""
    while base.parent and (base.step >= len(trace) or trace[base.step] != base):  # It has been reverted further.
        base = base.parent
    shared, own = trace[1 : base.step + 1], trace[base.step + 1 :]
    first = next(_calls(own), None)
    went_on = parent[base.step + 1 :] if first and base.step < len(parent) and parent[base.step] == base else ()
    seconds = sum(commit.duration for commit in shared if not origin(commit).child)
    return Fork(base.step, _total(shared), seconds, _total(own), of_call(first, went_on) if first else None)


def of_call(commit: Commit, siblings: Iterable[Commit] = ()) -> Reuse | None:
    """`None` for a step that is no model's reply. `siblings` are later steps of the run that this one forked from."""
    if not any(_calls([commit])):
        return None
    used, frame = commit.usage, origin(commit).frame
    earlier = [*islice(_calls(_ancestors(commit), frame), 1)]
    earlier += [other for other in islice(_calls(siblings, frame), 1) if other.time < commit.time]
    extended = [other for other in earlier if not difference(_request(other), _request(commit))]
    nearest = next(iter(extended[-1:] or earlier), None)
    prefix = nearest.usage.input_tokens if nearest else None
    why = None
    if nearest and used.cached_tokens is not None and used.cached_tokens < _LOW * (prefix or used.input_tokens or 0):
        why = _why(commit, nearest)
    return Reuse(commit.step, used.input_tokens, used.cached_tokens, prefix if extended else 0, why)


def _why(commit: Commit, earlier: Commit) -> str:
    old, new = _request(earlier), _request(commit)
    if differs := difference(old, new):
        return f"the prefix first differs from step {earlier.step}'s at {differs}"
    if old.settings.get("cache") is False or new.settings.get("cache") is False:
        return "the setting `cache` is off"
    age = (commit.time - commit.duration) - (earlier.time - earlier.duration)
    lifetime = LIFETIMES.get(str(old.settings.get("cache")), 300)
    if old.model.startswith("anthropic:"):
        lifetime = 300 if lifetime == 300 else 3600
    if age > lifetime:
        return f"the entry had probably expired, being {age / 60:,.0f} minutes old (the setting `cache` keeps it longer)"
    if (earlier.usage.input_tokens or _MINIMUM) < _MINIMUM:
        return "the prefix is the same, but may be shorter than the least that the provider caches"
    return "the prefix is the same, so the server had dropped the entry, or keeps it in another slot or machine"


def difference(old: ModelCall, new: ModelCall) -> str | None:
    """Where `new` stops repeating `old`, in the order that a provider reads them. `None` if it repeats it all."""
    if old.model != new.model:
        return f"the model ({old.model}, then {new.model})"
    if old.tools != new.tools:
        changed = [tool.name for tool in (*new.tools, *old.tools) if tool not in old.tools or tool not in new.tools]
        return f"the tool {changed[0]}" if changed else "the order of the tools"
    if old.system != new.system:
        return f"the system prompt{_where(old.system, new.system)}"
    if name := next((name for name in _PART_OF_THE_PROMPT if old.settings.get(name) != new.settings.get(name)), None):
        return f"the setting `{name}`"
    for number, before in enumerate(old.messages, 1):
        after = new.messages[number - 1] if number <= len(new.messages) else Message("user")
        if before != after:
            if old.purpose == "compact":
                return f"message {number}, where the conversation was compacted"
            return f"message {number}{_where(before.text, after.text)}"
    return None


def _where(old: str, new: str) -> str:
    at = next((index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    return "" if old == new else f", character {at + 1} ({old[at : at + 30]!r}, then {new[at : at + 30]!r})"


def _total(commits: Iterable[Commit]) -> Usage:
    return sum((commit.usage for commit in commits), Usage())


def _calls(commits: Iterable[Commit], frame: str | None = None) -> Iterator[Commit]:
    """Those that a model read and answered."""
    for commit in commits:
        if kind(commit) == ModelCall.kind and frame in (None, origin(commit).frame) and commit.usage != Usage():
            yield commit


def _ancestors(commit: Commit) -> Iterator[Commit]:
    while parent := commit.parent:
        yield (commit := parent)


def _request(commit: Commit) -> ModelCall:
    assert isinstance(commit.effect, ModelCall)
    return commit.effect
