"""Bringing an agent's configuration from the user's home directory into a run's, less its secrets."""

import io
import json
import os
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.models.gateway import upstream
from shepherd.runtime.program import agents
from shepherd.runtime.step.recorder import Recorder
from shepherd.trace import changes
from shepherd.trace.effects import Start
from shepherd.trace.grants import Policy

MAX_SIZE = 64 << 20
_SIGN_INS = ("auth.json", ".credentials.json", "credentials.json", "oauth_creds.json")
_ASSIGNMENT = re.compile(rb"""(?i)(api[_-]?key["']?[ \t]*[=:][ \t]*["']?)(?=[\w.+/=-]*\d)[\w.+/=-]{16,}""")
_SECRET = re.compile(
    rb"""(?i)((?:(?:token|secret|password|passwd|authorization|[_-]key|apikey|[_-]pat)["']?[ \t]*[=:][ \t]*(?:\\"|["'])?|://))"""
    rb"""(?:(?<=\\")[^"\\\n]+|(?<=[^\\]")(?:\\.|[^"\\\n])+(?=")|(?<=')[^"'\n]+(?=')"""  # Quoted, perhaps inside a string.
    rb"""|(?<==)[^\s"'{\[\\]+|(?<=://)[^\s/"'@]+@)"""
)
_SIGN_IN_SETTINGS = ("apiKeyHelper", "forceLoginMethod", "forceLoginOrgUUID")
_PROVIDER = re.compile(r"ANTHROPIC_(API_KEY|AUTH_TOKEN|BASE_URL|CUSTOM_HEADERS)|CLAUDE_CODE_(USE_|OAUTH_TOKEN)")


def place(start: Start) -> bytes:
    """Where a commit's tree has the home directory. An image's is a part of its system."""
    return changes.SYSTEM + os.fsencode(start.image["env"]["HOME"]) if start.image else changes.HOME


def fill(recorder: Recorder, policy: Policy, agent: agents.Agent, named: Sequence[str], key: str) -> list[str]:
    """Copy an agent's settings and the paths `named` into a run's home. Gives the files that were left out."""
    root, _ = recorder.sandbox.up()
    made = agents.first_files(agent, root)
    if not (named or made or any((Path.home() / path).exists() for path in agent.settings)):
        return []
    archive, left_out = pack(named, key, agent.settings, made)
    if (done := recorder.sandbox.execute(recorder.batch, 'exec tar -xof - -C "$HOME"', policy, archive)).exit_code:
        hint = "Check the paths that it is to bring, and that the run's image, if any, has `tar`."
        raise ShepherdError(f"Cannot fill the run's home directory: {done.stderr.strip()}", hint)
    return left_out


def pack(
    paths: Sequence[str], key: str, settings: Sequence[str] = (), made: Mapping[str, bytes] = {}
) -> tuple[bytes, list[str]]:
    """A tar archive of `paths`, with `key` in place of each API key, and the files of sign-ins that it leaves out.

    Before them come the files `made`, and those of an agent's `settings` that exist. Nobody asked for those by name, so
    they lose more.
    """
    home, archive, left_out, size = Path.home(), io.BytesIO(), [], 0
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in made.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o600
            tar.addfile(member, io.BytesIO(data))
        usual = [file for path in settings if (home / path).exists() for file in _files(home, path)]
        named = [file for path in paths for file in _files(home, path)]
        for file in dict.fromkeys([*usual, *named]):
            if file.name in _SIGN_INS:
                left_out.append(str(file))
                continue
            if (size := size + (status := file.stat()).st_size) > MAX_SIZE:
                cause = f"The files to bring from the home directory hold more than {MAX_SIZE >> 20} MiB."
                raise ShepherdError(cause, "Name the agent's configuration files, without its history and caches.")
            data = file.read_bytes()
            if b"\0" not in data:
                data = data if file in named else _without_accounts(file.name, data)
                data = _ASSIGNMENT.sub(rb"\g<1>" + key.encode(), upstream.without_keys(data, key.encode()))
            elif upstream.without_keys(text := data.replace(b"\0", b"")) != text:  # UTF-16, or a layout that an edit breaks.
                left_out.append(str(file))
                continue
            member = tarfile.TarInfo(str(file.relative_to(home)))
            member.size, member.mode, member.mtime = len(data), status.st_mode & 0o777 | 0o600, int(status.st_mtime)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue(), left_out


def _without_accounts(name: str, data: bytes) -> bytes:
    """A settings file less its secrets, and less what would lead Claude Code past the gateway."""
    if name == "settings.json":
        with suppress(ValueError, AttributeError, RecursionError):
            settings = {key: value for key, value in json.loads(data).items() if key not in _SIGN_IN_SETTINGS}
            env = {key: value for key, value in settings.get("env", {}).items() if not _PROVIDER.match(key)}
            data = json.dumps(settings | ({"env": env} if "env" in settings else {}), indent=2).encode()
    return _SECRET.sub(rb"\1", data) if name.endswith((".json", ".jsonc", ".toml", ".env")) else data


def _files(home: Path, given: str) -> Iterator[Path]:
    """Links to files are followed, since dotfiles are often kept elsewhere."""
    path = Path(os.path.normpath(home / os.path.expanduser(given)))
    if home not in path.parents or not path.exists():
        raise ShepherdError(f"{given} is not a file or directory in {home}.", "Give one such as ~/.codex/config.toml.")
    inner = sorted(Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return (file for file in (path, *inner) if file.is_file())
