"""A user's code, under the type checkers' strict modes."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import environment, need

import shepherd as sp
from shepherd.testing import Scripted

TOP = Path(__file__).parents[1]
USE = '''
import asyncio
from typing import assert_type

import shepherd as sp
from shepherd import GitRepo, May, ReadOnly, ReadWrite, task
from shepherd.testing import Scripted, call


@task
def fix(repo: May[GitRepo, ReadWrite.only("src")], docs: May[GitRepo, ReadOnly], issue: str) -> str:
    """Fix `issue`."""
    ...


@task(max_steps=3, builtin=["bash"], tags={"seed": 1})
async def count(web: May[sp.Network, sp.Hosts("example.com")]) -> list[int]:
    """Count."""
    ...


@sp.effect(undo=print)
def ticket() -> int:
    return 1


@task
async def body(repo: May[GitRepo, ReadOnly]) -> int:
    assert_type(await repo.sh_async("ls"), sp.ShellResult)
    assert_type(sp.ask("Why?"), str)
    return ticket() + await sp.ask_async("How many?", int)


async def main() -> None:
    with sp.workspace(model=Scripted([call("finish", result="done")])) as ws:
        assert_type(fix(ws.repo(), ws.repo(), issue="a"), str)
        assert_type(await count(ws.network()), list[int])
        run = await ws.run_async(fix.options(name="b"), ws.repo(), ws.repo(), "a")
        assert_type(await run.fork(at=1).say("Again.").resume(steps=1), sp.Run)
        assert_type(await run.forks(2)[0].wait_async(1), sp.Run)
        assert_type(run.changes(), list[sp.Change])
        fix("not a handle", ws.repo(), "a")  # Wrong.
        ws.run(fix, ws.repo(), ws.repo(), issue=1)  # Wrong.


asyncio.run(main())
'''


def checked(tmp_path, source, checker, *words):
    """A checker must complain of the lines that are marked wrong, and of no other."""
    need(importlib.util.find_spec(checker), checker)
    (tmp_path / "use.py").write_text(source)
    argv, env = [sys.executable, "-m", checker, *words, "use.py"], environment(MYPYPATH=str(TOP / "src"))
    said = subprocess.run(
        argv, cwd=tmp_path, env=env | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}, capture_output=True, text=True
    )
    found = [int(number) for number in re.findall(r"use\.py:(\d+)", said.stdout)]
    wrong = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# Wrong.")]
    assert found == wrong, said.stdout + said.stderr


@pytest.mark.slow
def test_mypy_needs_only_the_line_that_the_docs_give(tmp_path):
    [line] = re.findall(r"# mypy:[^`]*", (TOP / "docs/api.md").read_text())
    checked(tmp_path, line + USE, "mypy", "--strict", "--follow-imports=silent", "--cache-dir", str(TOP / ".mypy_cache"))


@pytest.mark.slow
def test_pyright_needs_only_an_ellipsis(tmp_path):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "strict"}))
    checked(tmp_path, USE, "pyright", "--pythonpath", sys.executable)


def test_an_ellipsis_is_no_body(ws):
    @sp.task(model=Scripted(["Hello."]))
    def greet() -> str:
        """Greet."""
        ...

    assert greet() == "Hello."
