"""One step, from its intent through its handlers and the sandbox to its commit."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Protocol

from shepherd.errors import Conflict, ShepherdError
from shepherd.history import diffs
from shepherd.history.trace import Trace
from shepherd.runtime.step import files
from shepherd.runtime.step.mcp_pipes import Pipes
from shepherd.runtime.tasks import servers
from shepherd.runtime.tasks.handlers import Handler, dispatch
from shepherd.sandbox.base import MOVE_AT_MOST, Backend
from shepherd.store.database import disk_error
from shepherd.store.store import Store
from shepherd.trace import codec, tree
from shepherd.trace.commit import Commit, Origin, State, few_changes, state, write_commit
from shepherd.trace.effects import EditFile, Effect, Finish, McpCall, Merge, ReadFile, Say, Shell, Start, WriteFile
from shepherd.trace.grants import Policy
from shepherd.trace.objects import Links, encode_record
from shepherd.trace.outcomes import Failed, Outcome, Returned, ShellResult

_IN_SANDBOX = (Shell, ReadFile, WriteFile, EditFile, Merge, McpCall)


class Actor(Protocol):
    """Whoever issues an effect: a task, or the user's hand."""

    @property
    def policy(self) -> Policy: ...

    def check(self) -> None:
        """Raise if no more may be done in this actor's name."""

    def time_left(self) -> float | None: ...


class Guest(Protocol):
    """A task process in the sandbox. It is `still` while it waits for us, and could move to new mounts."""

    still: bool


class Recorder:
    """Owns a run's sandbox and head. Whoever uses either holds `turn`.

    Calls of models, functions and tasks continue side by side, and take the turn only to commit.
    """

    def __init__(self, store: Store, backend: Backend, run: str, trace: Trace, first: Commit, start: Start) -> None:
        self.store, self.run, self.trace, self.start = store, run, trace, start
        self.turn = threading.RLock()
        self.batch = store.batch()
        self.sandbox = backend.sandbox(self.start, state(first).tree, state(trace.head), store.anchor(trace.head.id))
        if self.sandbox.proxy and backend.name == "overlay":
            from shepherd.sandbox.net import local  # Only a run with a network needs it.

            self.sandbox.services += local.services(start, self.sandbox.proxy)
        self.handlers: Sequence[Handler] = ()
        self.guests: set[Guest] = set()
        # Called with each new commit, while the turn is still held.
        self.listeners: list[Callable[[Commit], None]] = []
        # Whether the sandbox shows an earlier step than the head, to a body that is catching up.
        self.behind = False
        self.staging = False
        self._in_command: Actor | None = None

    def perform(
        self,
        effect: Effect,
        by: Origin,
        actor: Actor,
        call: Callable[[Effect], Outcome],
        answer: Outcome | None = None,
        key: str | None = None,
        took: float | None = None,
        *,
        reuse: Callable[[Effect, State | None], Commit | None] = lambda effect, before: None,
        rewind: Callable[[], State | None] | None = None,
        inside: Callable[[Effect], Outcome] | None = None,
    ) -> Commit:
        """Do an effect and commit it. `call` does those that are not the sandbox's.

        With an `answer`, nothing is done: it is committed as the outcome of the earlier intent `key`, which
        `took` so long. `reuse` finds a step that did the same from the same state. `rewind` gives the state that
        a veto goes back to, for a call that took steps of its own. `inside` does a command in the sandbox's place.
        """
        key, began, done, called = key or self.intend(effect, by), time.monotonic(), effect, False
        base: State | None = None  # What a veto goes back to.
        own: Outcome | None = None  # The outcome before any handler had it.
        same: Commit | None = None
        reached: set[str] = set()
        with ExitStack() as held:

            def take_turn() -> State:
                nonlocal base
                if base is None:
                    held.enter_context(self._staged(actor))
                    base = self.settle()
                return base

            def act(chosen: Effect) -> Outcome:
                nonlocal done, called, own, same
                done, called = chosen, True
                if not isinstance(chosen, _IN_SANDBOX):
                    same = reuse(chosen, None)
                    own = same.outcome if same else Returned() if isinstance(chosen, Say | Finish) else call(chosen)
                    return own
                before = take_turn().tree
                if same := reuse(chosen, self.sandbox.state):
                    self.sandbox.restore(self.batch, state(same), self.store.anchor(same.id))
                outcome: Outcome = same.outcome if same else inside(chosen) if inside else self._in_sandbox(chosen, actor)
                reached.update(() if same else _contact(outcome))
                if isinstance(chosen, McpCall) and self.sandbox.proxy:
                    reached.update(_contact(ShellResult(notes=self.sandbox.proxy.take())))
                after, head = self._capture().tree, self.trace.head
                return (own := outcome._bound(lambda: diffs.staged(self.batch, head, before, after)))

            def undo() -> None:
                if rewind and called:
                    take_turn()
                if base is not None:
                    earlier = rewind() if rewind else None
                    self.sandbox.restore(self.batch, earlier or base, self.store.anchor(self.trace.head.id))

            try:
                outcome = answer or dispatch(() if isinstance(effect, Finish) else self.handlers, effect, act, undo)
                if base is None:
                    held.enter_context(self._staged(actor))
                    base = self._capture()
                actor.check()
            except BaseException:
                self._abandon(key, effect, actor)
                raise
            wrote = base.tree != state(self.trace.head).tree
            by = by._replace(before=base.tree if wrote else None, child=by.child if called else None)
            by = by._replace(handled=(answer is None and outcome is not own) or None, reused=same is not None or None)
            by = by._replace(reached=sorted(reached - _contact(outcome)) or None)
            return self._commit(done, outcome, by, key, time.monotonic() - began if took is None else took, effect)

    @contextmanager
    def _staged(self, actor: Actor) -> Iterator[None]:
        """The turn, for work that may leave the sandbox ahead of the head."""
        with self.turn:
            actor.check()
            if self.staging:
                raise ShepherdError("A handler cannot add a step to the run that it guards.", "Pass it to proceed().")
            self.staging = True
            try:
                self.come_back()
                yield
            except BaseException as error:
                self.reset()
                if isinstance(error, OSError):
                    raise disk_error(error, self.store.directory) from error
                raise
            finally:
                self.staging = False

    def staged_tree(self) -> str | None:
        """For one of this run's handlers, after `proceed`: the tree with the write that awaits its verdict."""
        if not self.turn.acquire(blocking=False):
            return None
        try:
            return self.sandbox.state.tree if self.staging else None
        finally:
            self.turn.release()

    def _in_sandbox(self, effect: Shell | ReadFile | WriteFile | EditFile | Merge | McpCall, actor: Actor) -> Outcome:
        if isinstance(effect, Merge):
            try:
                merged = diffs.merged(self.store, self.batch, self.trace, self._capture().tree, effect)
            except Conflict as error:
                return Failed.of(error)
            self.sandbox.put(self.batch, merged)
            return Returned()
        self._in_command = actor
        try:
            actor.check()
            if isinstance(effect, McpCall):
                servers.require_sdk()
                from shepherd.runtime.step import mcp_client

                timeout = min(effect.timeout, actor.time_left() or effect.timeout)
                return mcp_client.perform(Pipes(self.sandbox, self.batch, effect.server, actor.policy, timeout), effect)
            if not isinstance(effect, Shell):
                return files.perform(self.sandbox, self.batch, effect, actor.policy)
            if (left := actor.time_left()) is not None:
                effect = replace(effect, timeout=min(left, effect.timeout or left))
            return self.sandbox.shell(self.batch, effect, actor.policy)
        finally:
            self._in_command = None

    def _capture(self) -> State:
        self.sandbox.dirty |= not all(guest.still for guest in self.guests)
        return self.sandbox.capture(self.batch)

    def settle(self) -> State:
        """The state as it is now, with what a body has written since the head."""
        if self.sandbox.dirty or not all(guest.still for guest in self.guests):
            self._capture()
            self.sandbox.release(may_move=False)
        return self.sandbox.state

    def intend(self, effect: Effect, by: Origin) -> str:
        key, links = f"{time.time_ns():020}", Links()
        with self.store.batch() as batch:
            intent = {"effect": codec.encode(effect, batch, links), "frame": by.frame}
            record = batch.put(encode_record(intent, links))
            with batch.publish():
                self.store.add_intent(self.run, key, record)
        return key

    def _abandon(self, key: str, effect: Effect, actor: Actor) -> None:
        """An intent stays only if its effect may have reached the world outside."""
        if not reaches_outside(effect, actor.policy):
            with suppress(ShepherdError):
                self.store.remove_intent(self.run, key)

    def _commit(self, effect: Effect, outcome: Outcome, by: Origin, key: str, took: float, issued: Effect) -> Commit:
        head, after = self.trace.head, self.sandbox.state
        oid, data = write_commit(
            self.batch, head, effect, outcome, after, by, time=time.time(), duration=took, issued=issued
        )
        paths = few_changes(Commit(self.batch, oid, data), head)
        with self.batch.publish():
            self.store.index_commit(oid, head.id, head.step + 1, self.run, self.sandbox.anchor)
            self.store.index_paths(oid, paths)
            self.store.set_head(self.run, oid)
            self.store.remove_intent(self.run, key)
        commit = self._advance(Commit(self.store.objects, oid, data))
        self.sandbox.release(may_move=all(guest.still for guest in self.guests))
        return commit

    def _advance(self, commit: Commit) -> Commit:
        self.trace = self.trace.plus(commit)
        for listener in self.listeners:
            listener(commit)
        return commit

    def require(self, target: Commit) -> None:
        """Raise unless the store has all that going from the head to `target` will read.

        What cached layers hold is not read, and so is checked only as far as a small revert would rewrite it.
        """
        objects, wanted, now = self.store.objects, state(target), state(self.trace.head).tree
        for oid in filter(None, (wanted.shell, wanted.processes)):
            objects.require(oid)
        differences = tree.differences(objects, now, wanted.tree)
        anchor = self.store.anchor(target.id)
        if anchor and self.sandbox.has_layers(anchor) and objects.has(anchor):
            few = list(islice(differences, MOVE_AT_MOST))
            differences = chain(few if len(few) < MOVE_AT_MOST else (), tree.differences(objects, anchor, wanted.tree))
        for _, before, after in differences:
            if after and after.kind in (tree.FILE, tree.LINK) and (before is None or before.id != after.id):
                objects.require(after.id)

    def adopt(self, commit: Commit) -> None:
        """Take a recorded child of the head as the next step."""
        self.store.set_head(self.run, commit.id)
        self._advance(commit)
        self.behind = True

    def show(self, commit: Commit, top: str | None = None) -> None:
        """Put the files of an earlier step in view. Its processes are not brought back."""
        shown = State(top or state(commit).tree, state(commit).shell)
        self.sandbox.restore(self.batch, shown, self.store.anchor(commit.id))
        self.behind = True

    def come_back(self) -> None:
        if self.behind:
            self.behind = False
            self.sandbox.restore(self.batch, state(self.trace.head), self.store.anchor(self.trace.head.id))

    def interrupt(self, spare: Actor | None) -> None:
        """From any thread: end the command that is running, unless it is `spare`'s."""
        if self._in_command not in (None, spare):
            self.sandbox.abort()

    def reset(self) -> None:
        """End all that runs, and drop all that is not committed."""
        self.sandbox.dirty |= self.sandbox.state != state(self.trace.head)
        self.sandbox.down()
        self.behind = True
        self.come_back()
        self.batch.abandon()


def _contact(outcome: Outcome) -> set[str]:
    notes = outcome.notes if isinstance(outcome, ShellResult) else ()
    return {note["host"] for note in notes if note.get("kind") == "contact"}


def unless_failed(commit: Commit) -> Commit:
    if isinstance(outcome := commit.outcome, Failed):
        raise outcome.exception()
    return commit


def reaches_outside(effect: Effect, policy: Policy) -> bool:
    """Whether an effect can do something that no revert takes back."""
    return bool(policy.hosts) if isinstance(effect, Shell | McpCall) else effect.kind == "function"
