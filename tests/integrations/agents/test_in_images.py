"""Agents that are installed in an image, the real mini-swe-agent among them. Their models are scripted."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from random import Random

import providers
import pytest
from image_files import as_archive, docker, layer, link, programs
from packaging.requirements import Requirement
from support import need
from wrapping import Shepherd

import shepherd as sp
from shepherd.integrations import harbor
from shepherd.meta import Problem, rollouts, samples
from shepherd.testing import Scripted, call

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]
PROJECT = Path(__file__).parents[3]
SMALL = (Path(__file__).parents[1] / "small_agent.py").read_bytes()
BASE = programs(*"bash sh env cat chmod mkdir od rm tar tee touch uname".split())
CONFIG = {"Env": ["PATH=/bin", "PYTHONPATH=/site"], "WorkingDir": "/app"}


def bash(*commands):
    return [*(call("bash", command=command) for command in commands), "Done."]


def with_libraries(files):
    binaries = [path for path in files.values() if ".so" in path.name or os.access(path, os.X_OK)]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    linked = {os.path.normpath(path) for path in re.findall(r"(/\S+) \(0x", listing)} - set(map(str, files.values()))
    return {name: path.read_bytes() for name, path in (files | {path[1:]: Path(path) for path in linked}).items()}


@pytest.fixture(scope="module")
def python():
    """A layer with this Python and its standard library."""
    program, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unused = {"test", "site-packages", "idlelib", "ensurepip", "lib2to3"}
    files = [path for path in library.rglob("*") if path.is_file() and path.suffix != ".a"]
    files = [program, *(path for path in files if path.relative_to(library).parts[0] not in unused)]
    return layer(with_libraries({str(path)[1:]: path for path in files}) | {"bin/python3": link(str(program))})


@pytest.fixture(scope="module")
def image(python, tmp_path_factory):
    own = layer({"bin/small": b"#!/bin/python3 -S\n" + SMALL, "app/mark": b"the image's\n", "usr/bin/env": link("/bin/env")})
    return as_archive(tmp_path_factory.mktemp("images") / "count-errors.tar", docker([BASE, python, own], **CONFIG))


def installed(name):
    """A layer with a package and all that it requires, as they are installed here."""
    todo, seen, files = [Requirement(name)], set(), {}
    for wanted in todo:
        package = metadata.distribution(wanted.name)
        if (key := (package.name, frozenset(wanted.extras))) not in seen:
            seen.add(key)
            files |= {f"site/{path}": Path(path.locate()) for path in package.files if path.parts[0] != ".."}
            for other in map(Requirement, package.requires or ()):
                # Only its benchmarks need `datasets`, which is most of the size.
                is_needed = not other.marker or any(other.marker.evaluate({"extra": one}) for one in ("", *wanted.extras))
                todo += [other] * (is_needed and other.name != "datasets")
    return layer(with_libraries({name: path for name, path in files.items() if path.is_file()}))


class Policy:
    """Appends three digits that its seed picks to a file. Its token ids are bytes."""

    name = "scripted-policy"

    def __init__(self):
        self.calls = []

    def complete(self, request):
        self.calls.append(request)
        turn = sum(message.role == "assistant" for message in request.messages)
        digit = Random(request.settings["seed"]).randrange(10)
        text = f"echo {digit} >>dice; od -An -N8 -tx8 /dev/urandom >>/tmp/stamps"
        text = text if turn < 3 else "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        prompt = "".join(message.text for message in request.messages).encode()
        details = {"prompt_token_ids": list(prompt), "token_ids": list(text.encode()), "logprobs": [-1.0] * len(text)}
        return sp.Reply(text, [sp.ToolCall(f"call{turn}", "bash", json.dumps({"command": text}))], details=details)


@pytest.mark.timeout(900)
def test_rollouts_branch_the_real_mini_swe_agent(ws, python, tmp_path):
    need(shutil.which("mini") and shutil.which("criu"), "mini-swe-agent and CRIU")
    own = {"bin/mini": b"#!/bin/python3\nfrom minisweagent.run.mini import app\napp()\n", "app/dice": b"", "tmp": None}
    image = as_archive(tmp_path / "mini.tar", docker([BASE, python, installed("mini-swe-agent"), layer(own)], **CONFIG))
    mini = sp.agent(["mini", "--yolo", "-t", "{prompt}"], in_image=True).options(image=image, model=(policy := Policy()))
    problem = Problem("dice", ws.prepare(mini, ws.system(), "Roll."), lambda leaf: sum(map(int, leaf.read("dice").split())))
    [tree] = rollouts([problem], roots=1, siblings=2, choose=lambda *_: [2], seed=1)
    assert [(leaf.error, leaf.run.status, len(leaf.turns)) for leaf in tree.leaves] == [
        (None, "finished", turns) for turns in (4, 2, 2)
    ]
    assert len(policy.calls) == 4 + 2 + 2 and "Roll." in policy.calls[0].messages[-1].text
    assert [leaf.run.restored.processes for leaf in tree.leaves[1:]] == ["memory"] * 2
    stamps = [leaf.run.sh("cat /tmp/stamps").stdout.split() for leaf in tree.leaves]
    assert [len(set(column)) for column in zip(*stamps, strict=True)] == [1, 1, 3]  # No command of the prefix ran again.
    assert len({leaf.reward for leaf in tree.leaves}) > 1
    assert sum(sum(row["loss_mask"]) for row in samples([tree])) == tree.tokens > 0


def test_it_works_on_a_harbor_task(ws, image, tmp_path):
    task = Path(shutil.copytree(PROJECT / "examples/harbor/count-errors", tmp_path / "count-errors"))
    (task / "tests/test.sh").write_text("#!/bin/bash\ncat answer >/logs/verifier/reward.txt\n")
    model = Scripted(bash("cat mark", "echo 1 >answer"))
    small = sp.agent(["small", "{prompt}"]).options(model=model, settings={"temperature": 0.5})
    [tree] = rollouts(harbor.problems(ws, task, images=image.parent, agent=small), roots=1, siblings=1)
    assert [(leaf.reward, leaf.error) for leaf in tree.leaves] == [(1, None)] * 2
    asked = model.calls[1]
    assert [asked.messages[0].text[:40], asked.messages[-1].text] == [
        (task / "instruction.md").read_text()[:40],
        "the image's",
    ]
    assert asked.settings["temperature"] == 0.5
    for wrong, said in (({"agent": "small"}, "not an agent"), ({"agent": small, "model": "oracle"}, "takes the place")):
        with pytest.raises(sp.ShepherdError, match=said):
            harbor.problems(ws, task, **wrong)


def test_one_that_is_missing_can_be_installed(ws, image):
    task = sp.agent(["other", "{prompt}"], in_image=True).options(image=image, model=Scripted(["Done."]))
    run = ws.run(task, ws.system(), "Go.")
    assert run.status == "failed" and "Install it there" in run.error.hint
    run.sh("cat /bin/small >/bin/other; chmod +x /bin/other")
    assert run.resume().wait().result == "Done.", run.error


def test_with_no_memory_it_is_run_again_on_the_recorded_files(ws, image, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CRIU", "off")
    model = Scripted(bash("od -An -N8 -tx8 /dev/urandom >>log", "rm mark", "echo three >>log"))
    run = ws.run(sp.agent(["small", "{prompt}"], in_image=True).options(image=image, model=model), ws.system(), "Go.")
    fork = run.fork(at=5).resume().wait()
    assert (fork.result, fork.restored.processes, len(model.calls)) == ("Done.", "restarted", 4 + 2), fork.error
    assert fork.diff() == run.diff() and [change.path for change in fork.changes()] == ["log", "mark"]
    edited = run.fork(at=3)
    edited.sh("rm /bin/touch")
    assert "/bin/touch" in edited.resume().wait().error.cause


def test_wrap(ws, image, tmp_path):
    with providers.serve(bash("echo one >>~/memory; cat ~/memory >seen; test -e /bin/ls || touch bare")) as server:
        shepherd = Shepherd(ws, server)
        assert shepherd("wrap", "--image", image, "small", "Go.")[0] == "Done.\n"
        assert [change.path for change in ws.get("small").changes()] == ["bare", "seen"]
        shepherd("wrap", "--name", "later", "--continue")
        assert ws.get("later").read("seen") == b"one\none\n"
        shepherd("wrap", "--image", image, "--in-image", "--name", "inside", "small", "Go.")
        assert ws.get("inside").read("mark") == b"the image's\n" and "+one" in ws.get("inside").diff()
        if shutil.which("criu"):
            assert shepherd("fork", "inside@1", "--name", "again")[0] == "Done.\n"
        assert "wrap --from" in shepherd("wrap", "--continue", code=2)[1]
        assert "installed in the image" in shepherd("wrap", "--image", image, "ls", code=1)[1]
        bare = as_archive(tmp_path / "bare.tar", docker([BASE], **CONFIG))
        assert "python3" in shepherd("wrap", "--image", bare, "cat", code=1)[1]
        assert "keeps the system" in shepherd("wrap", "--from", "small@1", "--image", bare, code=2)[1]
