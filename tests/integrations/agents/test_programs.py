"""`sp.agent`: a program that knows nothing of Shepherd, as a task. Its model is scripted."""

import shutil
import sys
from pathlib import Path

import providers
import pytest
from support import python, until

import shepherd as sp
from shepherd.integrations import atif
from shepherd.meta import Problem, best_of, retry, rollouts, samples, supervise
from shepherd.testing import Scripted, call

SOURCE = (Path(__file__).parents[1] / "small_agent.py").read_text()
small = sp.agent([sys.executable, "-IS", "agent.py", "{prompt}"])
STAMP = "echo $(od -An -N8 -tx8 /dev/urandom) >>/tmp/stamp"  # It would differ if its command ran again.
slow = pytest.mark.slow


def bash(*commands):
    return [*(call("bash", command=command) for command in commands), "Done."]


SCRIPT = bash(f"echo one >>log; {STAMP}", "echo two >>log")


@pytest.fixture(autouse=True)
def agent_in_the_project(root, monkeypatch):
    (root / "agent.py").write_text(SOURCE)
    for name in ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


def test_it_is_recorded_replayed_and_forked(ws, monkeypatch):
    with providers.serve(SCRIPT, monkeypatch) as server:
        run = ws.run(small, ws.repo(), "It's $HOME.")
        assert (run.result, run.read("log")) == ("Done.", b"one\ntwo\n"), run.error
        assert [type(one.effect) for one in run.trace[1:]] == [sp.Shell, *[sp.ModelCall, sp.Shell] * 3]
        assert [[change.path for change in one.changes] for one in run.trace[2:4]] == [[], ["log"]]
        assert server.requests[0].body["messages"] == [{"role": "user", "content": "It's $HOME."}]
        assert providers.KEY in str(server.requests[0].headers) and run.usage.input_tokens > 50
        again = run.replay()
        assert (again.head, again.result, len(server.requests)) == (run.head, "Done.", 3)
        fork = run.fork(at=3).say("Take care.").resume().wait()
        assert (fork.result, fork.read("log")) == ("Done.", b"one\ntwo\n"), fork.error
    note = {"role": "user", "content": "Take care."}
    assert server.requests[3].body["messages"] == [*server.requests[1].body["messages"], note]
    assert len(server.requests) == 5 and server.requests[4].body["messages"][3] == note
    if ws.backend == "overlay" and shutil.which("criu"):
        assert fork.restored.processes == "memory" and fork.sh("cat /tmp/stamp").stdout == run.sh("cat /tmp/stamp").stdout


@slow
def test_one_that_never_asks_twice_is_run_again_on_its_record(ws, root):
    (root / "agent.py").write_text(SOURCE.replace("range(5)", "range(1)"))
    model = Scripted(bash("od -An -N8 -tx8 /dev/urandom >>log", "echo two >>log"))
    run = ws.run(small.options(model=model), ws.repo(), "Go.")
    for step, calls in ((3, 2), (4, 1), (1, 3)):
        model.calls.clear()
        fork = run.fork(at=step).resume().wait()
        assert (fork.result, len(model.calls), fork.restored.processes) == ("Done.", calls, "restarted"), fork.error
        assert (fork.read("log") == run.read("log")) == (step > 1)


def test_handlers_budgets_and_settings(ws, monkeypatch):
    def guard(effect, proceed):
        outcome = proceed(effect)
        if "secret" in [change.path for change in outcome.changes]:
            raise sp.Denied("Not that file.")
        return outcome

    def script(request):
        if request.messages[-1].role == "tool":
            return "Done."
        return call("bash", command="touch other" if "Not that file" in request.messages[-1].text else "touch secret")

    task = small.options(model="openai-chat:chosen", settings={"temperature": 0.5}, max_steps=3)
    with providers.serve(script, monkeypatch) as server, sp.handle(sp.Shell, guard):
        run = ws.run(task, ws.repo(), "Go.")
        assert (run.status, run.head.step, run.changes()) == ("exhausted", 3, [])
        assert run.resume().wait().resume().wait().result == "Done.", run.error
        assert [change.path for change in run.changes()] == ["other"]
    assert [(one.body["model"], one.body["temperature"]) for one in server.requests] == [("chosen", 0.5)] * 3


@slow
def test_a_missing_key_and_a_new_process_leave_it_resumable(ws, root, monkeypatch):
    run = ws.run(small, ws.repo(), "Go.")
    assert (run.status, run.error.cause) == ("failed", "OPENAI_API_KEY is not set.")
    run.close()
    code = "import sys, shepherd as sp\nwith sp.workspace(backend=sys.argv[2], model='anthropic:other') as ws:"
    with providers.serve(SCRIPT, monkeypatch) as server:
        assert python(f"{code} print(ws.get(sys.argv[1]).resume().wait().result)", root, run.id, ws.backend) == "Done."
    assert {one.body["model"] for one in server.requests} == {"scripted"} and run.read("log") == b"one\ntwo\n"


@slow
def test_stop_pause_revert_and_another_model(ws):
    model = Scripted(bash("echo one >>log", "test -e go || sleep 100; echo two >>log"))
    run = ws.start(small.options(model=model), ws.repo(), "Go.")
    until(lambda: run.head.step == 4, 60)
    assert run.stop().head.step == 4
    run.write("go", "")
    assert (run.resume().wait().result, run.read("log"), len(model.calls)) == ("Done.", b"one\ntwo\n", 3), run.error
    other = Scripted(["", "Something else."], name="other")
    assert run.revert(3).resume(model=other).wait().result == "Something else."
    edited = run.replay(small.options(model=Scripted(bash("echo new >>log"), name="third")))
    assert (edited.result, edited.read("log")) == ("Done.", b"new\n"), edited.error


def test_a_bad_request_is_refused_and_a_failed_agent_starts_again(ws, root):
    (root / "agent.py").write_text(
        SOURCE.replace('"messages": messages', '"messages": messages if os.path.exists("fixed") else [{}]').replace(
            "except OSError:",
            "except urllib.error.HTTPError as error:\n            sys.exit(error.read())\n        except OSError:",
        )
    )
    run = ws.run(small.options(model=Scripted(["Done."])), ws.repo(), "Go.")
    assert run.status == "failed" and "exited with code 1" in run.error.cause and "protocol" in run.error.cause
    run.write("fixed", "")
    assert run.resume().wait().result == "Done." and run.replay().head == run.head


def test_input_home_variables_and_grants(ws, root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("OPENAI_API_KEY", key := "the-real-key-0123456789")
    home.mkdir()
    (home / ".agentrc").write_text(f"use {key}\n")
    script = 'cat; echo "/$MODE"; cat ~/.agentrc; env; touch made ../README 2>/dev/null; true'
    task = sp.agent(["sh", "-c", script], home=["~/.agentrc"], env={"MODE": "a b"}).options(instruction="First.")
    run = ws.run(task, ws.repo("src"), "`id`")
    assert run.result.startswith("First.\n\n`id`/a b\nuse shepherd-") and key not in run.result, run.error
    assert [change.path for change in run.changes()] == ["src/made"] and run.name == "sh"
    run.export(tmp_path / "bundle")
    with (
        sp.workspace(root, store=tmp_path / "other") as theirs,
        pytest.raises(sp.ShepherdError, match=r"agent 'sh'.*agentrc"),
    ):
        theirs.load(tmp_path / "bundle").fork(0).resume()


def test_mistakes(ws):
    for make, said in (
        (lambda: sp.agent("mini -t x"), "not a list of strings"),
        (lambda: sp.agent([]), "no program"),
        (lambda: sp.agent(["a"], home="~/.a"), "not a list of strings"),
        (lambda: sp.agent(["a"], env={"A": 1}), "not a variable"),
        (lambda: sp.agent(["a", "sk-" + "a1" * 15]), "API key"),
        (lambda: small.options(tools=[len]), "built-in agent"),
    ):
        with pytest.raises(sp.ShepherdError, match=said):
            make()
    assert "no such program" in ws.run(sp.agent(["no-such-agent"]), ws.repo(), "Go.").error.cause
    assert "not a file" in ws.run(sp.agent(["true"], home=["~/no-such-file"]), ws.repo(), "Go.").error.cause
    assert "NUL" in ws.run(small, ws.repo(), "a\0b").error.hint
    assert "standard input" in ws.run(small, ws.repo(), "a" * 200_000).error.hint
    assert ws.run(sp.agent(["wc", "-c"]), ws.repo(), "a" * 200_000).result.strip() == "200000"
    assert "chmod" in ws.run(sp.agent(["./agent.py"]), ws.repo(), "Go.").error.hint
    assert "Unicode" in ws.run(small, ws.repo(), "a\udcffb").error.cause
    with pytest.raises(sp.ShepherdError, match="Cannot call mini: missing"):
        ws.run(sp.agent(["mini"]), ws.repo())


@pytest.mark.namespaces
def test_one_for_an_image_needs_an_image(ws):
    assert "the run has none" in ws.run(sp.agent(["pwd"], in_image=True), ws.system(), "Go.").error.cause


def test_one_that_hangs_shows_what_it_printed(ws):
    ws.open().sh("true")
    run = ws.run(sp.agent(["sh", "-c", "echo Continue?; test -e go || sleep 100"]).options(timeout=3), ws.repo(), "")
    assert run.status == "exhausted" and run.error.cause.endswith("It last printed: Continue?")
    run.write("go", "")
    assert run.resume().wait().result == "Continue?", run.error


def test_it_has_its_own_variables_path_and_process_group(ws, root):
    (root / "bin").mkdir()
    script = "trap '' TERM; kill 0; (sleep 0.3; kill -CONT $$) & kill -STOP $$; echo $files $found"
    (root / "bin/mine").write_text(f"#!/bin/sh\n{script}\n")
    (root / "bin/mine").chmod(0o755)
    run = ws.run(sp.agent(["mine"], env={"PATH": "bin:/usr/bin:/bin", "files": "a", "found": "b"}), ws.repo(), "")
    assert run.result == "a b", run.error


@sp.task
def twice(repo: sp.GitRepo) -> list[str]:
    return [small(repo, "First."), small(repo, "Second.")]


@slow
def test_a_body_calls_it(ws):
    model = Scripted(bash("echo one >>log"))
    run = ws.run(twice.options(model=model), ws.repo())
    assert (run.result, run.read("log")) == (["Done."] * 2, b"one\none\n"), run.error
    assert run.replay().head == run.head and len(model.calls) == 4
    fork = run.fork(at=3).resume().wait()
    assert (fork.result, fork.read("log"), len(model.calls)) == (["Done."] * 2, b"one\none\n", 7), fork.error


def test_a_model_calls_it_as_a_tool_and_cannot_widen_its_grants(ws):
    @sp.task(tools=[small.options(model=Scripted(bash("echo one >>log")))])
    def delegate(repo: sp.GitRepo) -> str:
        """Hand the work over."""

    model = Scripted([call(small.name, prompt="Go.", network={"$network": ["*"]}), "Handed over."])
    run = ws.run(delegate.options(model=model), ws.repo())
    assert (run.result, run.read("log")) == ("Handed over.", b"one\n"), run.error
    assert [one.effect.arguments["network"] for one in run.trace if isinstance(one.effect, sp.TaskCall)] == [
        {"$network": []}
    ]


def test_its_prompt_and_its_trajectory_read_as_its_own(ws):
    run = ws.run(small.options(model=Scripted(bash("echo one"))), ws.repo(), "Go.")
    found = atif.trajectory(run._history, run._record)
    assert [one.text for one in run.prompts] == ["Go."] and found["agent"]["name"] == sys.executable
    assert [step["source"] for step in found["steps"]] == ["system", "agent", "user", "agent", "agent"]
    assert found["steps"][3]["observation"]["results"][0]["content"] == "one"


@slow
def test_best_of_and_retry(ws):
    values = iter("121")
    model = Scripted([lambda _: call("bash", command=f"echo {next(values)} >n"), "Done."])
    best, *others = best_of(ws.prepare(small.options(model=model), ws.repo(), "Go."), 3, "grep 2 n")
    assert (best.score, best.run.read("n"), [one.score for one in others]) == (1, b"2\n", [0, 0])

    def second(request):
        return call("bash", command="touch more" if "undone" in request.messages[-1].text else "rm good")

    model = Scripted([call("bash", command="touch good"), second, "Done."])
    run, score = retry(ws.prepare(small.options(model=model), ws.repo(), "Go."), "test -e good")
    assert (score, [change.path for change in run.changes()]) == (1, ["good", "more"]), run.error


@slow
def test_supervise_hands_over_a_conflict(ws):
    def script(request):
        name, last = request.messages[0].text, request.messages[-1]
        return "Done." if last.role == "tool" else call("bash", command=f"echo {name} >>README")

    workers = [ws.prepare(small.options(model=Scripted(script)), ws.repo(), name) for name in "ab"]
    done = supervise(ws, workers)
    assert sorted(done.merged.read("README").split()) == [b"a", b"b", b"hello"] and not done.left_out
    assert done.decisions[0][0].kind == "conflict"


@slow
def test_rollouts_keep_token_ids(ws):
    from dice import Dice, total

    start = ws.prepare(small, ws.repo(), "Go.")
    [tree] = rollouts([Problem("dice", start, total)], roots=1, siblings=2, model=Dice(), seed=3)
    root, *siblings = tree.leaves
    assert [leaf.error for leaf in tree.leaves] == [None] * 3 and len(root.turns) == 4
    for leaf in siblings:
        assert leaf.run.read("dice").split()[: leaf.fork] == root.run.read("dice").split()[: leaf.fork]
    assert sum(sum(row["loss_mask"]) for row in samples([tree])) == tree.tokens > 0


@slow
def test_a_sibling_that_cannot_be_revived_has_no_score(ws, root, tmp_path, monkeypatch):
    from dice import Dice, total

    monkeypatch.setenv("SHEPHERD_CRIU", "off")
    (shown := tmp_path / "shown").mkdir()
    (root / "agent.py").write_text(f"import os\nassert not os.listdir('{shown}')\n{SOURCE}")
    monkeypatch.setenv("SHEPHERD_SHOW", str(shown))

    def late(*_):
        (shown / "late").touch()
        return [2]

    [tree] = rollouts(
        [Problem("dice", ws.prepare(small, ws.repo(), "Go."), total)], roots=1, siblings=1, model=Dice(), choose=late
    )
    assert tree.leaves[1].reward is None and "cannot be revived" in tree.leaves[1].error
