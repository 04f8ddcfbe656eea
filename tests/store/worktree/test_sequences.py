"""Random steps, edits and Git commands on both sides, with `apply` and `unapply` among them, lose none of the user's work.

`SHEPHERD_TEST_SEQUENCES=FIRST:END` runs other seeds than the quick sample.
"""

import os
import random
import shutil
import subprocess
from contextlib import suppress
from itertools import count

import pytest
from disk import bash, listing
from support import need

import shepherd as sp

BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")
SEEDS = range(*map(int, os.environ.get("SHEPHERD_TEST_SEQUENCES", "0:30").split(":")))
NAMES = ["a", "b", "dir/c", "dir/d", "new", "dir/deep/e", "ignored/f"]
GIT = [
    "stash", "stash -u", "stash -a", "stash pop", "clean -fd", "clean -fdx", "checkout -- .", "restore a", "reset --hard",
    "reset --hard HEAD~", "reset HEAD~", "checkout old", "checkout -f old", "checkout main", "checkout -B side", "add -A",
    "commit -am more", "add -A && git commit -m all", "merge old", "rebase old", "switch --detach HEAD~", "rebase --abort",
]  # fmt: skip


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    need(shutil.which("git"), "git")
    path = tmp_path_factory.mktemp("template")
    script = """git init -qb main --template=; git config user.name A; git config user.email a@example.com
        mkdir dir; echo ignored >.gitignore; seq 9 | tee a b >dir/c; git add -A; git commit -qm 1
        git checkout -qb old; echo old >>b; git commit -qam old; git checkout -q main
        seq 9 >dir/d; echo newer >>a; git add -A; git commit -qm 2"""
    bash(path, script)
    return path


def edit(rng, mark):
    name = rng.choice(NAMES)
    ways = [f"echo {mark} >>{name}", f"touch {name}; sed -i '1i {mark}' {name}", f"echo {mark} >{name}", f"rm -f {name}"]
    return name, f"mkdir -p $(dirname {name}); {rng.choice(ways)}"


def users_lines(root):
    files = {path: data for path, (kind, _, data) in listing(root).items() if kind == "f" and not path.startswith(".git/")}
    return {(path, line) for path, data in files.items() for line in data.split() if line.startswith(b"user")}


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_that_only_the_user_had_is_gone(seed, template, tmp_path):
    rng, marks, edited, brought = random.Random(seed), count(), set(), set()
    root = shutil.copytree(template, tmp_path / "project")
    for _ in range(rng.randint(2, 5)):
        bash(root, edit(rng, f"user{next(marks)}")[1])
    with sp.workspace(root, backend=BACKEND) as ws:
        run = ws.open()
        whose = ["run edit", "run git", "both", "user edit", "user git", "apply", "unapply"]
        for action in [*rng.choices(whose, [3, 5, 1, 2, 2, 3, 1], k=12), "apply", "unapply"]:
            name, command = edit(rng, f"{action.split()[0]}{next(marks)}")
            git = f"git {rng.choice(GIT)}"
            if action in ("run edit", "run git", "both"):
                run.sh({"run edit": command, "run git": git, "both": f"{git}; {command}"}[action])
                edited |= set() if action == "run git" else {name}
            elif action.startswith("user"):
                subprocess.run(["bash", "-c", command if action == "user edit" else git], cwd=root, capture_output=True)
            else:
                before = users_lines(root)
                with suppress(sp.ShepherdError):
                    getattr(run, action)(*[rng.random() < 0.3] * (action == "apply"))
                lost = {(path, line) for path, line in before - users_lines(root) if path not in edited}
                # What an apply brought back from the run's own copy, `unapply` may take away again.
                assert not (lost - brought if action == "unapply" else lost), (
                    action,
                    [str(one.effect) for one in run.trace],
                )
                brought |= users_lines(root) - before
