import json

import llama
import pytest
from dice import total
from support import need

import shepherd as sp
from shepherd.meta import Problem, rollouts, write_samples


@sp.task(model="openai-chat:smollm2", settings={"tokens": True, "max_tokens": 6, "temperature": 1.0})
def story(repo: sp.GitRepo) -> int:
    """Tell a long story about a lighthouse."""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_exported_ids_are_those_that_llama_cpp_sampled(ws, tmp_path, monkeypatch):
    """The witness is the server's own route for raw ids, which Shepherd does not use to sample."""
    need(llama.available(), llama.MISSING)
    with llama.serve(context=2048) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        problem = Problem("story", ws.prepare(story, ws.repo()), total)
        (tree,) = rollouts([problem], roots=1, siblings=1, max_turns=2, seed=0, parallel=1)
        write_samples([tree], tmp_path / "data.jsonl")
        rows = [json.loads(line) for line in (tmp_path / "data.jsonl").read_text().splitlines()]
        turns = [turn for leaf in tree.leaves for turn in leaf.turns]
        assert len(turns) == 3
        assert sum(sum(row["loss_mask"]) for row in rows) == tree.tokens == sum(turn.usage.output_tokens for turn in turns)
        text = ""
        for row in rows:
            for at in (at for at, sampled in enumerate(row["loss_mask"]) if sampled):
                request = {"prompt": row["input_ids"][:at], "n_predict": 1, "n_probs": 100, "temperature": 0}
                (told,) = server.ask("/completion", request)["completion_probabilities"]
                found = {one["id"]: one for one in told["top_logprobs"]}[row["input_ids"][at]]
                assert found["logprob"] == pytest.approx(row["logprobs"][at], abs=0.25)
                text += found["token"]
        assert "".join(text.split()) == "".join("".join(turn.outcome.text for turn in turns).split())
