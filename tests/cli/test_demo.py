import io
import shlex
import subprocess
import sys

import pytest

from shepherd.cli.start import demo_project
from shepherd.ui.server import Server


@pytest.mark.parametrize("criu", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_demo_tells_the_truth_and_its_commands_work(cli, tmp_path, monkeypatch, criu):
    if not criu:
        monkeypatch.setenv("SHEPHERD_CRIU", "off")
    told = cli.json("demo", tmp_path / "demo")
    assert told["restored"]["processes"] in (("memory", "restarted") if criu else ("restarted",))
    assert told["remembered"] == (told["restored"]["processes"] == "memory")
    monkeypatch.chdir(shlex.split(told["commands"][0])[1])
    assert subprocess.run(demo_project.TEST, shell=True, capture_output=True).returncode == 0
    assert cli.json("show", "fix@9")["changes"] == [{"path": "session.py", "kind": "modified"}]
    assert [(run["name"], run["step"]) for run in cli.json("ls")] == [("fix", 30), ("retry", 16)]

    monkeypatch.setattr(sys, "stdin", io.StringIO(demo_project.WHO))
    monkeypatch.setattr(Server, "serve_forever", lambda self: None)
    printed = {}
    for command in told["commands"][1:]:
        words = shlex.split(command)
        words = words[[word.endswith("shepherd") for word in words].index(True) + 1 :]
        printed[words[0]] = cli(*words).out
    assert all(printed.values())
    assert ("ada@example.com has token" if told["remembered"] else "nobody") in printed["shell"]
    assert cli.json("diff", "retry", "fix-fork")["changes"] == []
    assert subprocess.run(demo_project.TEST, shell=True, capture_output=True).returncode == 1
