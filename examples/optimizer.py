"""Optimize a two-stage workflow. Each candidate pays only for the stage that its edit reaches.

Both models are scripted, so this shows the mechanism and needs no key.
"""

import tempfile
from pathlib import Path

import shepherd as sp
from shepherd.meta import optimize
from shepherd.testing import Scripted, call


@sp.task(instruction="Give the city that the sentence names.")
def find(sentence: str) -> str:
    return sp.ask(sentence)


@sp.task(instruction="Give a code for the city.")
def encode(city: str) -> str:
    return sp.ask(city)


@sp.task
def city_code(sentence: str) -> str:
    return encode(find(sentence))


def worker(request: sp.ModelCall) -> str:
    word = request.messages[0].text.split()[-1]
    return word if "sentence" in request.system else word[:3].upper() if "capitals" in request.system else word[:3]


proposer = Scripted([call("finish", result={"task": "encode", "instruction": "Give its first three letters, in capitals."})])

with tempfile.TemporaryDirectory() as root, sp.workspace(root, model=Scripted(worker)) as ws:
    table = Path(root, "cities.csv")
    table.write_text("sentence,code\nFly to Oslo,OSL\nI live in Madrid,MAD\nBack from Lima,LIM\nOff to Sydney,SYD\n")
    found = optimize(ws, city_code, table, lambda example, run: run.result == example["code"], proposer=proposer)
    print(f"{found.diff}\n{found} It took {found.calls} model calls.")  # One held-out example can prove nothing.
    assert found.task("Ferry to Helsinki") == "HEL"
