"""A task folder in Harbor's format, and the image that it runs in."""

import os
import shutil
import subprocess
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from shepherd.errors import ShepherdError

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str]
_LAYOUT = "A task has instruction.md, task.toml, environment/ and tests/test.sh."


class _Phase(BaseModel):
    timeout_sec: _Seconds | None = None
    env: _Variables = {}
    user: str | int | None = None
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: list[str] = []


class _Environment(_Phase):
    docker_image: Annotated[str, Field(pattern=r"^\w\S*$")] | None = None
    build_timeout_sec: _Seconds = 600.0
    allow_internet: bool = True
    workdir: str | None = None
    gpus: int = 0
    mcp_servers: list[Any] = []


class _Config(BaseModel):
    agent: _Phase = _Phase()
    verifier: _Phase = _Phase()
    solution: _Phase = _Phase()
    environment: _Environment = _Environment()
    steps: list[Any] = []


@dataclass
class Folder:
    path: Path
    instruction: str
    config: _Config

    @property
    def hosts(self) -> list[str]:
        environment = self.config.environment
        if environment.allowed_hosts or environment.network_mode == "allowlist":
            return environment.allowed_hosts
        is_open = environment.network_mode == "public" if environment.network_mode else environment.allow_internet
        return ["*"] * is_open

    def files(self, part: str) -> Iterator[tuple[str, bytes, bool]]:
        """Each file under `part`: its path there, its bytes, and whether it is executable."""
        for file in sorted((self.path / part).rglob("*")):
            if not file.resolve().is_relative_to(self.path) or (file.is_symlink() and not file.is_file()):
                raise ShepherdError(f"{file} is a link that leads to no file of the task's.", "Put a copy in its place.")
            if file.is_file():
                yield file.relative_to(self.path / part).as_posix(), file.read_bytes(), bool(file.stat().st_mode & 0o100)


def find(path: Path) -> list[Folder]:
    """The task at `path`, or all those beneath it."""
    found = []
    for directory, below, names in os.walk(path.resolve()):
        below[:] = [] if "task.toml" in names else sorted(name for name in below if not name.startswith("."))
        if "task.toml" in names:
            found.append(_read(Path(directory)))
    if not found:
        raise ShepherdError(f"There is no task.toml in {path}, or beneath it.", _LAYOUT)
    return found


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise ShepherdError(f"Cannot read {path}: {error.strerror}.", _LAYOUT) from None
    except UnicodeDecodeError as error:
        raise ShepherdError(f"{path} is not UTF-8, at byte {error.start}.", "Save it as UTF-8.") from None


def _read(path: Path) -> Folder:
    try:
        config = _Config.model_validate(tomllib.loads(_text(path / "task.toml")))
    except tomllib.TOMLDecodeError as error:
        raise ShepherdError(f"{path}/task.toml is not TOML: {error}.", "Fix that line.") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ShepherdError(f"{path}/task.toml has {where} = {first['input']!r}.", f"{first['msg']}.") from None
    phases = (config.agent, config.verifier)
    unsupported = {
        "several steps": config.steps,
        "a GPU": config.environment.gpus,
        "MCP servers": config.environment.mcp_servers,
        "a user other than root": any(phase.user not in (None, "root", 0, "0") for phase in phases),
        "a network policy for one phase": any(phase.network_mode or phase.allowed_hosts for phase in phases),
        "Docker Compose": any((path / "environment").glob("docker-compose.y*ml")),
    }
    if needs := [what for what, used in unsupported.items() if used]:
        raise ShepherdError(f"The task {path.name} needs {needs[0]}, which Shepherd does not offer.", "Leave it out.")
    if not (instruction := _text(path / "instruction.md").strip()):
        raise ShepherdError(f"{path}/instruction.md is empty.", "Say in it what the agent is to do.")
    _text(path / "tests/test.sh")
    for script in (path / "tests/test.sh", path / "solution/solve.sh"):
        if script.is_file() and script.read_bytes().partition(b"\n")[0].endswith(b"\r"):
            raise ShepherdError(f"{script} has Windows line ends, which bash cannot run.", "Save it with LF.")
    return Folder(path, instruction, config)


def image(folder: Folder, images: Path | None) -> Path:
    """An image that is ready, or else one converted from the task's image name or Dockerfile, the first time only."""
    name, environment = folder.path.name, folder.config.environment
    ready = [images / f"{name}.tar", images / name] if images else []
    if found := next((path for path in (*ready, folder.path / "environment/image.tar") if path.exists()), None):
        return found
    key = sha256((environment.docker_image or "").encode())
    if not environment.docker_image:
        if not (folder.path / "environment/Dockerfile").is_file():
            raise ShepherdError(f"The task {name} has no image.", "Give it a Dockerfile, a docker_image or an image.tar.")
        for path, data, executable in folder.files("environment"):
            key.update(repr((path, sha256(data).hexdigest(), executable)).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shepherd/images")
    if not (archive := cache / f"{key.hexdigest()[:32]}.tar").exists():
        cache.mkdir(parents=True, exist_ok=True)
        _convert(folder, archive)
    return archive


def _convert(folder: Folder, archive: Path) -> None:
    name, environment = folder.path.name, folder.config.environment
    hint = f"Start Docker or Podman, or `docker save` the image elsewhere as {folder.path}/environment/image.tar."

    def engine(*command: str | Path) -> str | None:
        """Gives the reason, if it fails."""
        try:
            done = subprocess.run(command, capture_output=True, timeout=environment.build_timeout_sec)
        except subprocess.TimeoutExpired:
            return f"it took over its build_timeout_sec of {environment.build_timeout_sec:g}"
        return (done.stderr.decode(errors="replace").strip()[-1000:] or "no reason given") if done.returncode else None

    program = next((one for one in ("docker", "podman") if shutil.which(one) and not engine(one, "info")), None)
    if program is None:
        raise ShepherdError(f"The image of {name} must be converted once, and no container engine answers.", hint)
    tag, partial = environment.docker_image or f"shepherd-harbor:{archive.stem}", archive.with_suffix(f".{os.getpid()}")
    try:
        if environment.docker_image:
            failure = engine(program, "image", "inspect", tag) and engine(program, "pull", tag)
        else:
            failure = engine(program, "build", "--tag", tag, folder.path / "environment")
        if failure := failure or engine(program, "save", "--output", partial, tag):
            raise ShepherdError(f"{program} could not make the image of {name}: {failure}", hint)
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)
