"""A small trainer: collect trees, take clipped policy-gradient steps, and save. `trl.py` does the same within TRL."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import shepherd as sp
from shepherd.integrations.policy import Policy  # First, as it says what to install.
from shepherd.meta import Problem, avg_at_k, rollouts, samples
from shepherd.meta.training_data import Sample

# isort: split
import torch

__all__ = ["Policy", "train"]


def train(
    policy: Policy,
    problems: Sequence[Problem],
    directory: str | os.PathLike[str],
    *,
    budget: int,
    batch: int = 4,
    learning_rate: float = 1e-6,
    clip: float = 0.2,
    epochs: int = 2,
    pass_tokens: int = 4096,
    save_every: int = 10,
    seed: int = 0,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Train until `budget` tokens have been generated, and give one entry for each step.

    A step grows trees for `batch` problems, with `options` as in `rollouts`, and takes `epochs` gradient steps on them,
    in passes of about `pass_tokens`. If `directory` has a checkpoint, training continues from that.
    """
    counts = {"budget": budget, "batch": batch, "epochs": epochs, "save_every": save_every, "len(problems)": len(problems)}
    if bad := [name for name, value in counts.items() if not isinstance(value, int) or value < 1]:
        raise sp.ShepherdError(f"{bad[0]} is {counts[bad[0]]!r}.", "Give a whole number from 1 up.")
    folder = Path(directory)
    folder.mkdir(parents=True, exist_ok=True)
    if saved := _checkpoints(folder):
        policy.load(saved[-1])
    optimizer = torch.optim.AdamW(policy.network.parameters(), lr=learning_rate, weight_decay=0.0)
    history: list[dict[str, Any]] = []
    if saved:
        optimizer.load_state_dict(torch.load(saved[-1] / "optimizer.pt", map_location=policy.device, weights_only=True))
        optimizer.param_groups[0]["lr"] = learning_rate
        history = json.loads((saved[-1] / "history.json").read_text())
    spent = history[-1]["tokens"] if history else 0
    while spent < budget:
        random = Random(f"{seed} {len(history)}")
        chosen = random.sample(problems, batch) if batch <= len(problems) else random.choices(problems, k=batch)
        trees = rollouts(chosen, model=policy, seed=random.getrandbits(32), **options)
        if not (rows := list(samples(trees))):
            raise sp.ShepherdError("The policy generated nothing in a whole step.", "See that its prompts fit its context.")
        spent += sum(tree.tokens or 0 for tree in trees)
        leaves = [leaf for tree in trees for leaf in tree.leaves]
        entry = {"step": len(history) + 1, "tokens": spent, "reward": avg_at_k(trees), "rollouts": len(leaves)}
        entry["unscored"] = sum(leaf.reward is None for leaf in leaves)
        for _ in range(epochs):
            entry |= _update(policy, optimizer, rows, clip, pass_tokens)
        history.append(entry)
        for tree in trees:
            tree.discard()
        if len(history) % save_every == 0 or spent >= budget:
            _save(policy, optimizer, history, folder)
        if on_step:
            on_step(entry)
    return history


def _passes(rows: Sequence[Sample], tokens: int) -> Iterator[list[Sample]]:
    some: list[Sample] = []
    for row in sorted(rows, key=lambda row: len(row["input_ids"])):
        if some and (len(some) + 1) * len(row["input_ids"]) > tokens:
            yield some
            some = []
        some.append(row)
    if some:
        yield some


def _update(
    policy: Policy, optimizer: torch.optim.Optimizer, rows: Sequence[Sample], clip: float, tokens: int
) -> dict[str, float]:
    """One step on the clipped objective, averaged over all sampled tokens. Gives the loss and the share clipped."""
    count, loss_sum, clipped = sum(sum(row["loss_mask"]) for row in rows), 0.0, 0.0
    for some in _passes([row for row in rows if any(row["advantages"])], tokens):
        width = len(some[-1]["input_ids"])
        columns: list[list[Any]] = [[row["input_ids"], row["loss_mask"], row["logprobs"], row["advantages"]] for row in some]
        ids, mask, old, advantage = (
            torch.tensor([one + [0] * (width - len(one)) for one in column], device=policy.device)
            for column in zip(*columns, strict=True)
        )
        # Padding comes last, where causal attention never looks. The logits at one place are for the next token.
        taken = mask[:, 1:].bool()
        logits = policy.network(input_ids=ids[:, :-1], use_cache=False).logits[taken].float() / policy.temperature
        ratio = (-torch.nn.functional.cross_entropy(logits, ids[:, 1:][taken], reduction="none") - old[:, 1:][taken]).exp()
        plain, bounded = (one * advantage[:, 1:][taken] for one in (ratio, ratio.clamp(1 - clip, 1 + clip)))
        loss: Any = -torch.minimum(plain, bounded).sum() / count
        loss.backward()
        loss_sum, clipped = loss_sum + loss.item(), clipped + int((bounded < plain).sum())
    torch.nn.utils.clip_grad_norm_(policy.network.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return {"loss": loss_sum, "clipped": clipped / count}


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("step-" + "[0-9]" * 6) if (path / "history.json").exists())


def _save(policy: Policy, optimizer: torch.optim.Optimizer, history: list[dict[str, Any]], folder: Path) -> None:
    """A checkpoint gets its name only once it is whole. The last two are kept."""
    shutil.rmtree(partial := folder / ".partial", ignore_errors=True)
    policy.save(partial)
    torch.save(optimizer.state_dict(), partial / "optimizer.pt")
    (partial / "history.json").write_text(json.dumps(history, indent=1))
    partial.rename(folder / f"step-{len(history):06}")
    for old in _checkpoints(folder)[:-2]:
        shutil.rmtree(old)
    _plot(history, folder / "reward.png")


def _plot(history: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([entry["tokens"] for entry in history], [entry["reward"] for entry in history], marker=".")
    axes.set(xlabel="tokens generated", ylabel="mean reward of the roots")
    figure.savefig(path, dpi=120)
