"""A wrapped agent while it runs: what its gateway, its hooks, its driver and its command ask of it."""

import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.integrations.wrap import asking, direct, hook, launch
from shepherd.integrations.wrap.console import Console
from shepherd.integrations.wrap.steps import AGENT, Open, Steps
from shepherd.models.gateway import replies, server, upstream
from shepherd.models.gateway.notes import Notes
from shepherd.models.gateway.passing import Answer, Passing
from shepherd.models.gateway.requests import Request
from shepherd.runtime import internal
from shepherd.runtime.program import agents, home, listener
from shepherd.runtime.program.listener import Listener
from shepherd.runtime.run import Run
from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.trace.commit import Commit, state
from shepherd.trace.effects import Finish, ModelCall, Say, Shell
from shepherd.trace.outcomes import Failed, Reply, Returned, ShellResult

_GATEWAY, _RELAY = 7461, 7462
_QUIET = 1.0  # Seconds after a reply that calls no tool, by when an interactive agent is back at its prompt.
_STARTING = 3.0  # Seconds for one to come to its first prompt.
_SENDING = 1.0  # Seconds from the user's Enter to its request.
_REFRESH = 30.0  # Seconds between looks at the sign-in of an idle one.
_PATIENCE = 30.0  # Seconds for the relay to connect.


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
        self.key = key = listener.dummy_key(private=private)
        self._console, self._passing = Console(key, stdout), Passing(self._vendors, self._ask, self._await_image)
        gateway = partial(server.serve, handle=self._passing.send, key=None if private else key)
        serve = partial(direct.serve, token=key, on_event=self._hooked) if self._sign_in else gateway
        self._ports = (
            Listener(listener.address(_GATEWAY, private=private), serve),
            Listener(listener.address(_RELAY, private=private), self._console.serve),
        )
        with self._recorder.turn:
            driver.notes.land()  # Those that a killed driver left.
        self._notes = Notes(self._recorder.trace)
        self._steps = Steps(driver, direct.hosts(agents.account(argv)) if self._sign_in else None)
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

    def take_home(self, commit: Commit) -> None:
        """Before `start`: begin with the home directory that another run had."""
        with self._turn():
            launch.take_home(self._driver, commit)

    def start(self, env: dict[str, str], named: Sequence[str], argv: Sequence[str] = (), *, settings: bool) -> list[str]:
        """Start the run's agent, or `argv`, with more variables and with the paths `named` of the user's home directory.

        With `settings`, a known agent brings its own too. Gives the files that were left out, as they hold secrets.
        """
        recorder, sandbox, driver = self._recorder, self._recorder.sandbox, self._driver
        with self._turn():
            if state(recorder.trace.head).processes:
                launch.end_earlier_agent(driver, self._run)
            root, exchange = sandbox.up()
            for port in self._ports:
                port.attach(sandbox)
            sandbox.services += self._ports
            self._going.set()
            left_out = home.fill(recorder, driver.policy, self.agent if settings else agents.Agent(), named, self.key)
            command = Shell(shlex.join(argv := argv or recorder.start.agent))
            words, ours = self._connected(agents.prepared(argv, root), exchange)
            link: dict[str, object] = {"driver": self._ports[1].address, "token": self.key}
            launch.start(driver, words, {**self.agent.env, **ours, **env}, self._console.size(), link, private=self._private)
            self._steps.open.append(Open(command, ShellResult(), recorder.intend(command, AGENT)))
            self._answered = time.monotonic() + _STARTING - _QUIET
            self._driver.attach(self)
            return left_out

    def _connected(self, argv: Sequence[str], exchange: str) -> tuple[list[str], dict[str, str]]:
        """The command line and the variables that lead the agent to its provider, and to us."""
        if self._sign_in:
            words = direct.hooked(argv, launch.command(self._driver, hook), self._ports[0].address, self.key)
            return words, self._sign_in.lend(self._recorder, exchange)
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
        if not launch.relays(self._run):
            return "it was not running at this step"
        if reason := why_no_memory(self._recorder.store, self._recorder.trace.head):
            return reason
        self._recorder.reset()
        sandbox.services += self._ports
        self._going.set()
        self._driver.wake()
        if sandbox.restored != "memory":
            return sandbox.why_restored or "its process was lost"
        return None if self._console.seen.wait(_PATIENCE) else "it did not answer"

    # For the gateway

    def _ask(self, request: Request, wanted: Callable[[], bool]) -> tuple[Request, Answer]:
        aside = self._notes.is_aside(request)  # A command may be half done when one comes.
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
                self._look_for_prompt(replace(request, body=asking.without_instructions(request.body)).as_recorded())
            request = self._notes.insert(request)
            call, began, places = request.as_recorded(), time.monotonic(), dict(self._notes.places)
            self._steps.asking.add(key := self._recorder.intend(call, AGENT))

        def answer(outcome: Reply | Failed) -> None:
            if isinstance(outcome, Reply) and places:
                outcome = replace(outcome, details=outcome.details | {"said": places})
            with self._recorder.turn:
                if isinstance(outcome, Reply) and (call.tools or not self.agent.name) and not aside:
                    self._prompts.at_work = bool(outcome.tool_calls)
                    if self._prompt:
                        outcome, self._prompt = replace(outcome, details=outcome.details | {"prompt": self._prompt}), None
                self._steps.asking.discard(key)
                self._answered = time.monotonic()
                self._steps.open.append(Open(call, outcome, key, self._answered - began))

        return request, answer

    def _await_image(self) -> None:
        """A process image would hold any reply that came while it was written."""
        with self._recorder.turn:
            self._recorder.sandbox.look()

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
                self._steps.open.append(Open(Finish(), Returned()))
                self._answered = time.monotonic()
                return ""
            if name == "UserPromptSubmit":
                self._commit()
                self._recorder.perform(Say(str(given)), AGENT, driver, lambda _: Returned(), Returned())
                driver.directory.before_prompt()
            else:
                self._steps.open.append(direct.tool_step(tool, given, failed=name != "PostToolUse"))
            self._commit()
        self._going.wait()
        with self._turn():
            self._commit()
            notes, self._unread = self._unread, []
            return "\n\n".join(notes)

    def _commit(self) -> None:
        """Commit the open steps, then the notes. If that fails, the agent is ahead of its record, and must end."""
        try:
            self._steps.commit()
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
            if not (self._steps.open or self._steps.asking):
                self._commit()

    def hold(self, held: bool) -> None:
        self._going.clear() if held else self._going.set()

    def settle(self) -> None:
        # A request for a title may come before that for the prompt itself.
        if self._is_at_prompt() and not (self._steps.are_only_titles and self.agent.name):
            self._idle, self._rest = True, None
        self._commit()

    def rewound(self) -> None:
        self.is_rewound = True

    def leave(self) -> None:
        recorder = self._recorder
        try:
            if self._left.is_set():
                return
            if self._sign_in:
                self._sign_in.exchange(recorder)
            self._steps.wind_up(self._console.exit_code)
            self._commit()
            for key in self._steps.asking:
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
        return self._console.interactive and self._steps.end_at_a_prompt(self._was_asked)

    def _end(self, code: int | None) -> int:
        cause = "Contact with the agent was lost." if code is None else f"The agent exited with code {code}."
        failure = replies.failed(cause, "Fork an earlier step to continue from there.")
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
            self._passing.close()
