"""A run in Harbor's Agent Trajectory Interchange Format."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import shepherd as sp
from shepherd.history.history import History
from shepherd.runtime.agent.transcript import render, result
from shepherd.store.runs import RunRecord
from shepherd.trace import export
from shepherd.trace.commit import origin

_Step = dict[str, Any]


def trajectory(history: History, record: RunRecord) -> dict[str, Any]:
    """A step for each reply, with its tool calls' results; for each prompt; and for each effect that no model asked for."""
    trace, steps = history.trace(record), _Steps()
    for commit in trace:
        steps.add(commit)
    start, usage = history.start(record), history.usage(record)
    totals = {f"total_{name}": value for name, value in _usage(usage).items()}
    program = start.agent or (start.task or {}).get("agent", {}).get("argv")
    agent = {"name": program[0], "version": "unknown"} if program else {"name": "shepherd", "version": version()}
    error = record.info.error
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": record.id,
        "trajectory_id": trace.head.id,
        "agent": agent | _known({"model_name": record.info.model, "tool_definitions": list(steps.tools.values()) or None}),
        "steps": steps.all,
        "final_metrics": totals | {"total_steps": len(steps.all)},
        "extra": _known(
            {
                "run": record.name,
                "status": history.status(record.id),
                "result": record.info.result,
                "error": error and str(error),
            }
        ),
    }


def version() -> str:
    try:
        return metadata.version("shepherd-runtime")
    except metadata.PackageNotFoundError:
        return "unknown"


def arguments_of(effect: sp.Effect) -> tuple[str, dict[str, Any]]:
    """An effect as a tool's name and arguments."""
    if isinstance(effect, sp.TaskCall | sp.FunctionCall | sp.McpCall) and effect.name:
        return effect.name, effect.arguments
    fields = export.encode(effect, set())
    kind = fields.pop("kind")
    return "bash" if kind == "shell" else kind, _known(fields)


def _known(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _usage(usage: sp.Usage) -> dict[str, Any]:
    counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    return _known(counts | {"cached_tokens": usage.cached_tokens, "cost_usd": usage.cost})


def _tool_call(call: sp.ToolCall) -> dict[str, Any]:
    """ATIF wants an object, so what a model wrote that is none goes under `extra`."""
    try:
        arguments = json.loads(call.arguments, parse_constant=str)
    except (ValueError, RecursionError):
        arguments = None
    found = {"tool_call_id": call.id, "function_name": call.name, "arguments": arguments}
    return found if isinstance(arguments, dict) else found | {"arguments": {}, "extra": {"malformed": call.arguments}}


class _Steps:
    def __init__(self) -> None:
        self.all: list[_Step] = []
        self.tools: dict[str, dict[str, Any]] = {}
        self._sent: set[str] = set()
        self._system = ""
        self._notes: list[str] = []  # Those that have a step, and that no request has had yet.
        self._turns: dict[str | None, _Step] = {}  # The last reply in each frame.

    def add(self, commit: sp.Commit) -> None:
        effect, outcome, by = commit.effect, commit.outcome, origin(commit)
        turn = self._turns.get(by.frame, {})
        if isinstance(effect, sp.ModelCall):
            self._request(commit, effect, turn)
            self._reply(commit, effect)
        elif isinstance(effect, sp.Start | sp.Finish):
            self._step(commit, "system", str(effect))
        elif isinstance(effect, sp.Say):
            self._notes.append(effect.text)
            self._step(commit, "user", effect.text)
        elif by.call is not None and by.call < len(turn.get("tool_calls", ())):
            _observe(turn, turn["tool_calls"][by.call]["tool_call_id"], result(commit).text, commit)
        elif turn and by.actor == "agent" and by.call is None and isinstance(outcome, sp.ShellResult):
            return  # What a program did about its reply. Its next request has the results.
        else:
            name, arguments = arguments_of(effect)
            call = {"tool_call_id": commit.id[:12], "function_name": name, "arguments": arguments}
            _observe(
                self._step(commit, "agent", "", tool_calls=[call], llm_call_count=0), commit.id[:12], render(outcome), commit
            )

    def _step(self, commit: sp.Commit, source: str, message: str, **more: Any) -> _Step:
        time = datetime.fromtimestamp(commit.time, UTC).isoformat()
        step = {"step_id": len(self.all) + 1, "timestamp": time, "source": source, "message": message, **_known(more)}
        self.all.append(step | {"extra": _place(commit)})
        return self.all[-1]

    def _request(self, commit: sp.Commit, call: sp.ModelCall, turn: _Step) -> None:
        """What is new in it. The results of a wrapped agent's tools, and of refused calls, are only here."""
        self.tools |= {tool.name: {"type": "function", "function": vars(tool)} for tool in call.tools}
        if call.system and call.system != self._system:
            self._system = call.system
            self._step(commit, "system", call.system)
        for message in export.encode(call, self._sent)["messages"] or [vars(one) for one in call.messages[-1:]]:
            if message["role"] == "tool":
                asked = {one["tool_call_id"] for one in turn.get("tool_calls", ())}
                answered = {one["source_call_id"] for one in turn.get("observation", {}).get("results", ())}
                if message["call_id"] in asked - answered:
                    _observe(turn, message["call_id"], message["text"], None)
            elif message["role"] == "user" and message["text"] in self._notes:
                self._notes.remove(message["text"])
            elif message["role"] == "user":
                self._step(commit, "user", message["text"])

    def _reply(self, commit: sp.Commit, call: sp.ModelCall) -> None:
        reply = commit.outcome
        if not isinstance(reply, sp.Reply):
            self._step(commit, "system", f"The model call failed: {render(reply)}")
            return
        names = {"prompt_token_ids": "prompt_token_ids", "completion_token_ids": "token_ids", "logprobs": "logprobs"}
        metrics = _usage(reply.usage) | _known({theirs: reply.details.get(ours) for theirs, ours in names.items()})
        calls = list(map(_tool_call, reply.tool_calls)) or None
        step = self._step(
            commit, "agent", reply.text, model_name=call.model, tool_calls=calls, metrics=metrics, llm_call_count=1
        )
        self._turns[origin(commit).frame] = step


def _place(commit: sp.Commit) -> dict[str, Any]:
    return _known({"commit": commit.id, "step": commit.step, "task": commit.task})


def _observe(step: _Step, call: str, content: str, commit: sp.Commit | None) -> None:
    seen = {"source_call_id": call, "content": content, "extra": commit and _place(commit)}
    step.setdefault("observation", {"results": []})["results"].append(_known(seen))
