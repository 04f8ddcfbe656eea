"""A task's program in the sandbox: starting it, waiting for it, and reading what it printed.

It needs nothing there but bash and `cat`. All that it holds open is in the run, so a process image can have it.
"""

import logging
import os
import shlex
import time
from collections.abc import Iterable

from shepherd.errors import ShepherdError
from shepherd.models.gateway import upstream
from shepherd.runtime.engine.frame import Frame
from shepherd.runtime.program import agents, home
from shepherd.runtime.program.inbox import Held, Inbox
from shepherd.runtime.tasks import handles
from shepherd.runtime.tasks.programs import PROMPT
from shepherd.sandbox.rootfs import host
from shepherd.trace.effects import ModelCall, Shell
from shepherd.trace.outcomes import ShellResult

PATIENCE = 10.0  # Seconds for which a certain request is awaited while the program makes only others.
_MAX_WORD = 131_071  # Linux's limit.
# Restarted from its command line, an agent would do all its work again. Its servers may be.
# It has a process group of its own, so its `kill 0` reaches nothing else. With job control, `wait` would end at a SIGSTOP.
_PARENT = """{ unset SHEPHERD_RESTART; set -m; "${@:2}" <"$1.in" >>"$1.out" 2>>"$1.err" &
set +m; wait $!; echo $? >"$1.exit"; } >/dev/null 2>&1 &"""


class Process:
    """Callers hold the recorder's turn."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._recorder, spec = frame, frame.execution.recorder, frame.spec
        self._sandbox, self._options = self._recorder.sandbox, spec["agent"]
        self.inbox = Inbox.of(self._sandbox, frame.name, frame.execution.session.backend.name == "overlay")
        self._mark = f"shepherd-agent-{self.inbox.number}"
        self._files = f'"${{TMPDIR:-/tmp}}/.{self._mark}"'
        if not isinstance(given := spec["arguments"].get("prompt", ""), str):
            raise ShepherdError("The prompt is not valid Unicode.", 'Decode its bytes with errors="replace".')
        if "repo" not in spec["arguments"] and self._recorder.start.image is None:
            hint = "Start a run of agent.options(image=...), or leave out in_image to work on your own files."
            raise ShepherdError(f"{spec['name']} is to work in an image, and the run has none.", hint)
        prompt = "\n\n".join(filter(None, [spec["instruction"], given]))
        words = self._options["argv"]
        self._argv = [word.replace(PROMPT, prompt) for word in words]
        self._input = "" if any(PROMPT in word for word in words) else prompt
        repo = handles.recorded(spec["arguments"].get("repo"), "")
        variables = (f"{name}={shlex.quote(value)}" for name, value in self._options["env"].items())
        line = " ".join([*variables, shlex.join(self._argv)]) + f" <<<{shlex.quote(self._input)}" * bool(self._input)
        line += f"  # with {shlex.join(self._options['home'])}" * bool(self._options["home"])
        # The step that starts it, as the trace has it.
        self.command = handles.shell(line, None, repo._relative if isinstance(repo, handles.GitRepo) else None)

    def start(self) -> None:
        if any(len(os.fsencode(word)) > _MAX_WORD for word in self._argv):
            hint = f"Leave {PROMPT} out of the command line, and the prompt goes to standard input."
            raise ShepherdError(f"An argument of a program may hold {_MAX_WORD:,} bytes.", hint)
        agent, inbox, (root, _) = agents.of(self._argv), self.inbox, self._sandbox.up()
        for path in home.fill(self._recorder, self._frame.policy, agent, self._options["home"], inbox.key):
            logging.getLogger("shepherd").warning("Left out %s, which holds a secret.", path)
        reachable = upstream.environment(self._vendors(), inbox.url, inbox.key)
        argv, usual = agents.unattended(self._argv, self._frame.model_name() if self._frame.model else None)
        (program, *words), ours = agents.pointed(agents.prepared(argv, root), reachable, inbox.url)
        env = {**agent.env, **usual, **ours, **self._options["env"], "SHEPHERD_RESTART": "0"}
        in_image = self._recorder.start.image is not None
        places = shlex.join([program, *filter(None, ["" if in_image else host.program(program)])])
        script = [  # It sets no variable, as the program may be given one of any name.
            f"set -- {self._files}",
            f'printf %s {shlex.quote(self._input)} >|"$1.in"; : >|"$1.out" >|"$1.err" >|"$1.exit"',
            shlex.join(["export", *(f"{name}={value}" for name, value in env.items())]),
            f'set -- "$1" "$(type -P -- {places})"',
            f"[[ $2 ]] || {{ [[ {shlex.quote(program)} == */* && -e {shlex.quote(program)} ]] && exit 126; exit 127; }}",
            f""""$BASH" -c {shlex.quote(_PARENT)} {self._mark} "$1" "${{2%%$'\\n'*}}" {shlex.join(words)}""",
        ]
        done = self._shell(script, self.command.cwd)
        if done.exit_code == 126:
            hint = "Give it the mode with chmod +x, or put its interpreter first in the command line."
            raise ShepherdError(f"Cannot start {program}: it is not an executable file.", hint)
        if done.exit_code:
            why = "there is no such program in the sandbox" if done.exit_code == 127 else done.stderr.strip()[-500:]
            hint = "Put it on PATH. SHEPHERD_SHOW lists more directories to show in the sandbox."
            hint = "An image has only its own programs. Install it there with run.sh(), and resume." if in_image else hint
            raise ShepherdError(f"Cannot start {program}: {why}.", hint)

    def _vendors(self) -> Iterable[str]:
        """Those that have a key or an address. The task's own model answers in any protocol."""
        return upstream.VENDORS if self._frame.model else upstream.configured() or upstream.VENDORS

    def _shell(self, lines: list[str], cwd: str | None = None) -> ShellResult:
        script = "(set +eux\n" + "\n".join(lines) + "\n)"
        return self._sandbox.shell(self._recorder.batch, Shell(script, cwd=cwd), self._frame.policy)

    def is_running(self) -> bool:
        report = self._sandbox.look()
        return any(self._mark in one["argv"][3:4] for one in report["processes"]) if report else False

    def wait(self, like: ModelCall | None = None, at_most: float = float("inf")) -> Held | None:
        """Its next request, or one `like` a certain call. `None` if it ends first, or asks only for other things."""
        began, pause = time.monotonic(), 0.01
        asking_since: float | None = None
        while not (held := self.inbox.find(like, pause)):
            self._frame.check()
            self._frame.check_budgets(only_time=True)
            now, pause = time.monotonic(), min(pause * 1.3, 0.2)
            asking_since = (asking_since or now) if self.inbox else None
            if now - began > at_most or now - (asking_since or now) > PATIENCE or not self.is_running():
                break
        return held

    def output(self, *, ended: bool) -> ShellResult:
        """What it has printed since the last call, with its exit code if it has `ended`."""
        script = [
            f"PATH=/usr/bin:/bin:$PATH files={self._files}",
            '[[ -s $files.out ]] && command cat "$files.out" && : >|"$files.out"',
            '[[ -s $files.err ]] && command cat "$files.err" >&2 && : >|"$files.err"',
            'read -r code 2>/dev/null <"$files.exit"; exit "${code:-137}"' if ended else "exit 0",
        ]
        return self._shell(script, ".")

    def close(self) -> None:
        """It has ended, and needs no gateway."""
        self.inbox.detach()
        self._sandbox.services.remove(self.inbox)
