"""Bringing an agent's configuration from the user's home directory into a run's, less its secrets."""

import io
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.integrations.wrap import upstream

MAX_SIZE = 64 << 20
_SIGN_INS = ("auth.json", ".credentials.json", "credentials.json", "oauth_creds.json")
_ASSIGNMENT = re.compile(rb"""(?i)(api[_-]?key["']?[ \t]*[=:][ \t]*["']?)(?=[\w.+/=-]*\d)[\w.+/=-]{16,}""")


def pack(paths: Sequence[str], key: str) -> tuple[bytes, list[str]]:
    """A tar archive of `paths`, with `key` in place of each API key, and the files of sign-ins that it leaves out."""
    home, archive, left_out, size = Path.home(), io.BytesIO(), [], 0
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for file in (file for path in paths for file in _files(home, path)):
            if file.name in _SIGN_INS:
                left_out.append(str(file))
                continue
            if (size := size + (status := file.stat()).st_size) > MAX_SIZE:
                cause = f"The files to bring from the home directory hold more than {MAX_SIZE >> 20} MiB."
                raise ShepherdError(cause, "Name the agent's configuration files, without its history and caches.")
            data = file.read_bytes()
            if b"\0" not in data:
                data = _ASSIGNMENT.sub(rb"\g<1>" + key.encode(), upstream.without_keys(data, key.encode()))
            elif upstream.without_keys(text := data.replace(b"\0", b"")) != text:  # UTF-16, or a layout that an edit breaks.
                left_out.append(str(file))
                continue
            member = tarfile.TarInfo(str(file.relative_to(home)))
            member.size, member.mode, member.mtime = len(data), status.st_mode & 0o777 | 0o600, int(status.st_mtime)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue(), left_out


def _files(home: Path, given: str) -> Iterator[Path]:
    """Links to files are followed, since dotfiles are often kept elsewhere."""
    path = Path(os.path.normpath(home / os.path.expanduser(given)))
    if home not in path.parents or not path.exists():
        raise ShepherdError(f"{given} is not a file or directory in {home}.", "Give one such as ~/.codex/config.toml.")
    inner = sorted(Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return (file for file in (path, *inner) if file.is_file())
