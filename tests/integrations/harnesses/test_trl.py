"""TRL itself, with a real network of a few thousand weights."""

from importlib.util import find_spec
from itertools import compress

import pytest
from support import need

import shepherd as sp
from shepherd.meta import Problem
from shepherd.testing import Scripted

pytestmark = pytest.mark.slow


@sp.task(model=Scripted([]))
def act(repo: sp.GitRepo) -> None:
    """Go."""


@pytest.fixture
def make(ws, tmp_path):
    need(find_spec("trl"), "the `trl` extra")
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import GRPOConfig

    from shepherd.integrations.trl import TreeGRPOTrainer

    torch.set_num_threads(1)
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"touch a\n": 0, "touch b\n": 1, "exit\n": 2, "?\n": 3}, unk_token="?\n"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="exit\n").save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=4, initializer_range=0.1, **sizes)).save_pretrained(tmp_path / "model")
    problem = Problem("a", ws.prepare(act, ws.repo()), lambda leaf: [one.path for one in leaf.changes()] == ["a"])

    def make(**options):
        fixed = {"num_generations": 4, "max_completion_length": 1, "use_cpu": True, "bf16": False, "logging_steps": 1}
        args = GRPOConfig(str(tmp_path / "out"), save_strategy="no", **fixed, **{"per_device_train_batch_size": 4} | options)
        return TreeGRPOTrainer(str(tmp_path / "model"), [problem], args, tree={"siblings": 2, "max_turns": 2})

    return make


def test_its_loss_and_gradient_are_those_of_our_trainer_on_the_same_batch(make, tmp_path):
    import torch

    from shepherd.integrations.trainer import Policy, _update

    trainer = make(per_device_train_batch_size=2, gradient_accumulation_steps=2, temperature=0.8)
    trainer.current_gradient_accumulation_steps = 2
    while not any(len(set(compress(row["advantages"], row["loss_mask"]))) > 1 for row in trainer.samples):
        trainer._step += 2  # Until the tokens of one row differ in their advantage.
        trainer._prepare_inputs([{"prompt": "0"}] * 4)
    for weights in trainer.model.parameters():  # Away from the sampling policy, so that some ratios are clipped.
        weights.data += 0.1 * torch.randn_like(weights)
    ours = Policy(tmp_path / "model", temperature=0.8, device="cpu")
    ours.network.load_state_dict(trainer.model.state_dict())
    loss = sum(trainer.compute_loss(trainer.model, batch) for batch in trainer._batches)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
    torch.optim.SGD(trainer.model.parameters(), lr=1).step()
    found = _update(ours, torch.optim.SGD(ours.network.parameters(), lr=1), trainer.samples, 0.2, 4096)
    assert found["clipped"] > 0 and loss.item() == pytest.approx(found["loss"], abs=1e-6) != 0
    for theirs, mine in zip(trainer.model.parameters(), ours.network.parameters(), strict=True):
        assert torch.allclose(theirs, mine, atol=1e-5)


def test_trl_takes_steps_that_raise_the_reward(make, ws):
    trainer = make(max_steps=8, learning_rate=0.02, beta=0.001)
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert len(rewards) == 8 and sum(rewards[:2]) < sum(rewards[-2:]) and len(ws.runs()) == 1
    with pytest.raises(sp.ShepherdError, match="does not take top_p"):
        make(top_p=0.9)
