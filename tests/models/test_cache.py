"""Forks and the prompt cache. The Anthropic server here is a simulation; `test_llama.py` has a real cache."""

import copy
import json
import time

import providers
import pytest
import strict
from support import python

import shepherd as sp
from shepherd.models import messages, usage
from shepherd.testing import call

LONG = "Background that every request repeats. " * 150


@sp.task
def job(repo: sp.GitRepo, background: str = "") -> str:
    """Do the job."""


def thinks(number, *calls):
    named = [sp.ToolCall(f"toolu_{number}_{index}", one.name, one.arguments) for index, one in enumerate(calls)]
    return sp.Reply(f"Turn {number}.", named, details={"thinking": f"thought {number} é"})


def script(*widths):
    """Turns of so many parallel calls each. A note ends the task."""

    def turn(request):
        number = sum(message.role == "assistant" for message in request.messages)
        if number == len(widths) or request.messages[-1].text.startswith("Note"):
            return "Done."
        return thinks(number, *(call("write", path=f"f{n}", content=f"{number} text " * 40) for n in range(widths[number])))

    return turn


def noted(run, at, text="Note: stop.", **more):
    fork = run.fork(at=at)
    fork.say(text)
    return fork.resume(**more)


@pytest.mark.slow
def test_a_fork_from_every_step_of_60_reuses_the_shared_prefix(ws, monkeypatch):
    with providers.serve(script(1, 2, 1, 3, 1, 25, 1, 2, 1, 1, 4, 1, 1, 1), monkeypatch, strict.Strict) as server:
        run = ws.run(job.options(model="anthropic:scripted"), ws.repo())
        assert (run.status, run.head.step) == ("finished", 60), run.error
        sent, entries, shares = [strict.prefixes(one.body) for one in server.requests], dict(server.entries), []
        for step in range(61):
            server.entries = dict(entries)  # No fork is helped by another.
            fork = noted(run, step).wait()
            assert fork.result == "Done.", (step, fork.error)
            ours = strict.prefixes(server.requests[-1].body)
            shared = max((earlier[-1][1] for earlier in sent if earlier[-1] in ours), default=0)
            assert fork.usage.fork.first_call.shared_tokens == shared
            if shared >= server.minimum:
                shares.append(fork.head.usage.cached_tokens / shared)
    print(f"simulated: {len(shares)} of 61 forks are past the minimum, and reuse at least {min(shares):.1%}")
    assert len(shares) > 45 and min(shares) >= 0.95


def test_the_simulation_misses_when_only_the_last_block_is_marked(ws, monkeypatch):
    monkeypatch.setattr(messages, "_breakpoints", lambda head, turns: turns[-1]["content"][-1:])
    with providers.serve(script(1, 25), monkeypatch, strict.Strict):
        run = ws.run(job.options(model="anthropic:scripted"), ws.repo(), LONG)
    assert run.trace[3].usage.cached_tokens > 1024 and run.head.usage.cached_tokens == 0
    assert "the prefix is the same" in usage.of_call(run.head).why


@pytest.mark.parametrize(
    "spoil",
    [
        lambda turns: turns[2]["content"].pop(),
        lambda turns: turns[2]["content"].insert(0, {"type": "text", "text": "a note"}),
        lambda turns: turns[1]["content"][0].update(thinking="another thought"),
        lambda turns: turns[0]["content"][0].update(text="another opening"),
        lambda turns: [block.update(cache_control={"type": "ephemeral"}) for block in turns[1]["content"][1:]],
    ],
)
def test_the_simulation_refuses_what_the_rules_forbid(ws, monkeypatch, spoil):
    with providers.serve(script(2), monkeypatch, strict.Strict) as server:
        ws.run(job.options(model="anthropic:scripted"), ws.repo())
    server.answer(request := copy.deepcopy(server.requests[-1]))
    spoil(request.body["messages"])
    with pytest.raises(providers.Status):
        server.answer(request)


@pytest.mark.slow
def test_a_fork_in_another_process_sends_its_parents_bytes(ws, root, monkeypatch):
    with providers.serve(script(2, 1), monkeypatch) as server:
        runs = [ws.run(job.options(model=name), ws.repo()) for name in providers.MODELS]
        parents = [request.raw for request in server.requests[2::3]]
        code = "import sys, shepherd as sp\nfor run in sys.argv[1:]: sp.workspace().get(run).fork(at=4).resume().wait()"
        python(code, root, *(run.id for run in runs))
        assert [request.raw for request in server.requests[9:]] == parents
    assert all(raw.count(b"signed thought") == 2 for raw in parents)


@pytest.mark.parametrize("name", ["openai:scripted", "openai-chat:scripted"])
def test_a_family_shares_its_prefix_and_its_cache_key(ws, monkeypatch, name):
    with providers.serve(script(2, 1), monkeypatch) as server:
        run = ws.run(job.options(model=name), ws.repo())
        noted(run, 3).wait()
        ws.run(job.options(model=name), ws.repo(), "another family")
    parent, fork = (server.requests[index].body for index in (1, 3))
    assert json.dumps(fork | {key: fork[key][:-1] for key in ("input", "messages") if key in fork}) == json.dumps(parent)
    keys = [request.body["prompt_cache_key"] for request in server.requests]
    assert len(set(keys[:4])) == 1 and keys[4] != keys[0]


def test_one_sibling_warms_a_cold_prefix_for_the_rest(ws, monkeypatch):
    with providers.serve(script(1, 1), monkeypatch, strict.Strict) as server:
        run = ws.run(job.options(model="anthropic:scripted"), ws.repo(), LONG)
    with providers.serve(script(), monkeypatch, strict.Strict) as server:  # A new server has nothing.
        server.reading = 0.3
        forks = [noted(run, 2, f"Note {number}.") for number in range(4)]
        cached = sorted(fork.wait().head.usage.cached_tokens for fork in forks)
    assert cached == [0, *[run.trace[3].usage.input_tokens] * 3]


@pytest.mark.parametrize("source", providers.MODELS)
def test_a_fork_between_two_calls_may_change_its_provider(ws, monkeypatch, source):
    odd = sp.Reply("", [sp.ToolCall("functions.bash:0", "bash", "{oops")] * 2, details={"thinking": "odd"})
    turns = script(1, 2)
    first = (
        turns if source.startswith("anthropic") else lambda request: odd if len(request.messages) == 1 else turns(request)
    )
    with providers.serve(first, monkeypatch, strict.Strict) as server:
        run = ws.run(job.options(model=source), ws.repo(), LONG)
        for target in ["anthropic:other", "openai:other", "openai-chat:other"]:
            fork = noted(run, run.head.step - 2, model=target).wait()
            assert fork.result == "Done.", fork.error
            assert b"signed" not in server.requests[-1].raw and b"signature" not in server.requests[-1].raw
            sent = server.model.calls[-1].messages
            asked = [one.id for message in sent for one in message.tool_calls]
            assert [message.call_id for message in sent if message.role == "tool"] == asked == list(dict.fromkeys(asked))
            assert [message.text[:7] for message in sent[-3:]] == ["Done.", "Not run", "Note: s"]
            assert f"the model ({source}, then {target})" in str(fork.usage.fork)
            assert fork.replay().result == "Done."


def test_a_fork_with_other_tools_leaves_out_thinking_that_was_signed_with_the_old(ws, monkeypatch):
    @sp.effect
    def extra() -> None:
        """One more tool."""

    with providers.serve(script(1, 1), monkeypatch, strict.Strict):
        run = ws.run(job.options(model="anthropic:scripted"), ws.repo(), LONG)
        fork = run.fork(at=2).resume(task=job.options(tools=[extra])).wait()
    assert fork.result == "Done.", fork.error
    assert "the tool extra" in fork.usage.fork.first_call.why


def test_a_fork_reports_what_it_saved(ws, monkeypatch):
    with providers.serve(script(1, 1), monkeypatch, strict.Strict):
        run = ws.run(job.options(model="anthropic:scripted"), ws.repo(), LONG)
        assert run.usage.fork is None and run.fork(at=4).usage.fork.first_call is None
        fork = noted(run, 4).wait()
    report = fork.usage.fork
    assert (report.at, report.saved, report.own) == (4, run.trace[1].usage + run.trace[3].usage, fork.head.usage)
    assert report.saved + report.own == fork.usage and report.first_call.why is None
    assert report.first_call.cached_tokens == report.first_call.shared_tokens == run.head.usage.input_tokens
    assert f"{report.saved.input_tokens + report.saved.output_tokens:,} tokens" in str(report)
    assert fork.revert(1).usage.fork.at == 1


@pytest.mark.parametrize(("cache", "expired"), [("5m", True), ("1h", False)])
def test_an_old_entry_has_probably_expired_unless_it_was_kept_longer(ws, monkeypatch, cache, expired):
    with providers.serve(script(1), monkeypatch, strict.Strict) as server:
        run = ws.run(job.options(model="anthropic:scripted", settings={"cache": cache}), ws.repo(), LONG)
        server.skipped, now = 600, time.time
        monkeypatch.setattr(time, "time", lambda: now() + 600)
        first = noted(run, 2).wait().usage.fork.first_call
    assert (first.cached_tokens == 0) == expired == ("expired, being 10 minutes old" in str(first))


def test_a_miss_says_where_the_prefix_first_differed(ws, monkeypatch):
    def stamp(effect, proceed):
        return proceed(sp.ModelCall(**vars(effect) | {"system": f"It is turn {len(effect.messages)}."}))

    with providers.serve([call("read", path="README"), "Done."], monkeypatch, strict.Strict), sp.handle(sp.ModelCall, stamp):
        run = ws.run(job.options(model="anthropic:scripted"), ws.repo(), LONG)
    assert usage.of_call(run.head).why.endswith("step 1's at the system prompt, character 12 ('1.', then '3.')")
    assert usage.of_call(run.trace[2]) is None
