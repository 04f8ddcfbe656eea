"""An MCP server as one of a run's processes. Its stdin and stdout are FIFOs in the run's /tmp, used by commands.

The driver holds nothing of it between steps, so it is forked, reverted and restarted like any other process.
"""

import shlex
import time

from shepherd.errors import ShepherdError
from shepherd.sandbox.base import Sandbox
from shepherd.store.objects import Batch
from shepherd.trace.grants import Policy
from shepherd.trace.objects import canonical, object_id
from shepherd.trace.outcomes import ShellResult

# The server's parent, which a restart runs again. It holds both ends of each FIFO, so the server never sees them close.
# Whatever the server leaves running ends with it.
_PARENT = """d=${TMPDIR:-/tmp}/$1; unset SHEPHERD_MCP; rm -f "$d/greeting" "$d/ended"; exec 3<>"$d/in" 4<>"$d/out"; set -m
{ "$BASH" -c "$2" <&3 >&4 3>&- 4>&-; echo $? >"$d/ended"; sleep 0.1; kill -KILL 0; } 2>&1 | tee "$d/log" >&2 3>&- 4>&- &
set +m; jobs -p >"$d/group"; exec 5<>"$d/alive"; wait 2>/dev/null"""
# Opening both ends first keeps an open from blocking. A write then fails, and a read ends, if the server is gone.
_ALIVE = """for ((n = 0; n < 100; n++)); do [ -p alive ] && [ ! -e ended ] || break
(exec 3<>alive 4>alive 3>&-; echo >&4) && read <>alive && { cat greeting; exit 0; }; sleep 0.02; done; exit 1"""
_WRITE = "exec 3<>in 5>in 3>&-; cat >&5"
_READ = "exec 3<>out 4<out 3>&-; {}; exec dd bs=1048576 count=1 <&4"
_KILL = '[ -e ended ] || { echo 137 >ended; kill -KILL -- "-$(cat group)"; }; sleep 0.15; tail -c 1000 log'


class Broken(Exception):
    """What went wrong with a server, as the rest of a sentence."""


class Pipes:
    """One step's use of the server that `command` starts. A task with other grants has a server of its own."""

    def __init__(self, sandbox: Sandbox, batch: Batch, command: str, policy: Policy, timeout: float) -> None:
        self._sandbox, self._batch, self._command, self._policy = sandbox, batch, command, policy
        self._folder = ".shepherd-mcp/" + object_id(canonical([command, policy.to_json()]).encode())[:12]
        self._timeout, self._deadline = timeout, time.monotonic() + timeout

    def _run(self, script: str, data: bytes = b"", timeout: float = 30) -> ShellResult:
        script = f'd=${{TMPDIR:-/tmp}}/{self._folder}; root=$PWD; mkdir -p "$d" && cd "$d" || exit; {script}'
        return self._sandbox.execute(self._batch, script, self._policy, data, timeout)

    def greeting(self) -> bytes | None:
        """`None` if the server is not running. Otherwise what was kept of its handshake, if it has made one."""
        found = self._run(_ALIVE)
        return None if found.exit_code else found.stdout_bytes

    def keep_greeting(self, data: bytes) -> None:
        self._run("cat >greeting", data)

    def start(self) -> None:
        parent = shlex.join(["-c", 'eval "$SHEPHERD_MCP"', "mcp", self._folder, self._command])
        script = 'rm -f in out alive ended log && mkfifo in out alive && cd "$root" || exit; '
        script += f'PATH=${{PATH#/usr/bin:/bin:}} SHEPHERD_MCP={shlex.quote(_PARENT)} "$BASH" {parent} </dev/null &'
        if (started := self._run(script)).exit_code:
            raise ShepherdError(f"Cannot start an MCP server: {started.stderr.strip()}.", "Check the run's /tmp.")
        self.greeting()  # Waits for it.

    def write(self, data: bytes) -> None:
        self._in_time(_WRITE, data)

    def read(self, question: bytes = b"") -> bytes:
        """Write `question`, and give the next bytes that the server writes."""
        if data := self._in_time(_READ.format(_WRITE if question else ":"), question).stdout_bytes:
            return data
        code = self._run("cat ended").stdout.strip()
        raise Broken(f"ended with exit code {code}" if code else "ended")

    def _in_time(self, script: str, data: bytes) -> ShellResult:
        left = self._deadline - time.monotonic()
        if left <= 0 or (result := self._run(script, data, left)).timed_out:
            raise Broken(f"gave no answer in {self._timeout:.3g} s")
        return result

    def stop(self) -> str:
        """Gives the end of its stderr. The group's id is used only while the server lives, as it may be another's after."""
        script = "tail -c 1000 log" if self.greeting() is None else _KILL
        return self._run(script).stdout.strip()
