"""An agent's conversation, as a fold over the trace. Nothing else is needed to take it up again."""

import json
from dataclasses import replace
from typing import Any

from shepherd.errors import Invalid
from shepherd.history.trace import Trace
from shepherd.runtime.agent import compaction, tools
from shepherd.trace import images
from shepherd.trace.commit import Commit, asked, is_turn, kind, origin
from shepherd.trace.effects import McpCall, ModelCall, Say
from shepherd.trace.images import Image
from shepherd.trace.messages import Conversation, Message, ToolCall
from shepherd.trace.objects import Blob
from shepherd.trace.outcomes import Content, Failed, Outcome, Reply, Returned, ShellResult, raw

_SHOWN = 30_000  # Bytes of one stream. A file gets twice that.


def unread_notes(trace: Trace) -> list[str]:
    """What was said since any model last replied."""
    notes = []
    for commit in reversed(trace):
        if is_turn(commit):
            break
        if isinstance(effect := commit.effect if kind(commit) == Say.kind else None, Say):
            notes += [] if isinstance(commit.outcome, Failed) else [effect.text]
    return notes[::-1]


def render(outcome: Outcome) -> str:
    """An outcome as a model reads it."""
    if isinstance(outcome, ShellResult):
        parts = [raw(outcome, "stdout").excerpt(_SHOWN), raw(outcome, "stderr").excerpt(_SHOWN)]
        parts += [f"[{note['text']}]" for note in outcome.notes if "text" in note and _concerns_the_model(note)]
        parts += ["[timed out]"] if outcome.timed_out else [f"[exit code {outcome.exit_code}]"] * bool(outcome.exit_code)
        return "\n".join(part.rstrip("\n") for part in parts if part) or "[no output]"
    if isinstance(outcome, Content):
        return raw(outcome, "text").excerpt(2 * _SHOWN) or "[empty]"
    if isinstance(outcome, Returned):
        value = "Done." if outcome.value is None else outcome.value
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"{outcome} {outcome.hint}".strip() if isinstance(outcome, Failed) else str(outcome)


def result(commit: Commit) -> Message:
    """A step as the answer to a tool call, with its images."""
    outcome, shown = commit.outcome, list[Image]()
    if isinstance(outcome, Content) and images.format_of_blob(raw(outcome, "text")):
        try:
            images.require_small(raw(outcome, "text").size)
            return Message("tool", "[image 1]", images=[Image(raw(outcome, "text").read())])
        except Invalid as error:
            outcome = Failed.of(error)
    elif isinstance(outcome, Returned):
        value, shown = tools.set_apart(outcome.value)
        outcome = Returned(value)
    text = Blob(render(outcome)).excerpt(2 * _SHOWN) if kind(commit) == McpCall.kind else render(outcome)
    return Message("tool", text, is_error=isinstance(outcome, Failed), images=shown)


def _concerns_the_model(note: dict[str, Any]) -> bool:
    return note.get("kind") != "contact" and not (note.get("kind") == "refused" and note.get("inferred"))


class Transcript:
    """`request` is the frame's last turn, `reply` its reply, and `answers` what the reply's tool calls have got so far.

    A refused or unfitting request gets no `reply`: the next one is the same again, with any notes. `overflowed`
    says that it did not fit, and `failures` counts the tries at a summary since.
    """

    def __init__(self, trace: Trace, frame: str, began: bool, opening: Message) -> None:
        self._frame = frame
        self.request: ModelCall | None = None
        self.reply: Reply | None = None
        self.step = 0
        self.answers: dict[int, Message] = {}
        self.refused: set[str] = set()  # The answers among them that no step stands behind.
        self.notes: list[str] = []
        self.cancelled: set[int] = set()  # The calls that a note came before.
        self.overflowed = False
        self.failures = 0
        self._sent = self._next = Conversation().plus(opening)
        turns = (commit for commit in reversed(trace) if is_turn(commit, frame) and _request(commit).purpose != "compact")
        last = next(turns, None) if began else None
        self._seen = last.step - 1 if last else trace.head.step
        if last is None:
            self.notes = unread_notes(trace)

    def follow(self, trace: Trace) -> None:
        fresh = []
        for commit in reversed(trace):
            if commit.step <= self._seen:
                break
            fresh.append(commit)
        for commit in reversed(fresh):
            self._take(commit)
        self._seen = trace.head.step

    def _take(self, commit: Commit) -> None:
        by = origin(commit)
        if is_turn(commit, self._frame):
            if (request := _request(commit)).purpose == "compact":
                self._compacted(commit.outcome)
            else:
                self._replied(request, commit.outcome, commit.step)
        elif by.frame == self._frame and by.call is not None:
            self._answer(by.call, result(commit))
        elif kind(commit) == Say.kind and isinstance(note := commit.effect, Say) and not isinstance(commit.outcome, Failed):
            self.notes.append(note.text)
            self.cancelled |= set() if by.waited else {index for index, _ in self.pending()}

    def _replied(self, request: ModelCall, reply: Reply, step: int) -> None:
        stored = Conversation.of(request.messages)
        self._sent = self._next if self._next == stored else stored  # Ours is in memory already.
        self.request, self.step, self.answers, self.notes, self.cancelled = request, step, {}, [], set()
        self.refused = set()
        self.reply = None if reply.stop in ("refusal", "full") else reply
        self.overflowed, self.failures = reply.stop == "full", 0
        if self.overflowed and (last := compaction.last_reply(self._sent)):  # Its notes are unread, and outlast a summary.
            said = [message.text for message in self._sent[last:] if message.role == "user"]
            self.notes = [text for text in said if text not in (tools.NUDGE, tools.CUT_SHORT)]
            self._sent = Conversation.of(self._sent[: len(self._sent) - len(self.notes)])

    def _compacted(self, reply: Reply) -> None:
        if summary := compaction.summary(reply):
            self._sent = Conversation().plus(self._sent[0], summary)
            self.reply, self.answers, self.refused, self.overflowed, self.failures = None, {}, set(), False, 0
        else:
            self.failures += 1

    def pending(self) -> list[tuple[int, ToolCall]]:
        """The calls with no answer yet. `finish` comes last, so that no other is dropped."""
        calls = self.reply.tool_calls if self.reply else ()
        left = [(index, call) for index, call in enumerate(calls) if index not in self.answers]
        return sorted(left, key=lambda pair: pair[1].name == "finish")

    def _answer(self, index: int, message: Message) -> None:
        assert self.reply
        self.answers[index] = replace(message, call_id=self.reply.tool_calls[index].id)

    def refuse(self, index: int, text: str) -> None:
        self.refused.add(text)
        self._answer(index, Message("tool", text, is_error=True))

    def messages(self, *, notes: bool = True) -> Conversation:
        """The next request's messages. A reply that nothing else answers gets a nudge."""
        after = [self.answers[index] for index in sorted(self.answers)]
        after += [Message("user", note) for note in self.notes if notes]
        if self.reply:
            nudge = Message("user", tools.CUT_SHORT if self.reply.stop == "length" else tools.NUDGE)
            after = [self.reply.message, *(after or [nudge])]
        self._next = self._sent.plus(*after)
        return self._next


def _request(commit: Commit) -> ModelCall:
    request = asked(commit)
    assert isinstance(request, ModelCall)
    return request
