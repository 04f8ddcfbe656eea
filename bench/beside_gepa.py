"""The optimizer beside `gepa`, on a real local model: python bench/beside_gepa.py [SEEDS]

The model is given an instruction and a country, and should name its capital. The first instruction does not say so.
Both get the same proposer, which is that model reading the same failures; the same examples; and the same budget of
model calls, which includes the proposer's and the held-out examples before and after.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import gepa

import shepherd as sp
from shepherd.meta import Edit, optimize

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import llama

PAIRS = """France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Peru:Lima Norway:Oslo Greece:Athens Kenya:Nairobi
Cuba:Havana Poland:Warsaw Austria:Vienna Ireland:Dublin Portugal:Lisbon Russia:Moscow China:Beijing Germany:Berlin
Sweden:Stockholm Thailand:Bangkok Finland:Helsinki"""
EXAMPLES = [dict(zip(("country", "capital"), pair.split(":"), strict=True)) for pair in PAIRS.split()]
FIRST, BUDGET, HELD_OUT, SAMPLE = "Tell me about this place.", 100, 12, 3


class Model:
    """It counts its calls. It is greedy, except as the proposer."""

    name = "smollm2"

    def __init__(self, server: llama.Server, seed: int) -> None:
        self.server, self.calls, self.random = server, 0, random.Random(seed)

    def say(self, messages: list[tuple[str, str]], **settings: object) -> str:
        self.calls += 1
        body = {"messages": [{"role": role, "content": text} for role, text in messages], **settings}
        return self.server.ask("/v1/chat/completions", body)["choices"][0]["message"]["content"]

    def answer(self, instruction: str, country: str) -> str:
        return self.say([("user", f"{instruction}\n{country}")], temperature=0, max_tokens=10)

    def complete(self, call: sp.ModelCall) -> sp.Reply:
        return sp.Reply(self.answer(call.system, call.messages[0].text))

    def propose(self, feedback: list[str]) -> str:
        ask = "{} Write one general question that gives all these answers."
        shown = [
            ("user", ask.format("For cat the answer is kitten. For dog the answer is puppy.")),
            ("assistant", "What is the young of this animal called?"),
            ("user", ask.format("For Mexico the answer is peso. For India the answer is rupee.")),
            ("assistant", "What is the currency of this country?"),
            ("user", ask.format(" ".join(feedback))),
        ]
        return self.say(shown, temperature=0.8, max_tokens=16, seed=self.random.getrandbits(31)).strip() or FIRST


def judge(example: dict, reply: str) -> tuple[float, str]:
    return float(example["capital"] in reply), f"For {example['country']} the answer is {example['capital']}."


@sp.task(instruction=FIRST)
def capital(country: str) -> str:
    return sp.ask(country)


def ours(model: Model, train: list[dict], held: list[dict], seed: int) -> dict:
    proposals = 8  # `max_calls` cannot see the calls of a proposer that is a function, so they are set aside.
    with tempfile.TemporaryDirectory() as root, sp.workspace(root, model=model) as ws:
        found = optimize(
            ws,
            capital,
            train,
            lambda example, run: judge(example, run.result),
            proposer=lambda brief: Edit("capital", model.propose([trial.feedback for trial in brief.failures])),
            held_out=held,
            sample=SAMPLE,
            rounds=proposals,
            max_calls=BUDGET - proposals,
            seed=seed,
        )
    result = {"before": found.before, "after": found.after, "interval": found.interval}
    return result | {"calls": model.calls, "instruction": found.task.instruction}


def theirs(model: Model, train: list[dict], held: list[dict], seed: int) -> dict:
    def evaluate(batch: list[dict], candidate: dict, capture_traces: bool = False) -> gepa.EvaluationBatch:
        replies = [model.answer(candidate["instruction"], example["country"]) for example in batch]
        judged = list(map(judge, batch, replies))
        return gepa.EvaluationBatch(replies, [score for score, _ in judged], judged if capture_traces else None)

    adapter = SimpleNamespace(
        evaluate=evaluate,
        make_reflective_dataset=lambda _, batch, __: {
            "instruction": [{"feedback": feedback} for score, feedback in batch.trajectories if score < 1]
        },
        propose_new_texts=lambda _, rows, __: {
            "instruction": model.propose([row["feedback"] for row in rows["instruction"]])
        },
    )
    before = fmean(evaluate(held, {"instruction": FIRST}).scores)
    one_round = 2 * SAMPLE + 1 + len(train)

    def is_done(state: object) -> bool:
        """At a perfect score, as ours does, or where one more round could pass the budget."""
        return max(state.program_full_scores_val_set) >= 1 or model.calls + one_round + len(held) > BUDGET

    best = gepa.optimize(
        {"instruction": FIRST},
        train,
        adapter=adapter,
        reflection_minibatch_size=SAMPLE,
        stop_callbacks=is_done,
        logger=SimpleNamespace(log=lambda message: None),
        seed=seed,
    ).best_candidate
    after = before if best["instruction"] == FIRST else fmean(evaluate(held, best).scores)
    return {"before": before, "after": after, "calls": model.calls, **best}


def main() -> None:
    report = {"model": "SmolLM2-135M-Instruct on llama.cpp", "budget": BUDGET, "seeds": []}
    with llama.serve(context=512) as server:
        for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 3):
            rows = random.Random(seed).sample(EXAMPLES, len(EXAMPLES))
            ways = {"shepherd": ours, "gepa": theirs}
            found = {name: way(Model(server, seed), rows[HELD_OUT:], rows[:HELD_OUT], seed) for name, way in ways.items()}
            report["seeds"].append(found)
            print(found, flush=True)
            (Path(__file__).parent / "results/beside_gepa.json").write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
