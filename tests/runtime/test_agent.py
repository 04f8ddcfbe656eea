import threading
from dataclasses import dataclass

import pytest
from support import python, until

import shepherd as sp
from shepherd import GitRepo, May, ReadOnly, ReadWrite, task
from shepherd.testing import Scripted, call


@dataclass
class Report:
    summary: str
    count: int


@task
def fix(repo: May[GitRepo, ReadWrite], issue: str) -> Report:
    """Fix `issue`."""


@task
def chat(repo: GitRepo) -> str:
    """Talk."""


DONE = call("finish", result={"summary": "ok", "count": 2})
SCRIPT = [
    call("bash", command="echo a >a; cat README"),
    [call("write", path="new/b", content="b\n"), call("edit", path="src/app.py", old="1", new="2")],
    call("read", path="src/app.py"),
    DONE,
]


def test_an_agent_uses_its_tools_and_the_users_files_stay(ws, root):
    model = Scripted(SCRIPT)
    run = ws.run(fix.options(model=model), ws.repo(), issue="it fails")
    assert (run.status, run.result) == ("finished", Report("ok", 2)), run.error
    kinds = [type(commit.effect).__name__ for commit in run.trace]
    assert kinds == "Start ModelCall Shell ModelCall WriteFile EditFile ModelCall ReadFile ModelCall".split()
    assert [m.text for m in model.calls[-1].messages if m.role == "tool"] == ["hello", "Done.", "Done.", "x = 2\n"]
    assert "issue: it fails" in model.calls[0].messages[0].text
    assert run.read("new/b") == b"b\n" and run.trace[4].read("src/app.py") == b"x = 1\n"
    assert sorted(path.name for path in root.iterdir()) == [".shepherd", "README", "src"]


def test_invalid_calls_go_back_to_the_model_with_the_reason(ws):
    bad = [call("finish", result={"summary": "x"}), call("nope"), sp.ToolCall("", "bash", "{oops"), "just text", DONE]
    model = Scripted(bad)
    assert fix.options(model=model)(ws.repo(), issue="x") == Report("ok", 2)
    told = [message.text for message in model.calls[-1].messages[1:] if message.role != "assistant"]
    assert ["count" in told[0], "no tool" in told[1], "JSON" in told[2], "finish" in told[3]] == [True] * 4


def test_a_fork_runs_its_pending_calls_unless_a_note_came_first(ws):
    model = Scripted(SCRIPT)
    run = ws.run(fix.options(model=model), ws.repo(), issue="x")
    plain = run.fork(at=4)
    assert (plain.status, plain.restored.task) == ("paused", "transcript")
    assert plain.resume().wait().read("src/app.py") == b"x = 2\n"
    noted = run.fork(at=4).say("leave app.py").resume().wait()
    assert noted.status == "finished" and noted.read("src/app.py") == b"x = 1\n"
    sent = noted.trace[6].effect.messages
    assert "Not run" in sent[-2].text and sent[-1].text == "leave app.py"
    assert list(sent[:3]) == list(run.trace[3].effect.messages)


def test_replay_calls_no_model_and_repeats_steps_by_hand(ws):
    model = Scripted(SCRIPT)
    run = ws.run(fix.options(model=model), ws.repo(), issue="x").fork(at=4).say("hm")
    run.sh("echo hand >hand")
    run.resume().wait()
    made = len(model.calls)
    again = run.replay()
    assert (again.status, again.result, again.head, len(model.calls)) == ("finished", run.result, run.head, made)


def test_an_edited_replay_goes_live_and_lists_what_it_dropped(ws):
    model = Scripted(SCRIPT)
    run = ws.run(fix.options(model=model), ws.repo(), issue="x").fork(at=4).say("hm").resume().wait()
    edited = run.replay(task=fix.options(instruction="Fix it."))
    assert edited.status == "finished" and edited.trace[1] != run.trace[1]
    assert [commit.effect for commit in edited.dropped] == [sp.Say("hm")]


def test_a_note_lets_a_finished_task_go_on(ws):
    run = ws.run(chat.options(model=Scripted(["one", "two"])), ws.repo())
    assert run.result == "one" and run.say("more").status == "paused"
    assert run.resume().wait().result == "two" and run.replay().result == "two"


def test_a_note_to_a_running_agent_lands_before_its_next_model_call(ws):
    said = threading.Event()
    model = Scripted([lambda _: said.wait(30) and call("bash", command="echo ran"), "bye"])
    run = ws.start(chat.options(model=model), ws.repo())
    until(lambda: model.calls)
    run.say("psst")
    said.set()
    run.wait()
    assert [message.text for message in model.calls[-1].messages[-2:]] == ["ran", "psst"]
    assert run.replay().head == run.head


def test_budgets_end_a_run_that_can_go_on(ws):
    run = ws.run(fix.options(model=Scripted(SCRIPT), max_steps=5), ws.repo(), issue="x")
    assert (run.status, run.head.step, type(run.error)) == ("exhausted", 5, sp.Exhausted)
    assert run.replay().status == "exhausted"
    assert run.resume().wait().status == "finished"
    slow = ws.run(chat.options(model=Scripted([call("bash", command="sleep 100"), "x"]), timeout=1), ws.repo())
    assert slow.status == "exhausted"
    costly = Scripted(lambda _: sp.Reply("", [call("bash", command=":")], sp.Usage(60, 0, 1)))
    assert ws.run(chat.options(model=costly, max_tokens=100), ws.repo()).usage.input_tokens == 120


def test_own_tools_and_nested_tasks_narrow_the_grant(ws):
    def double(n: int) -> int:
        """Twice n."""
        return 2 * n

    @task(model=Scripted([call("bash", command="touch x"), lambda c: c.messages[-1].text]))
    def look(repo: May[GitRepo, ReadOnly]) -> str:
        """Look."""

    model = Scripted([call("double", n=4), call("look"), call("bash", command="touch y"), "end"])
    run = ws.run(chat.options(model=model, tools=[double, look]), ws.repo())
    answers = [message.text for message in model.calls[-1].messages if message.role == "tool"]
    assert answers[0] == "8" and "touch: cannot" in answers[1] and run.read("y") == b""
    assert [commit.task for commit in run.trace[4:8]] == ["look", "look", "look", "chat"]
    assert run.fork(at=5).resume().wait().result == "end" and run.replay().head == run.head


def test_another_process_resumes_from_the_record_alone(ws, root):
    run = ws.run(fix.options(model=Scripted(SCRIPT), name="first"), ws.repo(), issue="x")
    code = """
import shepherd as sp
from shepherd.testing import Scripted, call
turns = lambda c: call("finish", result={"summary": "s", "count": 7} if c.messages[-1].is_error else 3)
with sp.workspace(".") as ws:
    print(ws.get("first").fork(at=2, name="second").resume(model=Scripted(turns)).wait().result)
"""
    assert python(code, root) == "{'summary': 's', 'count': 7}"
    assert ws.get("second").trace[2] == run.trace[2]


def test_a_failing_model_leaves_the_run_resumable(ws):
    run = ws.run(fix.options(model=Scripted(SCRIPT[:1])), ws.repo(), issue="x")
    assert run.status == "failed" and "no turn 2" in str(run.error)
    assert run.resume(model=Scripted(SCRIPT, name="other")).wait().status == "finished"
    assert run.error is None and run.replay().head == run.head


@pytest.mark.parametrize("arguments", [{}, {"issue": 3}, {"issue": "x", "other": 1}])
def test_bad_arguments_start_no_run(ws, arguments):
    with pytest.raises(sp.ShepherdError, match=r"issue|other"):
        ws.run(fix.options(model=Scripted([])), ws.repo(), **arguments)
    assert ws.runs() == []


@sp.effect
def deploy(repo: sp.GitRepo) -> str:
    return repr(repo)


@sp.task(tools=[deploy])
def configured(options: dict) -> str:
    """Deploy it."""


def test_data_that_looks_like_a_handle_grants_nothing(ws):
    model = Scripted([call("deploy"), "Done."])
    ws.run(configured.options(model=model), {"$repo": "docs", "writable": ["."]})
    assert "granted none" in model.calls[-1].messages[-1].text


@sp.task
def oversee(worker: sp.May[sp.Run, sp.ReadWrite]) -> str:
    """Watch it."""


def test_the_tools_for_runs_keep_their_released_order(ws):
    model = Scripted(["Done."])
    ws.run(oversee.options(model=model), ws.open())
    names = " ".join(tool.name[4:] for tool in model.calls[0].tools if tool.name.startswith("run_"))
    assert names == "trace step diff read wait conflicts say pause resume stop revert fork merge"
