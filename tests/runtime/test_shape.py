"""The built-in agent with the user's own system prompt and tools, and `sp.ask` with a whole conversation."""

import json

import pytest
from support import python

import shepherd as sp
from shepherd.testing import Scripted, call


@sp.task(system="You are terse.", builtin=["bash"])
def terse(repo: sp.GitRepo) -> str:
    """Do it."""


@sp.task(builtin=[])
def count(repo: sp.GitRepo) -> int:
    """Count."""


def read(path: str) -> str:
    """The user's own reader."""
    return f"all of {path}"


def names(request):
    return [tool.name for tool in request.tools]


def test_only_the_chosen_tools_are_offered_or_run(ws):
    model = Scripted([call("write", path="a", content=""), call("read", path="b"), call("bash", command=">c"), "Done."])
    run = ws.run(terse.options(model=model, tools=[read]), ws.repo())
    assert (run.result, [change.path for change in run.changes()]) == ("Done.", ["c"])
    last = model.calls[-1]
    assert (last.system, names(last)) == ("You are terse.", ["bash", "read"])
    assert last.messages[2].text.endswith("There are: bash, read.") and last.messages[4].text == "all of b"


def test_finish_is_added_where_the_result_needs_it(ws):
    model = Scripted([call("finish", result=3)])
    assert ws.run(count.options(model=model), ws.repo()).result == 3 and names(model.calls[0]) == ["finish"]
    ws.run(terse.options(model=(model := Scripted(["Done."])), system=None), ws.repo())
    assert model.calls[0].system.endswith("reply with the result.")


@pytest.mark.parametrize("edit", [{"system": "Be kind."}, {"system": None}, {"builtin": ["read"]}, {"builtin": None}])
def test_an_edit_of_either_is_a_difference_to_a_replay(ws, edit):
    task = terse.options(model=(model := Scripted(["Done."])))
    run = ws.run(task, ws.repo())
    assert run.replay(task=task).head == run.head == run.replay().head and len(model.calls) == 1
    assert run.replay(task=task.options(**edit)).result == "Done." and len(model.calls) == 2


def test_another_process_keeps_them_without_the_task(ws, root):
    run = ws.prepare(terse.options(model=Scripted([])), ws.repo())
    code = """
import sys, shepherd as sp
from shepherd.testing import Scripted
model = Scripted([lambda call: f"{call.system} {[tool.name for tool in call.tools]}"])
print(sp.workspace().get(sys.argv[1]).resume(model=model).wait().result)"""
    assert python(code, root, run.id) == "You are terse. ['bash']"


@pytest.mark.parametrize("bad", [{"builtin": "bash"}, {"builtin": ["grep"]}, {"system": 3}, {"builtin": ["read"]}])
def test_bad_choices_are_refused(bad):
    with pytest.raises(sp.ShepherdError):
        terse.options(tools=[read]).options(**bad)


@sp.task(system="You read files.")
def own_loop(repo: sp.GitRepo) -> str:
    messages = [sp.Message("user", "Go.")]
    while (reply := sp.ask(messages, tools=[read])).tool_calls:
        answers = [sp.Message("tool", read(**json.loads(one.arguments)), call_id=one.id) for one in reply.tool_calls]
        messages += [reply.message, *answers]
    return reply.text


def test_ask_takes_a_conversation_and_tools(ws):
    model = Scripted([call("read", path="a"), lambda request: request.messages[-1].text])
    run = ws.run(own_loop.options(model=model), ws.repo())
    assert (run.result, run.replay().result, len(model.calls)) == ("all of a", "all of a", 2), run.error
    [tool] = model.calls[0].tools
    assert (model.calls[0].system, tool.description, tool.parameters["required"]) == (
        "You read files.",
        read.__doc__,
        ["path"],
    )
