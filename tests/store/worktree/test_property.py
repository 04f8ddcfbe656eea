"""Random file operations, forks and reverts, against plain directory copies.

SHEPHERD_TEST_ROUNDS sets the number of seeds, for a longer run.
"""

import os
import random
import subprocess

import pytest
from disk import bash, listing, recorded, seen

from shepherd.sandbox.cache import layers

SEEDS = int(os.environ.get("SHEPHERD_TEST_ROUNDS", 4))
OPERATIONS = [
    "echo {n} >{a}", "echo {n} >>{a}", ": >{a}", "mkdir -p {a}", "mkdir -p {a}; echo {n} >{a}/a", "rm -rf {a}", "rmdir {a}",
    "mv {a} {b}", "cp -RP {a} {b}", "ln -s target{n} {a}", "rm -rf {a}; mkdir {a}", "rm -rf {a}; echo {n} >{a}",
    "test -L {a} || chmod 7{n:02o} {a}", "test -L {a} || touch {a}", "rm -f bulk/{n}*", "mv bulk {a}",
]  # fmt: skip
BULK = "mkdir -p bulk; for i in {{{n}..{m}}}; do echo {n} >bulk/$i; done"  # Enough for a seal, and to fan a tree out.


def _command(rng):
    def one(template):
        a, b = ("/".join(rng.choices("abc", k=rng.choice([1, 1, 2, 2, 3]))) for _ in range(2))
        return template.format(a=a, b=b, n=(n := rng.randrange(64)), m=n + 45)

    return "; ".join(map(one, rng.choices(OPERATIONS, k=rng.randint(1, 4)) + [BULK] * (rng.random() < 0.5)))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, SEEDS))])
def test_every_commit_matches_a_plain_directory(ws, root, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(layers, "MAX_LAYERS", 3 if seed % 2 == 0 else layers.MAX_LAYERS)
    compacted, build = [], layers.Layers._build

    def counted(self, source, base, tree, donors=(), **more):
        compacted.extend(donors := list(donors))
        return build(self, source, base, tree, donors, **more)

    monkeypatch.setattr(layers.Layers, "_build", counted)
    rng, runs = random.Random(seed), [ws.open()]
    bash(tmp_path, "mkdir plain; cp -Rp project/src project/README plain")
    copies = {runs[0].head: tmp_path / "plain"}
    for number in range(70):
        run, choice = runs[-1] if rng.random() < 0.8 else rng.choice(runs), rng.random()
        if choice < 0.75:
            command, plain = _command(rng), tmp_path / str(number)
            bash(tmp_path, f"cp -RPp {copies[run.head]} {plain}")
            expected = subprocess.run(["bash", "-c", command], cwd=plain, capture_output=True, umask=0o022)
            assert run.sh(command).exit_code == expected.returncode, command
            copies[run.head] = plain
            assert recorded(run.head) == listing(plain), command
            continue
        target = rng.choice(list(copies)[-5:] if rng.random() < 0.7 else list(copies))
        if choice < 0.85:
            runs.append(run := run.fork(target))
        elif choice < 0.97:
            run.revert(target)
        else:
            run.close()
        head = run.head
        assert seen(run, times=True) == recorded(head, times=True)
        copies[run.head] = copies[head]
    for commit, plain in copies.items():
        assert recorded(ws.commit(commit.id)) == listing(plain)
    assert compacted or ws.backend == "copy" or seed % 2
    before = listing(root)
    for run in runs:
        if run.apply():
            assert listing(root) == listing(copies[run.head])
            run.unapply()
        assert listing(root) == before
