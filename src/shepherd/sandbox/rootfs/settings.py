"""The user's settings for Git and for package managers, as a run gets them.

Their own files may hold tokens, in more ways than can be listed. So none is shown: the settings that are known to be
harmless are written to new files, and the certificates that they name are copied.
"""

from __future__ import annotations

import configparser
import json
import logging
import os
import re
import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from shepherd.store import repository

_OWN = ".config/shepherd"
_GIT = re.compile(
    r"(?:user|author|committer)\.(?:name|email)|init\.defaultbranch|commit\.(?:cleanup|verbose)|protocol\.(?:.+\.)?allow"
    r"|core\.(?:autocrlf|eol|safecrlf|quotepath|whitespace|ignorecase|precomposeunicode|symlinks|abbrev|commentchar)"
    r"|(?:pull|push|fetch|rebase|merge|status|log|branch|tag|grep|blame|apply|am|rerere|advice|submodule|stash)\.(?!gpg)\w+"
    r"|diff\.(?!external)\w+|(?:filter|diff|merge)\..+\.\w+|lfs\.(?:fetch\w+|skip\w+)|url\.https?://.+\.insteadof|alias\..+"
)
_GIT_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_NPM = re.compile(r"(?:@[\w.-]+:)?registry|strict-ssl|legacy-peer-deps|save-exact|save-prefix|ignore-scripts|node-linker")
_PIP = ("index-url", "extra-index-url", "trusted-host", "find-links", "no-index", "timeout", "retries")
_SECRET = re.compile(r"://\S+@|(?:pass|passwd|password|passphrase|token|secret|key)[:=]|--(?:password|token)\s", re.I)
_MIRRORS = (
    "PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST UV_INDEX UV_INDEX_URL UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL "
    "NPM_CONFIG_REGISTRY npm_config_registry YARN_REGISTRY YARN_NPM_REGISTRY_SERVER COREPACK_NPM_REGISTRY GOPROXY "
    "UV_NATIVE_TLS"
).split()
_CERTIFICATES = (
    "SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS PIP_CERT GIT_SSL_CAINFO "
    "NPM_CONFIG_CAFILE npm_config_cafile CARGO_HTTP_CAINFO"
).split()
_PLACES = "XDG_CONFIG_HOME GIT_CONFIG_GLOBAL GIT_CONFIG_NOSYSTEM NPM_CONFIG_USERCONFIG PIP_CONFIG_FILE PATH".split()
VARIABLES = (*_MIRRORS, *_CERTIFICATES)
_CERTIFICATE = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END (?:TRUSTED )?CERTIFICATE-----")
HOME = "\0"  # In what is written, this stands for the directory that the files are put in.
_YARN = {".yarnrc": "YARN_REGISTRY", ".yarnrc.yml": "YARN_NPM_REGISTRY_SERVER"}
_POINTERS = {
    ".gitconfig": "GIT_CONFIG_SYSTEM",
    ".npmrc": "NPM_CONFIG_GLOBALCONFIG",
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".config/uv/uv.toml": "UV_CONFIG_FILE",
    ".config/mise/config.toml": "MISE_GLOBAL_CONFIG_FILE",
}


def of(home: str, root: str) -> Settings:
    return _read(home, root, tuple(map(os.environ.get, (*VARIABLES, *_PLACES))))


@lru_cache(16)
def _read(home: str, root: str, variables: object) -> Settings:
    return Settings(home, root)


def _text(path: Path) -> str:
    return repository.read(path).decode("utf-8-sig", "surrogateescape")


def _public(addresses: str) -> str:
    """Addresses with no user, password or query, and no comment after them."""
    return re.sub(r"(?<=://)\S*[^/\s]@|\?[^\s,|\"']*|\s[#;].*", "", addresses)


class Settings:
    """`hooks` is the directory of Git hooks that the user chose, if that is given by its whole path."""

    def __init__(self, home: str, root: str) -> None:
        self._home, self._root = Path(home), Path(root)
        self._config = Path(os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config")
        self._files: dict[str, str] = {}
        self.hooks: str | None = None
        self.local_hooks: str | None = None  # The same, if the repository's own settings choose it.
        self._variables = {name: _public(os.environ[name]) for name in _MIRRORS if name in os.environ}
        self._variables |= {name: self._certificates(os.environ[name]) for name in _CERTIFICATES if os.environ.get(name)}
        writers = {
            ".gitconfig": self._git(),
            ".npmrc": self._npm(),
            ".yarnrc": self._lines(".yarnrc", "registry "),
            ".yarnrc.yml": self._lines(".yarnrc.yml", "npmRegistryServer:"),
            ".config/pip/pip.conf": self._pip(),
            ".config/uv/uv.toml": self._uv(),
            ".config/mise/config.toml": self._mise(),
        }
        for name, lines in writers.items():
            if (text := "".join(f"{line}\n" for line in lines)) or name == ".gitconfig":
                self._files[name] = text

    def pointers(self, directory: str) -> dict[str, str]:
        """For a run whose home cannot hold the files: variables that lead tools to them. Yarn takes only the address."""
        found = {name: f"{directory}/{path}" for path, name in _POINTERS.items() if path in self._files}
        return found | {
            name: self._files[path].split()[-1].strip("\"'") for path, name in _YARN.items() if path in self._files
        }

    def files(self, directory: str) -> dict[str, bytes]:
        """By their paths under `directory`, where they are to be put."""
        return {name: os.fsencode(text.replace(HOME, directory)) for name, text in self._files.items()}

    def variables(self, directory: str) -> dict[str, str]:
        return {name: value.replace(HOME, directory) for name, value in self._variables.items()}

    def _path(self, text: str) -> Path:
        return self._root / re.sub(r"^(?:~|\$HOME|\$\{HOME\})(?=/)", lambda _: str(self._home), text)

    def _certificates(self, given: str) -> str:
        """Where a run finds a bundle, or a directory of them. A private key in the same file stays behind."""
        if (path := self._path(given)).resolve().parts[1:2] in (("etc",), ("usr",)):
            return str(path)
        name = f"{_OWN}/certificates-{len(self._files)}"
        for suffix, file in ((f"/{one.name}", one) for one in path.glob("*")) if path.is_dir() else [("", path)]:
            self._files[name + suffix] = "".join(
                f"{one.decode('latin-1')}\n" for one in _CERTIFICATE.findall(repository.read(file))
            )
        return f"{HOME}/{name}"

    def _git_settings(self) -> Iterator[tuple[str, str, str]]:
        """The scope, key and value of each, as Git sees them in the project, where `includeIf` is decided."""
        found = repository.around(self._root)
        files = [self._home / ".gitconfig", self._config / "git/config", Path("/etc/gitconfig")]
        has_hooks = found and b"hookspath" in repository.read(found.common / "config").lower()
        if has_hooks or os.environ.get("GIT_CONFIG_GLOBAL") or any(map(os.path.exists, files)):
            env = {name: os.environ[name] for name in _PLACES if name in os.environ} | {"HOME": os.environ.get("HOME", "")}
            with suppress(OSError, subprocess.SubprocessError):
                command, cwd = ["git", "config", "--list", "--show-scope", "-z"], self._root if self._root.is_dir() else "/"
                words = os.fsdecode(subprocess.run(command, env=env, cwd=cwd, capture_output=True, timeout=10).stdout).split(
                    "\0"
                )
                for scope, setting in zip(words[::2], words[1::2], strict=False):
                    key, has_value, value = setting.partition("\n")
                    yield scope, key, value if has_value else "true"

    def _git(self) -> Iterator[str]:
        kept, files = [], {key: self._config / "git" / name for key, name in _GIT_FILES.items()}
        for scope, key, value in self._git_settings():
            if key == "core.hookspath":
                self.hooks = str(self._path(value).resolve()) if value.startswith(("/", "~/")) else None
                self.local_hooks = self.hooks if scope not in ("system", "global") else None
            if scope not in ("system", "global"):
                continue
            if key in files:
                files[key] = self._path(value)
            elif key == "core.hookspath":
                kept.append((key, self.hooks or value))
            elif key.startswith("http.") and key.endswith(".sslcainfo") and "@" not in key:
                kept.append((key, self._certificates(value)))
            elif _GIT.fullmatch(key) and not value.startswith("!"):
                if not _SECRET.search(f"{key} {value}"):
                    kept.append((key, value))
                elif key.startswith("filter."):  # Git then refuses its files, and does not store them unfiltered.
                    kept.append((f"{key.rpartition('.')[0]}.required", "true"))
                    logging.getLogger("shepherd").warning("Runs go without Git's %s, as its command holds a secret.", key)
        for key, path in files.items():
            if text := _text(path):
                self._files[name := f"{_OWN}/git-{_GIT_FILES[key]}"] = text.replace(HOME, "")
                kept.append((key, f"{HOME}/{name}"))
        for key, value in kept:
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            yield f"[{section} {_quoted(subsection)}]" if subsection else f"[{section}]"
            yield f"\t{name} = {_quoted(value)}"

    def _npm(self) -> Iterator[str]:
        for path in (Path("/etc/npmrc"), Path(os.environ.get("NPM_CONFIG_USERCONFIG") or self._home / ".npmrc")):
            for line in _text(path).splitlines():
                key, _, value = (part.strip().strip("\"'") for part in line.partition("="))
                if key == "cafile":
                    yield f"cafile={self._certificates(value)}"
                elif _NPM.fullmatch(key):
                    yield f"{key}={_public(os.path.expandvars(value))}"

    def _lines(self, name: str, start: str) -> Iterator[str]:
        return (_public(line) for line in _text(self._home / name).splitlines() if line.startswith(start))

    def _pip(self) -> Iterator[str]:
        parser = configparser.RawConfigParser(strict=False)
        paths = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", f"{self._home}/.pip/pip.conf", f"{self._config}/pip/pip.conf"]
        for path in filter(None, [*paths, os.environ.get("PIP_CONFIG_FILE")]):
            with suppress(configparser.Error):  # pip itself says what is wrong with it.
                parser.read_string(_text(Path(path)))
        for section in parser.sections():
            yield f"[{section}]"
            for key, value in parser.items(section):
                if (key := key.replace("_", "-")) == "cert":
                    yield f"cert = {self._certificates(value)}"
                elif key in _PIP and (words := [word for word in _public(value).split() if not word.startswith("file:")]):
                    yield f"{key} = {' '.join(words)}"

    def _toml(self, name: str) -> dict[str, object]:
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(_text(self._config / name))
        return {}

    def _uv(self) -> Iterator[str]:
        table = self._toml("uv/uv.toml")
        for key in ("index-url", "extra-index-url", "native-tls"):
            if key in table:
                yield f"{key} = {_toml_value(table[key])}"
        indexes = table.get("index")
        for index in (one for one in indexes if isinstance(one, dict)) if isinstance(indexes, list) else ():
            yield "[[index]]"
            yield from (
                f"{key} = {_toml_value(index[key])}" for key in ("name", "url", "default", "explicit") if key in index
            )

    def _mise(self) -> Iterator[str]:
        tools = self._toml("mise/config.toml").get("tools")
        for name, version in tools.items() if isinstance(tools, dict) else ():
            wanted = version.get("version", "latest") if isinstance(version, dict) else version
            yield f"tools.{json.dumps(name)} = {_toml_value(wanted)}"


def _toml_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    return json.dumps(_public(value) if isinstance(value, str) else value, default=str)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
