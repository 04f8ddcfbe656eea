"""A run, driven as other harnesses drive a container: each command stands alone, and files are copied in and out."""

import asyncio
import errno
import os
import posixpath
import re
import secrets
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from shlex import join, quote

import shepherd as sp
from shepherd.runtime import internal
from shepherd.sandbox.rootfs.host import chosen_variables

_MARK = "SHEPHERD_EXEC"
_LIST = r"""shopt -s globstar dotglob nullglob
for path in **; do
if [[ -d $path ]]; then printf '%s/\0' "$path"; elif [[ -f $path ]]; then printf '%s\0' "$path"; fi
done"""
_ERRORS = (errno.EISDIR, errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC)


@cache
def shared_workspace(root: Path) -> sp.Workspace:
    """One for all of a process's trials, as each workspace starts processes of its own. Call it from the event loop."""
    return sp.workspace(root)


class Container:
    """Every command and every copy is a step of `run`. Relative paths start from `workdir`."""

    def __init__(self, run: sp.Run, workdir: str) -> None:
        self.run, self.workdir = run, workdir
        self._turn = asyncio.Lock()  # A run takes one step at a time.

    @classmethod
    def open(
        cls, ws: sp.Workspace, name: str, image: Path | str | None, granted: Sequence[sp.GitRepo | sp.Network | sp.System]
    ) -> "Container":
        """A new run that has only what is `granted`, named as nearly `name` as can be."""
        name = re.sub(r"[^\w.+-]+", "-", name).lstrip(".+-")[-80:].lstrip(".+-") or "run"
        inside = internal.with_image(ws, image) if image else ws
        if internal.history(ws).store.run(name):
            name = f"{name}-{secrets.token_hex(3)}"
        run = internal.open_for_agent(inside, name, granted, ())
        try:
            return cls(run, run.sh("pwd").stdout.removesuffix("\n"))
        except BaseException:
            run.discard()
            raise

    def path(self, path: str) -> str:
        return posixpath.join(self.workdir, path)

    async def exec(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        stdin: bytes | None = None,
    ) -> sp.ShellResult:
        """If the caller is cancelled, the command is killed, and what it had done so far is kept."""
        token = secrets.token_hex(6)
        setup = [f"cd -- {quote(self.path(cwd or '.'))}", join(["export", f"{_MARK}={token}", *_assignments(env or {})])]
        source = f"/tmp/.stdin-{token}"
        if stdin is not None:
            setup.insert(0, f"exec <{source} && rm {source}")
        command = f"({' && '.join([*setup, _as_user(argv, user)])})"

        def step() -> sp.ShellResult:
            if stdin is not None:
                self.run.write(source, stdin)
            return self.run.sh(command, timeout or None)

        async with self._turn:
            going = asyncio.ensure_future(asyncio.to_thread(step))
            try:
                return await asyncio.shield(going)
            except asyncio.CancelledError:
                await self._interrupt(going, token)
                raise

    async def _interrupt(self, going: asyncio.Future[sp.ShellResult], token: str) -> None:
        going.add_done_callback(lambda done: done.cancelled() or done.exception())
        for _ in range(50):
            _kill(token)
            if (await asyncio.wait([going], timeout=0.1))[0]:
                return
        await asyncio.to_thread(self.run.stop)  # It cleared its environment. This drops the step's changes too.

    async def read(self, path: str, user: str | int | None = None, most: int | None = None) -> bytes:
        """Up to `most` bytes. Raises the `OSError` that opening the file would."""
        reader = ["cat"] if most is None else ["head", "-c", str(most)]
        done = await self.exec([*reader, "--", self.path(path)], cwd="/", env={"LC_ALL": "C"}, user=user)
        return _checked(done, path).stdout_bytes

    async def write(self, path: str, data: bytes, user: str | int | None = None, mode: int | None = None) -> None:
        """It makes the directories above the file."""
        script = 'mkdir -p -- "${1%/*}/" && cat >"$1"' + ("" if mode is None else f' && chmod {mode:o} -- "$1"')
        argv = ["bash", "-c", script, "write", self.path(path)]
        _checked(await self.exec(argv, cwd="/", env={"LC_ALL": "C"}, user=user, stdin=data), path)

    async def upload(self, source: Path, target: str) -> None:
        """A file, or a directory's contents, with their modes. Links in a directory stay links."""
        if not source.is_dir():
            return await self.write(target, source.read_bytes(), mode=source.stat().st_mode & 0o777)
        commands, files = [join(["mkdir", "-p", "--", self.path(target)])], {}
        for path in sorted(source.rglob("*")):
            there = posixpath.join(self.path(target), path.relative_to(source).as_posix())
            if path.is_symlink():
                commands.append(join(["ln", "-sfn", "--", os.readlink(path), there]))
            elif path.is_dir():
                commands.append(join(["mkdir", "-p", "--", there]))
            elif path.is_file():
                files[there] = path
                commands.append(join(["chmod", f"{path.stat().st_mode & 0o777:o}", "--", there]))

        def copy() -> sp.ShellResult:
            for there, path in files.items():
                self.run.write(there, path.read_bytes())
            return self.run.sh(" &&\n".join(commands))

        async with self._turn:
            _checked(await asyncio.to_thread(copy), target)

    async def download_directory(self, source: str, target: Path) -> None:
        """Only files and directories come out, so that nothing in the run can plant a link on the host."""
        listing = _checked(await self.exec(["bash", "-c", _LIST], cwd=source), source)
        target.mkdir(parents=True, exist_ok=True)
        for name in map(os.fsdecode, filter(None, listing.stdout_bytes.split(b"\0"))):
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise sp.ShepherdError(
                    f"The listing of {source} has {name!r:.80}.", "The image's bash is not to be trusted."
                )
            if name.endswith("/"):
                (target / name).mkdir(parents=True, exist_ok=True)
            else:
                (target / name).write_bytes(await self.read(posixpath.join(source, name)))


def _assignments(env: Mapping[str, str]) -> list[str]:
    """A variable that `SHEPHERD_ENV` passes is in the run already. Leaving it out keeps its value out of the store."""
    passed = chosen_variables()
    return [f"{name}={value}" for name, value in env.items() if name not in passed or os.environ.get(name) != value]


def _as_user(argv: Sequence[str], user: str | int | None) -> str:
    if user is None:
        return f"exec -- {join(argv)}"
    name = quote(str(user))
    switch = f'exec setpriv --reuid={name} --regid="$(id -g -- {name})" --init-groups -- "$@"'
    if str(user) in ("root", "0"):
        return f'set -- {join(argv)} && if ((EUID == 0)); then exec -- "$@"; else {switch}; fi'
    home = f'export HOME="$(getent passwd {name} | cut -d: -f6)"'
    return f"set -- {join(argv)} && id -- {name} >/dev/null && {home} && {switch}"


def _checked(done: sp.ShellResult, path: str) -> sp.ShellResult:
    if done.exit_code:
        said = done.stderr.strip()
        code = next((code for code in _ERRORS if said.endswith(os.strerror(code))), None)
        raise OSError(code, os.strerror(code), path) if code else OSError(f"{path}: {said}")
    return done


def _kill(token: str) -> None:
    """End the processes of one command, which are those that inherited its token."""
    mark = f"{_MARK}={token}".encode()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark in (path / "environ").read_bytes().split(b"\0"):
                os.kill(int(path.name), signal.SIGKILL)
