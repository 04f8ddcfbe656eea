"""Tree-GRPO in TRL, on the CPU and with no download: a network of a few thousand weights learns to type `touch a`."""

import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig

import shepherd as sp
from shepherd.integrations.trl import TreeGRPOTrainer
from shepherd.meta import Problem
from shepherd.testing import Scripted

torch.set_num_threads(1)
torch.manual_seed(0)
words = Tokenizer(models.WordLevel({"touch a\n": 0, "touch b\n": 1, "exit\n": 2, "?\n": 3}, unk_token="?\n"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="exit\n")
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
network = LlamaForCausalLM(LlamaConfig(vocab_size=4, initializer_range=0.1, **sizes))


@sp.task
def act(repo: sp.GitRepo) -> None:
    """Make the file a, and no other."""


def verify(leaf: sp.Run) -> float:
    return float([change.path for change in leaf.changes()] == ["a"])


# The trainer puts its policy in the place of the workspace's model.
with (
    tempfile.TemporaryDirectory() as out,
    tempfile.TemporaryDirectory() as root,
    sp.workspace(root, model=Scripted([])) as ws,
):
    config = GRPOConfig(
        Path(out),
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=1,
        max_steps=6,
        learning_rate=0.02,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    problems = [Problem("a", ws.prepare(act, ws.repo()), verify)]
    trainer = TreeGRPOTrainer(network, problems, config, tree={"siblings": 2, "max_turns": 2}, processing_class=tokenizer)
    trainer.train()
    print("Mean reward at each step:", [entry["reward"] for entry in trainer.state.log_history if "reward" in entry])
