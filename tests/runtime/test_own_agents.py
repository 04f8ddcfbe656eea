"""The real SDKs inside a body, against a scripted provider."""

import importlib.util
from dataclasses import replace

import own_agents
import providers
import pytest
from support import need

import shepherd as sp
from shepherd.testing import Scripted, call

SCRIPT = [call("bash", command="echo one >>marks; cat marks"), call("bash", command="echo two >>marks"), "Done."]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    for name in ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("name", "stream"),
    [
        ("chat", False),
        *(pytest.param(name, False, marks=slow) for name in ("responses", "messages", "pydantic")),
        *(pytest.param(name, True, marks=slow) for name in ("chat", "responses", "messages", "pydantic")),
    ],
)
def test_an_agent_records_replays_and_forks(ws, monkeypatch, name, stream):
    if name == "pydantic":
        need(importlib.util.find_spec("pydantic_ai"), "pydantic-ai-slim")
    with providers.serve(SCRIPT, monkeypatch) as server:
        run = ws.run(getattr(own_agents, name), ws.repo(), "Go.", stream=stream)
        assert (run.result, run.read("marks")) == ("Done.", b"one\ntwo\n"), run.error
        assert [type(one.effect) for one in run.trace[1:6]] == [sp.ModelCall, sp.Shell] * 2 + [sp.ModelCall]
        assert run.usage.input_tokens > 50 and providers.KEY in str(server.requests[0].headers)
        assert (server.requests[0].headers.get("anthropic-beta") == "some-feature") == ((name, stream) == ("messages", True))
        assert run.replay().head == run.head and len(server.requests) == 3
        fork = run.fork(at=2).resume().wait()
        assert (fork.result, fork.read("marks")) == ("Done.", b"one\ntwo\n"), fork.error
        assert len(server.requests) == 5 and server.requests[3].raw == server.requests[1].raw
        if (name, ws.backend) == ("chat", "overlay"):
            assert fork.restored.task == "process"


@slow
@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_tasks_own_model_answers_to_its_name(ws, name, stream):
    run = ws.run(getattr(own_agents, name).options(model=Scripted(SCRIPT)), ws.repo(), "Go.", stream=stream)
    assert (run.result, run.read("marks")) == ("Done.", b"one\ntwo\n"), run.error


@sp.task
def trying(repo: sp.GitRepo, picture: str = "a") -> list[str]:
    import os

    import openai

    client, said = openai.OpenAI(), [os.environ["OPENAI_API_KEY"]]
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
    prompts = [{"role": "user", "content": text} for text in ("reword", "rewrite", "deny", "too long", [image])]
    for messages in (*([prompt] for prompt in prompts), [{"no": "role"}], None):
        try:
            reply = client.chat.completions.create(model="m", messages=messages) if messages else client.models.list()
            said.append(reply.choices[0].message.content)
        except openai.APIStatusError as error:
            said.append(f"{error.status_code} {error.code}")
    return said


@sp.task
def other_picture(repo: sp.GitRepo, picture: str) -> list[str]:
    return trying._function(repo, "b")


def test_handlers_budgets_notes_and_errors(ws, monkeypatch):
    def guard(effect, proceed):
        if (text := effect.messages[0].text) == "deny":
            raise sp.Denied("not that")
        reply = proceed(replace(effect, messages=[sp.Message("user", "reworded")]) if text == "reword" else effect)
        return replace(reply, text="rewritten") if text == "rewrite" else reply

    def echo(request):
        if request.messages[0].text == "too long":
            raise providers.Status(400, "This model's maximum context length is 8 tokens.")
        return " ".join(message.text for message in request.messages)

    with providers.serve(echo, monkeypatch) as server, sp.handle(sp.ModelCall, guard):
        run = ws.run(trying.options(max_steps=4), ws.repo())
        assert (run.status, run.head.step) == ("exhausted", 4)
        assert run.say("Look closely.").resume().wait().result == [
            *("shepherd-gateway", "reworded", "rewritten", "403 denied", "400 context_length_exceeded"),
            *("[image_url] Look closely.", "400 invalid_request", "404 not_found"),
        ], run.error
        assert b"base64,a" in server.requests[-1].raw
        run.replay(task=other_picture)
        assert b"base64,b" in server.requests[-1].raw and len(server.requests) == 5


@slow
def test_a_missing_key_ends_the_run_resumable(ws, monkeypatch):
    run = ws.run(own_agents.chat, ws.repo(), "Go.")
    assert (run.status, run.error.cause) == ("failed", "OPENAI_API_KEY is not set.")
    with providers.serve(SCRIPT, monkeypatch):
        assert run.resume().wait().result == "Done."


@slow
def test_a_client_that_was_made_outside_the_body_is_recorded_too(ws, monkeypatch):
    import anthropic
    import openai

    def asking(client, other):
        @sp.task
        async def ask() -> list[str]:
            messages = [{"role": "user", "content": "Hi."}]
            first = client.chat.completions.create(model="m", messages=messages).choices[0].message.content
            return [
                first,
                (await other.messages.create(model="m", messages=messages, max_tokens=9)).content[0].text,
                client.api_key,
            ]

        return ask

    with providers.serve(["Hello."], monkeypatch) as server:
        other = anthropic.AsyncAnthropic(default_headers={"anthropic-beta": "some-feature"})
        run = ws.run(asking(openai.OpenAI(), other))
        assert run.result == ["Hello.", "Hello.", "shepherd-gateway"], run.error
        assert run.replay().head == run.head and server.requests[-1].headers["anthropic-beta"] == "some-feature"
        assert "OPENAI_BASE_URL" in ws.run(asking(openai.OpenAI(api_key="another"), other)).error.hint
        assert len(server.requests) == 2
