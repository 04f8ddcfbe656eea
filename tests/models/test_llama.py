"""Against a real llama.cpp server and SmolLM2-135M, which shows protocols and caches, not skill."""

import json
import subprocess
import sys
from pathlib import Path

import llama
import own_agents
import pytest
from support import environment, need

import shepherd as sp
from shepherd import models
from shepherd.runtime.agent import tools

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def small_server():
    need(llama.available(), llama.MISSING)
    with llama.serve(context=1024) as server:
        yield server


@pytest.fixture
def server(small_server, monkeypatch):
    for name, value in small_server.environment.items():
        monkeypatch.setenv(name, value)
    return small_server


def dictated(command):
    """The model is too small to think of a call, but writes one that it is shown."""
    call = json.dumps({"name": "bash", "arguments": {"command": command}})
    return f"Repeat this exactly:\n<tool_call>\n{call}\n</tool_call>"


def test_shepherd_run_makes_real_tool_calls_and_a_fork_goes_on(server, root):
    def shepherd(*words):
        command = [sys.executable, "-m", "shepherd", *words]
        return subprocess.run(command, cwd=root, env=environment(), capture_output=True, text=True)

    options = "--model openai-chat:smollm2 --name first --max-steps 2 --setting temperature=0 --setting max_tokens=60"
    told = shepherd("run", dictated("echo hello > hello.txt"), *options.split()).stderr
    assert shepherd("cat", "first", "hello.txt").stdout == "hello\n", told
    told = shepherd("fork", "first@1", "--name", "second").stderr
    fork = sp.workspace(root).get("second")
    assert fork.status in ("finished", "exhausted") and fork.read("hello.txt") == b"hello\n", told
    first = fork.usage.fork.first_call
    assert first.step == 3 and first.cached_tokens >= first.shared_tokens > 300
    assert f"{first.cached_tokens:,} of" in shepherd("log", "second").stdout
    assert not (root / "hello.txt").exists()


@pytest.mark.parametrize("name", llama.MODELS)
def test_a_real_tool_call_goes_back_to_the_server_and_a_full_window_is_known(server, name):
    def ask(*messages):
        call = sp.ModelCall(name, messages, tools.SYSTEM, tools.BUILT_IN.values(), {"temperature": 0, "max_tokens": limit})
        return models.resolve(name).complete(call)

    opening, limit = sp.Message("user", dictated("echo hello > hello.txt")), 60
    first = ask(opening)
    assert [(call.name, json.loads(call.arguments)) for call in first.tool_calls] == [
        ("bash", {"command": "echo hello > hello.txt"})
    ]
    limit = 1
    second = ask(opening, first.message, sp.Message("tool", "[no output]", call_id=first.tool_calls[0].id))
    assert second.stop == "length" and second.usage.cached_tokens >= first.usage.input_tokens
    assert ask(sp.Message("user", "word " * 1100)).stop == "full"


def test_token_ids_are_the_servers_own(server):
    name, settings = "openai-chat:smollm2", {"tokens": True, "temperature": 0, "max_tokens": 8}
    reply = models.resolve(name).complete(sp.ModelCall(name, [sp.Message("user", "Capital of France?")], settings=settings))
    prompt, sampled = (
        server.ask("/detokenize", {"tokens": reply.details[key]}) for key in ("prompt_token_ids", "token_ids")
    )
    assert "Capital of France?" in prompt["content"] and sampled["content"].startswith(reply.text) and "Paris" in reply.text
    assert len(reply.details["logprobs"]) == reply.usage.output_tokens and max(reply.details["logprobs"]) <= 0


def test_forks_and_siblings_meet_the_targets_of_the_benchmark():
    need(llama.available("1layer"), llama.MISSING)
    command = [sys.executable, Path(__file__).parents[2] / "bench/cache.py", "--size", "1layer"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("met\n"), done.stdout + done.stderr


@pytest.fixture(scope="module")
def brief_server():
    need(llama.available(), llama.MISSING)
    with llama.serve("--temp", 0, "--n-predict", 40, context=1024) as server:
        yield server


@pytest.mark.parametrize("agent", [own_agents.responses, own_agents.messages, own_agents.pydantic], ids=lambda one: one.name)
def test_an_agent_of_the_users_own_forks_with_its_prefix_cached(brief_server, ws, monkeypatch, agent):
    for name, value in brief_server.environment.items():
        monkeypatch.setenv(name, value)
    run = ws.run(agent.options(max_steps=2), ws.repo(), dictated("echo hello > hello.txt"), "smollm2")
    assert run.read("hello.txt") == b"hello\n" and run.replay().head == run.head, run.error
    before, after = (one.usage for one in run.fork().resume().wait().trace[1:4:2])
    assert after.cached_tokens > 0.95 * before.input_tokens > 100
