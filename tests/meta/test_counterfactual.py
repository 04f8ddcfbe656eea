"""An edited replay against a full rerun, on a scripted model whose answer is a function of its request."""

import asyncio
import time

import pytest
from support import until

import shepherd as sp
from shepherd import GitRepo, May, ReadOnly, task
from shepherd.testing import Scripted, call


def echo():
    """It gives back its input, with the instruction's words up to any #."""
    return Scripted(lambda request: f"{request.system.partition('#')[0]}({request.messages[0].text})")


def stage(name):
    def body(repo: GitRepo, text: str) -> str:
        answer = sp.ask(text)
        repo.sh(f"echo '{answer}' >{name}")
        return answer

    body.__name__ = name
    return task(instruction=name)(body)


plan, facts, draft, check, polish = STAGES = [stage(name) for name in ("plan", "facts", "draft", "check", "polish")]
REACHES = {
    "plan": ["plan", "draft", "polish"],
    "facts": ["facts", "draft", "check", "polish"],
    "draft": ["draft", "polish"],
    "check": ["check", "polish"],
    "polish": ["polish"],
}


@task
def report(repo: GitRepo, topic: str) -> str:
    outline, known = plan(repo, topic), facts(repo, topic)
    text = draft(repo, outline + known)
    return polish(repo, text + check(repo, known))


def paid(run, source):
    return [commit for commit in run.trace if commit not in source.trace and not commit.reused]


@pytest.mark.parametrize("edit", STAGES, ids=REACHES)
def test_an_edit_at_each_stage_equals_a_rerun_and_calls_the_model_only_where_it_reaches(ws, edit):
    model = echo()
    source = ws.run(workflow := report.options(model=model), ws.repo(), "t")
    edited = workflow.options(subtasks={edit.name: edit.options(instruction=f"{edit.name}!")})
    del model.calls[:]
    replayed = source.replay(edited)
    assert [request.system.rstrip("!") for request in model.calls] == REACHES[edit.name]
    rerun = ws.run(edited, ws.repo(), "t")
    assert replayed.result == rerun.result != source.result and replayed.diff() == rerun.diff()
    assert [commit.effect for commit in replayed.trace[1:]] == [commit.effect for commit in rerun.trace[1:]]
    assert replayed.replay().head == replayed.head


def test_an_edit_that_changes_no_output_reuses_every_later_step(ws):
    source = ws.run(workflow := report.options(model=echo()), ws.repo(), "t")
    replayed = source.replay(workflow.options(subtasks={"plan": plan.options(instruction="plan#")}))
    assert [type(commit.effect) for commit in paid(replayed, source)] == [sp.ModelCall, *[sp.TaskCall] * 5]
    assert (replayed.result, replayed.diff()) == (source.result, source.diff())
    assert replayed.sh("cat polish").stdout == source.result + "\n"


def script(*commands):
    @task
    def steps(repo: GitRepo) -> list[str]:
        return [repo.sh(command).stdout for command in commands]

    return steps


@pytest.mark.parametrize("first", ["echo 2 >a", "echo 1 >a; export B=2", "echo 1 >a; echo 2 >~/b"])
def test_a_command_is_run_again_if_files_or_the_shell_differ(ws, first):
    look = "cat a ~/b; echo $B"
    source = ws.run(script("echo 1 >a", look), ws.repo())
    assert "2" in source.replay(script(first, look)).result[1]
    assert source.replay(script("echo 1 | cat >a", look)).head.reused


def test_an_edit_of_a_grant_is_a_difference(ws):
    @task
    def steps(repo: May[GitRepo, ReadOnly]) -> list[str]:
        return [repo.sh("touch a").stdout]

    assert not ws.run(script("touch a"), ws.repo()).replay(steps).changes()


def test_outside_effects_are_reused_only_while_they_come_as_recorded(ws):
    kept = []

    @sp.effect
    def put(value: int) -> None:
        kept.append(value)

    @sp.effect
    def get() -> int:
        return kept[-1]

    def workflow(prompt, value):
        @task(model=echo())
        def job() -> int:
            sp.ask(prompt)
            put(value)
            return get()

        return job

    source = ws.run(workflow("a", 1))
    assert source.replay(workflow("b", 1)).result == 1 and kept == [1]
    assert source.replay(workflow("a", 2)).result == 2


def test_handlers_see_reused_steps_and_alter_none_twice(ws):
    seen = []

    def mark(effect, proceed):
        seen.append(effect.command)
        outcome = proceed(effect)
        return sp.ShellResult(0, outcome.stdout + "!") if effect.command == "echo c" else outcome

    with sp.handle(sp.Shell, mark):
        source = ws.run(script("echo a", "echo b", "echo c"), ws.repo())
    replayed = source.replay(script("echo z", "echo b", "echo c"))
    assert replayed.result == ["z\n", "b\n", "c\n!"] and seen[3:] == ["echo z", "echo b", "echo c"]
    assert [commit.reused for commit in replayed.trace[1:]] == [False, True, False]


def test_budgets_count_replayed_steps_as_a_rerun_would(ws):
    @task(model=Scripted([*[call("bash", command="echo >>a")] * 3, "ok"]))
    def agent(repo: GitRepo) -> str:
        """Work."""

    short = agent.options(max_steps=4)
    replayed, rerun = ws.run(agent, ws.repo()).replay(short), ws.run(short, ws.repo())
    assert (replayed.status, replayed.read("a")) == (rerun.status, rerun.read("a")) == ("exhausted", b"\n\n")


def test_an_edit_of_one_of_several_concurrent_stages_waits_for_nothing(ws, monkeypatch):
    monkeypatch.setattr("shepherd.runtime.replay.playback.PATIENCE", 10_000)

    @task(instruction="one")
    async def one(text: str) -> str:
        return sp.ask(text)

    @task(instruction="two")
    async def two(text: str) -> str:
        time.sleep(0.3)
        return sp.ask(text)

    @task(model=(model := echo()))
    async def pair() -> list[str]:
        return list(await asyncio.gather(one("t"), two("t")))

    source = ws.run(pair)
    assert source.replay(pair.options(subtasks={"two": two.options(instruction="2")})).result == ["one(t)", "2(t)"]
    assert len(model.calls) == 3


def test_subtasks_are_found_at_any_depth():
    @task(tools=[report])
    def top(repo: GitRepo) -> str:
        """Delegate."""

    assert set(top.subtasks) == {"report", *REACHES}
    assert top.options(subtasks={"plan": check}).subtasks["plan"] is check


@pytest.mark.slow
def test_a_note_recurs_in_place_though_a_background_process_wrote_before_it(ws):
    turns = [call("bash", command="while :; do echo >>log; sleep 0.01; done >/dev/null 2>&1 &"), call("bash", command="ls")]

    @task(model=Scripted([*turns, "ok"]))
    def agent(repo: GitRepo) -> str:
        """Work."""

    first = ws.run(agent, ws.repo())
    fork = first.fork(at=3)
    first.close()
    assert fork.restored.processes in ("memory", "restarted")
    until(lambda: fork.say("Stop.").head.changes)
    assert fork.resume().wait().replay().head == fork.head
