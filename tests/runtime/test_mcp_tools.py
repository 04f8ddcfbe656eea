"""`sp.mcp`: a real server, made with the official SDK, as one of a run's processes."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from pictures import picture
from support import need, python

import shepherd as sp
from shepherd.testing import Scripted, call

COMMAND = [sys.executable, "mcp_server.py"]


@sp.task(builtin=[])
def work(repo: sp.GitRepo) -> str:
    """Use the tools."""


@pytest.fixture(autouse=True)
def server(root):
    need(find_spec("mcp"), "the package mcp")
    shutil.copy(Path(__file__).with_name("mcp_server.py"), root)


def answers(request):
    return "|".join(message.text for message in request.messages if message.role == "tool")


def start(ws, script, command=COMMAND, **options):
    model = Scripted([*script, answers])
    return ws.run(work.options(model=model, tools=[sp.mcp(command, **options)]), ws.repo()), model


def test_its_tools_are_steps_that_change_the_run_s_files_and_replay_without_it(ws, root):
    (root / "a.png").write_bytes(picture())
    script = [call("add", amount=1), [call("add", amount=2), call("show", path="a.png")], call("add", amount="x")]
    run, model = start(ws, [*script, call("echo", text="é\n" * 50_000, times=8)])
    assert run.result.startswith("total 1|total 3|[image 1]|"), run.error
    assert {tool.name: tool.parameters["required"] for tool in model.calls[0].tools}["add"] == ["amount"]
    *_, shown, wrong, long = (message for message in model.calls[-1].messages if message.role == "tool")
    assert shown.images[0].data == picture() and wrong.is_error and "amount" in wrong.text and len(long.text) < 70_000
    assert run.trace[-2].outcome.value == "é\n" * 400_000
    assert run.trace[3].effect.name == "add" and run.trace[3].read("total") == b"1" and not (root / "total").exists()
    assert [change.path for change in run.changes()] == ["total"]
    assert run.replay().head == run.head and len(model.calls) == 5


@pytest.mark.slow
def test_forks_and_reverts_carry_it(ws):
    run, _ = start(ws, [call("add", amount=1), call("add", amount=2)])
    assert run.result == "total 1|total 3", run.error
    fork = run.fork(3).resume(model=Scripted([..., call("add", amount=10), answers])).wait()
    # Without CRIU it is restarted, and has forgotten the total.
    kept = fork.restored.processes == "memory"
    assert kept or not shutil.which("criu") or ws.backend == "copy", fork.restored
    assert fork.result == f"total 1|total {10 + kept}", fork.error
    run.revert(3)
    assert any("mcp_server.py" in " ".join(process.argv) for process in run.processes())
    assert run.resume().wait().result == f"total 1|total {2 + kept}"


@pytest.mark.slow
def test_another_process_resumes_without_the_task(ws, root):
    run = ws.prepare(work.options(model=Scripted([]), tools=[sp.mcp(COMMAND, prefix="c_")]), ws.repo())
    code = """
import sys, shepherd as sp
from shepherd.testing import Scripted, call
model = Scripted([call("c_add", amount=4), lambda request: request.messages[-1].text])
print(sp.workspace().get(sys.argv[1]).resume(model=model).wait().result)"""
    assert python(code, root, run.id) == "total 4"


@pytest.mark.slow
def test_it_is_in_the_jail_and_is_started_again_after_a_crash_or_a_hang(ws, root):
    script = [call("misbehave", how=how) for how in (str(root.parent / "outside"), "hang", "exit")]

    def hurry(effect, proceed):
        return proceed(sp.McpCall(effect.name, effect.arguments, effect.server, 1 if "hang" in str(effect) else 120))

    with sp.handle(sp.McpCall, hurry):
        run, _ = start(ws, [*script, call("add", amount=1)])
    _, hung, crashed, last = run.result.split("|")
    assert "exit code 3" in crashed and "no answer in 1 s" in hung and last.endswith("total 1") and "started again" in last
    assert not (root.parent / "outside").exists()


@pytest.mark.slow
def test_a_handler_can_deny_a_call(ws):
    def deny(effect, proceed):
        if effect.name == "add":
            raise sp.Denied("No adding.")
        return proceed(effect)

    with sp.handle(sp.McpCall, deny):
        run, _ = start(ws, [call("add", amount=1)])
    assert "No adding." in run.result and not run.changes()


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("no-such-server", "exit code 127.*command not found"),
        ("echo Usage: serve; exit 2", "exit code 2.*Usage: serve"),
        ("sleep 999", "no answer in 1 s"),
        ("yes", "broke the protocol.*It wrote 'y'"),
        ("cat", "broke the protocol"),
        ("cat /dev/zero", "wrote over 1 MiB"),
    ],
)
def test_a_bad_server_ends_the_run_with_its_cause_and_leaves_no_process(ws, command, said, monkeypatch):
    monkeypatch.setattr("shepherd.runtime.step.mcp_client._MAX_BYTES", 1 << 20)
    run, model = start(ws, [], command, timeout=1 if "sleep" in command else 60)
    with pytest.raises(sp.ShepherdError, match=said):
        raise run.error
    assert (run.status, model.calls, run.processes()) == ("failed", [], [])


@pytest.mark.slow
def test_the_run_resumes_once_the_server_is_fixed(ws):
    run, _ = start(ws, [call("add", amount=1)], f"echo A banner; {sys.executable} later.py")
    assert "later.py" in str(run.error)
    run.sh("cp mcp_server.py later.py")
    assert run.resume().wait().result == "total 1" == run.replay().result


@pytest.mark.slow
def test_a_name_that_is_taken_asks_for_a_prefix(ws):
    def add() -> None:
        """The user's own."""

    run = ws.run(work.options(model=Scripted([]), tools=[add, sp.mcp(COMMAND)]), ws.repo())
    assert "prefix" in run.error.hint
    task = work.options(model=Scripted([call("x_add", amount=1), answers]), tools=[add, sp.mcp(COMMAND, prefix="x_")])
    assert run.resume(task=task).wait().result == "total 1"


@pytest.mark.parametrize(
    "bad", [{"command": ""}, {"command": 3}, {"command": "https://x"}, {"prefix": "a b"}, {"timeout": 0}]
)
def test_bad_declarations_are_refused(bad):
    with pytest.raises(sp.ShepherdError):
        sp.mcp(**{"command": "serve"} | bad)


def test_without_the_sdk_the_error_names_the_extra_of_the_checkout(ws, monkeypatch):
    monkeypatch.setattr("shepherd.runtime.tasks.servers.find_spec", lambda name: None)
    run = ws.run(work.options(model=Scripted(["Done."]), tools=[sp.mcp(COMMAND)]), ws.repo())
    assert run.status == "failed" and run.error.hint == 'In Shepherd\'s checkout: pip install ".[mcp]"'
