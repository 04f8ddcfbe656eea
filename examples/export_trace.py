"""Export a scripted agent's run as an ATIF trajectory and as OpenTelemetry spans."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import shepherd as sp
from shepherd.testing import Scripted, call


@sp.task
def greet(repo: sp.GitRepo) -> str:
    """Write a greeting."""


def export(root: str, run: sp.Run, flag: str) -> dict:
    return json.loads(subprocess.check_output([sys.executable, "-m", "shepherd", "-C", root, "export", run.name, flag]))


model = Scripted([call("bash", command="echo hello | tee greeting"), "Done."])

with tempfile.TemporaryDirectory() as root, sp.workspace(root, model=model) as ws:
    run = ws.run(greet, ws.repo())
    print("ATIF:", [step["source"] for step in export(root, run, "--atif")["steps"]])
    if find_spec("opentelemetry") and find_spec("opentelemetry.sdk"):
        (resource,) = export(root, run, "--otlp")["resourceSpans"]
        print("OTLP:", [span["name"] for span in resource["scopeSpans"][0]["spans"]])
    else:
        print("Spans need the `otlp` extra.")
