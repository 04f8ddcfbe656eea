"""Inspect's own conformance checks, and its command line."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import environment, need

import shepherd as sp

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]
PROJECT = Path(__file__).parents[3]
# With `system`, commands are root, who may read and write any file. These three expect to be refused.
AS_ROOT = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}


def failures(root, names, **config):
    from inspect_ai.util._sandbox import self_check

    from shepherd.integrations.inspect_sandbox import Config, Sandbox

    async def main():
        failed = {}
        sandboxes = await Sandbox.sample_init("check", Config(workspace=str(root), keep=False, **config), {})
        for name in names or self_check.__all__:
            try:
                await getattr(self_check, name)(sandboxes["default"])
            except Exception as error:
                failed[name] = repr(error)[:300]
        await Sandbox.sample_cleanup("check", None, sandboxes, False)
        return failed

    return asyncio.run(main())


def test_inspects_self_check_passes(root):
    need(find_spec("inspect_ai"), "the `inspect` extra")
    need(os.geteuid() == 0 and shutil.which("adduser", path="/usr/sbin"), "root and adduser, to add users in a run")
    failed = failures(root, None, system=True)
    assert failed.keys() <= AS_ROOT, failed
    assert failures(root, sorted(AS_ROOT)) == {}


def test_inspect_eval_passes_a_task_and_leaves_a_run_to_fork(root):
    need(find_spec("inspect_ai"), "the `inspect` extra")
    shutil.copy(PROJECT / "examples/inspect_task.py", root)
    command = [
        sys.executable,
        "-m",
        "inspect_ai._cli.main",
        "eval",
        "inspect_task.py",
        "--log-format=json",
        "--display=none",
    ]
    done = subprocess.run(command, cwd=root, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    log = json.loads(next(root.glob("logs/2*.json")).read_text())
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1
    (name,) = [event["data"]["run"] for event in log["samples"][0]["events"] if event.get("source") == "shepherd"]
    with sp.workspace(root) as ws:
        assert ws.get(name).fork().sh(f"cat count {root}/README").stdout == "2\n"
