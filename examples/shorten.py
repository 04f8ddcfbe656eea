"""A scripted agent wanders before it gets there. `shorten` finds the steps that it did not need."""

import tempfile

import shepherd as sp
from shepherd.meta import shorten
from shepherd.testing import Scripted, call


@sp.task
def build(repo: sp.GitRepo) -> str:
    """Write 42 to out/answer."""


commands = ["ls", "echo 41 >out/answer", "mkdir out", "echo 41 >out/answer", "cat out/answer", "echo 42 >out/answer"]
model = Scripted([*(call("bash", command=command) for command in commands), "Done."])

with tempfile.TemporaryDirectory() as root, sp.workspace(root, model=model) as ws:
    short, removed = shorten(ws.run(build, ws.repo()), "grep -x 42 out/answer")
    print("Needed: ", [str(commit.effect) for commit in short.trace if isinstance(commit.effect, sp.Shell)])
    print("Removed:", [str(commit.effect) for commit in removed])
