"""`export --atif` and `export --otlp`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec

import pytest
from support import need

import shepherd as sp
from shepherd.cli.main import main
from shepherd.testing import Scripted, call


@sp.task
def inner(repo: sp.GitRepo) -> str:
    """Look."""


@sp.task
def outer(repo: sp.GitRepo) -> str:
    return inner(repo)


@pytest.fixture
def export(ws, capfd):
    calls = [sp.ToolCall("", "bash", "{oops"), call("bash", command="cat README"), call("read", path="none")]
    run = ws.run(outer.options(model=Scripted([calls, sp.Reply("Seen.", usage=sp.Usage(9, 4, 2))])), ws.repo())
    run.sh("false")

    def export(*flags):
        return main(["-C", str(ws.root), "export", run.name, *flags]), capfd.readouterr()

    return export


def test_a_trajectory_has_each_reply_with_its_results(export):
    steps = json.loads(export("--atif")[1].out)["steps"]
    assert [step["source"] for step in steps] == ["system", "system", "user", *["agent"] * 4]
    results = {one["source_call_id"]: one["content"] for one in steps[3]["observation"]["results"]}
    assert results.keys() == {one["tool_call_id"] for one in steps[3]["tool_calls"]} and results["call_0_1"] == "hello"
    assert (steps[4]["message"], steps[4]["metrics"]["cached_tokens"]) == ("Seen.", 4)
    assert (steps[6]["llm_call_count"], steps[6]["tool_calls"][0]["arguments"]) == (0, {"command": "false"})


@pytest.mark.slow
def test_spans_nest_by_task_and_reach_a_collector(export):
    need(find_spec("opentelemetry") and find_spec("opentelemetry.sdk"), "the `otlp` extra")
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    request = json.loads(export("--otlp")[1].out)
    spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
    names = {span["spanId"]: span["name"] for span in spans}
    assert [(span["name"], names.get(span.get("parentSpanId"))) for span in spans] == [
        ("invoke_agent outer", None),
        *(
            (name, "invoke_agent inner")
            for name in ("chat scripted", "execute_tool bash", "execute_tool read", "chat scripted")
        ),
        ("invoke_agent inner", "invoke_agent outer"),
        ("execute_tool bash", "invoke_agent outer"),
    ]
    assert {"key": "gen_ai.usage.input_tokens", "value": {"intValue": "9"}} in spans[4]["attributes"]
    assert spans[3]["status"]["code"] == 2
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

    used = {one["key"] for span in spans for one in span["attributes"] if one["key"].startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        sent, refused = export("--otlp", "--endpoint", f"{url}/v1/traces"), export("--otlp", "--endpoint", url)
        server.shutdown()
    assert sent[0] == 0 and refused[0] == 1 and "took 0 of the 7 spans" in refused[1].err
    assert [span.span_id.hex() for span in received[0].resource_spans[0].scope_spans[0].spans] == list(names)
