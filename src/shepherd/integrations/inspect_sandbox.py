"""A sandbox for Inspect, in which each sample is a run. Inspect finds it by an entry point, as `sandbox="shepherd"`."""

import asyncio
import errno
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import shepherd as sp
from shepherd.integrations.container import Container, shared_workspace

try:
    from inspect_ai.log import transcript
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentLimits,
        sandboxenv,
    )
except ImportError:
    raise sp.ShepherdError("This needs Inspect.", "Install Shepherd's `inspect` extra.") from None

__all__ = ["Config"]


class Config(BaseModel, frozen=True, extra="forbid"):
    """The runs are kept in the directory `workspace`, and see none of its files; without `keep` they are discarded.

    With no `image` a sample has the host's programs, which it may change in private if it has `system`.
    `network` lists the hosts that it may reach, and `"*"` is any public one.
    """

    image: str | None = None
    network: tuple[str, ...] = ()
    system: bool = False
    workspace: str = "."
    keep: bool = True


def _open(ws: sp.Workspace, name: str, config: Config) -> Container:
    granted: list[sp.System | sp.Network] = [ws.system()] if config.image or config.system else []
    granted += [ws.network(*config.network)] if config.network else []
    container = Container.open(ws, name, config.image, granted)
    if not config.image:
        container.workdir = container.run.sh("mkdir -p ~/work && cd ~/work && pwd").stdout.removesuffix("\n")
    return container


@sandboxenv(name="shepherd")
class Sandbox(SandboxEnvironment):  # type: ignore[misc]
    """Its configuration is a `Config`, or the path of an image."""

    def __init__(self, container: Container, keep: bool) -> None:
        super().__init__()
        self._container, self._keep = container, keep

    @property
    def run(self) -> sp.Run:
        return self._container.run

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def sample_init(cls, task_name: str, config: object, metadata: dict[str, str]) -> dict[str, "Sandbox"]:
        if config is None or isinstance(config, str):
            config = Config(image=config)
        if not isinstance(config, Config):
            raise sp.ShepherdError(f"{config!r:.60} does not configure Shepherd.", "Give an image's path, or a Config.")
        container = await asyncio.to_thread(_open, shared_workspace(Path(config.workspace).resolve()), task_name, config)
        if config.keep:
            transcript().info({"run": container.run.name, "id": container.run.id}, source="shepherd")
        return {"default": cls(container, config.keep)}

    @classmethod
    async def sample_cleanup(cls, task_name: str, config: object, environments: dict[str, Any], interrupted: bool) -> None:
        for environment in environments.values():
            await environment.as_type(cls).end()

    async def end(self) -> None:
        await asyncio.to_thread(self.run.close if self._keep else self.run.discard)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> Any:
        """A command that times out is not tried again: only an unreliable engine would call for that."""
        stdin = input.encode() if isinstance(input, str) else input
        done = await self._container.exec(cmd, cwd=cwd, env=env, user=user, timeout=timeout, stdin=stdin)
        if done.timed_out:
            raise TimeoutError(f"Command timed out after {timeout} seconds")
        if done.exit_code == 126 and f"{cmd[0]}: Permission denied" in done.stderr:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout, stderr = (data[-most:].decode(errors="replace") for data in (done.stdout_bytes, done.stderr_bytes))
        return ExecResult(done.exit_code == 0, done.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._container.write(file, contents.encode() if isinstance(contents, str) else contents, user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        data = await self._container.read(file, user, most + 1)
        if len(data) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data
