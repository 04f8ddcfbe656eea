"""A real network of a few thousand weights, which can type `touch a`, `touch b` and `exit`."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import pytest
from support import need, until

import shepherd as sp
from shepherd.meta import Problem, avg_at_k, rollouts, samples

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
LINES = ["touch a\n", "touch b\n", "touch c\n", "exit\n"]


@sp.task
def act(repo: sp.GitRepo) -> None:
    """Go."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    need(find_spec("torch") and find_spec("transformers"), "the `train` extra")
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.set_num_threads(1)
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*LINES, "?\n"])}, unk_token="?\n"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    directory = tmp_path_factory.mktemp("policy")
    LlamaForCausalLM(LlamaConfig(vocab_size=5, eos_token_id=3, initializer_range=0.1, **sizes)).save_pretrained(directory)
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(directory)
    return directory


@pytest.fixture
def policy(source):
    from shepherd.integrations.trainer import Policy

    return Policy(source, temperature=0.8, max_new_tokens=1, device="cpu")


def problem(ws, policy):
    start = ws.prepare(act.options(model=policy), ws.repo())
    return Problem("a", start, lambda leaf: float([change.path for change in leaf.changes()] == ["a"]))


def test_training_raises_the_reward_and_resumes_where_it_stopped(ws, policy, source, tmp_path):
    from shepherd.integrations.trainer import Policy, train

    some = [problem(ws, policy)]
    options = {"batch": 1, "roots": 4, "siblings": 2, "max_turns": 2, "learning_rate": 0.01, "save_every": 2}

    def reward(model):
        return avg_at_k(rollouts(some, model=model, roots=20, forks=0, max_turns=2, seed=9))

    before = reward(policy)
    first = train(policy, some, tmp_path / "out", budget=40, **options)
    again = Policy(source, temperature=0.8, max_new_tokens=1, device="cpu")
    history = train(again, some, tmp_path / "out", budget=160, **options)
    assert history[: len(first)] == first
    assert history[-2]["tokens"] < 160 <= history[-1]["tokens"]
    assert before < 0.4 < 0.7 < reward(again)
    assert (tmp_path / "out/reward.png").read_bytes()[:4] == b"\x89PNG"
    assert len(list((tmp_path / "out").glob("step-*"))) == 2
    unbroken = Policy(source, temperature=0.8, max_new_tokens=1, device="cpu")
    straight = train(unbroken, some, tmp_path / "straight", budget=history[len(first)]["tokens"], **options)
    assert straight[-1] == pytest.approx(history[len(first)], abs=1e-4)


def test_the_loss_is_the_clipped_objective(ws, policy):
    import math

    import torch

    from shepherd.integrations.trainer import _update

    (row,) = samples(rollouts([problem(ws, policy)], roots=1, forks=0, max_turns=3, seed=1))
    still = torch.optim.SGD(policy.network.parameters(), lr=0)

    def update(advantage, ratio):
        logprobs = [one - math.log(ratio) for one in row["logprobs"]]
        changed = row | {"advantages": [advantage * one for one in row["loss_mask"]], "logprobs": logprobs}
        return tuple(_update(policy, still, [changed], 0.2, 4096).values())

    assert update(1.0, 1) == pytest.approx((-1, 0), abs=1e-4)
    assert update(1.0, 2) == pytest.approx((-1.2, 1), abs=1e-4)
    assert update(-1.0, 2) == pytest.approx((2, 0), abs=1e-4)
    assert update(-1.0, 0.5) == pytest.approx((0.8, 1), abs=1e-4)


def test_a_batch_samples_what_each_request_would_alone(policy):
    calls = [sp.ModelCall("", [sp.Message("user", "word " * n)], settings={"seed": n}) for n in range(1, 7)]
    alone = [pickle.loads(pickle.dumps(policy)).complete(call).details for call in calls]
    with ThreadPoolExecutor(6) as pool:
        with policy._lock:
            together = [pool.submit(policy.complete, call) for call in calls]
            until(lambda: len(policy._waiting) == 6)
        for future, wanted in zip(together, alone, strict=True):
            assert future.result().details["token_ids"] == wanted["token_ids"]
            assert future.result().details["logprobs"] == pytest.approx(wanted["logprobs"], abs=1e-4)


def test_chat_models_get_their_tools_and_call_them_in_tags(ws, policy):
    policy.chat, policy.tokenizer.chat_template = True, "{{ tools }} {{ messages }}"
    request = ws.run(act.options(model=policy), ws.repo()).trace[1].effect
    assert policy.complete(request).usage.input_tokens > policy.complete(replace(request, tools=())).usage.input_tokens
    text = 'So: <tool_call>{"name": "read", "arguments": {"path": "a"}}</tool_call><tool_call>{oops</tool_call>'
    assert policy._calls(text) == [("read", '{"path": "a"}'), ("bash", "{oops")]
    policy.tokenizer.chat_template = "{{ messages }}"
    with pytest.raises(sp.ShepherdError, match="leaves tools out"):
        policy.complete(request)
