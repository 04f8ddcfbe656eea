"""Tree rollouts: several roots for each problem, and siblings that fork from a root at chosen turns."""

import logging
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from random import Random
from typing import Any, Literal, TypedDict, Unpack, overload

import shepherd as sp
from shepherd.meta import scores
from shepherd.meta.fork_points import Chooser, at_random
from shepherd.meta.trees import Problem, Rollout, Tree, credit, total

_Played = tuple[sp.Run, scores.Score | None, str | None]


class _Options(TypedDict, total=False):
    roots: int
    forks: int
    siblings: int
    choose: Chooser
    model: sp.Model | str | None
    max_turns: int | None
    max_tokens: int | None
    budget: int | None
    normalize: bool
    seed: int | None
    parallel: int | None
    executor: Executor | None


@overload
def rollouts(problems: Iterable[Problem], *, stream: Literal[False] = False, **options: Unpack[_Options]) -> list[Tree]: ...
@overload
def rollouts(
    problems: Iterable[Problem], *, stream: Literal[True], **options: Unpack[_Options]
) -> Generator[Tree, None, None]: ...
def rollouts(
    problems: Iterable[Problem],
    *,
    roots: int = 4,
    forks: int = 1,
    siblings: int = 4,
    choose: Chooser = at_random,
    model: sp.Model | str | None = None,
    max_turns: int | None = None,
    max_tokens: int | None = None,
    budget: int | None = None,
    normalize: bool = True,
    seed: int | None = None,
    parallel: int | None = None,
    executor: Executor | None = None,
    stream: bool = False,
) -> list[Tree] | Generator[Tree, None, None]:
    """Grow and score a tree for each problem. With `forks=0` it is flat GRPO.

    Each root gets `siblings` at each of its `forks` fork points. `max_turns` and `max_tokens` bound the way from the
    start to any leaf. No tree is begun once `budget` is spent. Both count generated tokens. `parallel` is how many
    rollouts are under way at once: 16, or 1,024 with an `executor`. With `stream`, it yields each tree as that finishes.
    """
    counts = {"roots": roots, "forks": forks, "siblings": siblings}
    limits = {"max_turns": max_turns, "max_tokens": max_tokens, "budget": budget, "parallel": parallel}
    for name, value in (counts | {name: value for name, value in limits.items() if value is not None}).items():
        least = 0 if name in ("forks", "siblings") else 1
        if not isinstance(value, int) or value < least:
            raise sp.ShepherdError(f"{name}={value!r} is not a count.", f"Give a whole number from {least} up.")
    if not callable(choose):
        raise sp.ShepherdError(f"choose={choose!r} is not a function.", "Give at_random, by_entropy or by_agent(ws).")
    if not isinstance(problems, Iterable):
        raise sp.ShepherdError(f"{problems!r:.80} is not a list of problems.", "Give [Problem(...)], even for one.")
    width, waiting = parallel or (1024 if executor else 16), iter(problems)
    trees: dict[int, Tree] = {}  # Those that are under way, by their place among the problems.
    going: dict[Future[_Played], tuple[int, Rollout, int]] = {}
    costs: list[int] = []  # Of the trees that are whole.

    def begin(number: int, at: sp.Commit, fork: int, *place: int) -> Rollout:
        problem = trees[number].problem
        rollout = Rollout(problem.start.fork(at), fork)
        prefix = _replies(trees[number].roots[place[0]].run, problem.start.head.step, at.step) if len(place) > 1 else []
        spent = total(_length(commit.outcome) for commit in prefix) or 0
        referee = _Referee(None if seed is None else f"{seed} {number} {place}", max_turns, max_tokens, len(prefix), spent)
        going[pool.submit(_play, rollout.run, problem.verify, model, referee)] = number, rollout, at.step
        return rollout

    def affordable() -> bool:
        """Trees that are under way are taken to cost as much as the others did."""
        if budget is None or not (trees or costs):
            return True
        return bool(costs) and sum(costs) / len(costs) * (len(trees) + len(costs)) < budget

    def branch(number: int, root: Rollout) -> None:
        index = next(index for index, other in enumerate(trees[number].roots) if other is root)
        turns = sorted(set(choose(root, forks, Random(None if seed is None else f"{seed} {number} {index}"))))
        for turn in turns:
            if turn not in range(len(root.turns)):
                raise sp.ShepherdError(f"{turn!r} is not a turn of {root.run.name}.", "Choose among its `turns`, from 0.")
            at = root.run.trace[root.turns[turn].step - 1]
            root.siblings += [begin(number, at, turn, index, turn, k) for k in range(siblings)]

    def grow() -> Generator[tuple[int, Tree], None, None]:
        nonlocal waiting
        scored, first_error, warned = False, None, set[str]()
        with ExitStack() as stack:
            stack.enter_context(nullcontext() if executor else pool)
            stack.callback(_call_off, going)
            while True:
                while len(going) < width and affordable() and (problem := next(waiting, None)) is not None:
                    head, number = _head(problem), len(trees) + len(costs)
                    trees[number] = Tree(problem, [])
                    trees[number].roots += [begin(number, head, 0, index) for index in range(roots)]
                if not going:
                    break
                for future in wait(going, return_when=FIRST_COMPLETED).done:
                    number, rollout, since = going.pop(future)
                    _record(rollout, future, since, model, counted=bool(budget or max_tokens))
                    tree, scored = trees[number], scored or rollout.reward is not None
                    if forks and siblings and rollout.reward is not None and any(root is rollout for root in tree.roots):
                        branch(number, rollout)
                    if all(number != other for other, _, _ in going.values()):
                        credit(tree.roots, normalize)
                        _warn_of_no_turns(tree, model, warned)
                        costs.append(tree.tokens or 0)
                        first_error = tree.roots[0].error if number == 0 else first_error
                        if budget and len(costs) >= 8 and not any(costs):  # Or an endless supply would never end.
                            waiting = iter(())
                        yield number, trees.pop(number)
        if costs and not scored:
            raise sp.ShepherdError(f"No rollout got a score. The first failed so: {first_error}", "Fix that, and try again.")

    def as_they_finish() -> Generator[Tree, None, None]:
        with closing(grow()) as grown:
            yield from (tree for _, tree in grown)

    pool = executor or ThreadPoolExecutor(width)
    return as_they_finish() if stream else [tree for _, tree in sorted(grow(), key=lambda pair: pair[0])]


def _head(problem: Problem) -> sp.Commit:
    hint = "Give Problem(name, ws.prepare(task, ...), verify)."
    if not (isinstance(problem, Problem) and isinstance(problem.start, sp.Run) and callable(problem.verify)):
        raise sp.ShepherdError(f"{problem!r:.80} is not a problem.", hint)
    if problem.start.status in ("open", "running", "finished"):
        raise sp.ShepherdError(f"The problem {problem.name} starts from a run that is {problem.start.status}.", hint)
    return problem.start.head


def _call_off(going: dict[Future[_Played], tuple[int, Rollout, int]]) -> None:
    """After Ctrl-C or an error, nothing is left running."""
    for _, rollout, _ in [entry for future, entry in going.items() if not future.cancel()]:
        with suppress(sp.ShepherdError):
            rollout.run.stop()


def _length(reply: sp.Reply) -> int | None:
    return len(reply.details["token_ids"]) if "token_ids" in reply.details else reply.usage.output_tokens


def _replies(run: sp.Run, after: int, last: int | None = None) -> list[sp.Commit]:
    steps = run.trace[after + 1 : None if last is None else last + 1]
    return [commit for commit in steps if isinstance(commit.outcome, sp.Reply)]


def _policy(run: sp.Run, model: sp.Model | str | None) -> str | None:
    """The name of the model that is being trained: the one given, or the task's. `None` if the trace does not tell."""
    if model is not None:
        return model if isinstance(model, str) else model.name
    start = run.trace[0].effect
    task = (start.task if isinstance(start, sp.Start) else None) or {}
    calls = (commit.effect for commit in reversed(_replies(run, 0)) if commit.task == task.get("name"))
    turns = (call.model for call in calls if isinstance(call, sp.ModelCall) and call.purpose == "turn")
    return next(turns, None) or task.get("model")


def _record(rollout: Rollout, future: Future[_Played], since: int, model: sp.Model | str | None, counted: bool) -> None:
    try:
        rollout.run, score, rollout.error = future.result()
        if score is not None:
            rollout.reward, rollout.feedback = float(score), score.feedback
    except Exception as error:
        rollout.error = str(sp.Failed.of(error))
    policy = _policy(rollout.run, model)
    rollout.turns = [turn for turn in _replies(rollout.run, since) if policy in (None, getattr(turn.effect, "model", None))]
    rollout.tokens = total(_length(commit.outcome) for commit in rollout.turns)
    if counted and rollout.tokens is None:
        raise sp.ShepherdError("The model does not say how many tokens it generates.", "Limit rollouts with max_turns.")


def _warn_of_no_turns(tree: Tree, model: sp.Model | str | None, warned: set[str]) -> None:
    """A root with a score and no turn looks sound, and trains nothing. Each cause is told once."""
    for run in (root.run for root in tree.roots if root.reward is not None and not root.turns):
        called = sorted({getattr(commit.effect, "model", "") for commit in _replies(run, tree.problem.start.head.step)})
        why = "It made no model call that Shepherd saw. A client must keep the key and the base URL that it is given."
        if called:
            why = f"It called {' and '.join(called)}, and the policy is {_policy(run, model)}. Use that name in its calls."
        if why not in warned:
            warned.add(why)
            logging.getLogger("shepherd").warning(
                "%s has no turns, so it gets no siblings and no samples. %s", run.name, why
            )


@dataclass
class _Referee:
    """The handler of a rollout's model calls. A task's own budgets would start afresh in each sibling."""

    seed: str | None
    max_turns: int | None
    max_tokens: int | None
    turns: int
    tokens: int
    trouble: str | None = None
    on_duty: bool = True

    def __call__(self, effect: sp.ModelCall, proceed: Callable[[sp.Effect], Any]) -> Any:
        if not self.on_duty:
            return proceed(effect)
        for name, used, limit in (("max_turns", self.turns, self.max_turns), ("max_tokens", self.tokens, self.max_tokens)):
            if limit and used >= limit:
                return sp.Failed.of(sp.Exhausted(f"The rollout reached its {name} of {limit}.", "Resume it to continue."))
        if self.seed is not None:
            effect = replace(
                effect, settings=effect.settings | {"seed": Random(f"{self.seed} {self.turns}").getrandbits(31)}
            )
        self.turns += 1
        try:
            outcome = proceed(effect)
        except Exception as error:
            self.trouble = str(sp.Failed.of(error))
            raise
        if isinstance(outcome, sp.Reply):
            self.tokens += _length(outcome) or 0
        elif not outcome.denied and not isinstance(outcome.exception(), sp.Exhausted):
            self.trouble = str(outcome)
        return outcome


def _play(run: sp.Run, verify: Callable[[sp.Run], object], model: sp.Model | str | None, referee: _Referee) -> _Played:
    """One rollout, wherever the executor puts it. An agent that fails by its own doing is scored like any other."""
    shared = referee.turns
    try:
        with sp.handle(sp.ModelCall, referee, required=False):
            run.resume(model=model).wait()
        referee.on_duty = False
        if (status := run.status) not in ("finished", "exhausted", "failed") or (status == "failed" and referee.trouble):
            return run, None, referee.trouble or f"The run was {status}."
        if status == "failed" and referee.turns == shared:  # It did not get as far as its model.
            return run, None, str(run.error)
        leaf = scores.throwaway(run)
        try:
            reward: object = verify(leaf)
        except Exception as error:
            return run, None, f"The verifier failed. {sp.Failed.of(error)}"
        finally:
            leaf.discard()
        if (score := scores.read(reward)) is None:
            return run, None, f"The verifier gave {reward!r:.60}, which is not a number."
        return run, score, None
    finally:
        run.close()
