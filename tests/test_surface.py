import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import environment, need, python

import shepherd as sp

TOP = Path(__file__).parents[1]
# A name may be added here, and never taken away.
EXPORTED = """
Change Commit Conflict Content Denied Diverged EditFile Effect Event Exhausted Failed Finish FunctionCall GitRepo Hosts
Image May McpCall Merge Message Model ModelCall Network Outcome ReadFile ReadOnly ReadWrite Reply Returned Run Say Shell
ShellResult ShepherdError Start System Task TaskCall ToolCall Usage Workspace WriteFile
agent ask ask_async effect handle mcp start task workspace
""".split()
# The same goes for the methods and properties of their classes. Fields are the store's format.
MEMBERS = {
    "Commit": "changes duration effect outcome parent read reused step task time usage",
    "Conflict": "conflicts",
    "Event": "outcome",
    "Failed": "denied exception of",
    "GitRepo": "merge path sh sh_async",
    "Image": "data media_type size",
    "Model": "complete name",
    "Outcome": "changes commit",
    "Reply": "message",
    "Run": """apply bisect blame prompts redo sync undo
        changes close conflicts diff discard dropped enforced error events export fork forks forward head logs merge name
        pause processes read replay restored result resume revert say sh status stop tags trace unapply usage wait write
        bisect_async pause_async replay_async sh_async wait_async""",
    "ShellResult": "stderr_bytes stdout_bytes",
    "Task": "instruction model options settings subtasks",
    "Usage": "reuse",
    "Workspace": "backend close commit get load network open prepare repo root run run_async runs start system",
}


def test_the_exports_are_these():
    assert sorted(sp.__all__) == sorted(EXPORTED) and all(getattr(sp, name) is not None for name in EXPORTED)


def test_their_members_are_these():
    for name in EXPORTED:
        if isinstance(one := getattr(sp, name), type):
            own = [vars(base) for base in one.__mro__] if one is sp.Run else [vars(one)]
            found = {member for part in own for member in part if member[0] != "_"} - set(
                getattr(one, "__dataclass_fields__", ())
            )
            assert found == set(MEMBERS.get(name, "").split()), name


def test_importing_loads_no_sdk_and_makes_nothing(tmp_path):
    code = "import sys; from shepherd import *; print({'anthropic', 'openai', 'pydantic'} & set(sys.modules))"
    assert python(code, tmp_path) == "set()" and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(TOP.glob("examples/*.py")), ids=lambda path: path.stem)
def test_each_example_runs(example, tmp_path):
    done = subprocess.run([sys.executable, example], cwd=tmp_path, env=environment(), capture_output=True, text=True)
    if missing := re.search(r"No module named '(\w+)", done.stderr):
        need(importlib.util.find_spec(missing[1]), f"the package {missing[1]}")
    assert done.returncode == 0 and done.stdout, done.stderr
    assert not any(tmp_path.iterdir())  # Or a second try would find the runs of the first.


def test_every_link_in_the_docs_leads_somewhere():
    for page in [TOP / "README.md", *TOP.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
