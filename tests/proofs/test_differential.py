"""A seeded share of `bench/differential.py`, and faults that it must catch."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from proofs import sequences
from support import need

from shepherd.runtime.control import rewinding
from shepherd.sandbox.cache.layers import Layers

pytestmark = [pytest.mark.slow, pytest.mark.namespaces, pytest.mark.timeout(600)]
SEEDS = range(100)


@pytest.fixture
def both(tmp_path):
    need(shutil.which("lake"), "Lean 4 (scripts/get-lean)")
    sequences.lake("build", "model")
    with sequences.pair(tmp_path) as pair:
        yield pair


def check(both):
    for seed in SEEDS:
        both.check(seed)


def test_the_model_and_the_runtime_agree(both):
    check(both)
    rare = ["denials", "conflicts", "compactions", "whiteout layers", "opaque layers", "nested calls"]
    assert all(both.counts[name] for name in [*rare, "sh", "fork", "revert", "merge", "say", "resume", "replay"]), (
        both.counts
    )


def test_a_revert_that_leaves_the_files_is_caught(both, monkeypatch):
    revert = rewinding.revert

    def faulty(driver, to):
        with patch.object(driver.recorder.sandbox, "_move", return_value=True):
            revert(driver, to)

    monkeypatch.setattr(rewinding, "revert", faulty)
    with pytest.raises(sequences.Disagreement, match=r"(?s)Seed \d+.*\nrevert .*\nmodel: .*\nruntime: "):
        check(both)


def test_a_compaction_that_drops_whiteouts_is_caught(both, monkeypatch):
    build = Layers._build

    def faulty(layers, source, base, tree, donors=(), progress=None):
        layer = build(layers, source, base, tree, donors, progress)
        for path in list(Path(layers.directory, layer.name).rglob("*")) if donors else ():
            if path.is_char_device():
                path.unlink()
        return layer

    monkeypatch.setattr(Layers, "_build", faulty)
    with pytest.raises(sequences.Disagreement, match=r"(?s)Seed \d+.*\nmodel: .*\nruntime: "):
        check(both)
