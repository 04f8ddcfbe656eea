"""What long runs meet, injected over HTTP through the real SDKs."""

import socket
import time
from email.utils import formatdate

import providers
import pytest
from providers import Cut, Status
from support import until

import shepherd as sp
from shepherd.models import addresses, remote
from shepherd.testing import call

MARK = call("bash", command="echo once >>marks")
SCRIPT = [[MARK, call("bash", command="echo twice >>marks")], "Done."]


@sp.task
def job(repo: sp.GitRepo) -> str:
    """Do the job."""


@sp.task
def asks(repo: sp.GitRepo) -> str:
    return sp.ask("Well?")


def start(ws, model, **settings):
    return ws.start(job.options(model=model, settings=settings), ws.repo())


def assert_done_once(run):
    assert run.wait().result == "Done.", run.error
    assert run.read("marks") == b"once\ntwice\n" and run.head.step == 4


@pytest.mark.parametrize("stream", [True, False])
def test_parallel_calls_run_in_order(ws, monkeypatch, model, stream):
    with providers.serve(SCRIPT, monkeypatch) as server:
        assert_done_once(start(ws, model, stream=stream))
    assert [request.body["stream"] for request in server.requests] == [stream] * 2


def test_a_run_recovers_from_overload_and_broken_streams(ws, monkeypatch, model):
    faults = [Status(529, type="overloaded_error"), Status(503), *map(Cut, ["reset", "quietly", "error", "garbage"])]
    with providers.serve(SCRIPT, monkeypatch) as server:
        server.faults = [*faults, None, *faults]
        assert_done_once(start(ws, model))
    assert len(server.requests) == 14 and len({request.raw for request in server.requests}) == 2


def test_a_stream_that_stalls_is_given_up(ws, monkeypatch, model):
    with providers.serve(SCRIPT, monkeypatch) as server:
        server.faults = [Cut("stall")]
        assert_done_once(start(ws, model, timeout=0.3))


@pytest.mark.parametrize("header", [{"Retry-After": "0.2"}, {"retry-after-ms": "200"}])
def test_a_rate_limit_is_waited_out(ws, monkeypatch, model, header):
    with providers.serve(SCRIPT, monkeypatch) as server:
        server.faults = [Status(429, type="rate_limit_error", headers=header)]
        assert_done_once(start(ws, model))
    assert server.requests[1].time - server.requests[0].time >= 0.2


@pytest.mark.parametrize(
    ("faults", "told"),
    [
        ([Status(529, "Overloaded")] * 3, "failed 3 times: HTTP 529: Overloaded"),
        ([Cut("quietly")] * 3, "the stream ended before the reply did"),
        ([Status(429, headers={"Retry-After": formatdate(time.time() + 86_400, usegmt=True)})], "Resume the run in 8"),
        ([Status(429, type="insufficient_quota")], "credit"),
        ([Status(404, "no such model")], "Check the model's name"),
        ([Status(401, f"{providers.KEY} is wrong")], "_API_KEY"),
        ([Status(400, f"{providers.KEY} is odd")], "HTTP 400: [key] is odd"),
    ],
)
def test_a_lasting_fault_ends_the_run_resumable(ws, root, monkeypatch, model, faults, told):
    with providers.serve(SCRIPT, monkeypatch) as server:
        server.faults = [None, *faults]
        run = start(ws, model, retries=2).wait()
        assert (run.status, run.head.step, server.faults) == ("failed", 3, []) and told in str(run.error)
        assert run.error.__context__ is None and providers.KEY not in str(run.error)
        assert_done_once(run.resume())
    ws.close()
    stored = [path for path in (root / ".shepherd").rglob("*") if path.is_file()]
    assert stored and not any(providers.KEY.encode() in path.read_bytes() for path in stored)


def test_stopping_a_run_ends_its_retries(ws, monkeypatch):
    with providers.serve(SCRIPT, monkeypatch) as server:
        server.faults = [Status(429, headers={"Retry-After": "200"})]
        run = ws.run(job.options(model="openai:scripted", timeout=1), ws.repo())
        assert run.status == "exhausted"
        server.faults, server.requests[:] = [Status(429, headers={"Retry-After": "1"})] * 9, []
        run = start(ws, "openai:scripted")
        until(lambda: server.requests)
        run.stop()
        sent = len(server.requests)
        time.sleep(1.4)
        assert (run.status, len(server.requests)) == ("stopped", sent)


def test_malformed_arguments_go_back_to_the_model(ws, monkeypatch, model):
    bad = [sp.ToolCall("", "bash", text) for text in ('{"command": "echo no >>marks', "[1]", "")]
    with providers.serve([[*bad, sp.ToolCall("", "no.such", "{}")], *SCRIPT], monkeypatch) as server:
        run = start(ws, model).wait()
    assert (run.result, run.read("marks")) == ("Done.", b"once\ntwice\n")
    _, turn, *told = server.model.calls[1].messages
    assert [one.arguments[:12] for one in turn.tool_calls] == ['{"malformed"', '{"malformed"', "{}", "{}"]
    for message, words in zip(told, ["not valid JSON", "not a JSON object", "is missing", "no tool"], strict=True):
        assert words in message.text


def test_the_last_call_of_a_truncated_reply_is_not_run(ws, monkeypatch, model):
    calls = [sp.ToolCall("a", "bash", MARK.arguments), sp.ToolCall("b", "bash", '{"command": "rm marks"}')]
    cut = [sp.Reply("", calls, stop="length"), sp.Reply("The answer is", stop="length")]
    with providers.serve([*cut, sp.Reply(stop="length", details={"thinking": "hmm"}), "Done."], monkeypatch) as server:
        run = start(ws, model).wait()
    assert (run.result, run.read("marks")) == ("Done.", b"once\n")
    assert all("cut off" in request.messages[-1].text for request in server.model.calls[1:])


def test_a_refusal_ends_the_run_until_a_note_mends_it(ws, monkeypatch, model):
    def turn(request):
        if len(request.messages) == 1:
            return SCRIPT[0]
        refusal = sp.Reply("I will not.", [sp.ToolCall("c", "bash", MARK.arguments)], stop="refusal")
        return "Done." if request.messages[-1].text == "It is our own code." else refusal

    with providers.serve(turn, monkeypatch) as server:
        run = start(ws, model).wait()
        assert (run.status, run.head.outcome.stop) == ("failed", "refusal") and "refused: I will not." in str(run.error)
        run.say("It is our own code.")
        assert (run.resume().wait().result, run.read("marks")) == ("Done.", b"once\ntwice\n")
    assert b"I will not" not in server.requests[-1].raw
    assert run.replay().result == "Done."


def test_a_full_window_is_compacted(ws, monkeypatch, model):
    error = {
        "anthropic": Status(400, "prompt is too long: 201000 tokens > 200000 maximum", "invalid_request_error"),
        "openai": Status(400, "Your input is too large for this model.", "context_length_exceeded"),
        "openai-chat": Status(400, "This model's maximum context length is 8192 tokens.", "BadRequestError"),
    }[model.partition(":")[0]]

    def turn(request):
        return "I made the marks." if not request.tools else "Done." if len(request.messages) > 1 else SCRIPT[0]

    with providers.serve(turn, monkeypatch) as server:
        server.faults = [None, error]
        run = start(ws, model).wait()
        assert (run.result, run.read("marks")) == ("Done.", b"once\ntwice\n")
        assert [(one.effect.purpose, one.outcome.stop) for one in run.trace[4:6]] == [("turn", "full"), ("compact", "end")]
        server.faults = [error]
        assert "larger context window" in str(ws.run(asks.options(model=model), ws.repo()).error)


def test_a_missing_key_or_server_is_named(ws, monkeypatch, model):
    vendor = model.partition(":")[0].partition("-")[0].upper()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("HTTPS_PROXY", url)  # Were a key found after all, nothing would leave this machine.
        run = start(ws, model).wait()
        assert run.status == "failed" and run.error.cause == f"{vendor}_API_KEY is not set."
        monkeypatch.setenv(f"{vendor}_BASE_URL", url.replace("//", "//me:password@"))
        assert f"failed 3 times: the connection to {url} failed" in run.resume().wait().error.cause
        monkeypatch.setenv(f"{vendor}_API_KEY", "with-a-line-break\n")
        assert "stray character" in run.resume().wait().error.cause
    with providers.serve(SCRIPT, monkeypatch):
        monkeypatch.delenv(f"{vendor}_API_KEY")
        assert_done_once(run.resume())


@pytest.mark.parametrize(
    "text",
    [
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Please reduce the length of the messages or completion.",
        "Your request exceeded model token limit: 262144",
    ],
)
def test_other_servers_words_for_a_full_window(ws, monkeypatch, text):
    with providers.serve(SCRIPT, monkeypatch) as server:
        server.faults = [Status(400, text)]
        assert "does not fit" in start(ws, "openai-chat:scripted").wait().error.cause


@pytest.mark.parametrize(("code", "requests"), [(400, 1), ("400", 1), (402, 1), (429, 3), (502, 3)])
def test_a_status_in_the_middle_of_a_stream_counts_as_one(ws, monkeypatch, code, requests):
    with providers.serve(SCRIPT, monkeypatch) as server:
        server.faults = [Cut("error", {"code": code, "message": "Provider returned error"})]
        start(ws, "openai-chat:scripted").wait()
    assert len(server.requests) == requests


def test_commentary_does_not_end_a_run(ws, monkeypatch):
    script = [sp.Reply("I will make the marks.", details={"phase": "commentary"}), *SCRIPT]
    with providers.serve(script, monkeypatch) as server:
        run = start(ws, "openai:scripted").wait()
    assert (run.result, run.read("marks"), run.replay().result) == ("Done.", b"once\ntwice\n", "Done.")
    assert server.requests[1].body["input"][1]["phase"] == "commentary"


def test_a_key_and_an_auth_token_are_never_both_sent(ws, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token-of-a-gateway")
    with providers.serve(SCRIPT, monkeypatch) as server:
        assert_done_once(start(ws, "anthropic:scripted"))
        monkeypatch.delenv("ANTHROPIC_API_KEY")
        assert_done_once(start(ws, "anthropic:scripted"))
    sent = [(providers.KEY in str(one.headers), "token-of-a" in str(one.headers)) for one in server.requests[::2]]
    assert sent == [(True, False), (False, True)]


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_loopback_is_never_asked_through_a_proxy(ws, monkeypatch, model, variable):
    for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    with providers.serve([]) as proxy, providers.serve(SCRIPT, monkeypatch):
        monkeypatch.setenv(variable, proxy.url)
        assert_done_once(start(ws, model, retries=0))
        assert addresses.route("http://models.example/v1").endswith(f"(through the proxy in {variable.lower()})")


def test_a_silent_server_is_named(ws, monkeypatch, caplog):
    def slowly(request):
        until(lambda: "no answer" in caplog.text)
        return "Done."

    monkeypatch.setattr(remote, "PATIENCE", 0.05)
    with providers.serve(slowly, monkeypatch) as server:
        assert start(ws, "openai:scripted").wait().result == "Done."
    assert f"no answer from {server.url}/v1 after 0.05 s" in caplog.text
