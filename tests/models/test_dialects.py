"""Scripted servers that apply what each hosted service documents about Chat Completions."""

import providers
import pytest
from providers import Server
from strict import require

import shepherd as sp
from shepherd.models import dialects
from shepherd.testing import call

SCRIPT = [call("bash", command="true"), "Done."]


@sp.task
def job(repo: sp.GitRepo) -> str:
    """Do the job."""


class Service(Server):
    def answer(self, request):
        self.check(request.body)
        return super().answer(request)


class OpenAI(Service):
    address, name = "https://api.openai.com/v1", "gpt-5.6-sol"

    def check(self, body):
        allowed = body.get("reasoning_effort") == "none" or "tools" not in body
        require(allowed, "Function tools with reasoning_effort are not supported in /v1/chat/completions.")


class OpenRouter(Service):
    address, name = "https://openrouter.ai/api/v1", "anthropic/claude-sonnet-4.5"

    def check(self, body):
        require(body.get("cache_control") == {"type": "ephemeral", "ttl": "1h"}, "nothing would be cached")


class Gemini(Service):
    address, name = "https://generativelanguage.googleapis.com/v1beta/openai", "gemini-2.5-pro"

    def check(self, body):
        unknown = body.keys() - {"model", "tools", "messages", "max_completion_tokens", "stream", "stream_options"}
        require(not unknown, f"Unknown name {unknown}: Cannot find field.")

    def error_body(self, body):
        return [body]


class Ollama(Service):
    address, name = "http://localhost:11434/v1", "qwen3"

    def check(self, body):
        require(body.get("max_tokens") == 500, "the limit would be ignored")


class DeepSeek(Ollama):
    address, name = "https://api.deepseek.com", "deepseek-reasoner"

    def check(self, body):
        super().check(body)
        turns = [turn for turn in body["messages"] if turn["role"] == "assistant"]
        require(all("reasoning_content" in turn for turn in turns), "reasoning_content must be passed back")


def stand_in(monkeypatch, service):
    """Requests go to loopback, in the form that the service's own address would get."""
    adapted = dialects.adapted
    monkeypatch.setattr(dialects, "adapted", lambda body, settings, _: adapted(body, settings, service.address))


def run(ws, service, **settings):
    settings = {"max_tokens": 500, "cache": "1h"} | settings
    return ws.run(job.options(model=f"openai-chat:{service.name}", settings=settings), ws.repo())


@pytest.mark.parametrize("service", [OpenAI, OpenRouter, Gemini, Ollama, DeepSeek])
def test_each_service_gets_its_own_form_and_an_unknown_address_the_plain_one(ws, monkeypatch, service):
    with providers.serve(SCRIPT, monkeypatch, service):
        refused = run(ws, service)
        assert refused.status == "failed" and "HTTP 400" in refused.error.cause and "'error'" not in refused.error.cause
        stand_in(monkeypatch, service)
        assert refused.resume().wait().result == "Done."


def test_the_users_own_fields_win(ws, monkeypatch):
    stand_in(monkeypatch, OpenRouter)
    with providers.serve(SCRIPT, monkeypatch) as server:
        assert run(ws, OpenRouter, extra={"cache_control": None}).result == "Done."
    assert "cache_control" not in server.requests[0].body


def test_an_effort_that_the_model_refuses_is_traced_to_the_setting(ws, monkeypatch):
    stand_in(monkeypatch, OpenAI)
    with providers.serve(SCRIPT, monkeypatch, OpenAI):
        assert "`thinking`" in run(ws, OpenAI, thinking="high").error.hint


@pytest.mark.parametrize("stream", [True, False])
def test_empty_reasoning_goes_back_through_a_gateway_too(ws, monkeypatch, stream):
    script = [sp.Reply("", [sp.ToolCall("a", "bash", '{"command": "true"}')], details={"thinking": ""}), "Done."]
    with providers.serve(script, monkeypatch) as server:
        assert run(ws, DeepSeek, stream=stream).result == "Done."
    assert server.requests[1].body["messages"][2]["reasoning_content"] == ""
