"""CooperBench (arXiv 2601.13295): two features of one repository, built by one agent or by two at once."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import shepherd as sp
from shepherd.meta.policies import Policy, rules
from shepherd.meta.supervisor import supervise

MODES = ("solo", "unsupervised", "supervised")


class Feature(NamedTuple):
    number: int
    description: str
    tests: bytes  # A patch.


@dataclass(frozen=True)
class Result:
    """One pair in one mode. `passed` has a verdict for each feature. `conflict` is whether two agents' work had one."""

    task: str
    features: tuple[int, int]
    mode: str
    passed: tuple[bool, bool]
    conflict: bool
    run: sp.Run
    workers: Sequence[sp.Run]
    error: str | None = None


@sp.task(max_steps=200)
def implement(repo: sp.GitRepo, features: list[str]) -> None:
    """Implement each of `features` in the repository. Other people may be changing it too, so keep your edits small."""


def tasks(dataset: str | os.PathLike[str]) -> dict[str, list[Feature]]:
    """The features under `REPOSITORY/taskN/featureN`, by task."""
    found: dict[str, list[Feature]] = {}
    for path in sorted(Path(dataset).glob("*/task*/feature*/feature.md")):
        if (number := path.parent.name.removeprefix("feature")).isdigit():
            if not (tests := path.with_name("tests.patch")).is_file():
                raise sp.ShepherdError(f"{tests} is missing.", "Fetch the data set again.")
            feature = Feature(int(number), path.read_text("utf-8-sig", "replace"), tests.read_bytes())
            found.setdefault(path.parents[1].relative_to(dataset).as_posix(), []).append(feature)
    if not found:
        raise sp.ShepherdError(f"{dataset} holds no CooperBench task.", "Give the folder that holds REPOSITORY/taskN/.")
    return {name: sorted(features) for name, features in found.items()}


def run(
    dataset: str | os.PathLike[str],
    bases: str | os.PathLike[str],
    model: sp.Model | str,
    *,
    test: str = "python3 -m pytest -q",
    modes: Sequence[str] = MODES,
    policy: Policy | sp.Model | str = rules,
    limit: int | None = None,
) -> Iterator[Result]:
    """Every pair of features, or the first `limit` of each task, in each mode.

    `bases/REPOSITORY/taskN` is a task's repository before any feature, ready for `test FILE...` with no network.
    """
    if unknown := set(modes) - set(MODES):
        raise sp.ShepherdError(f"There is no mode {min(unknown)!r}.", f"There are: {', '.join(MODES)}.")
    for name, features in tasks(dataset).items():
        if not (base := Path(bases, name)).is_dir():
            raise sp.ShepherdError(f"{base} is missing.", f"Put there the repository that {name} starts from.")
        with sp.workspace(base, model=model) as ws:
            verdicts: dict[tuple[str, int], bool] = {}
            for pair, mode in itertools.product(itertools.islice(itertools.combinations(features, 2), limit), modes):
                groups = [pair] if mode == "solo" else [[feature] for feature in pair]
                workers = [ws.prepare(implement, ws.repo(), [one.description for one in group]) for group in groups]
                merged, conflict, error = _build(ws, workers, mode, policy)
                diff = merged.diff()
                for feature in pair:
                    if (diff, feature.number) not in verdicts:
                        verdicts[diff, feature.number] = _passes(ws, merged, feature, test)
                passed = verdicts[diff, pair[0].number], verdicts[diff, pair[1].number]
                for one in (merged, *workers):
                    one.close()
                yield Result(name, (pair[0].number, pair[1].number), mode, passed, conflict, merged, workers, error)


def _build(
    ws: sp.Workspace, workers: list[sp.Run], mode: str, policy: Policy | sp.Model | str
) -> tuple[sp.Run, bool, str | None]:
    """The run with the pair's work, whether they conflicted, and the first error of a worker or of the policy."""
    if mode == "supervised":
        try:
            merged, _, decisions = supervise(ws, workers, policy)
        except sp.ShepherdError as error:
            return ws.open(), False, error.cause
        conflict = any(situation.kind == "conflict" for situation, _ in decisions)
    else:
        merged, conflict = ws.open(), False
        for worker in [worker.resume() for worker in workers]:
            try:
                merged.merge(worker.wait())
            except sp.Conflict:
                conflict = True
    failed = [worker for worker in workers if worker.error]
    if len(failed) == len(workers) and all(len(worker.trace) == 1 for worker in workers):
        raise failed[0].error or AssertionError  # The model cannot be reached, which is no score of its.
    return merged, conflict, next((worker.error.cause for worker in failed if worker.error), None)


def _passes(ws: sp.Workspace, merged: sp.Run, feature: Feature, test: str) -> bool:
    """In a throwaway fork, with the test files as the base has them and the feature's patch on top."""
    paths = [os.fsdecode(path) for path in re.findall(rb"^\+\+\+ b/([^\t\r\n]+)", feature.tests, re.MULTILINE)]
    fork = merged.fork()
    try:
        for change in merged.changes():
            if change.path in paths and change.kind == "added":
                fork.sh(f"rm {shlex.quote(change.path)}")
            elif change.path in paths:
                fork.write(change.path, merged.trace[0].read(change.path))
        fork.write(".tests.patch", feature.tests)
        if (applied := fork.sh("git apply .tests.patch")).exit_code:
            cause = f"The tests of feature {feature.number} do not apply to {ws.root}: {applied.stderr.strip()}"
            raise sp.ShepherdError(cause, "Check that it is the task's base, and that Git is installed.")
        named = [path for path in paths if "test" in os.path.basename(path)]
        return fork.sh(f"{test} {shlex.join(named)}", timeout=1800).exit_code == 0
    finally:
        fork.discard()
