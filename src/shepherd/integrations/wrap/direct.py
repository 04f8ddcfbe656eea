"""`wrap --direct`: the agent talks to its provider itself, with its own sign-in, and its hooks mark the steps.

The sign-in lies in the sandbox's exchange directory, which no commit holds.
"""

import hmac
import json
import logging
import os
import re
import shlex
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from shepherd.errors import ShepherdError
from shepherd.integrations.wrap.steps import Open
from shepherd.runtime.program import agents
from shepherd.runtime.program.agents import Account
from shepherd.runtime.step.recorder import Recorder
from shepherd.trace.effects import FunctionCall, Shell
from shepherd.trace.outcomes import Returned, ShellResult

_EVENTS = ("UserPromptSubmit", "PostToolUse", "Stop")
_MAX_EVENT, _PATIENCE = 32 << 20, 86_400  # Bytes; seconds for which a pause may hold a hook.


def hosts(account: Account) -> list[str]:
    """What the agent must reach: its vendor, or else the provider that the user has chosen."""
    if not (given := os.environ.get(account.address)):
        return list(account.hosts)
    with suppress(ValueError):
        if (url := urlsplit(given)).hostname and url.scheme in ("http", "https") and "@" not in url.netloc:
            return [url.netloc if url.port else f"{url.netloc}:{443 if url.scheme == 'https' else 80}"]
    raise ShepherdError(f"{account.address} is not a base URL.", "Begin it with http:// or https://, and give no password.")


def hooked(argv: Sequence[str], hook: Sequence[str], address: tuple[str, int], token: str) -> list[str]:
    """The command line, with our hook for each event, beside those that the user has."""
    command = shlex.join([*hook, *map(str, address), token])
    if agents.of(argv).name == "claude":
        entry = [{"hooks": [{"type": "command", "command": command, "timeout": _PATIENCE}]}]
        hooks = dict.fromkeys((*_EVENTS, "PostToolUseFailure"), entry)
        return agents.with_options(argv, ["--settings", json.dumps({"hooks": hooks})])
    table = f'[{{hooks=[{{type="command", command={json.dumps(command, ensure_ascii=False)}, timeout={_PATIENCE}}}]}}]'
    settings = [f"hooks.{event}={table}" for event in _EVENTS]
    settings += [f"openai_base_url={json.dumps(url)}" for url in filter(None, [os.environ.get("OPENAI_BASE_URL")])]
    return agents.with_options(argv, ["--dangerously-bypass-hook-trust", *agents.codex_settings(*settings)])


def serve(link: socket.socket, token: str, on_event: Callable[[dict[str, Any]], str]) -> None:
    """Answer one hook. `on_event` gives a note for the agent, or nothing."""
    with link.makefile("rb") as reader, suppress(ValueError, RecursionError, ShepherdError):
        given, _, body = reader.read(_MAX_EVENT).partition(b"\n")
        if hmac.compare_digest(given, token.encode()) and isinstance(event := json.loads(body), dict):
            if note := on_event(event):
                output = {"hookEventName": event["hook_event_name"], "additionalContext": note}
                link.sendall(json.dumps({"hookSpecificOutput": output}).encode())


def tool_step(tool: Any, given: Any, *, failed: bool) -> Open:
    if isinstance(given, dict) and isinstance(given.get("command"), str) and tool == "Bash":
        return Open(Shell(given["command"]), ShellResult(int(failed)))
    return Open(FunctionCall(str(tool), given if isinstance(given, dict) else {}), Returned())


class SignIn:
    """The user's sign-in, lent to the agent. A refresh on either side reaches the other at the next `exchange`."""

    def __init__(self, account: Account) -> None:
        self._account, self._inside, self._secrets = account, "", set[str]()
        self._path = Path(os.environ.get(account.moved_by) or Path.home() / account.folder, account.file)
        self._shared = self._users()
        if not _fields(self._shared):
            hint = "Sign in once outside Shepherd. One that is kept in a keychain cannot be used."
            raise ShepherdError(f"There is no sign-in in {self._path}.", hint)

    def _users(self) -> bytes:
        with suppress(OSError):
            return self._path.read_bytes()
        return b""

    def lend(self, recorder: Recorder, exchange: str) -> dict[str, str]:
        """Put it in the sandbox. Gives the variables that lead the agent there."""
        account, place = self._account, f"{exchange}/account"
        script, self._inside = f"mkdir -p {shlex.quote(place)} ~/{account.folder}", shlex.quote(f"{place}/{account.file}")
        for name in account.kept:
            script += f" && mkdir -p ~/{account.folder}/{name}" * (name == "sessions")
            script += (
                f" && {{ ! test -e ~/{account.folder}/{name} || ln -sfn ~/{account.folder}/{name} {shlex.quote(place)}/; }}"
            )
        self._send(recorder, self._shared, f"{script} && ")
        address = os.environ.get(account.address)
        return {account.moved_by: place} | ({account.address: address} if address else {})

    def _send(self, recorder: Recorder, data: bytes, first: str = "") -> None:
        script = f"umask 077 && {first}cat >{self._inside}"
        if (done := recorder.sandbox.execute(recorder.batch, script, recorder.start.policy, data)).exit_code:
            raise ShepherdError(f"Cannot give the agent its sign-in: {done.stderr.strip()}", "Run `shepherd doctor`.")
        self._keep(data)

    def _keep(self, data: bytes) -> None:
        self._shared = data
        self._secrets |= set(re.findall(r'"([^"\s]{24,})"(?!\s*:)', data.decode(errors="replace")))

    def exchange(self, recorder: Recorder) -> None:
        """A refresh token works once, so the user must get the new one. What is no sign-in is never written back."""
        if not self._inside:
            return
        if (users := self._users()) != self._shared:
            return self._send(recorder, users) if _fields(users) else None
        found = recorder.sandbox.execute(recorder.batch, f"head -c 60000 {self._inside}", recorder.start.policy).stdout_bytes
        if found != self._shared and _fields(found) >= _fields(self._shared):
            self._keep(found)
            try:
                with tempfile.NamedTemporaryFile(dir=(path := self._path.resolve()).parent, delete=False) as file:
                    file.write(found)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, path)
            except OSError as error:
                self._inside = ""
                logging.getLogger("shepherd").warning("Cannot save the refreshed sign-in in %s: %s", self._path, error)

    def without_tokens(self, value: Any) -> Any:
        text = json.dumps(value)
        for secret in self._secrets:
            text = text.replace(secret, "[token]")
        return json.loads(text)


def _fields(data: bytes) -> set[str]:
    """Those of a JSON object that have a value, and the tokens directly inside them."""
    with suppress(ValueError, RecursionError, AttributeError):
        top = {name: value for name, value in json.loads(data).items() if value}
        inner = (pair for value in top.values() if isinstance(value, dict) for pair in value.items())
        return {*top, *(name for name, value in inner if value and name.lower().endswith("token"))}
    return set()
