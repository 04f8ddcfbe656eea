"""A task folder in Harbor's format, and the image that it runs in."""

import logging
import os
import re
import shutil
import subprocess
import threading
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from shepherd.errors import ShepherdError
from shepherd.sandbox.rootfs import pulled, unpack

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str]
_LAYOUT = "A task has instruction.md, task.toml, environment/ and tests/test.sh."
_CANARY = re.compile(r"#.*canary.*|<!--.*canary.*-->", re.IGNORECASE)
_DESCRIPTIVE = {"version", "schema_version", "metadata", "task", "source"}
_ENGINES = ("docker", "podman")
_converting = threading.Lock()


class _Phase(BaseModel, extra="allow"):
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
    os: str = "linux"
    gpus: int = 0
    tpu: Any = None
    mcp_servers: list[Any] = []


class _Verifier(_Phase):
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Any = None
    collect: list[Any] = []


class _Config(BaseModel, extra="allow"):
    agent: _Phase = _Phase()
    verifier: _Verifier = _Verifier()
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

    @property
    def ignored(self) -> list[str]:
        """The fields of task.toml that Shepherd does not act on."""
        config = self.config
        names = [name for name in config.model_extra or () if name not in _DESCRIPTIVE]
        unused = {"agent": {"env"}, "solution": {"timeout_sec", "user"}, "environment": {"timeout_sec", "user"}}
        for section in ("agent", "verifier", "solution", "environment"):
            phase: _Phase = getattr(config, section)
            found = {*(phase.model_extra or ()), *(phase.model_fields_set & unused.get(section, set()))}
            names += [f"{section}.{name}" for name in sorted(found)]
        return names

    def files(self, part: str) -> Iterator[tuple[str, bytes, bool]]:
        return _files(self.path / part)

    def loose_files(self) -> list[tuple[str, bytes, bool]]:
        """With a named image and no Dockerfile, Harbor copies environment/ into the working directory."""
        if not self.config.environment.docker_image or (self.path / "environment/Dockerfile").exists():
            return []
        return [file for file in self.files("environment") if file[0] != "image.tar"]

    def digest(self) -> str:
        """It changes when the task does."""
        key = sha256(repr((self.instruction, self.config.model_dump())).encode())
        for part in ("environment", "tests", "solution"):
            key.update(_listing(self.path / part))
        return key.hexdigest()[:16]


def _files(directory: Path) -> Iterator[tuple[str, bytes, bool]]:
    """Each file in one of a task's directories: its path there, its bytes, and whether it is executable."""
    for file in sorted(directory.rglob("*")):
        if not file.resolve().is_relative_to(directory.parent) or (file.is_symlink() and not file.is_file()):
            raise ShepherdError(f"{file} is a link that leads to no file of the task's.", "Put a copy in its place.")
        if file.is_file():
            yield file.relative_to(directory).as_posix(), file.read_bytes(), bool(file.stat().st_mode & 0o100)


def _listing(directory: Path) -> bytes:
    return "".join(
        repr((path, sha256(data).hexdigest(), is_program)) for path, data, is_program in _files(directory)
    ).encode()


def find(path: Path, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> list[Folder]:
    """The task at `path`, or all those beneath it. The patterns are for their folders' names."""
    found = []
    for directory, below, names in os.walk(path.resolve()):
        below[:] = [] if "task.toml" in names else sorted(name for name in below if not name.startswith("."))
        if "task.toml" in names:
            found.append(Path(directory))
    if not found:
        raise ShepherdError(f"There is no task.toml in {path}, or beneath it.", _LAYOUT)
    for pattern in include:
        if not any(fnmatchcase(one.name, pattern) for one in found):
            raise ShepherdError(
                f"No task in {path} matches {pattern!r}.", f"Give a name such as {found[0].name}, or a glob."
            )

    def matches(one: Path, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(one.name, pattern) for pattern in patterns)

    folders = [_read(one) for one in found if matches(one, include or "*") and not matches(one, exclude)]
    if not folders:
        raise ShepherdError(f"Every task in {path} is excluded.", "Exclude fewer.")
    ignoring: dict[str, list[Folder]] = {}
    for folder in folders:
        for name in folder.ignored:
            ignoring.setdefault(name, []).append(folder)
    for name, (first, *others) in ignoring.items():
        more = f" and {len(others)} more" if others else ""
        logging.getLogger("shepherd").warning("Shepherd ignores `%s`, in %s%s.", name, first.path / "task.toml", more)
    return folders


def _without_canary(text: str) -> str:
    """As in Harbor, the model is not shown the comments at the top that mark a benchmark's data."""
    lines = text.split("\n")
    first = next((number for number, line in enumerate(lines) if not _CANARY.fullmatch(line.strip())), len(lines))
    return "\n".join(lines[first:]).strip()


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
    phases, verifier = {"agent": config.agent, "verifier": config.verifier}, config.verifier
    harbors_own = {
        "several steps (`steps`)": config.steps,
        "MCP servers (`environment.mcp_servers`)": config.environment.mcp_servers,
        "a separate verifier (`verifier.environment`)": verifier.environment is not None,
        "a separate verifier (`verifier.environment_mode`)": verifier.environment_mode == "separate",
        "commands before its verifier (`verifier.collect`)": verifier.collect,
        **{
            f"a user other than root (`{name}.user`)": one.user not in (None, "root", 0, "0") for name, one in phases.items()
        },
    }
    unsupported = harbors_own | {
        "a GPU (`environment.gpus`)": config.environment.gpus,
        "a TPU (`environment.tpu`)": config.environment.tpu,
        "another system than Linux (`environment.os`)": config.environment.os.lower() != "linux",
        **{
            f"a network policy for one phase (`{name}`)": one.network_mode or one.allowed_hosts
            for name, one in phases.items()
        },
        "Docker Compose": any((path / "environment").glob("docker-compose.y*ml")),
    }
    if need := next((what for what, used in unsupported.items() if used), None):
        other = ", or use `harbor run --env shepherd.integrations.harbor:Environment`" * (need in harbors_own)
        raise ShepherdError(f"{path}/task.toml needs {need}, which this runner does not offer.", f"Exclude it{other}.")
    if not (instruction := _without_canary(_text(path / "instruction.md"))):
        raise ShepherdError(f"{path}/instruction.md is empty.", "Say in it what the agent is to do.")
    _text(path / "tests/test.sh")
    for script in (path / "tests/test.sh", path / "solution/solve.sh"):
        if script.is_file() and script.read_bytes().partition(b"\n")[0].endswith(b"\r"):
            raise ShepherdError(f"{script} has Windows line ends, which bash cannot run.", "Save it with LF.")
    return Folder(path, instruction, config)


def ready_images(images: str | os.PathLike[str] | None) -> Path | None:
    if images and not Path(str(images)).is_dir():
        raise ShepherdError(f"{images} is not a directory.", "Give one that holds each task's image as NAME.tar.")
    return Path(str(images)).resolve() if images else None


def image(folder: Folder, images: Path | None) -> Path | str:
    environment = folder.config.environment
    return ImageSource(folder.path / "environment", environment.docker_image, environment.build_timeout_sec).find(images)


@dataclass
class ImageSource:
    """`directory` is a task's environment/, or its tests/ for a verifier that has an image of its own."""

    directory: Path
    docker_image: str | None
    timeout: float

    @property
    def name(self) -> str:
        return self.directory.parent.name + f"-{self.directory.name}" * (self.directory.name != "environment")

    def find(self, images: Path | None, rebuild: bool = False) -> Path | str:
        """An image that is ready, or a pulled one's `docker://NAME`, or else one that an engine converts once."""
        ready = [images / f"{self.name}.tar", images / self.name] if images else []
        if found := next((path for path in (*ready, self.directory / "image.tar") if path.exists()), None):
            return found
        if self.docker_image and self.docker_image.startswith("-"):
            raise ShepherdError(f"The task {self.name} has docker_image = {self.docker_image!r}.", "Give an image's name.")
        if not (self.docker_image or (self.directory / "Dockerfile").is_file()):
            raise ShepherdError(
                f"The task {self.name} has no image.", "Give it a Dockerfile, a docker_image or an image.tar."
            )
        key = sha256(self.docker_image.encode() if self.docker_image else _listing(self.directory))
        archive = pulled.directory() / f"{key.hexdigest()[:32]}.tar"
        if archive.exists() and not rebuild:
            return archive
        program = next((one for one in _ENGINES if shutil.which(one) and not self.run(one, "info")), None)
        if self.docker_image and (source := self._pulled(self.docker_image, program)):
            return source
        with _converting:
            if rebuild or not archive.exists():
                archive.parent.mkdir(parents=True, exist_ok=True)
                _convert(self, program, archive)
        return archive

    def _pulled(self, name: str, program: str | None) -> str | None:
        """`None` if it is for the engine, which may have an image that no registry has, or a mirror of its own."""
        if program and not self.run(program, "image", "inspect", name):
            return None
        try:
            unpack.locate(source := f"docker://{name}")
        except ShepherdError as error:
            if not program:
                raise ShepherdError(f"The task {self.name} has no image. {error.cause}", error.hint) from None
            logging.getLogger("shepherd").warning("%s Asking %s for it.", error.cause, program)
            return None
        return source

    def run(self, *command: str | Path) -> str | None:
        """Run an engine's command. Gives the reason, if it fails."""
        try:
            done = subprocess.run(command, capture_output=True, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            return f"it took over its build_timeout_sec of {self.timeout:g}"
        return (done.stderr.decode(errors="replace").strip()[-1000:] or "no reason given") if done.returncode else None


def _convert(source: ImageSource, program: str | None, archive: Path) -> None:
    name, engine = source.name, source.run
    hint = f"Start Docker or Podman, or `docker save` the image elsewhere as {source.directory}/image.tar."
    if program is None:
        raise ShepherdError(f"The image of {name} must be built once, and no container engine answers.", hint)
    tag, partial = source.docker_image or f"shepherd-harbor:{archive.stem}", archive.with_suffix(f".{os.getpid()}")
    try:
        if source.docker_image:
            failure = engine(program, "image", "inspect", tag) and engine(program, "pull", tag)
        else:
            failure = engine(program, "build", "--tag", tag, source.directory)
        if failure := failure or engine(program, "save", "--output", partial, tag):
            raise ShepherdError(f"{program} could not make the image of {name}: {failure}", hint)
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)
