"""What the gateway adds to a call to llama.cpp: python bench/gateway.py [CALLS]

One loop on the OpenAI SDK is run directly, in a body, as an `sp.agent` and under `shepherd wrap`. Its conversation grows,
and each reply has 16 tokens. The loop times each call, and takes away the time that llama.cpp says it computed. What is
left, less what is left of a direct call, is given as a share of the direct call. It includes recording the steps.
A program's request is also held while CRIU writes its memory, so those two are run with and without that.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import shepherd as sp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import llama

TARGET = 0.05
LOOP = """
import json, sys, time
import openai

def loop(calls):
    client, times = openai.OpenAI(), []
    messages = [{"role": "user", "content": "Go on with this list: " + ", ".join(map(str, range(20)))}]
    for _ in range(calls + 1):
        began = time.perf_counter()
        reply = client.chat.completions.create(
            model="smollm2", messages=messages, max_tokens=16, temperature=0, extra_body={"ignore_eos": True}
        )
        took = (time.perf_counter() - began) * 1000
        times.append([took, took - reply.timings["prompt_ms"] - reply.timings["predicted_ms"]])
        messages += [reply.choices[0].message, {"role": "user", "content": "More."}]
    return times[1:]  # The first pays for imports and connections.

if __name__ == "__main__":
    print(json.dumps(loop(int(sys.argv[1]))))
"""
Times = list[list[float]]


@sp.task
def in_a_body(calls: int) -> Times:
    exec(LOOP, names := {"__name__": "loop"})
    return names["loop"](calls)


def result(run: sp.Run) -> object:
    assert run.status == "finished", run.error
    return run.result


def measure(root: Path, calls: int) -> dict[str, Times]:
    (root / "loop.py").write_text(LOOP)
    program = [sys.executable, "loop.py", str(calls)]

    def printed(*argv: str) -> Times:
        return json.loads(subprocess.check_output(argv, cwd=root, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL))

    found = {"direct": printed(*program)}
    with sp.workspace(root) as ws:
        found["body"] = result(ws.run(in_a_body, calls))
    for criu, label in ((os.environ.get("SHEPHERD_CRIU", ""), ""), ("off", ", no CRIU")):
        os.environ["SHEPHERD_CRIU"] = criu
        with sp.workspace(root) as ws:
            found[f"sp.agent{label}"] = json.loads(result(ws.run(sp.agent(program), ws.repo(), "")))
        found[f"wrap{label}"] = printed(sys.executable, "-m", "shepherd", "wrap", *program)
    return found


def main() -> int:
    calls = int(sys.argv[1]) if len(sys.argv) > 1 else 8
    with llama.serve(context=2048) as server, tempfile.TemporaryDirectory() as root:
        os.environ.update(server.environment)
        found = measure(Path(root), calls)
    call, outside = map(statistics.median, zip(*found.pop("direct"), strict=True))
    added = {way: statistics.median(rest for _, rest in times) - outside for way, times in found.items()}
    report = {
        "calls": calls,
        "load": round(os.getloadavg()[0], 1),
        "direct_call_ms": round(call, 1),
        "added": {way: {"ms": round(ms, 1), "share": round(ms / call, 4)} for way, ms in added.items()},
    }
    (Path(__file__).parent / "results/gateway.json").write_text(text := json.dumps(report, indent=2) + "\n")
    print(text, end="")
    return 0 if max(added.values()) <= TARGET * call else 1


if __name__ == "__main__":
    sys.exit(main())
