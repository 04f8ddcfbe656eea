"""Past a limit on files, the step is refused in plain words, and the run continues."""

import pytest
from disk import bash, listing, ok, python, seen

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.store.bundles import bundle
from shepherd.store.files import scan
from shepherd.store.store import Store


def nested(depth, name="d"):
    return python(f"import os\nfor _ in range({depth}): os.mkdir({name!r}); os.chdir({name!r})\nopen('f', 'w')")


@pytest.mark.parametrize(
    ("command", "says"),
    [
        (nested(2500), "more than 200 deep, at .*d/d/d"),
        (nested(30, "n" * 200), "too long"),
        (python("open('sparse', 'w').truncate(1 << 40)"), "larger than 64 GiB, at .*sparse"),
        ("mkdir many; cd many; touch {1..5000}", "more than 4,000 files, at .*many"),
    ],
    ids=["depth", "length", "size", "count"],
)
def test_a_step_past_a_limit_is_dropped(ws, root, monkeypatch, command, says):
    monkeypatch.setattr(scan, "MAX_ENTRIES", 4000)
    run = ws.open()
    with pytest.raises(sp.ShepherdError, match=says) as caught:
        run.sh(command)
    assert len(str(caught.value)) < 250 and len(run.trace) == 1 and seen(run) == listing(root)
    ws.close()
    assert maintenance.gc(ws._history.store, 0).caches < 100_000


def test_a_snapshot_past_a_limit_is_refused(ws, root):
    bash(root, nested(201))
    with pytest.raises(sp.ShepherdError, match=r"(?s)200 deep.*grant only"):
        ws.open()
    assert ws.runs() == [] and ws.open(ws.repo("src")).read("src/app.py")


def test_a_deep_tree_within_the_limit_works_throughout(ws, root):
    before, run = listing(root), ws.open()
    ok(run, nested(195))
    files = seen(run.fork())
    assert "/d/f" in run.diff() and run.apply() and listing(root) == files
    assert run.unapply() and listing(root) == before


def test_the_deepest_tree_that_a_run_takes_goes_through_a_bundle(ws, root, tmp_path):
    bash(root, nested(200))
    run = ws.open()
    bundle.export(ws._history.store, [run._record], tmp_path / "bundle")
    [row] = bundle.load(Store(tmp_path / "other"), tmp_path / "bundle")
    assert row.head == run.head.id
