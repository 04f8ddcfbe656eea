"""A wrapped agent while it runs: its process, its gateway, and the steps that its calls make.

A step is a model call, its reply, and all that the agent did about it. So it is committed when the next request
comes, while that is held: the agent is at rest then, and if it is revived there, it only asks again.
"""

import json
import os
import secrets
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from shepherd.errors import ShepherdError
from shepherd.integrations.wrap import reading, relay, upstream
from shepherd.integrations.wrap.console import Console, lend_terminal
from shepherd.integrations.wrap.gateway import Answer, Gateway
from shepherd.integrations.wrap.listener import Listener
from shepherd.integrations.wrap.notes import Notes
from shepherd.models.wire import Json
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.trace.commit import Origin, state
from shepherd.trace.effects import Effect, Finish, Say, Shell
from shepherd.trace.outcomes import Failed, Outcome, Reply, Returned, ShellResult

# In a network of the run's own, these never change, so a revived agent finds them.
# No grant sends 127.0.0.2 through the proxy.
_GATEWAY, _RELAY, _KEY = ("127.0.0.2", 7461), ("127.0.0.2", 7462), "shepherd-keeps-the-real-key"
_ANY_PORT = "127.0.0.1", 0
_QUIET = 1.0  # Seconds after a reply that calls no tool, by when an interactive agent is back at its prompt.
_PATIENCE = 30.0  # Seconds for the relay to connect.
_AGENT = Origin("agent")


class _Open(NamedTuple):
    """A step that is not committed yet. `key` is its intent's."""

    effect: Effect
    outcome: Outcome
    key: str | None = None
    took: float = 0.0


class Session:
    """An `ExternalAgent`: `start` or `revive`, then `wait`, then `close`.

    The agent's standard output goes to the descriptor `stdout`.
    """

    def __init__(self, run: Run, stdout: int = 1) -> None:
        dispatcher, self._vendors = internal.dispatcher(run), upstream.configured()
        driver = dispatcher.take_over(run.id, "stopped")
        self._run, self._driver, self._recorder = run, driver, driver.recorder
        self._private = private = dispatcher.session.backend.name == "overlay"
        self.key = _KEY if private else f"shepherd-{secrets.token_hex(16)}"  # Anyone on the host can reach shared ports.
        self._console = Console(self.key, stdout)
        self._gateway = Gateway(self, self._vendors, None if private else self.key)
        addresses = (_GATEWAY, _RELAY) if private else (_ANY_PORT, _ANY_PORT)
        self._ports = Listener(addresses[0], self._gateway.serve), Listener(addresses[1], self._console.serve)
        with self._recorder.turn:
            driver.notes.land()  # Those that a killed driver left.
        self._notes = Notes(self._recorder.trace)
        self._open: list[_Open] = []
        self._asking: set[str] = set()
        self._answered, self.is_rewound = 0.0, False
        self._going, self._left = threading.Event(), threading.Event()
        self._error: ShepherdError | None = None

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

    def start(self, env: dict[str, str], home: bytes | None) -> None:
        """Start the run's agent, with more variables, and with a tar archive unpacked in its home directory."""
        recorder, sandbox, policy = self._recorder, self._recorder.sandbox, self._driver.policy
        with self._turn():
            self._take_over()
            if home and (done := sandbox.execute(recorder.batch, 'exec tar -xof - -C "$HOME"', policy, home)).exit_code:
                raise ShepherdError(f"Cannot fill the run's home directory: {done.stderr.strip()}", "Check --home.")
            _, exchange = sandbox.up()
            gateway, size = "http://{}:{}".format(*self._ports[0].address), self._console.size()
            usual = {name: os.environ[name] for name in ("TERM", "COLORTERM", "NO_COLOR") if size and name in os.environ}
            argv = _pointed(recorder.start.agent, gateway)
            usual["PATH"] = sandbox.command_environment(policy)["PATH"]
            env = usual | upstream.environment(self._vendors, gateway, self.key) | env
            spec: Json = {"argv": argv, "env": env, "size": list(size), "driver": self._ports[1].address, "token": self.key}
            spec["lender"] = lend_terminal(exchange) if size and not self._private and sys.platform == "linux" else None
            # Restarted from its command line, an agent would do all its work again.
            script = f"SHEPHERD_RESTART=0 exec {shlex.join([os.path.realpath(sys.executable), '-IS', relay.__file__])}"
            if (done := sandbox.execute(recorder.batch, script, policy, json.dumps(spec).encode())).exit_code:
                hint = "Check that it runs outside Shepherd. SHEPHERD_SHOW lists more directories to show in the sandbox."
                raise ShepherdError(f"Cannot start {argv[0]}: {done.stderr.strip()}.", hint)
            command = Shell(shlex.join(recorder.start.agent))
            self._open.append(_Open(command, ShellResult(), recorder.intend(command, _AGENT)))
            self._driver.attach(self)

    def revive(self) -> str | None:
        """Bring back the agent's process as it was at the head. If that cannot be, leave the run open and say why."""
        with self._turn():
            if reason := self._restore():
                self._driver.detach("open")
            else:
                self._driver.attach(self)
            return reason

    def _restore(self) -> str | None:
        sandbox = self._recorder.sandbox
        if not any(word.endswith("wrap/relay.py") for process in self._run.processes() for word in process.argv):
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
            if not aside:
                self._commit()
        if not self._going.is_set():
            self._going.wait()
            if not wanted():  # It timed out during the pause, and has asked again.
                raise ConnectionResetError
        with self._turn():
            if not aside:
                self._commit()
            self._recorder.sandbox.look()  # Waits for the image, which would hold any reply that came during the dump.
            body = self._notes.insert(body, "input" if provider == "openai" else "messages")
            call, began, places = reading.call(provider, body), time.monotonic(), dict(self._notes.places)
            self._asking.add(key := self._recorder.intend(call, _AGENT))

        def answer(outcome: Reply | Failed) -> None:
            if isinstance(outcome, Reply) and places:
                outcome = replace(outcome, details=outcome.details | {"said": places})
            with self._recorder.turn:
                self._asking.discard(key)
                self._answered = time.monotonic()
                self._open.append(_Open(call, outcome, key, self._answered - began))

        return body, answer

    def _commit(self) -> None:
        """Commit the open steps, then the notes. If that fails, the agent is ahead of its record, and must end."""
        # Of calls that overlapped, the first takes the files. One that asked for a title did not change them.
        self._open.sort(key=lambda step: not getattr(step.outcome, "tool_calls", ()))
        try:
            while self._open:
                effect, outcome, key, took = self._open.pop(0)
                proxy = self._recorder.sandbox.proxy
                if isinstance(outcome, Reply) and proxy and (hosts := proxy.take()):
                    outcome = replace(outcome, details=outcome.details | {"notes": list(hosts)})
                self._recorder.perform(effect, _AGENT, self._driver, lambda _: Returned(), outcome, key, took)
            for commit in self._driver.notes.land():
                self._notes.record(commit)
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
        self._commit()

    def rewound(self) -> None:
        self.is_rewound = True

    def leave(self) -> None:
        recorder, ended = self._recorder, self._console.exit_code
        try:
            if self._left.is_set():
                return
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
        console, seen = self._console, time.monotonic()
        while not self._left.wait(0.02):
            with self._recorder.turn:
                now = time.monotonic()
                seen = now if console.joined else seen
                if self._left.is_set():
                    break
                if console.exit_code is not None or now - seen > _PATIENCE:
                    return self._end(console.exit_code)
                replies = [step.outcome for step in self._open if isinstance(step.outcome, Reply)]
                at_prompt = console.interactive and replies and not (self._asking or any(one.tool_calls for one in replies))
                if at_prompt and now - self._answered > _QUIET:
                    self._commit()
        with self._recorder.turn:  # Whoever ended it has set the status.
            if self._error:
                raise self._error
        return None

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


def _pointed(argv: Sequence[str], gateway: str) -> list[str]:
    """Codex takes its provider from its configuration alone, and asks for a sign-in unless that is a custom one."""
    if os.path.basename(argv[0]) != "codex":
        return list(argv)
    provider = f'{{name="Shepherd", base_url="{gateway}/v1", env_key="OPENAI_API_KEY"}}'
    return [argv[0], "-c", "model_provider=shepherd", "-c", f"model_providers.shepherd={provider}", *argv[1:]]
