"""Tree-GRPO in TRL. The rollouts and their advantages are Shepherd's; the loss and the training loop are TRL's."""

import inspect
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import shepherd as sp
from shepherd.integrations.policy import Policy
from shepherd.meta import Problem, avg_at_k, rollouts, samples
from shepherd.meta.training_data import Sample

try:
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
except ImportError as error:
    raise sp.ShepherdError(f"This trainer needs {error.name}.", "Install Shepherd's `trl` extra.") from None

__all__ = ["TreeGRPOTrainer"]

_OURS = ("reward_funcs", "train_dataset", "eval_dataset", "tools", "rollout_func", "environment_factory")


def _verifier(**_: Any) -> list[float]:
    """TRL insists on a reward function."""
    raise sp.ShepherdError("Rewards come from each problem's verifier.", "Use rollouts() to evaluate.")


class TreeGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` whose prompts are `problems`, and whose completions are trees of rollouts in sandboxes.

    `args.num_generations` is the number of roots. `tree` has other options of `rollouts`, such as `siblings`, and
    `chat` is as in `Policy`. Other arguments go to TRL.
    """

    def __init__(
        self,
        model: Any,
        problems: Sequence[Problem],
        args: Any = None,
        *,
        tree: Mapping[str, Any] | None = None,
        chat: bool | None = None,
        command_timeout: float = 60.0,
        **kwargs: Any,
    ) -> None:
        args = args or GRPOConfig("tree-grpo")
        self._problems, self._tree = list(problems), dict(tree or {})
        _require(self._problems, args, self._tree, kwargs)
        args.disable_dropout = True  # It would change the probabilities that were sampled from.
        dataset = Dataset.from_dict({"prompt": [str(number) for number in range(len(self._problems))]})
        super().__init__(model, reward_funcs=_verifier, args=args, train_dataset=dataset, **kwargs)
        self.policy = Policy(
            (self.model, self.processing_class),
            chat=chat,
            temperature=args.temperature,
            max_new_tokens=args.max_completion_length or 512,
            command_timeout=command_timeout,
        )
        self.samples: list[Sample] = []  # Of the latest trees.
        self._batches: list[dict[str, Any]] = []

    def _prepare_inputs(self, prompts: list[dict[str, str]]) -> dict[str, Any]:
        """TRL's own needs one row for each prompt. A tree has as many as it grew, so they are dealt out here."""
        steps = self.args.steps_per_generation
        if not self._batches or self._step % (steps * self.num_iterations) == 0:
            self.samples = self._grow([self._problems[int(one["prompt"])] for one in prompts[:: self.num_generations]])
            count = sum(sum(row["loss_mask"]) for row in self.samples)
            self._batches = [self._batch(self.samples[first::steps], count) for first in range(steps)]
        batch: dict[str, Any] = self._batches[self._step % steps]
        return batch

    def _grow(self, problems: list[Problem]) -> list[Sample]:
        seed = Random(f"{self.args.seed} {self.state.global_step} {self._step}").getrandbits(32)
        self.model.eval()
        try:
            trees = rollouts(problems, model=self.policy, roots=self.num_generations, seed=seed, **self._tree)
        finally:
            self.model.train()
        if not (rows := list(samples(trees))):
            raise sp.ShepherdError("The policy generated nothing in a whole step.", "See that its prompts fit its context.")
        leaves, metrics = [leaf for tree in trees for leaf in tree.leaves], self._metrics["train"]
        metrics["reward"].append(avg_at_k(trees))
        metrics["rollouts"].append(len(leaves))
        metrics["rollouts/unscored"].append(sum(leaf.reward is None for leaf in leaves))
        metrics["rollouts/tokens"].append(sum(tree.tokens or 0 for tree in trees))
        for tree in trees:
            tree.discard()
        return rows

    def _batch(self, rows: Sequence[Sample], count: int) -> dict[str, Any]:
        """Each row's first token is its prompt, and the `tool_mask` hides all the rest that the policy did not sample."""
        if not rows:  # There were fewer rows than steps.
            rows = [self.samples[0].copy()]
            rows[0]["loss_mask"] = [0] * len(rows[0]["loss_mask"])
        width = max(len(row["input_ids"]) for row in rows)

        def padded(column: list[list[Any]]) -> Any:
            return torch.tensor([one + [0] * (width - len(one)) for one in column], device=self.accelerator.device)

        ids, present = padded([row["input_ids"] for row in rows]), padded([[1] * len(row["input_ids"]) for row in rows])
        batch = {
            "prompt_ids": ids[:, :1],
            "prompt_mask": present[:, :1],
            "completion_ids": ids[:, 1:],
            "completion_mask": present[:, 1:],
            "tool_mask": padded([row["loss_mask"] for row in rows])[:, 1:],
            "advantages": padded([row["advantages"] for row in rows])[:, 1:],
            "old_per_token_logps": padded([row["logprobs"] for row in rows])[:, 1:],
            "num_items_in_batch": torch.tensor(count, device=self.accelerator.device),
        }
        if self.beta:
            with torch.no_grad():
                batch["ref_per_token_logps"] = self._get_per_token_logps_and_entropies(
                    self.ref_model, ids, present, width - 1
                )[0]
        return batch


def _require(problems: list[Problem], args: Any, tree: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
    wanted = args.generation_batch_size // args.num_generations
    if len(problems) < wanted or not all(isinstance(problem, Problem) for problem in problems):
        hint = "Give more of Problem(name, start, verify), or lower the batch size."
        raise sp.ShepherdError(f"Each step takes {wanted} problems, and {len(problems)} were given.", hint)
    known = inspect.signature(rollouts).parameters.keys() - {"problems", "model", "roots", "seed", "stream"}
    if unknown := tree.keys() - known:
        raise sp.ShepherdError(f"`tree` has no option {min(unknown)}.", f"It has: {', '.join(sorted(known))}.")
    unsupported = {name: kwargs.get(name) is not None for name in _OURS} | {
        "use_vllm": args.use_vllm,
        "several processes": args.world_size > 1,
        "top_p, top_k, min_p or repetition_penalty": args.top_p < 1
        or args.top_k
        or args.min_p
        or args.repetition_penalty != 1,
        "beta with PEFT": args.beta and kwargs.get("peft_config"),
        "log_completions": args.log_completions,
        "options that need one advantage for a whole sequence": args.importance_sampling_level != "token"
        or args.off_policy_mask_threshold is not None
        or args.loss_type in ("vespo", "luspo"),
    }
    if name := next((name for name, used in unsupported.items() if used), None):
        raise sp.ShepherdError(
            f"TreeGRPOTrainer does not take {name}.", "Leave that out. See docs/rollouts.md#what-it-refuses."
        )
