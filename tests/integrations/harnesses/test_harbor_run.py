"""Harbor itself, from the Python that `SHEPHERD_TOOLS/harbor` holds, since it needs 3.12 or later."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from dice import Dice
from support import environment, need

import shepherd as sp
from shepherd.cli.main import main
from shepherd.testing import Scripted, call

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]
PROJECT = Path(__file__).parents[3]
TASKS = PROJECT / "examples/harbor"


@pytest.fixture
def programs():
    path = Path(os.environ.get("SHEPHERD_TOOLS", PROJECT / ".cache/tools"), "harbor/bin")
    need((path / "harbor").exists(), f"Harbor in {path}")
    return path


@pytest.fixture
def harbor(programs, root, tmp_path):
    subprocess.run([sys.executable, PROJECT / "scripts/harbor-images", tmp_path / "images"], check=True)

    def run(tasks, agent):
        ours = ["--env", "shepherd.integrations.harbor:Environment", "--ek", f"images={tmp_path}/images"]
        command = [programs / "harbor", "run", "-p", tasks, "-a", agent, *ours, "-o", tmp_path / agent, "-q"]
        env = environment(HOME=str(tmp_path), HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")
        done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return {path.parent: json.loads(path.read_text()) for path in (tmp_path / agent).glob("*/*/result.json")}

    return run


def rewards(trials):
    return [(one["verifier_result"] or {}).get("rewards") or one["exception_info"] for one in trials.values()]


def test_harbors_oracle_scores_1_and_its_no_op_agent_0_and_a_trial_forks(harbor, ws):
    trials = harbor(TASKS, "oracle")
    assert rewards(trials) == [{"reward": 1}] * 4
    assert rewards(harbor(TASKS, "nop")) == [{"reward": 0}] * 4
    (folder,) = [path for path in trials if path.name.startswith("count-errors")]
    run = ws.get(json.loads((folder / "shepherd.jsonl").read_text())["run"])
    assert run.fork().sh("head -1 errors.csv").stdout == "billing,3\n"
    assert run.fork(at=0).sh("ls").stdout == "events\n"


def test_an_agent_that_times_out_is_scored_on_what_it_did(harbor, tmp_path):
    task = Path(shutil.copytree(TASKS / "count-errors", tmp_path / "tasks/count-errors"))
    (task / "task.toml").write_text((task / "task.toml").read_text().replace("300.0", "10.0"))
    (task / "solution/solve.sh").write_text((task / "solution/solve.sh").read_text() + "sleep 200\n")
    (trial,) = harbor(task, "oracle").values()
    assert trial["exception_info"]["exception_type"] == "AgentTimeoutError"
    assert trial["verifier_result"]["rewards"] == {"reward": 1}


def test_a_separate_verifier_gets_the_artifacts(harbor, tmp_path):
    task = Path(shutil.copytree(TASKS / "count-errors", tmp_path / "tasks/count-errors"))
    (task / "task.toml").write_text('artifacts = ["/app/errors.csv"]\n[verifier]\nenvironment_mode = "separate"\n')
    (task / "tests/Dockerfile").write_text("FROM debian\nCOPY test.sh /tests/\n")
    with tarfile.open(tmp_path / "images/count-errors.tar") as archive:
        (root := tmp_path / "images/count-errors-tests").mkdir()
        subprocess.run(["tar", "-xC", root], input=archive.extractfile("layer.tar").read(), check=True)
    (root / "tests").mkdir()
    (root / "tests/test.sh").write_text("#!/bin/bash\ngrep -c billing,3 /app/errors.csv >/logs/verifier/reward.txt\n")
    assert rewards(harbor(task, "oracle")) == [{"reward": 1}]


def test_harbors_models_validate_our_trajectories(programs, ws, capfd):
    @sp.task(model=Dice())
    def inner(repo: sp.GitRepo) -> None:
        """Roll."""

    @sp.task
    def outer(repo: sp.GitRepo) -> None:
        sp.ask("Why?", model=Scripted(["So."])), inner(repo), repo.sh("printf '\\377'")

    odd = Scripted([[sp.ToolCall("", "bash", "{oops"), call("read", path="none"), call("inner")], "Done."])
    runs = [ws.run(outer, ws.repo()), ws.run(inner.options(model=odd, tools=[inner]), ws.repo()), ws.open()]
    runs += [runs[1].fork().say("More.").resume().wait()]
    for run in runs:
        assert main(["-C", str(ws.root), "export", run.name, "--atif"]) == 0
        (ws.root / f"{run.name}.json").write_text(capfd.readouterr().out)
    code = "import sys; from harbor.models.trajectories import Trajectory as T\n"
    code += "print(*(len(T.model_validate_json(open(path).read()).steps) for path in sys.argv[1:]))"
    said = subprocess.check_output([programs / "python", "-c", code, *ws.root.glob("*.json")])
    assert len(said.split()) == 4
