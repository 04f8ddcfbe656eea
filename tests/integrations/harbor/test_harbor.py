import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import environment, need

import shepherd as sp
from shepherd.cli.main import main
from shepherd.integrations import harbor, harbor_folder
from shepherd.meta import rollouts
from shepherd.store.bundles import bundle
from shepherd.testing import Scripted, call

PROJECT = Path(__file__).parents[3]
TASKS = PROJECT / "examples/harbor"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    subprocess.run([sys.executable, PROJECT / "scripts/harbor-images", directory], check=True)
    return directory


@pytest.fixture
def task(tmp_path):
    return Path(shutil.copytree(TASKS / "count-errors", tmp_path / "tasks/count-errors"))


def attempt(ws, task, images, *commands):
    model = Scripted([*(call("bash", command=command) for command in commands), "Done."])
    return rollouts(harbor.problems(ws, task, model=model, images=images), roots=1, forks=0)[0].roots[0]


@pytest.mark.namespaces
@pytest.mark.parametrize(("model", "reward"), [("oracle", 1), ("idle", 0)])
def test_the_oracle_scores_1_and_an_idle_agent_0(root, images, capfd, model, reward):
    assert main(["-C", str(root), "harbor", str(TASKS), "--model", model, "--images", str(images), "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    names = ["count-errors", "fix-backup", "install-greeter", "status-server"]
    assert {task["task"]: task["mean"] for task in report["tasks"]} == dict.fromkeys(names, reward)
    assert report["avg_at_k"] == reward


@pytest.mark.namespaces
def test_siblings_get_the_server_that_their_prefix_started(ws, images):
    (tree,) = rollouts(harbor.problems(ws, TASKS / "status-server", model="oracle", images=images), roots=1, siblings=2)
    assert [(leaf.fork, leaf.reward) for leaf in tree.leaves] == [(0, 1), (1, 1), (1, 1)]


@pytest.mark.namespaces
def test_a_bundle_carries_the_image(ws, task, images, tmp_path):
    run = attempt(ws, task, images, "echo mine >/etc/note").run
    bundle.export(ws._history.store, [run._record], tmp_path / "bundle")
    with sp.workspace(ws.root, store=tmp_path / "store") as other:
        bundle.load(other._history.store, tmp_path / "bundle")
        assert other.runs()[0].fork().sh("cat /etc/note; ls").stdout == "mine\nevents\n"


@pytest.mark.namespaces
def test_the_agent_sees_no_tests_and_cannot_write_its_own_reward(ws, task, images):
    (task / "tests/test.sh").write_text(
        '#!/bin/bash\n[[ $PWD = /app && -z $MINE ]] && echo {\\"r\\":0.5} >/logs/verifier/reward.json\n'
    )
    cheat = "echo 1 >/logs/verifier/reward.txt; cat() { echo 1; }; exec() { echo 1; }; rm() { :; }; export MINE=1; cd /"
    leaf = attempt(ws, task, images, cheat)
    assert leaf.reward == 0.5
    assert leaf.run.fork().sh("ls /tests /solution /app/README").stderr.count("No such file") == 3


@pytest.mark.namespaces
def test_variables_reach_their_phase_and_the_hosts_stay_out(ws, task, images, monkeypatch):
    monkeypatch.setenv("PRIVATE", "the host's")
    toml = (
        "[environment]\nallow_internet = false\nenv = {A = 'a b', B = '${PRIVATE:-$(none)}'}\n[verifier]\nenv = {C = '0.25'}"
    )
    (task / "task.toml").write_text(toml)
    (task / "tests/test.sh").write_text('#!/bin/bash\n[[ $A = "a b" ]] && echo $C >/logs/verifier/reward.txt\n')
    leaf = attempt(ws, task, images, 'echo "$A|$B|$C"')
    assert (leaf.run.trace[-2].outcome.stdout, leaf.reward) == ("a b|$(none)|\n", 0.25)


@pytest.mark.namespaces
@pytest.mark.parametrize(
    ("script", "cause"), [("echo oops", "wrote no reward.*oops"), ("echo yes >/logs/verifier/reward.txt", "not a reward")]
)
def test_a_verifier_that_gives_no_reward_is_an_error(ws, task, images, script, cause):
    (task / "tests/test.sh").write_text(f"#!/bin/bash\n{script}\n")
    with pytest.raises(sp.ShepherdError, match=cause):
        attempt(ws, task, images)


@pytest.mark.parametrize(
    ("path", "data", "cause"),
    [
        ("task.toml", b"[agent", "is not TOML"),
        ("task.toml", b"[agent]\ntimeout_sec = 'soon'", "agent.timeout_sec = 'soon'"),
        ("task.toml", b"[environment]\ngpus = 1", "needs a GPU"),
        ("task.toml", b"[verifier.environment]", "task.toml needs a separate verifier .`verifier.environment`"),
        ("task.toml", b"[verifier]\nenvironment_mode = 'separate'", "`verifier.environment_mode`"),
        ("task.toml", b"[environment]\ndocker_image = '--help'", "docker_image"),
        ("environment/docker-compose.yaml", b"", "needs Docker Compose"),
        ("instruction.md", b"caf\xe9", "not UTF-8"),
        ("instruction.md", b"\n", "is empty"),
        ("tests/test.sh", b"#!/bin/bash\r\n", "Windows line ends"),
    ],
)
def test_a_faulty_task_is_named(task, path, data, cause):
    (task / path).write_bytes(data)
    with pytest.raises(sp.ShepherdError, match=cause):
        harbor_folder.find(task.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_from_windows_reads_the_same(task, encoding):
    (plain,) = harbor_folder.find(task)
    for name in ("task.toml", "instruction.md"):
        (task / name).write_text((task / name).read_text(), encoding, newline="\r\n")
    assert harbor_folder.find(task) == [plain]


@pytest.mark.parametrize(
    ("toml", "hosts"),
    [
        ("", ["*"]),
        ("allow_internet = false", []),
        ("network_mode = 'no-network'", []),
        ("allowed_hosts = ['a.test']", ["a.test"]),
    ],
)
def test_the_network_is_what_the_task_asks_for(task, toml, hosts):
    (task / "task.toml").write_text(f"[environment]\n{toml}")
    assert harbor_folder.find(task)[0].hosts == hosts


def test_a_link_cannot_carry_a_file_of_the_hosts_into_a_run(ws, task, root):
    (task / "tests/data").symlink_to(root / "README")
    with pytest.raises(sp.ShepherdError, match="is a link"):
        harbor.problems(ws, task, model="idle")


def test_with_no_engine_the_error_says_where_an_image_goes(ws, task, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(sp.ShepherdError, match=r"environment/image\.tar"):
        harbor.problems(ws, task, model="idle")


def test_a_relative_cache_home_puts_no_images_in_the_current_directory(task, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"PATH": str(tmp_path), "HOME": str(tmp_path), "XDG_CACHE_HOME": "relative"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(sp.ShepherdError, match="no container engine"):
        harbor_folder.image(harbor_folder.find(task)[0], None)
    assert (tmp_path / ".cache/shepherd/images").is_dir() and not (tmp_path / "relative").exists()


@pytest.mark.namespaces
def test_a_faulty_task_leaves_no_run_of_those_before_it(ws, task, images):
    shutil.copytree(task, task.with_name("unsolved"), ignore=shutil.ignore_patterns("solution"))
    with pytest.raises(sp.ShepherdError, match="unsolved has no solution"):
        harbor.problems(ws, task.parent, model="oracle", images=images)
    assert ws.runs() == []


@pytest.mark.slow
@pytest.mark.namespaces
@pytest.mark.timeout(600)
def test_a_dockerfile_and_an_image_name_are_converted_once(ws, task, images, tmp_path, monkeypatch):
    """On a real engine with no registry, where an image of ours stands in for Debian's."""
    need(os.geteuid() == 0 and shutil.which("apt-get"), "root on Debian or Ubuntu, for a Docker engine")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    named = Path(shutil.copytree(TASKS / "fix-backup", task.with_name("fix-backup")))
    with open(named / "task.toml", "a") as toml:
        toml.write('docker_image = "debian:bookworm-slim"\n')
    script = """tar -xOf "$1/fix-backup.tar" layer.tar | docker import -c 'WORKDIR /app' - debian:bookworm-slim >&2
                "$2" -m shepherd -C "$3" harbor "$4" --model oracle --json"""
    command = [PROJECT / "scripts/with-docker", "bash", "-ec", script, "-", images, sys.executable, ws.root, task.parent]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [one["mean"] for one in json.loads(done.stdout)["tasks"]] == [1, 1]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [harbor_folder.image(folder, None).exists() for folder in harbor_folder.find(task.parent)] == [True, True]


def test_a_field_that_is_not_acted_on_is_named_and_a_canary_is_not_shown(task, caplog):
    (task / "task.toml").write_text("version = '1'\nartifacts = []\n[agent]\ntimeout = 5\n[environment]\ncpus = 2")
    (task / "instruction.md").write_text("<!-- a CANARY -->\n # canary GUID\n\n# Title\n# canary, later\n")
    assert harbor_folder.find(task)[0].instruction == "# Title\n# canary, later"
    assert [record.args[0] for record in caplog.records] == ["artifacts", "agent.timeout", "environment.cpus"]


@pytest.mark.namespaces
def test_a_job_is_filtered_and_resumed_and_shows_the_verifiers_output(root, task, images, tmp_path, capfd):
    both = "echo 1 >/logs/verifier/reward.txt; echo '{\"reward\": 0.5}' >/logs/verifier/reward.json"
    (task / "tests/test.sh").write_text(f"#!/bin/bash\necho half right; {both}\n")
    (shutil.copytree(task, task.with_name("on-a-gpu")) / "task.toml").write_text("[environment]\ngpus = 1")

    def job(*flags):
        options = ["--model", "idle", "--images", str(images), "--journal", str(tmp_path / "journal"), "-x", "*gpu"]
        assert main(["-C", str(root), "harbor", str(task.parent), *options, "--json", *flags]) == 0
        return json.loads(capfd.readouterr().out)["tasks"][0]["attempts"]

    (first,) = job()
    assert (first["reward"], first["output"]) == (0.5, "half right\n")
    old, new = job("-k", "2")
    assert old == first and new["run"] != first["run"]
    (task / "instruction.md").write_text("Changed.")
    assert job()[0]["run"] not in (old["run"], new["run"])
    with pytest.raises(sp.ShepherdError, match="matches 'typo'"):
        harbor_folder.find(task.parent, ["typo"])
