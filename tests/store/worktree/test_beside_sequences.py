"""Random steps, edits, syncs, applies, undos and reverts, live or not, lose no line of the user's. Nor does a kill.

`SHEPHERD_TEST_SEQUENCES=FIRST:END` runs other seeds than the quick sample.
"""

import itertools
import os
import random
from contextlib import suppress

import pytest
from disk import bash, listing
from support import killed_at

import shepherd as sp
from shepherd.runtime import internal
from shepherd.store.worktree import swap

SEEDS = range(*map(int, os.environ.get("SHEPHERD_TEST_SEQUENCES", "0:4").split(":")))
NAMES = ["a", "b", "dir/c"]
WEIGHTS = {"step": 6, "edit": 5, "sync": 3, "apply": 3, "undo": 3, "redo": 2, "revert": 1, "say": 1, "fork": 1}


def lines(root, whose):
    files = [data for kind, _, data in listing(root).values() if kind == "f"]
    return {line for data in files for line in data.split() if line.startswith(whose)}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_line_of_the_users_is_lost(seed, ws, root):
    """The run only ever adds lines, so it has no reason to take one of the user's away."""
    rng, story = random.Random(seed), []
    bash(root, "mkdir dir; seq 20 | tee a b >dir/c")
    run = ws.open()
    if seed % 2:
        internal.make_live(run)
    for number, action in enumerate([*rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=24), "sync", "apply"]):
        name, mark, some = rng.choice(NAMES), f"{'user' if action == 'edit' else 'run'}{number}", rng.random() < 0.3
        command = rng.choice([f"sed -i '{rng.randint(1, 20)}i {mark}' {name}"] * 3 + [f"echo {mark} >>{name}.new"])
        before = lines(root, b"user")
        story.append((action, command, some))
        with suppress(sp.ShepherdError):
            if action in ("edit", "step"):
                bash(root, command) if action == "edit" else run.sh(command)
            elif action == "apply":
                run.apply(paths=[name] if some else None, markers=rng.random() < 0.3)
            elif action == "revert":
                run.revert(rng.randrange(len(run.trace)))
            elif action == "fork":
                run = run.fork(rng.randrange(len(run.trace)))
            else:
                getattr(run, action)(*{"sync": [some], "undo": [1, some], "redo": [], "say": ["More."]}[action])
        assert before <= lines(root, b"user"), story
    with suppress(sp.Conflict):
        run.sync()
        run.apply()
        words = {word for one in listing(root) if (root / one).is_file() for word in run.read(one).split()}
        assert lines(root, b"user") <= words, story


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["undo", "sync"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_point_loses_nothing(ws, root, verb):
    internal.make_live(run := ws.open(name="work"))
    run.sh("sed -i '1i run' README; touch one two")
    bash(root, "echo user >>README")
    whole, head = listing(root), run.head
    ws.close()

    def act():
        with sp.workspace(root, backend=ws.backend) as mine:
            getattr(mine.get("work"), verb)()

    for count in itertools.count():
        was_killed = killed_at(count, act)
        with sp.workspace(root, backend=ws.backend) as again:
            assert (root / "README").read_text() in ("run\nhello\nuser\n", "hello\nuser\n")
            assert (root / "one").exists() == (root / "two").exists() == ("run" in (root / "README").read_text())
            again.get("work").revert(head)
        assert listing(root) == whole
        if not was_killed:
            break
    assert count > 0


def test_a_file_that_is_saved_during_a_live_apply_is_kept(ws, root, monkeypatch):
    internal.make_live(run := ws.open())
    forward = swap._Swap.forward
    with monkeypatch.context() as patch:
        patch.setattr(swap._Swap, "forward", lambda self: (bash(root, "echo user >>src/app.py"), forward(self)))
        run.sh("sed -i '1i run' src/app.py")
    assert (root / "src/app.py").read_text() == "x = 1\nuser\n"
    run.sh("true")
    assert (root / "src/app.py").read_text() == "run\nx = 1\nuser\n"
