"""A wrapped agent while it runs: its process, its gateway, and the steps that its calls make.

A step is a model call, its reply, and all that the agent did about it. So it is committed when the next request
comes, while that is held: the agent is at rest then, and if it is revived there, it only asks again.
"""

import json
import os
import secrets
import shlex
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shepherd.errors import ShepherdError
from shepherd.integrations.wrap import agents, asking, direct, home, reading, relay, upstream
from shepherd.integrations.wrap.console import Console, lend_terminal
from shepherd.integrations.wrap.gateway import Answer, Gateway
from shepherd.integrations.wrap.listener import Listener
from shepherd.integrations.wrap.notes import Notes
from shepherd.models.wire import Json
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.trace import changes, tree
from shepherd.trace.commit import Commit, Origin, state
from shepherd.trace.effects import Effect, Finish, FunctionCall, ModelCall, Say, Shell
from shepherd.trace.outcomes import Failed, Outcome, Reply, Returned, ShellResult

# In a network of the run's own, these never change, so a revived agent finds them.
# No grant sends 127.0.0.2 through the proxy.
_GATEWAY, _RELAY, _KEY = ("127.0.0.2", 7461), ("127.0.0.2", 7462), "shepherd-keeps-the-real-key"
_ANY_PORT = "127.0.0.1", 0
_QUIET = 1.0  # Seconds after a reply that calls no tool, by when an interactive agent is back at its prompt.
_STARTING = 3.0  # Seconds for one to come to its first prompt.
_SENDING = 1.0  # Seconds from the user's Enter to its request.
_REFRESH = 30.0  # Seconds between looks at the sign-in of an idle one.
_PATIENCE = 30.0  # Seconds for the relay to connect.
_AGENT = Origin("agent")


class _Open(NamedTuple):
    """A step that is not committed yet. `key` is its intent's."""

    effect: Effect
    outcome: Outcome
    key: str | None = None
    took: float = 0.0


class _Redrawing(Console):
    """Some agents redraw only for a size that is new, so a revived one is told of a narrower terminal for a moment."""

    narrow_until = 0.0

    def size(self) -> bytes:
        if not (size := super().size()) or time.monotonic() > self.narrow_until:
            return size
        rows, columns, *pixels = struct.unpack("4H", size)
        return struct.pack("4H", rows, max(columns - 1, 0), *pixels)


class Session:
    """An `ExternalAgent`: `start` or `revive`, then `wait`, then `close`.

    The agent's standard output goes to the descriptor `stdout`.
    """

    def __init__(self, run: Run, stdout: int = 1) -> None:
        dispatcher, self._vendors = internal.dispatcher(run), upstream.configured()
        self.agent = agents.of(argv := internal.start(run).agent)
        self._sign_in = direct.SignIn(agents.account(argv)) if internal.record(run).info.direct else None
        driver = dispatcher.take_over(run.id, "stopped")
        self._run, self._driver, self._recorder = run, driver, driver.recorder
        self._private = private = dispatcher.session.backend.name == "overlay"
        self.key = _KEY if private else f"shepherd-{secrets.token_hex(16)}"  # Anyone on the host can reach shared ports.
        self._console = _Redrawing(self.key, stdout)
        self._gateway = Gateway(self, self._vendors, None if private else self.key)
        addresses = (_GATEWAY, _RELAY) if private else (_ANY_PORT, _ANY_PORT)
        serve = partial(direct.serve, token=self.key, on_event=self._hooked) if self._sign_in else self._gateway.serve
        self._ports = Listener(addresses[0], serve), Listener(addresses[1], self._console.serve)
        with self._recorder.turn:
            driver.notes.land()  # Those that a killed driver left.
        self._notes = Notes(self._recorder.trace)
        self._open: list[_Open] = []
        self._asking: set[str] = set()
        self._answered, self.is_rewound = 0.0, False
        self._going, self._left = threading.Event(), threading.Event()
        self._error: ShepherdError | None = None
        self._prompts = asking.Asking()
        self._prompt: dict[str, Any] | None = None  # For the next reply to carry: see "prompt" in docs/format.md.
        # The last step that holds the agent waiting for its user, with its time; and whether it still waits.
        self._rest: tuple[int, float] | None = None
        self._idle = self._was_asked = False
        self._unread: list[str] = []  # Notes for a hook to hand over.
        self._recorder.listeners.append(self._committed)
        if self._sign_in:
            self._recorder.sandbox.no_images = "an image would hold the agent's sign-in"

    @property
    def interactive(self) -> bool:
        return self._console.interactive

    def _committed(self, commit: Commit) -> None:
        if self._idle:
            self._rest = commit.step, self._rest[1] if self._rest else time.monotonic()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._recorder.turn:
            if self._left.is_set():
                raise ShepherdError("The run has stopped.")
            yield

    def _take_over(self) -> None:
        self._recorder.reset()
        self._recorder.sandbox.services += self._ports
        self._going.set()

    def take_home(self, commit: Commit) -> None:
        """Before `start`: begin with the home directory that another run had."""
        batch, sandbox = self._recorder.batch, self._recorder.sandbox
        with self._turn():
            batch.hold_gc()
            home = {changes.HOME: tree.child(batch, state(commit).tree, changes.HOME)}
            sandbox.put(batch, tree.update(batch, sandbox.capture(batch).tree, home))

    def _script(self, script: str, data: bytes | None = None) -> ShellResult:
        return self._recorder.sandbox.execute(self._recorder.batch, script, self._driver.policy, data)

    def _end_earlier_agent(self) -> None:
        """The head's servers come back, and an agent that is among them is ended."""
        self._driver.wake()
        found = self._run.processes()
        relays = [one.pid for one in found if _is_relay(one.argv)]
        if relays:
            ids = [*map(str, relays), *(f"-{one.pid}" for one in found if one.parent in relays)]
            self._script(f"kill -KILL -- {' '.join(ids)}")

    def start(self, env: dict[str, str], named: Sequence[str], argv: Sequence[str] = (), *, settings: bool) -> list[str]:
        """Start the run's agent, or `argv`, with more variables and with the paths `named` of the user's home directory.

        With `settings`, a known agent brings its own too. Gives the files that were left out, as they hold secrets.
        """
        recorder, sandbox, policy = self._recorder, self._recorder.sandbox, self._driver.policy
        with self._turn():
            if state(recorder.trace.head).processes:
                recorder.reset()
                self._end_earlier_agent()
            root, exchange = sandbox.up()
            for port in self._ports:
                port.attach(sandbox)
            sandbox.services += self._ports
            self._going.set()
            usual, made = (self.agent.settings, agents.first_files(self.agent, root)) if settings else ((), {})
            archive, left_out = home.pack(named, self.key, usual, made)
            if (named or usual) and (done := self._script('exec tar -xof - -C "$HOME"', archive)).exit_code:
                raise ShepherdError(f"Cannot fill the run's home directory: {done.stderr.strip()}", "Check --home.")
            command, size = Shell(shlex.join(argv or recorder.start.agent)), self._console.size()
            words, ours = self._connected(agents.prepared(argv or recorder.start.agent, root), exchange)
            ours |= {name: os.environ[name] for name in ("TERM", "COLORTERM", "NO_COLOR") if size and name in os.environ}
            env = {**self.agent.env, **ours, "PATH": sandbox.command_environment(policy)["PATH"], **env}
            spec: Json = {"argv": words, "env": env, "size": list(size), "driver": self._ports[1].address, "token": self.key}
            spec["lender"] = lend_terminal(exchange) if size and not self._private and sys.platform == "linux" else None
            # Restarted from its command line, an agent would do all its work again.
            script = f"SHEPHERD_RESTART=0 exec {shlex.join([os.path.realpath(sys.executable), '-IS', relay.__file__])}"
            if (done := self._script(script, json.dumps(spec).encode())).exit_code:
                hint = "Check that it runs outside Shepherd. SHEPHERD_SHOW lists more directories to show in the sandbox."
                raise ShepherdError(f"Cannot start {words[0]}: {done.stderr.strip()}.", hint)
            self._open.append(_Open(command, ShellResult(), recorder.intend(command, _AGENT)))
            self._answered = time.monotonic() + _STARTING - _QUIET
            self._driver.attach(self)
            return left_out

    def _connected(self, argv: Sequence[str], exchange: str) -> tuple[list[str], dict[str, str]]:
        """The command line and the variables that lead the agent to its provider, and to us."""
        if self._sign_in:
            return direct.hooked(argv, self._ports[0].address, self.key), self._sign_in.lend(self._recorder, exchange)
        gateway = "http://{}:{}".format(*self._ports[0].address)
        return agents.pointed(argv, upstream.environment(self._vendors, gateway, self.key), gateway)

    def revive(self) -> str | None:
        """Bring back the agent's process as it was at the head. If that cannot be, leave the run open and say why."""
        with self._turn():
            if reason := self._restore():
                self._driver.detach("open")
            else:
                self._driver.attach(self)
                self._console.narrow_until = time.monotonic() + _QUIET * bool(self.agent.resume)
                self._idle, self._rest = True, (self._recorder.trace.head.step, time.monotonic())
            return reason

    def _restore(self) -> str | None:
        sandbox = self._recorder.sandbox
        if not any(_is_relay(process.argv) for process in self._run.processes()):
            return "it was not running at this step"
        if reason := why_no_memory(self._recorder.store, self._recorder.trace.head):
            return reason
        self._take_over()
        self._driver.wake()
        if sandbox.restored != "memory":
            return sandbox.why_restored or "its process was lost"
        return None if self._console.seen.wait(_PATIENCE) else "it did not answer"

    # For the gateway

    def ask(self, provider: str, body: Json, wanted: Callable[[], bool]) -> tuple[Json, Answer]:
        aside = self._notes.is_aside(body)  # A command may be half done when one comes.
        with self._turn():
            self._hear()
            if not aside:
                self._commit()
        if not self._going.is_set():
            self._going.wait()
            if not wanted():  # It timed out during the pause, and has asked again.
                raise ConnectionResetError
        with self._turn():
            if not aside:
                self._commit()
                self._look_for_prompt(reading.call(provider, asking.without_instructions(body)))
            self._recorder.sandbox.look()  # Waits for the image, which would hold any reply that came during the dump.
            body = self._notes.insert(body, "input" if provider == "openai" else "messages")
            call, began, places = reading.call(provider, body), time.monotonic(), dict(self._notes.places)
            self._asking.add(key := self._recorder.intend(call, _AGENT))

        def answer(outcome: Reply | Failed) -> None:
            if isinstance(outcome, Reply) and places:
                outcome = replace(outcome, details=outcome.details | {"said": places})
            with self._recorder.turn:
                if isinstance(outcome, Reply) and (call.tools or not self.agent.name) and not aside:
                    self._prompts.at_work = bool(outcome.tool_calls)
                    if self._prompt:
                        outcome, self._prompt = replace(outcome, details=outcome.details | {"prompt": self._prompt}), None
                self._asking.discard(key)
                self._answered = time.monotonic()
                self._open.append(_Open(call, outcome, key, self._answered - began))

        return body, answer

    def _hear(self) -> None:
        """The agent is doing something. If that began right after the last step, the step may hold the start of it."""
        if self._idle and self._rest and time.monotonic() - self._rest[1] < _SENDING:
            self._rest = None
        self._idle, self._was_asked = False, True

    def _look_for_prompt(self, call: ModelCall) -> None:
        """A request with no tools is one only from an agent that never has any, and that was waiting for its user."""
        if (call.tools or (self._rest and not self.agent.name)) and (text := self._prompts.new_prompt(call)):
            rest, self._rest = self._rest, None
            rest = None if text in map(str.strip, self._recorder.start.agent) else rest
            before = rest[0] if rest else self._recorder.trace.head.step
            self._prompt = self._prompt or {"before": before, "rest": bool(rest)}
            self._prompt["text"] = text
            self._driver.directory.before_prompt()
            self._commit()

    # For the hooks

    def _hooked(self, event: dict[str, Any]) -> str:
        """Make the step of an event, and give the notes that the agent has not had."""
        assert self._sign_in
        name, driver = event.get("hook_event_name"), self._driver
        with self._turn():
            self._hear()
            self._sign_in.exchange(self._recorder)
            given, tool = self._sign_in.without_tokens(
                [event.get("prompt") or event.get("tool_input"), event.get("tool_name")]
            )
            if name == "Stop":  # Its conversation may not be on the disk yet, so the step waits for a quiet moment.
                self._open.append(_Open(Finish(), Returned()))
                self._answered = time.monotonic()
                return ""
            if name == "UserPromptSubmit":
                self._commit()
                self._recorder.perform(Say(str(given)), _AGENT, driver, lambda _: Returned(), Returned())
                driver.directory.before_prompt()
            elif isinstance(given, dict) and isinstance(given.get("command"), str) and tool == "Bash":
                self._open.append(_Open(Shell(given["command"]), ShellResult(int(name != "PostToolUse"))))
            else:
                self._open.append(_Open(FunctionCall(str(tool), given if isinstance(given, dict) else {}), Returned()))
            self._commit()
        self._going.wait()
        with self._turn():
            self._commit()
            notes, self._unread = self._unread, []
            return "\n\n".join(notes)

    def _contacts(self) -> list[dict[str, Any]]:
        """The notes of the proxy, but for those on an agent's own provider."""
        proxy = self._recorder.sandbox.proxy
        provider = direct.hosts(self.agent.account) if self._sign_in and self.agent.account else []
        return [note for note in (proxy.take() if proxy else ()) if note["host"] not in provider]

    def _commit(self) -> None:
        """Commit the open steps, then the notes. If that fails, the agent is ahead of its record, and must end."""
        # Of calls that overlapped, the first takes the files. One that asked for a title did not change them.
        self._open.sort(key=lambda step: not getattr(step.outcome, "tool_calls", ()))
        try:
            while self._open:
                effect, outcome, key, took = self._open.pop(0)
                if isinstance(outcome, Reply) and (hosts := self._contacts()):
                    outcome = replace(outcome, details=outcome.details | {"notes": hosts})
                elif isinstance(outcome, ShellResult) and self._sign_in:
                    outcome = replace(outcome, notes=self._contacts())
                self._recorder.perform(effect, _AGENT, self._driver, lambda _: Returned(), outcome, key, took)
            for commit in self._driver.notes.land():
                self._notes.record(commit)
                self._unread += [commit.effect.text] if self._sign_in and isinstance(commit.effect, Say) else []
        except ShepherdError as error:
            self._error = error
            self._left.set()
            raise

    # For the driver

    def say(self, text: str) -> None:
        with self._turn():
            self._driver.notes.add(Say(text))
            if not (self._open or self._asking):
                self._commit()

    def hold(self, held: bool) -> None:
        self._going.clear() if held else self._going.set()

    def settle(self) -> None:
        # A request for a title may come before that for the prompt itself.
        only_titles = all(isinstance(one.effect, ModelCall) and not one.effect.tools for one in self._open)
        if self._is_at_prompt() and not (only_titles and self.agent.name):
            self._idle, self._rest = True, None
        self._commit()

    def rewound(self) -> None:
        self.is_rewound = True

    def leave(self) -> None:
        recorder, ended = self._recorder, self._console.exit_code
        try:
            if self._left.is_set():
                return
            if self._sign_in:
                self._sign_in.exchange(recorder)
            if self._open and isinstance(self._open[0].effect, Shell):
                self._open[0] = self._open[0]._replace(outcome=ShellResult(ended or 0))
            recorder.sandbox.dirty = True
            if not self._open and (ended is not None or recorder.settle().tree != state(recorder.trace.head).tree):
                self._open.append(_Open(Finish(), Returned()))
            self._commit()
            for key in self._asking:
                recorder.store.remove_intent(self._run.id, key)
        finally:
            self._left.set()
            self._going.set()

    # For the command

    def wait(self) -> int | None:
        """Until the agent ends, and give its exit code. `None` if the run was stopped or reverted from elsewhere."""
        console, seen, exchanged = self._console, time.monotonic(), time.monotonic()
        while not self._left.wait(0.02):
            with self._recorder.turn:
                now = time.monotonic()
                seen = now if console.joined else seen
                if self._left.is_set():
                    break
                if console.exit_code is not None or now - seen > _PATIENCE:
                    return self._end(console.exit_code)
                if self._is_at_prompt() and now - self._answered > _QUIET:
                    self.settle()
                if self._sign_in and now - exchanged > _REFRESH:
                    self._sign_in.exchange(self._recorder)
                    exchanged = now
        with self._recorder.turn:  # Whoever ended it has set the status.
            if self._error:
                raise self._error
        return None

    def _is_at_prompt(self) -> bool:
        """Whether the open steps end with an interactive agent waiting for its user."""
        if not (self._console.interactive and self._open) or self._asking:
            return False
        replies = [step.outcome for step in self._open if isinstance(step.outcome, Reply)]
        if replies:
            return not any(one.tool_calls for one in replies)
        return not self._was_asked or isinstance(self._open[-1].effect, Finish)

    def _end(self, code: int | None) -> int:
        cause = "Contact with the agent was lost." if code is None else f"The agent exited with code {code}."
        failure = reading.failed(cause, "Fork an earlier step to continue from there.")
        self._driver.detach("finished" if code == 0 else "failed", None if code == 0 else failure)
        if code is None:
            raise failure.exception()
        return code

    def close(self) -> None:
        """End the agent if it is still going, and give the terminal back."""
        try:
            self._driver.close("interrupted")
        finally:
            self._left.set()
            self._console.close()
            self._gateway.close()


def _is_relay(argv: Sequence[str]) -> bool:
    return any(word.endswith("wrap/relay.py") for word in argv)
