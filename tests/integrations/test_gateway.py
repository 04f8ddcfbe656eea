"""The gateway alone, between a client and a scripted server on loopback."""

import http.client
import json
import random
import socket
from contextlib import closing, contextmanager, nullcontext

import providers
import pytest
from support import until

from shepherd.errors import ShepherdError
from shepherd.models.gateway import replies, requests, upstream
from shepherd.models.gateway.notes import Notes
from shepherd.models.gateway.passing import Passing
from shepherd.models.gateway.requests import Request
from shepherd.models.gateway.server import serve
from shepherd.models.remote import PROTOCOLS
from shepherd.runtime.program.listener import Listener
from shepherd.testing import call
from shepherd.trace import codec
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message, Tool, ToolCall
from shepherd.trace.objects import Links, encode_record
from shepherd.trace.outcomes import Failed, Reply

PATHS = {"anthropic": "/v1/messages", "openai": "/v1/responses", "openai-chat": "/v1/chat/completions"}
HISTORY = [
    Message("user", "Go."),
    Message("assistant", "", (ToolCall("c1", "bash", '{"command": "ls"}'),)),
    Message("tool", "README", call_id="c1"),
]
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def request(provider, stream=False):
    asked = ModelCall("", HISTORY, "Be good.", [Tool("bash", "Run it.", {"type": "object"})], {"stream": stream})
    return PROTOCOLS[provider].request(asked, "scripted")


class Front:
    """A gateway, and in place of a run, a list of what it would record. Each item must go into a real store."""

    def __init__(self, store, server):
        self.store, self.server, self.calls, self.outcomes = store, server, [], []
        vendors = upstream.configured()
        assert all(vendor.base.startswith(server.url) for vendor in vendors.values())
        self.gateway = Passing(vendors, self.ask)
        self.listener = Listener(("127.0.0.1", 0), lambda link: serve(link, self.gateway.send, "inside"))
        self.listener.listen(socket.socket())

    def keep(self, item, kept):
        with self.store.batch() as batch:
            encode_record(codec.encode(item, batch, Links()))
        kept.append(item)

    def ask(self, request, wanted):
        self.keep(request.as_recorded(), self.calls)
        return request, lambda outcome: self.keep(outcome, self.outcomes)

    @contextmanager
    def open(self, path, body, method="POST", **headers):
        with closing(http.client.HTTPConnection(*self.listener.address, timeout=30)) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, path, data, {"x-api-key": "inside"} | headers)
            yield connection.getresponse()

    def send(self, *given, **more):
        with self.open(*given, **more) as response:
            return response.status, response.read()

    def raw(self, data):
        with socket.create_connection(self.listener.address, timeout=30) as link:
            link.sendall(data)
            link.shutdown(socket.SHUT_WR)
            return link.makefile("rb").read()


@pytest.fixture
def front(ws, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    with providers.serve(lambda _: ["Looking.", call("bash", command="pwd")], monkeypatch) as server:
        made = Front(ws._history.store, server)
        yield made
        made.listener.detach()
        made.gateway.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", PATHS)
def test_bytes_pass_unchanged_and_the_key_is_swapped(front, provider, stream):
    data = json.dumps(request(provider, stream), indent=3).encode()
    status, got = front.send(PATHS[provider], data, **{"x-beta": "on", "authorization": "Bearer inside"})
    sent = front.server.requests.pop()
    with closing(http.client.HTTPConnection("127.0.0.1", front.server.server_port)) as direct:
        direct.request("POST", PATHS[provider], data)
        assert (status, got) == (200, direct.getresponse().read())
    assert sent.raw == data and sent.headers["x-beta"] == "on"
    assert "inside" not in str(sent.headers) and providers.KEY in str(sent.headers)
    [asked], [reply] = front.calls, front.outcomes
    assert (asked.model, asked.system, asked.messages[-1].text) == (f"{provider}:scripted", "Be good.", "README")
    assert (reply.text, reply.tool_calls[0].arguments) == ("Looking.", '{"command": "pwd"}') and reply.usage.input_tokens


@pytest.mark.parametrize("provider", PATHS)
def test_a_stream_arrives_before_it_ends(front, provider):
    front.server.faults.append(providers.Cut("stall"))
    with front.open(PATHS[provider], request(provider, True)) as response:
        assert any(b"Look" in line for line in response)
        assert not front.outcomes


@pytest.mark.parametrize("how", ["reset", "quietly", "error", "garbage"])
def test_a_stream_that_breaks_is_a_failed_call(front, how):
    front.server.faults.append(providers.Cut(how))
    with pytest.raises(http.client.IncompleteRead) if how == "reset" else nullcontext():
        front.send(PATHS["anthropic"], request("anthropic", True))
    assert [type(outcome) for outcome in until(lambda: front.outcomes)] == [Failed]


def test_an_error_passes_through_without_the_key(front):
    front.server.faults.append(providers.Status(429, f"Too fast for {providers.KEY}", headers={"Retry-After": "3"}))
    with front.open(PATHS["openai"], request("openai")) as response:
        assert (response.status, response.headers["retry-after"]) == (429, "3")
        assert b"Too fast for [key]" in response.read()
    assert "429" in front.outcomes[0].message and providers.KEY not in front.outcomes[0].message


def test_a_provider_that_is_down_is_a_502(front):
    front.server.shutdown()
    front.server.server_close()
    assert front.send(PATHS["openai"], request("openai"))[0] == 502
    assert "connection to the provider failed" in front.outcomes[0].message


def test_what_is_not_a_model_call_goes_no_further(front):
    path, body = PATHS["openai"], request("openai")
    assert front.send(path, body, **{"x-api-key": "wrong"})[0] == 401
    for other in ("/v1/files", "/v1/responses/../files", "/v1/responses/", f"{front.server.url}{path}"):
        assert front.send(other, body)[0] == 404
    assert front.send(path, b"", "GET", upgrade="websocket")[0] == 426
    assert front.send(path, body, **{"content-encoding": "gzip"})[0] == 415
    for data in (b"", b"[]", b"\xff", b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", b"[" * 100_000):
        assert front.send(path, data)[0] == 400
    assert front.raw(b"GET / HTTP/1.1\r\nA: " + b"a" * 200_000).startswith(b"HTTP/1.1 431")
    assert front.send(path, bytes(requests.MAX_BODY + 1))[0] == 413
    assert front.send(path, iter([bytes(requests.MAX_BODY), b" "]))[0] == 413
    assert front.server.requests == front.calls == []
    assert b"no route /v1/messages/count_tokens" in front.send("/v1/messages/count_tokens", body)[1] and not front.calls


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data) + 1)
        pieces = [b"", b"\r\n", b"\0", b"\xff", b"-1", b" ", b":", b"?", b"#", b"9" * 30, data[:at], chance.randbytes(2)]
        data[at : at + chance.choice([0, 1, 1, 8])] = chance.choice(pieces)
    return bytes(data)


def reshaped(value, chance):
    """JSON data with some parts of the wrong kind, or missing."""
    if chance.random() < 0.04:
        return chance.choice([None, 1, True, "", "\ud800", [], {}, [[]], [None], {"type": 1}, float("nan"), 10**30, value])
    if isinstance(value, dict):
        return {key: reshaped(item, chance) for key, item in value.items() if chance.random() > 0.02}
    return [reshaped(item, chance) for item in value] if isinstance(value, list) else value


def test_fuzzed_http_is_answered_or_dropped(front):
    chance, body, statuses = random.Random(8), b'{"model":"m","input":"Go."}', set()
    head = b"POST /v1/responses?a=b HTTP/1.1\r\nHost: h\r\nx-api-key: inside\r\nX-Other: value\r\n"
    seeds = [
        head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body),
        head + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
    ]
    for _ in range(1500):
        got = front.raw(data := mutated(chance.choice(seeds), chance))
        assert got == b"" or got.startswith(b"HTTP/1.1 "), data
        statuses.add(got[9:12])
    assert {b"200", b"400", b"401", b"404"} <= statuses
    assert front.raw(seeds[0] * 2).count(b"HTTP/1.1 200") == 2
    until(lambda: len(front.calls) == len(front.outcomes))


@pytest.mark.parametrize("provider", PATHS)
def test_fuzzed_bodies_are_always_recorded(front, provider):
    chance, kept = random.Random(8), []
    whole, stream = (front.send(PATHS[provider], request(provider, streams))[1] for streams in (False, True))
    (parser := replies.Stream()).feed(stream)
    for _ in range(400):
        if isinstance(body := reshaped(request(provider), chance), dict):
            (notes := Notes([])).add(1, "A note.")
            front.keep(notes.insert(Request(provider, body)).as_recorded(), kept)
        front.keep(replies.reply(provider, json.dumps(reshaped(json.loads(whole), chance)).encode()), kept)
        events = [reshaped(event, chance) for event in json.loads(json.dumps(parser.events))]
        front.keep(replies.reply(provider, events), kept)
        (other := replies.Stream()).feed(mutated(stream, chance))
        front.keep(replies.reply(provider, other.events), kept)
    assert {type(item) for item in kept} == {ModelCall, Reply, Failed}

    pieces = replies.Stream()
    for byte in stream.replace(b"\n", b"\r\n"):
        assert not pieces.ended
        pieces.feed(bytes([byte]))
    assert pieces.ended and pieces.events == parser.events


def test_a_custom_tool_call_is_a_tool_call():
    """Codex sends its patches so."""
    item = {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "*** Begin Patch"}
    events = [{"type": "response.output_item.done", "item": item}, {"type": "response.completed", "response": {}}]
    output = {"type": "custom_tool_call_output", "call_id": "c1", "output": "Success."}
    asked, told = Request("openai", {"input": [item, output]}).call().messages
    expected = [ToolCall("c1", "apply_patch", "*** Begin Patch")]
    assert list(replies.reply("openai", events).tool_calls) == list(asked.tool_calls) == expected
    assert (told.text, told.call_id) == ("Success.", "c1")


def test_a_note_keeps_its_place_and_stays_out_of_other_conversations():
    def texts(*messages, tools=("bash",)):
        body = {"messages": [{"role": "user", "content": content} for content in messages], "tools": tools}
        return [message["content"] for message in notes.insert(Request("anthropic", body)).body["messages"]]

    notes, marked = Notes([]), [{"type": "text", "text": "b", "cache_control": {"ttl": "1h"}}]
    assert texts("a") == ["a"]
    notes.add(9, "first")
    notes.add(10, "second")
    assert texts("Make a title.", tools=()) == ["Make a title."]
    assert texts("a", marked) == ["a", marked, "first", "second"]
    assert texts("a", "b", "c") == ["a", "b", "first", "second", "c"]
    assert texts("x", "y", "z") == ["x", "y", "z"]


def test_a_note_outlasts_the_reminder_that_ended_its_request():
    def texts(*turns):
        body = {"messages": [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]}
        return [message["content"] for message in notes.insert(Request("anthropic", body)).body["messages"]]

    (notes := Notes([])).add(1, "note")
    assert texts("system:rules") == ["rules"]
    assert texts("user:a", "system:900 left") == ["a", "note", "900 left"]
    assert texts("user:a", "assistant:b", "user:c", "system:800 left") == ["a", "note", "b", "c", "800 left"]


@pytest.fixture
def behind_a_company_gateway(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: tools\r\n\r\nX-Route:a:b \n")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with providers.serve([]) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        yield


def test_the_users_headers_are_added_and_loopback_takes_no_proxy(behind_a_company_gateway, front, monkeypatch):
    assert front.send(PATHS["anthropic"], request("anthropic"), **{"x-team": "agent"})[0] == 200
    sent = front.server.requests[0].headers
    assert (sent["x-team"], sent["x-route"]) == ("tools", "a:b")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    assert upstream.configured()["anthropic"].credentials.keys() == {"authorization", "x-team", "x-route"}
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "secret")
    with pytest.raises(ShepherdError, match="has a line that is no header"):
        upstream.configured()
