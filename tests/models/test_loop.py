"""Compaction and the loop's other turns, which must all resume and replay from the trace. The model is scripted."""

import pytest
from support import python

import shepherd as sp
from shepherd.runtime.agent import compaction
from shepherd.testing import Scripted, call


@sp.task
def job(repo: sp.GitRepo) -> str:
    """Count to six."""


@sp.task
def count(repo: sp.GitRepo) -> int:
    """Count."""


@sp.task
def outer(repo: sp.GitRepo) -> str:
    return job(repo)


def size(request):
    return sum(len(message.text) for message in request.messages)


def counter(window=10**9, details=None):
    """Writes six lines, each with a long output. It knows where it is only from what it is shown."""

    def turn(request):
        if size(request) > window:
            return sp.Reply(stop="full", usage=sp.Usage())
        text = " ".join(message.text for message in request.messages)
        done = max(number for number in range(7) if not number or f"line={number}" in text)
        if request.purpose == "compact":
            return f"Up to line={done}."
        command = f"echo {done + 1} >>lines; printf '%01000d' 0; echo line=$(({done} + 1))"
        calls = [sp.ToolCall(f"c{done}", "bash", call("bash", command=command).arguments)] * (done < 6)
        return sp.Reply("Done.", calls, sp.Usage(size(request) // 3, 0, 5), details=details or {})

    return Scripted(turn)


def compactions(run, stop="end"):
    return [one for one in run.trace if getattr(one.effect, "purpose", "") == "compact" and one.outcome.stop == stop]


@pytest.mark.parametrize(
    ("task", "model", "settings"),
    [
        (job, counter(), {"compact_at": 1000}),
        (job, counter(details={"context_window": 1200}), {}),
        (job, counter(window=2900), {}),
        (outer, counter(window=2900), {}),
    ],
)
def test_a_compacted_run_replays_and_goes_on_from_every_step(ws, task, model, settings):
    run = ws.run(task.options(model=model, settings=settings), ws.repo())
    assert (run.result, run.read("lines")) == ("Done.", b"1\n2\n3\n4\n5\n6\n") and len(compactions(run)) == 2
    calls = len(model.calls)
    assert run.replay().head == run.head and len(model.calls) == calls
    at = compactions(run)[0].step
    for step in range(at - 3, at + 2):
        fork = run.fork(at=step).resume().wait()
        assert [commit.effect for commit in fork.trace] == [commit.effect for commit in run.trace], step


def test_a_fork_from_before_a_compaction_sees_the_whole_conversation(ws):
    model = counter()
    run = ws.run(job.options(model=model, settings={"compact_at": 1000}), ws.repo())
    first = compactions(run)[0]
    before, after = run.trace[first.step - 2].effect, run.trace[first.step + 1].effect
    assert first.effect.messages[: len(before.messages)] == before.messages[:] and first.effect.tools == before.tools
    assert after.messages[0] == before.messages[0] and "Up to line=3." in after.messages[1].text and len(after.messages) == 2
    fork = run.fork(at=first.step - 1).resume(task=job.options(settings={"compact_at": False})).wait()
    assert fork.result == "Done." and not compactions(fork) and len(model.calls[-1].messages) == 13


@pytest.mark.parametrize(("window", "settings"), [(2900, {}), (10**9, {"compact_at": 1000})])
def test_an_unread_note_outlasts_a_compaction(ws, window, settings):
    fork = ws.run(job.options(model=counter(window), settings=settings), ws.repo()).fork(at=6)
    fork.say("Use tabs.")
    after = fork.resume().wait().trace[compactions(fork)[0].step + 1].effect
    assert [message.text[:9] for message in after.messages] == ["Count to ", "The work ", "Use tabs."]
    assert fork.replay().head == fork.head


def test_a_summary_that_does_not_fit_is_asked_for_with_less(ws):
    run = ws.run(job.options(model=counter(window=900)), ws.repo())
    sizes = [size(commit.effect) for commit in (compactions(run, "full")[0], compactions(run)[0])]
    assert run.result == "Done." and sizes[0] > 900 >= sizes[1]


def test_a_tool_call_is_no_summary(ws):
    def turn(request):
        if request.messages[-1].text == compaction.ASK or len(request.messages) == 1:
            return ["Next:", call("bash", command="echo x >>lines")] if request.tools else "A summary."
        return "Done."

    run = ws.run(job.options(model=Scripted(turn), settings={"compact_at": 1}), ws.repo())
    assert (run.result, run.read("lines"), len(compactions(run))) == ("Done.", b"x\n", 2)


@pytest.mark.parametrize(("window", "settings"), [(5, {}), (2900, {"compact_at": False})])
def test_what_cannot_be_compacted_ends_resumable(ws, window, settings):
    run = ws.run(job.options(model=counter(window), settings=settings), ws.repo())
    assert run.status == "failed" and "does not fit" in run.error.cause
    assert run.resume(model=counter()).wait().read("lines") == b"1\n2\n3\n4\n5\n6\n"
    assert run.replay().head == run.head


def test_a_run_that_was_stuck_and_resumed_replays(ws):
    run = ws.run(count.options(model=Scripted(["Hmm."] * 9 + [call("finish", result=1)])), ws.repo())
    assert run.status == "failed" and run.resume().wait().result == 1 == run.replay().result


def test_bad_calls_are_answered_alike_in_a_replay_from_the_record_alone(ws, root):
    touch = call("bash", command="touch a")
    script = [[call("finish", result="many"), call("nope"), touch, touch], [call("finish", result=2), touch]]
    run = ws.run(count.options(model=Scripted(script)), ws.repo())
    assert (run.result, run.head.effect) == (2, sp.Shell("touch a"))
    fork = run.fork(at=2)
    fork.say("Stop there.")
    assert fork.resume().wait().result == 2
    code = "import sys, shepherd as sp; print([sp.workspace().get(run).replay().result for run in sys.argv[1:]])"
    assert python(code, root, run.id, fork.id) == "[2, 2]"
