"""A later release may reword all that it tells a model. Stored runs still replay, and a user's edit still counts."""

from dataclasses import replace
from typing import Annotated

import pydantic
import pytest
from support import python

import shepherd as sp
from shepherd.runtime.agent import compaction, tools, transcript
from shepherd.testing import Scripted, call


def helper(description="Help."):
    def aid(number: int = 0) -> int:
        return number

    aid.__doc__ = description
    return aid


@sp.task(tools=[helper()], settings={"compact_at": 150})
def job(repo: sp.GitRepo, topic: str = "cats") -> int:
    """Count.

    Be brief."""


@sp.task
def outer(repo: sp.GitRepo) -> int:
    return job(repo)


@sp.task
def other(repo: sp.GitRepo) -> int:
    return job(repo, "dogs")


def even(hint):
    def check(number):
        if number % 2:
            raise ValueError(hint)
        return number

    @sp.task
    def pick(repo: sp.GitRepo) -> Annotated[int, pydantic.AfterValidator(check)]:
        """Pick a number."""

    return pick


def model():
    turns = Scripted(["Hmm.", call("aid"), call("bash", command="printf %0900d 0")])

    def turn(request):
        if request.purpose == "compact":
            return "SUMMARY"
        return call("finish", result=1) if "SUMMARY" in request.messages[-1].text else turns.complete(request)

    return Scripted(turn)


def reword(monkeypatch):
    for module, name in ((tools, "SYSTEM"), (tools, "NUDGE"), (compaction, "ASK"), (compaction, "_SUMMARY")):
        monkeypatch.setattr(module, name, f"Now: {getattr(module, name)}")
    finish, argument, render = tools.finish, tools._argument, transcript.render
    built_in = {name: replace(tool, description="New.") for name, tool in tools.BUILT_IN.items()}
    monkeypatch.setattr(tools, "BUILT_IN", built_in | {"grep": tools._tool("grep", "Search.", "pattern")})
    monkeypatch.setattr(tools, "finish", lambda spec: replace(finish(spec), description="Stop."))
    monkeypatch.setattr(tools, "_argument", lambda value: argument(value).replace("the directory", "the folder"))
    monkeypatch.setattr(transcript, "render", lambda outcome: f"> {render(outcome)}")


@pytest.mark.parametrize("task", [job, outer])
def test_a_run_replays_after_a_rewording(ws, monkeypatch, task):
    run = ws.run(task.options(model=(scripted := model())), ws.repo())
    assert run.result == 1 and [one.purpose for one in scripted.calls] == ["turn"] * 3 + ["compact", "turn"]
    reword(monkeypatch)
    for again in (run.replay(), run.replay(task=task.options(model=scripted))):
        assert (again.result, again.head, len(scripted.calls)) == (1, run.head, 5)


def test_an_edit_of_the_users_is_still_a_difference(ws, monkeypatch):
    scripted = Scripted([call("finish", result=1)])
    top, nested = (ws.run(task.options(model=scripted), ws.repo()) for task in (job, outer))
    reword(monkeypatch)
    edits = [{"instruction": "Count."}, {"tools": [helper("Aid.")]}, {"tools": []}, {"settings": {}}]
    replays = [(top, job.options(**edit)) for edit in edits] + [(nested, other)]
    replays += [(nested, outer.options(subtasks={"job": job.options(**edit)})) for edit in edits[:2]]
    for run, task in replays:
        scripted.calls.clear()
        assert run.replay(task=task.options(model=scripted)).result == 1
        assert [request.system for request in scripted.calls] == [tools.SYSTEM]


def test_a_resume_keeps_our_wording_but_shows_an_edited_tool(ws, monkeypatch):
    scripted = Scripted([call("aid"), call("finish", result=1)])
    run = ws.run(job.options(model=scripted), ws.repo())
    reword(monkeypatch)
    run.fork(at=2).resume().wait()
    run.fork(at=2).resume(task=job.options(tools=[helper("Aid.")])).wait()
    first, _, kept, edited = scripted.calls
    assert (kept.system, kept.tools) == (first.system, first.tools) and edited.tools[-2].description == "Aid."


def test_a_result_that_a_validator_refused_replays_without_the_task(ws, root):
    scripted = Scripted([call("finish", result=1), call("finish", result=2)])
    run = ws.run(even("odd").options(model=scripted), ws.repo())
    assert run.result == 2 == run.replay(task=even("too odd").options(model=scripted)).result
    assert len(scripted.calls) == 3 and "too odd" in scripted.calls[-1].messages[-1].text
    code = "import sys, shepherd as sp; print([sp.workspace().get(run).replay().result for run in sys.argv[1:]])"
    assert python(code, root, run.id, run.fork(at=1).id) == "[2, None]"


def test_a_run_that_was_resumed_with_other_settings_replays(ws):
    run = ws.run(job.options(model=Scripted([call("aid"), call("finish", result=1)])), ws.repo())
    fork = run.fork(at=2).resume(task=job.options(settings={"max_tokens": 99})).wait()
    assert fork.head.effect.settings == {"max_tokens": 99} and fork.replay().head == fork.head


@sp.task
def asks(repo: sp.GitRepo) -> int:
    return sp.ask("Well?", int)


def test_the_words_of_a_typed_ask_never_change(ws):
    """A body's requests are matched whole, so a stored run would no longer resume or replay."""
    scripted = Scripted(["Hmm.", call("finish", result=1)])
    assert ws.run(asks.options(model=scripted), ws.repo()).result == 1
    last = scripted.calls[-1]
    assert (last.system, last.tools[0].description) == ("Give your answer by calling `finish`.", "Give your answer.")
    told = last.messages[-1].text
    assert told.startswith("The model's answer is not valid: ") and told.endswith(". Call `finish` again.")
