"""Attempts at Harbor tasks by Shepherd's own agent, kept in a folder so that a job can resume."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import shepherd as sp
from shepherd.integrations import harbor
from shepherd.integrations.harbor_folder import Folder
from shepherd.meta import Problem, rollouts
from shepherd.meta.journal import Journal, fingerprint

_LAYOUT = {"attempt": {"run": str, "reward": int | float, "output": str}}


class Attempt(NamedTuple):
    """`output` is the end of what the verifier printed."""

    run: str
    reward: float | None
    error: str | None
    output: str


def attempts(
    ws: sp.Workspace,
    folders: Sequence[Folder],
    model: str,
    *,
    count: int,
    images: str | None,
    max_turns: int | None,
    parallel: int,
    journal: str | None,
) -> Iterator[tuple[Folder, Attempt]]:
    """`count` for each task: first those in the journal, then the others as they end.

    One that got no score is made again, and so are all those of a task whose files have changed.
    """
    record = Journal(journal, fingerprint([model, max_turns]), _LAYOUT, "the model or --max-turns")
    missing: dict[Path, list[str]] = {}
    for folder in folders:
        digest = folder.digest()
        for key in (f"attempt {folder.path.name} {digest} {number}" for number in range(count)):
            if entry := record.entries.get(key):
                yield folder, Attempt(entry["run"], entry["reward"], None, entry["output"])
            else:
                missing.setdefault(folder.path, []).append(key)
    todo = [folder for folder in folders if folder.path in missing]
    with ExitStack() as stack:
        problems, owners = [], {}
        for folder, problem in zip(todo, harbor.prepare(ws, todo, model, images, {}), strict=True):
            stack.callback(problem.start.discard)
            for key in missing[folder.path]:
                problems.append(Problem(key, problem.start, problem.verify))
                owners[problem.start, key] = folder
        trees = rollouts(problems, roots=1, forks=0, max_turns=max_turns, parallel=parallel, stream=True)
        for tree in stack.enter_context(closing(trees)):
            (root,) = tree.roots
            if root.reward is not None:
                record.add(tree.problem.name, {"run": root.run.name, "reward": root.reward, "output": root.feedback})
            yield (
                owners[tree.problem.start, tree.problem.name],
                Attempt(root.run.name, root.reward, root.error, root.feedback),
            )
