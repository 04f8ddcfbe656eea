"""The user's login at an image registry, where `docker login` or `podman login` left it."""

import base64
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from shepherd.errors import ShepherdError

HUB = "docker.io"  # The registry of a name that gives none.
_HUB_LOGIN = f"https://index.{HUB}/v1/"
IDENTITY = "<token>"  # As the user's name, it says that the secret is an OAuth refresh token.


class Login(NamedTuple):
    user: str
    secret: str


class _Entry(BaseModel):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _Config(BaseModel):
    auths: dict[str, _Entry] | None = None
    credHelpers: dict[str, str] | None = None
    credsStore: str | None = None


class _Answer(BaseModel):
    Username: str
    Secret: str


def find(host: str) -> Login | None:
    for path in _files():
        try:
            if login := _in(_Config.model_validate_json(path.read_text("utf-8-sig").strip() or "{}"), host):
                return login
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:  # The error's own text may quote a secret.
            cause = error.strerror if isinstance(error, OSError) else "it is not the UTF-8 JSON that `docker login` writes"
            raise ShepherdError(f"Cannot read {path}: {cause}.", f"Fix it, or run `docker login {host}`.") from None
    return None


def _files() -> list[Path]:
    named = [os.environ.get("REGISTRY_AUTH_FILE"), os.environ.get("DOCKER_CONFIG"), os.environ.get("XDG_RUNTIME_DIR")]
    chosen, docker, runtime = (Path(name) if name else None for name in named)
    files = [chosen, (docker or Path.home() / ".docker") / "config.json", runtime and runtime / "containers/auth.json"]
    files.append(Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json"))
    return [path for path in files if path]


def _in(config: _Config, host: str) -> Login | None:
    def is_ours(key: str) -> bool:
        return key.split("://")[-1].split("/")[0].replace(f"index.{HUB}", HUB) == host

    helper = next((name for key, name in (config.credHelpers or {}).items() if is_ours(key)), config.credsStore)
    if helper and (login := _ask(f"docker-credential-{helper}", _HUB_LOGIN if host == HUB else host)):
        return login
    for entry in (entry for key, entry in (config.auths or {}).items() if is_ours(key)):
        if entry.identitytoken:
            return Login(IDENTITY, entry.identitytoken)
        if entry.auth:
            user, secret = base64.b64decode(entry.auth).decode().split(":", 1)
            return Login(user, secret)
        if entry.username:
            return Login(entry.username, entry.password)
    return None


def _ask(helper: str, server: str) -> Login | None:
    hint = "Fix that, or take it out of `credsStore` and `credHelpers` in Docker's config.json."
    try:
        done = subprocess.run([helper, "get"], input=server.encode(), capture_output=True, timeout=120)
        if b"credentials not found" in done.stdout:
            return None
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace").strip()[:200]
            raise ShepherdError(f"{helper} failed: {said or 'it gave no reason'}.", hint)
        answer = _Answer.model_validate_json(done.stdout)
    except OSError as error:
        raise ShepherdError(f"Cannot run {helper}: {error.strerror}.", hint) from None
    except (subprocess.TimeoutExpired, ValueError):
        raise ShepherdError(f"{helper} gave no login.", hint) from None
    return Login(answer.Username, answer.Secret) if answer.Secret else None
