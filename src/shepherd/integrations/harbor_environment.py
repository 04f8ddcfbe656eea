"""An environment for Harbor's own runner, in which each trial is a run."""

import asyncio
import json
from pathlib import Path
from typing import Any

import shepherd as sp
from shepherd.integrations import harbor_folder
from shepherd.integrations.container import Container, shared_workspace

try:
    from harbor.environments.base import BaseEnvironment, ExecResult
    from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
except ImportError:
    raise sp.ShepherdError("This needs Harbor.", "Install Shepherd's `harbor` extra, on Python 3.12 or later.") from None


class Environment(BaseEnvironment):  # type: ignore[misc]
    """Its options come from `--ek`.

    The runs are kept in the directory `workspace`, and see none of its files; with `keep=false` they are discarded.
    `images` is a directory that may hold a task's image, as NAME.tar or a root directory NAME.
    """

    def __init__(
        self, *args: Any, workspace: str = ".", images: str | None = None, keep: bool = True, **kwargs: Any
    ) -> None:
        if not isinstance(keep, bool):
            raise sp.ShepherdError(f"keep={keep!r} is neither true nor false.", "Write --ek keep=false.")
        self._root, self._images, self._keep = Path(str(workspace)).resolve(), harbor_folder.ready_images(images), keep
        self._started: Container | None = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "shepherd"

    @property
    def capabilities(self) -> Any:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
        )

    @classmethod
    def resource_capabilities(cls) -> Any:
        """None, so Harbor refuses a job that insists on a limit of CPUs or memory."""
        return EnvironmentResourceCapabilities(fractional_cpus=True)

    def _validate_definition(self) -> None:
        for compose in self.environment_dir.glob("docker-compose.y*ml"):
            raise sp.ShepherdError(f"{compose} needs Docker Compose, which Shepherd does not offer.", "Leave that task out.")
        for mount in self._host_mounts:
            raise sp.ShepherdError(f"Shepherd cannot mount {mount['source']}.", "Copy those files into the task's image.")

    @property
    def _container(self) -> Container:
        if self._started is None:
            raise sp.ShepherdError("The environment has not started.", "Await its start() first.")
        return self._started

    async def start(self, force_build: bool) -> None:
        config, directory = self.task_env_config, self.environment_dir.resolve()
        source = harbor_folder.ImageSource(directory, config.docker_image, config.build_timeout_sec)
        image = await asyncio.to_thread(source.find, self._images, force_build)
        ws = shared_workspace(self._root)
        hosts = ["*"] if self._network_is_public else self.network_policy.allowed_hosts
        granted: list[sp.System | sp.Network] = [ws.system(), *([ws.network(*hosts)] if hosts else [])]
        self._started = container = await asyncio.to_thread(Container.open, ws, self.session_id, image, granted)
        self._record(container.run)
        directories = [config.workdir or ".", *self._mount_targets(), "/logs/agent", "/logs/verifier", "/logs/artifacts"]
        done = await container.exec(["bash", "-c", 'mkdir -p -- "$@" && chmod 777 /logs/*', "setup", *directories])
        if done.exit_code:
            raise sp.ShepherdError(f"{self.environment_name} cannot be set up: {done.stderr.strip()}", "Check its image.")
        container.workdir = container.path(config.workdir) if config.workdir else container.workdir
        await self._upload_environment_dir_after_start()

    def _record(self, run: sp.Run) -> None:
        """The trial's folder says where its runs are. It has two if the verifier has an environment of its own."""
        if self._keep:
            self.trial_paths.trial_dir.mkdir(parents=True, exist_ok=True)
            with open(self.trial_paths.trial_dir / "shepherd.jsonl", "a") as file:
                file.write(json.dumps({"workspace": str(self._root), "run": run.name, "id": run.id}) + "\n")

    async def stop(self, delete: bool) -> None:
        """Harbor deletes by default, and the point of a run is to outlive its trial. So only `keep` decides."""
        if container := self._started:
            self._started = None
            await asyncio.to_thread(container.run.close if self._keep else container.run.discard)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        done = await self._container.exec(
            ["bash", "-c", command], cwd=cwd, env=self._merge_env(env), user=self._resolve_user(user), timeout=timeout_sec
        )
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # As Harbor's Docker environment does.
        if callback := self._output_callback():
            for text, stream in ((done.stdout, "stdout"), (done.stderr, "stderr")):
                if text:
                    await callback(text, stream)
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._container.upload(Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._container.upload(Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data = await self._container.read(source_path)
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        Path(target_path).write_bytes(data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._container.download_directory(source_dir, Path(target_dir))
