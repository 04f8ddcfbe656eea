"""The verbs that drive a task, against a scripted model over HTTP."""

import json
import re
import signal

import pytest
from image_files import as_archive, docker, layer, programs
from support import python, until

from shepherd import Reply, Usage
from shepherd.testing import call

WRITES = [call("write", path="a", content="one\n"), call("bash", command="rm -r src"), call("finish", result="Done.")]
TASKS = """
from shepherd import GitRepo, task

@task
def count(repo: GitRepo, word: str, times: int = 1) -> list[str]:
    print("counting")
    repo.sh(f"echo {word} >word")
    return [word] * times

@task
def other(a: GitRepo, b: GitRepo) -> None:
    raise ValueError("no good")
"""


def test_run_fork_replay_apply(cli, serve, root):
    server = serve(lambda request: "Spared." if request.messages[-1].text == "Stop." else WRITES[len(request.messages) // 2])
    done = cli("run", "Please tidy up the project", "--setting", "temperature=0.5")
    assert done.out == "Done.\n"
    assert "$ rm -r src" in done.err and "shepherd apply tidy-project" in done.err
    assert server.requests[0].body["temperature"] == 0.5
    assert server.model.calls[0].messages[0].text.startswith("Please tidy up the project\n")

    fork = cli.json("fork", "tidy-project@3", "--say", "Stop.", "--name", "retry")
    assert (fork["result"], fork["changes"]) == ("Spared.", [{"path": "a", "kind": "added"}])
    assert re.search(r"from +fork of tidy-project@3\nrestored +files; conversation", cli("log", "retry").out)
    asked = len(server.requests)
    assert cli.json("replay", "retry")["same"] and len(server.requests) == asked
    cli("apply", "retry")
    assert (root / "a").exists() and (root / "src").exists()


def test_a_mistyped_model_makes_no_fork(cli, serve):
    serve(WRITES)
    assert "model → bash  " in cli("run", "Work").err
    assert "anthropic:NAME" in cli("fork", "work@1", "--model", "gpt", code=1).err
    assert [run["name"] for run in cli.json("ls")] == ["work"]


def test_cache_reuse_is_shown(cli, serve):
    serve([Reply("First.", usage=Usage(1000, 0, 5)), Reply("Second.", usage=Usage(1010, 1000, 5))])
    cli("run", "Speak", "--name", "first")
    assert cli.json("fork", "first", "--say", "Again.")["fork"]["first_call"]["cached_tokens"] == 1000
    log = cli("log", "first-fork").out
    assert "1,010 in (99% cached)" in log and "1,005 tokens, against a restart" in log
    assert "1,000 of 1,010 input tokens from the cache" in cli("show", "first-fork").out


def test_a_budget_ends_a_run_that_can_go_on(cli, serve):
    serve([*WRITES, "More."])
    assert "max_steps" in cli("run", "Work", "--max-steps", 3, code=1).err
    assert cli.json("ls")[0]["status"] == "exhausted"
    assert cli("resume", "work").out == "Done.\n"
    assert "has finished" in cli("resume", "work", code=1).err
    cli("say", "work", "One", "more.")
    assert cli("resume", "work").out == "More.\n"


@pytest.mark.namespaces
def test_flags_become_grants(cli, serve):
    serve(["Nothing to do."])
    cli("run", "Look", "--network", "a.test,b.test", "--system", "--read-only", "src")
    policy = cli.json("show", "look@0")["effect"]["policy"]
    assert policy == {"paths": {".": True, "src": False}, "hosts": ["a.test", "b.test"], "system": True}


def test_a_task_in_a_file(cli, root, tmp_path):
    (path := tmp_path / "tasks.py").write_text(TASKS)
    code = (
        "import sys; from shepherd.cli.main import main; main(sys.argv[1:])"  # A body prints to the process's own streams.
    )
    for words in (["run", f"{path}:count", "--arg", "word=12", "--arg", "times=2"], ["fork", "count@1"]):
        assert json.loads(python(code, root, "--json", *words))["result"] == ["12", "12"]
    assert "needs `word`" in cli("run", f"{path}:count", code=2).err
    assert "integer" in cli("run", f"{path}:count", "--arg", "word=x", "--arg", "times=many", code=2).err
    assert f"{path}:other" in cli("run", path, code=2).err
    assert "--arg a=DIR" in cli("run", f"{path}:other", code=2).err
    assert "no good" in cli("run", f"{path}:other", "--arg", "a=.", "--arg", "b=src", code=1).err
    path.write_text("\n1 / 0")
    assert "line 2, cannot be loaded: ZeroDivisionError" in cli("run", f"{path}:count", code=1).err


def test_approve_shows_each_diff_and_a_fork_asks_again(cli, serve, terminal):
    server = serve(WRITES)
    person = terminal("run", "Work", "--approve").expect("+one").expect("Keep this?").type("what?")
    person.expect("Keep this?").type("y").expect("-x = 1").expect("Keep this?").type("no I need src")
    assert person.end() == 0
    assert "I need src" in server.model.calls[-1].messages[-1].text
    assert cli.json("diff", "work")["changes"] == [{"path": "a", "kind": "added"}]

    assert terminal("fork", "work@1").expect("+one").expect("Keep this?").interrupt().end() == 130
    assert [(run["status"], run["step"]) for run in cli.json("ls")][1] == ("interrupted", 1)
    assert len(cli.json("resume", "work-fork", "--unguarded")["changes"]) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_ctrl_c_loses_no_step(cli, serve, terminal, number):
    serve([WRITES[0], call("bash", command="touch half; test -e go || sleep 100"), "Done."])
    person = terminal("run", "Work").expect("sleep 100").interrupt(number)
    assert person.end() == 130
    assert "shepherd resume work" in person.screen
    assert (cli.json("ls")[0]["status"], cli.json("diff")["changes"]) == ("interrupted", [{"path": "a", "kind": "added"}])
    cli("exec", "work", "--", "touch go")
    assert cli("resume", "work").out == "Done.\n"


def test_steering_from_another_terminal(cli, serve, terminal):
    serve(lambda request: "Heard." if request.messages[-1].text == "Enough." else call("bash", command="sleep 0.05"))
    person = terminal("run", "Loop").expect("sleep 0.05")
    assert cli.json("pause", "loop")["status"] == "paused"
    person.expect("paused")
    cli("revert", "loop@0")
    person.expect("back to step 0")
    cli("resume", "loop")
    until(lambda: cli.json("ls")[0]["step"] > 1)
    cli("say", "loop", "Enough.")
    assert person.expect("Heard.").end() == 0


@pytest.mark.slow
def test_stop_ends_a_question(cli, serve, terminal):
    serve(WRITES)
    person = terminal("run", "Work", "--approve").expect("Keep this?")
    assert cli.json("stop", "work")["status"] == "stopped"
    assert person.end() == 1
    assert cli.json("diff")["changes"] == []


def test_what_an_agent_wrote_never_reaches_a_terminal_as_an_escape(cli, serve, terminal):
    evil = "\x1b]0;title\x07\x1b[2J\x9b2J\u202e"
    turns = [[evil, call("write", path=f"name{evil}", content=evil)], call("bash", command=f"cat name*; : '{evil}'")]
    serve([*turns, call("write", path="plain", content=evil), call("finish", result=evil)])
    screens = [terminal("run", "Work", "--approve").expect("Keep this?").type("all")]
    screens[0].end()
    verbs = ["log", "log --graph", "show work@1", "show work@2", "show work@4", "diff", "diff --stat", "cat work plain"]
    screens += [terminal(*words.split()) for words in (*verbs, "apply work", "exec work -- cat plain")]
    for one in screens:
        assert one.end() == 0
        ours = re.sub(r"\x1b\[[\d;]*m|\r\x1b\[K|\r\n", "", one.screen)
        assert ours.isprintable() and r"\x1b[2J" in ours, one.process.args
    assert "\x1b[32m+" in screens[6].screen  # A diff is in colour.


@pytest.mark.namespaces
def test_a_prompt_works_on_an_images_own_files(cli, serve, tmp_path):
    files = docker([programs("bash"), layer({"testbed/a.py": b"bug\n"})], WorkingDir="/testbed")
    serve([call("bash", command="echo fix >a.py"), "Done."])
    told = cli("run", "Work", "--image", as_archive(tmp_path / "image.tar", files), "--in-image").err
    assert "shepherd diff work" in told and "apply" not in told
    assert "-bug\n+fix\n" in cli("diff", "work").out
