"""An environment for mini-swe-agent, in which each action is a step of a run."""

import os
import platform
import shlex
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any

from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.runtime.tasks import handles
from shepherd.runtime.workspace import workspace
from shepherd.trace.outcomes import ShellResult

__all__ = ["Environment"]
_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@dataclass
class _Config:
    cwd: str
    env: dict[str, str]
    timeout: float


class Environment:
    """Works in `run`, the run of that name, or a new run of the current directory. Set `.run` to move to a fork."""

    def __init__(
        self, run: Run | str | None = None, *, cwd: str = "", env: Mapping[str, str] | None = None, timeout: float = 30
    ) -> None:
        self.config = _Config(cwd, dict(env or {}), timeout)
        self.run = workspace().get(run) if isinstance(run, str) else run or workspace().open()
        if run is None:
            print(f"Working in the run {self.run.name}. Keep its changes: shepherd apply {self.run.name}", file=sys.stderr)
        if env:
            self.run.sh(shlex.join(["export", *(f"{name}={value}" for name, value in env.items())]))

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        """Each command starts in the same directory, as the agent's prompts promise."""
        root, timeout = internal.history(self.run).root, timeout or self.config.timeout
        where = os.path.relpath(root / (cwd or self.config.cwd), root)
        commit = internal.step(self.run, handles.shell(action.get("command", ""), timeout, where))
        result: ShellResult = commit.outcome
        output = result.stdout + result.stderr + "".join(f"[{note['text']}]\n" for note in result.notes if "text" in note)
        first, _, submission = result.stdout.lstrip().partition("\n")
        if first.strip() == _SUBMIT and result.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise import_module("minisweagent.exceptions").Submitted({"role": "exit", "content": submission, "extra": extra})
        return {
            "output": output,
            "returncode": -1 if result.timed_out else result.exit_code,
            "exception_info": f"The command timed out after {timeout:g} seconds." if result.timed_out else "",
            "extra": {"commit": commit.id},
        }

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return asdict(self.config) | platform.uname()._asdict() | more

    def serialize(self) -> dict[str, Any]:
        config = {"environment": asdict(self.config), "environment_type": f"{__name__}.Environment"}
        return {"info": {"config": config, "shepherd": {"run": self.run.id, "commit": self.run.head.id}}}
