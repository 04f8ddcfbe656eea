"""Trees as training data: the very token ids that the server saw and sampled, never tokenized again."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypedDict

import shepherd as sp
from shepherd.meta.trees import Rollout, Tree


class Sample(TypedDict):
    """One sequence. The four lists are of one length, and `logprobs` and `advantages` are 0 where `loss_mask` is."""

    problem: str
    run: str
    fork: int
    reward: float
    input_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    advantages: list[float]


def samples(trees: Iterable[Tree]) -> Iterator[Sample]:
    """Every sampled token is unmasked in exactly one sample. Prompts, tool output and a sibling's prefix are masked."""
    for tree in trees:
        if len(models := {getattr(turn.effect, "model", "") for leaf in tree.leaves for turn in leaf.turns}) > 1:
            cause = f"The rollouts of {tree.problem.name} call {' and '.join(sorted(models))}, and any may be the policy."
            raise sp.ShepherdError(cause, "Give it to rollouts() as model=, or to the task.")
        for leaf in tree.leaves:
            if leaf.reward is not None:
                yield from _sequences(tree.problem.name, leaf, leaf.reward)


def _sequences(problem: str, leaf: Rollout, reward: float) -> Iterator[Sample]:
    """Turns join into one sequence for as long as each prompt extends the ids before it."""
    row: Sample | None = None
    for commit, advantage in zip(leaf.turns, leaf.advantages, strict=True):
        details = commit.outcome.details
        if why := details.get("tokens_missing"):
            logging.getLogger("shepherd").warning("Step %d of %s is left out: %s", commit.step, leaf.run.name, why)
        if why or commit.usage.output_tokens == 0:
            continue
        prompt, sampled, logprobs = (details.get(key) for key in ("prompt_token_ids", "token_ids", "logprobs"))
        if prompt is None or sampled is None or logprobs is None or len(sampled) != len(logprobs):
            hint = 'Give the task settings={"tokens": True}, and serve the model with vLLM, SGLang or llama.cpp.'
            raise sp.ShepherdError(f"Step {commit.step} of {leaf.run.name} has no token ids with log-probabilities.", hint)
        if row and prompt[: len(row["input_ids"])] != row["input_ids"]:
            yield row
            row = None
        row = row or Sample(
            problem=problem,
            run=leaf.run.id,
            fork=leaf.fork,
            reward=reward,
            input_ids=[],
            loss_mask=[],
            logprobs=[],
            advantages=[],
        )
        read = len(prompt) - len(row["input_ids"])
        row["input_ids"] = [*prompt, *sampled]
        row["loss_mask"] += [0] * read + [1] * len(sampled)
        row["logprobs"] += [0.0] * read + [float(one) for one in logprobs]
        row["advantages"] += [0.0] * read + [advantage] * len(sampled)
    if row:
        yield row


def write_samples(trees: Iterable[Tree], path: str | os.PathLike[str]) -> int:
    """Write `samples(trees)` as JSON Lines or Parquet, by the file's suffix. Gives how many there were."""
    target = Path(path)
    write = {".jsonl": _json_lines, ".parquet": _parquet}.get(target.suffix.lower())
    if write is None:
        raise sp.ShepherdError(f"{target.name} names no known format.", "End the name in .jsonl or .parquet.")
    temporary = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        count = write(samples(trees), temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise sp.ShepherdError(f"Cannot write {target}: {error}.", "Choose another place.") from None
    finally:
        if temporary.exists():
            temporary.unlink()
    return count


def _json_lines(rows: Iterator[Sample], path: Path) -> int:
    with open(path, "w", encoding="utf-8") as file:
        return sum(bool(file.write(json.dumps(row) + "\n")) for row in rows)


def _parquet(rows: Iterator[Sample], path: Path) -> int:
    try:
        import pyarrow as arrow
        from pyarrow import parquet
    except ImportError:
        raise sp.ShepherdError("Parquet needs pyarrow.", "Install Shepherd's `data` extra, or write .jsonl.") from None
    lists = {"input_ids": "int32", "loss_mask": "int8", "logprobs": "float64", "advantages": "float64"}
    columns = {"problem": "string", "run": "string", "fork": "int32", "reward": "float64"}
    schema = arrow.schema(columns | {name: arrow.list_(arrow.type_for_alias(kind)) for name, kind in lists.items()})
    count = 0
    with parquet.ParquetWriter(path, schema) as writer:
        while some := list(islice(rows, 512)):
            writer.write_table(arrow.Table.from_pylist(some, schema))
            count += len(some)
    return count
