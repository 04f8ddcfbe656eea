"""Seconds for each trial in Harbor, on Shepherd and on Docker.

    scripts/with-docker python bench/harbor_trials.py HARBOR COMPOSE

HARBOR and COMPOSE are the paths of those two programs. Harbor's oracle does each of examples/harbor, one at a time, twice
in each environment, from the same images. The times are Harbor's own. The engine has no registry or bridge, so the
images are loaded first and the containers have no network.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import median

PROJECT = Path(__file__).resolve().parents[1]
PHASES = ("environment_setup", "agent_execution", "verifier")


def seconds(span: dict) -> float:
    return (datetime.fromisoformat(span["finished_at"]) - datetime.fromisoformat(span["started_at"])).total_seconds()


def prepare(top: Path, compose: str) -> None:
    subprocess.run([sys.executable, PROJECT / "scripts/harbor-images", top / "images"], check=True)
    for task in Path(shutil.copytree(PROJECT / "examples/harbor", top / "tasks")).iterdir():
        layer = subprocess.check_output(["tar", "-xOf", top / f"images/{task.name}.tar", "layer.tar"])
        subprocess.run(["docker", "import", "-c", "WORKDIR /app", "-", task.name], input=layer, check=True)
        text = (task / "task.toml").read_text().replace("allow_internet = false", f'docker_image = "{task.name}"')
        (task / "task.toml").write_text(text)  # Harbor would pull a sidecar to turn the network off.
    (top / "offline.yaml").write_text("services:\n  main:\n    network_mode: none\n")
    (top / ".docker/cli-plugins").mkdir(parents=True)
    (top / ".docker/cli-plugins/docker-compose").symlink_to(compose)
    (top / "workspace").mkdir()


def main(harbor: str, compose: str) -> None:
    ways = {
        "shepherd": ["--env", "shepherd.integrations.harbor:Environment", "--ek", "images=../images"],
        "docker": ["--env", "docker", "--no-delete", "--extra-docker-compose", "../offline.yaml"],
    }
    report = {}
    with tempfile.TemporaryDirectory() as directory:
        prepare(top := Path(directory), compose)
        env = os.environ | {"HOME": directory, "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        for name, flags in ways.items():
            command = [harbor, "run", "-p", "../tasks", "-a", "oracle", "-n", "1", "-k", "2", "-q", "-o", top / name, *flags]
            subprocess.run(command, cwd=top / "workspace", env=env, check=True)
            trials = [json.loads(path.read_text()) for path in (top / name).glob("*/*/result.json")]
            if failed := [one for one in trials if (one["verifier_result"] or {}).get("rewards") != {"reward": 1}]:
                sys.exit(f"A trial on {name} did not pass: {failed[0]['exception_info'] or failed[0]['verifier_result']}")
            report[name] = {phase: round(median(seconds(one[phase]) for one in trials), 2) for phase in PHASES}
            report[name] |= {"trial": round(median(map(seconds, trials)), 2), "trials": len(trials)}
            report[name]["load"] = round(os.getloadavg()[0], 1)
    (PROJECT / "bench/results/harbor_trials.json").write_text(text := json.dumps(report, indent=2) + "\n")
    print(text, end="")


if __name__ == "__main__":
    main(*map(os.path.abspath, sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
