"""`shepherd wrap` from the command line. The provider is a scripted server on loopback, with a dummy key."""

import http.server
import json
import os
import shlex
import shutil
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import providers
import pytest
from support import need, until
from wrapping import Shepherd, Terminal

import shepherd as sp
from shepherd.testing import call
from shepherd.trace import summary

AGENT = [sys.executable, "-IS", "agent.py"]
AGENTS = Path(os.environ.get("SHEPHERD_TOOLS", Path(__file__).parents[2] / ".cache/tools"), "agents/bin").absolute()
EDITS = ["echo one >>log", "sed -i s/1/2/ src/app.py; rm README; echo two >>log", "echo three >>log"]


def bash(*commands):
    return [call("bash", command=command) for command in commands]


@pytest.fixture
def scripted(ws, root):
    shutil.copy(Path(__file__).with_name("small_agent.py"), root / "agent.py")

    @contextmanager
    def serve(script):
        with providers.serve(script) as server:
            shepherd = Shepherd(ws, server)
            try:
                yield shepherd
            finally:
                for process in shepherd.started:
                    with process:
                        process.kill()

    return serve


@pytest.fixture
def criu(ws):
    if ws.backend != "overlay":
        pytest.skip("only the overlay backend revives processes")
    need(shutil.which("criu"), "CRIU")


def paths(commit):
    return sorted(change.path for change in commit.changes)


def stored(ws):
    """The bytes of every object in the store."""
    store = ws._history.store
    return (
        store.objects.get(oid if isinstance(oid, str) else oid.hex()) for (oid,) in store.db.query("SELECT id FROM objects")
    )


def test_each_call_is_a_step_with_what_the_agent_did_about_it(ws, root, scripted):
    with scripted([*bash(*EDITS, "env; cat /proc/$PPID/environ"), "Done."]) as shepherd:
        out, _ = shepherd("wrap", "--name", "mine", "--", *AGENT, "Go.")
    run = ws.get("mine")
    assert (out, run.status, run.result) == ("Done.\n", "finished", None)
    assert [paths(commit) for commit in run.trace[1:]] == [[], ["log"], ["README", "log", "src/app.py"], ["log"], [], []]
    assert run.trace[1].effect.command.endswith("agent.py Go.")
    assert json.loads(run.trace[3].outcome.tool_calls[0].arguments) == {"command": EDITS[1]}
    assert run.head.outcome.text == "Done." and run.usage.output_tokens > 0

    assert {request.headers["authorization"] for request in shepherd.server.requests} == {f"Bearer {providers.KEY}"}
    assert "OPENAI_API_KEY=shepherd-" in run.head.effect.messages[-1].text
    assert not any(providers.KEY.encode() in data for data in stored(ws))

    assert not (root / "log").exists()
    run.revert(2).apply()
    assert [(root / name).read_text() for name in ("log", "README", "src/app.py")] == ["one\n", "hello\n", "x = 1\n"]


def test_an_agent_is_found_through_a_linked_directory(scripted, tmp_path):
    (program := tmp_path / "real/agent").parent.mkdir()
    program.write_text("#!/bin/sh\necho found\n")
    program.chmod(0o755)
    (tmp_path / "link").symlink_to("real")
    with scripted([]) as shepherd:
        assert shepherd("wrap", "--", tmp_path / "link/agent")[0] == "found\n"


def test_the_verbs_know_a_wrapped_run(ws, scripted):
    with scripted([["First a note.", *bash(EDITS[0])], "Done."]) as shepherd:
        shepherd("wrap", "--name", "mine", "--", *AGENT, "Go.")
        assert f"→ bash {EDITS[0]}  +log" in shepherd("log", "mine")[0]
        assert "not for a wrapped run" in shepherd("fork", "mine@2", "--model", "openai:other", code=2)[1]
        assert [run.name for run in ws.runs()] == ["mine"]
        assert "shepherd resume mine" in shepherd("revert", "mine@2")[1]
        assert "shepherd resume mine" in shepherd("say", "mine", "Take care.")[1]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"why": "to look", "cmd": "ls -l"}', "tool ls -l"),
        ('{"command": ["sh", "-c", "ls -l"]}', "tool sh -c 'ls -l'"),
        ('{"content": "long", "file_path": "a.py"}', "tool a.py"),
        ('{"pattern": "x+", "limit": 1}', "tool x+"),
        ('{"lines": [1, 2]}', 'tool {"lines": [1, 2]}'),
        ("*** Begin Patch", "tool *** Begin Patch"),
        ("{}", "tool"),
    ],
)
def test_a_call_of_any_tool_is_shown_by_its_main_argument(arguments, shown):
    assert summary._called(sp.ToolCall("id", "tool", arguments)) == shown


@pytest.mark.slow
def test_streams_and_the_exit_code_pass_through(ws, scripted):
    with scripted([]) as shepherd:
        typed = "line\n" * 300_000
        out, err = shepherd("wrap", "--", "sh", "-c", "tee copy; echo oops >&2; exit 7", input=typed, code=7)
        assert out == typed and "oops" in err
        assert json.loads(shepherd("wrap", "--json", "--", "echo", "hi")[0])["exit_code"] == 0
    run = ws.get("sh")
    assert (run.status, run.head.outcome.exit_code, run.read("copy")) == ("failed", 7, typed.encode())
    assert "code 7" in run.error.cause


@pytest.mark.slow
def test_bad_input_leaves_no_run(ws, root, scripted):
    (root / "broken").write_bytes(b"\0\1\2")
    (root / "broken").chmod(0o755)
    with scripted([]) as shepherd:
        assert "no agent" in shepherd("wrap", code=2)[1]
        assert "no program nothing-such" in shepherd("wrap", "--", "nothing-such", code=1)[1]
        assert "Cannot start ./broken" in shepherd("wrap", "--", "./broken", code=1)[1]
        assert "holds an API key" in shepherd("wrap", "--env", "OPENAI_API_KEY", "--", "true", code=2)[1]
        assert "not a file or directory in" in shepherd("wrap", "--home", root, "--", "true", code=1)[1]
    assert ws.runs() == []


@pytest.mark.slow
def test_configuration_comes_from_home_without_its_keys(ws, scripted, tmp_path):
    (folder := tmp_path / "home/.agent").mkdir(parents=True)
    (folder / "config").write_text(f'model = "m"\nsecret = "{providers.KEY}"\nOTHER_API_KEY=0123456789abcdefgh\n')
    (folder / "wide").write_text(f"KEY={providers.KEY}", encoding="utf-16")
    (folder / "auth.json").write_text("a sign-in")
    with scripted([]) as shepherd:
        shepherd.env["HOME"] = str(folder.parent)
        script = "cat ~/.agent/*; echo $COLOUR; echo changed >~/.agent/config"
        out, err = shepherd("wrap", "--home", "~/.agent", "--env", "COLOUR=red", "--", "sh", "-c", script)
    assert out.startswith('model = "m"\nsecret = "shepherd-') and "OTHER_API_KEY=shepherd-" in out and out.endswith("red\n")
    assert "sign-in" not in out and err.count("Left out") == 2
    assert "model" in (folder / "config").read_text()
    assert not any(providers.KEY.encode() in data for data in stored(ws))


@pytest.mark.slow
def test_a_granted_host_is_reached_and_noted_while_model_calls_keep_to_the_gateway(ws, scripted):
    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nhello")

    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        host = f"localhost:{site.server_port}"
        fetch = f"import urllib.request as u; print(u.urlopen('http://{host}').read().decode())"
        with scripted([*bash(f"{shlex.join([*AGENT[:2], '-c', fetch])} >got"), "Done."]) as shepherd:
            shepherd("wrap", "--name", "mine", "--network", host, "--", *AGENT, "Go.")
        site.shutdown()
    run = ws.get("mine")
    assert run.read("got") == b"hello\n"
    assert [list(summary.outside(commit)) for commit in run.trace[1:]] == [[], [host], []]


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_private_system_root_is_forked_with_the_agent(ws, scripted, criu):
    with scripted([*bash("echo one >/etc/wrapped", "echo two >>/etc/wrapped"), "Done."]) as shepherd:
        shepherd("wrap", "--name", "mine", "--system", "--", *AGENT, "Go.")
        assert "Done." in shepherd("fork", "mine@2", "--name", "other")[0]
    assert ws.get("other").sh("cat /etc/wrapped").stdout == "one\ntwo\n"
    assert not os.path.exists("/etc/wrapped")


def gated(turn):
    """A turn of a script that waits, and the two events: that it was asked for, and that it may be given."""
    asked, go = threading.Event(), threading.Event()

    def wait(_):
        asked.set()
        assert go.wait(60)
        return turn

    return wait, asked, go


def test_another_process_pauses_says_and_resumes(ws, scripted):
    first, asked, go = gated(bash(EDITS[0]))
    with scripted([first, *bash(EDITS[2]), "Done."]) as shepherd:
        process = shepherd.start("wrap", "--name", "mine", "--", *AGENT, "Go.")
        until(lambda: asked.is_set() or process.poll() is not None, 60)
        assert asked.is_set(), process.stderr.read()
        run = ws.get("mine").pause().say("Be brief.")
        go.set()
        until(lambda: isinstance(run.head.effect, sp.Say))
        assert (run.status, run.read("log"), len(shepherd.server.requests)) == ("paused", b"one\n", 1)
        assert "continues" in shepherd("resume", "mine")[0]
        assert process.wait(60) == 0
        assert "has ended" in shepherd("resume", "mine", code=1)[1]
    _, second, third = (request.body["messages"] for request in shepherd.server.requests)
    assert second[-1] == {"role": "user", "content": "Be brief."}
    assert third[: len(second)] == second and len(third) == len(second) + 2


def test_a_note_outlasts_a_killed_driver(ws, scripted):
    first, asked, go = gated(bash(EDITS[0]))
    with scripted([first, "Done."]) as shepherd:
        process = shepherd.start("wrap", "--name", "mine", "--", *AGENT, "Go.")
        until(asked.is_set, 60)
        run = ws.get("mine").say("Be brief.")
        process.kill()
        process.wait()
        go.set()
    run.say("And kind.")
    assert [commit.effect.text for commit in run.trace if isinstance(commit.effect, sp.Say)] == ["Be brief.", "And kind."]


@pytest.mark.slow
def test_a_side_request_takes_no_files_from_the_call_that_changed_them(ws, scripted):
    body = '{"model": "scripted", "messages": [{"role": "user", "content": "A title?"}]}'
    aside = "import os, sys, urllib.request as u; e = os.environ; key = {'x-api-key': e['OPENAI_API_KEY']}; "
    aside += "u.urlopen(u.Request(e['OPENAI_BASE_URL'] + '/chat/completions', sys.argv[1].encode(), key)).read()"
    work = bash(f"touch before; {shlex.join([*AGENT[:2], '-c', aside, body])}; touch after")

    def script(request):
        return {"Go.": work, "A title?": "A title."}.get(request.messages[-1].text, "Done.")

    with scripted(script) as shepherd:
        shepherd("wrap", "--name", "mine", "--", *AGENT, "Go.")
    steps = [(commit.outcome.text, paths(commit)) for commit in ws.get("mine").trace[2:]]
    assert steps == [("", ["after", "before"]), ("A title.", []), ("Done.", [])]


@pytest.mark.parametrize("how", ["revert", "interrupt"])
def test_ending_it_from_outside_keeps_what_it_did(ws, scripted, how):
    with scripted(bash(EDITS[0], "echo two >>log; echo now >/proc/$PPID/fd/1; sleep 600")) as shepherd:
        process = shepherd.start("wrap", "--name", "mine", "--", *AGENT, "Go.")
        assert process.stdout.readline() == "now\n"
        run = ws.get("mine")
        run.revert(2) if how == "revert" else process.send_signal(signal.SIGINT)
        code = process.wait(60)
    expected = (1, "open", b"one\n") if how == "revert" else (130, "interrupted", b"one\ntwo\n")
    assert (code, run.status, run.read("log")) == expected


@pytest.mark.slow
def test_with_no_criu_a_fork_is_an_open_run_and_says_so(ws, scripted):
    with scripted([*bash(*EDITS), "Done."]) as shepherd:
        shepherd.env["SHEPHERD_CRIU"] = "off"
        shepherd("wrap", "--name", "mine", "--", *AGENT, "Go.")
        out, _ = shepherd("fork", "mine@2", "--name", "other")
        assert "cannot be revived" in out and "other is an open run" in out
        assert ws.get("other").status == "open"
        assert shepherd("exec", "other", "--", "cat", "log", "README")[0] == "one\nhello\n"
        assert EDITS[0] in shepherd("export", "other", "--jsonl")[0]
        assert len(shepherd.server.requests) == 4


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_fork_revives_the_agent_and_a_note_reaches_it(ws, scripted, criu):
    def second(request):
        return bash("echo other >>log" if request.messages[-1].text == "Keep README." else EDITS[1])

    with scripted([*bash(EDITS[0]), second, *bash(EDITS[2]), "Done."]) as shepherd:
        shepherd("wrap", "--name", "mine", "--", *AGENT, "Go.")
        assert "Done." in shepherd("fork", "mine@2", "--name", "other", "--say", "Keep README.")[0]
        assert "Done." in shepherd("fork", "other@4", "--name", "third")[0]
        assert "it was not running at this step" in shepherd("fork", "other")[0]
    other, sent = ws.get("other"), [request.body["messages"] for request in shepherd.server.requests]
    assert (other.read("log"), other.read("README"), other.status) == (b"one\nother\nthree\n", b"hello\n", "finished")
    assert other.restored.processes == "memory"
    assert sent[4][:-1] == sent[1] and sent[7:] == sent[5:7]


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_command_in_a_waiting_fork_costs_the_agent_no_retries(ws, scripted, criu):
    with scripted([*bash(EDITS[0], "cat extra >>log"), "Done."]) as shepherd:
        shepherd("wrap", "--name", "mine", "--", *AGENT, "Go.")
        fork = ws.get("mine").fork(2, "other")
        fork.sh("sleep 1; echo more >extra")
        assert "Done." in shepherd("resume", "other")[0]
    assert fork.read("log") == b"one\nmore\n"


@pytest.mark.slow
@pytest.mark.namespaces
def test_no_reply_gets_into_the_image_of_the_step_before(ws, scripted, criu):
    """An agent with a connection to itself is dumped with all that its sockets hold."""
    code = "import socket; own = socket.create_server(('127.0.0.1', 0)); near = socket.create_connection(own.getsockname())"
    code += "; far = own.accept(); exec(open('agent.py').read())"
    with scripted([*bash("true"), "Done."]) as shepherd:
        shepherd("wrap", "--name", "mine", "--", *AGENT[:2], "-c", code, "Go.")
        assert "Done." in shepherd("fork", "mine@2")[0]
    assert len(shepherd.server.requests) == 2 + 1


def test_an_interactive_agent_has_a_terminal(scripted):
    with scripted([]) as shepherd:
        script = "stty size; trap 'stty size' WINCH; trap 'exit 5' INT; echo ready; while :; do sleep 0.05; done"
        terminal = Terminal(shepherd, "wrap", "--", "sh", "-c", script)
        terminal.expect("24 80")
        terminal.expect("ready")
        terminal.resize(30, 100)
        terminal.expect("30 100")
        terminal.type("\x03")
        assert terminal.finish() == 5


@pytest.mark.slow
@pytest.mark.namespaces
def test_an_interactive_agent_is_revived_at_its_prompt(ws, scripted, criu):
    def obey(request):
        return bash(f"echo {last.text} >>log") if (last := request.messages[-1]).role == "user" else "Done."

    with scripted(obey) as shepherd:
        terminal = Terminal(shepherd, "wrap", "--name", "mine", "--", *AGENT)
        terminal.type("one\r")
        terminal.expect("Done.")
        until(lambda: ws.get("mine").head.step == 3)
        terminal.type("two\r\r")
        assert terminal.finish() == 0

        shepherd("revert", "mine@3")
        terminal = Terminal(shepherd, "resume", "mine")
        terminal.type("other\r\r")
        assert terminal.finish() == 0
    assert ws.get("mine").read("log") == b"one\nother\n"
    assert [m["content"] for m in shepherd.server.requests[-1].body["messages"] if m["role"] == "user"] == ["one", "other"]


def real(ws, name):
    """Only the overlay backend is sure to keep a real agent's telemetry and downloads off the network."""
    if ws.backend != "overlay":
        pytest.skip("needs a network of the run's own")
    need((AGENTS / name).exists(), f"scripts/get-agents {AGENTS.parent}")
    return AGENTS / name


def assert_reverts_across_the_edit(run):
    edit = next(commit for commit in run.trace if "README" in paths(commit))
    assert paths(edit) == ["README", "log", "src/app.py"] and run.read("src/app.py") == b"x = 2\n"
    run.revert(edit.step - 1)
    assert run.sh("cat log README src/app.py").stdout == "one\nhello\nx = 1\n"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.namespaces
def test_the_real_mini_swe_agent_is_forked_and_reverted(ws, scripted, criu):
    quiet = ["MSWEA_CONFIGURED=1", "MSWEA_COST_TRACKING=ignore_errors", "LITELLM_LOCAL_MODEL_COST_MAP=True"]
    mini = [real(ws, "mini"), "-m", "anthropic/scripted", "-t", "Go.", "--yolo", "--exit-immediately"]
    stamp = "cat /proc/sys/kernel/random/uuid >>/tmp/stamp"  # It would differ if its command ran again.
    with scripted(bash(f"{EDITS[0]}; {stamp}", *EDITS[1:], "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")) as shepherd:
        shepherd("wrap", *(f"--env={pair}" for pair in quiet), "--", *mini)
        shepherd("fork", "mini@2", "--name", "other", "--say", "Take care.")
    run, other, sent = ws.get("mini"), ws.get("other"), shepherd.server.requests
    assert (other.status, other.restored.processes, other.read("log")) == ("finished", "memory", b"one\ntwo\nthree\n")
    assert len(sent) == 4 + 3 and sent[4].body["messages"] == [
        *sent[1].body["messages"],
        {"role": "user", "content": "Take care."},
    ]
    assert other.sh("cat /tmp/stamp").stdout == run.sh("cat /tmp/stamp").stdout != ""
    assert {request.headers["x-api-key"] for request in sent} == {providers.KEY}
    assert_reverts_across_the_edit(run)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.namespaces
def test_the_real_codex_is_forked_and_reverted(ws, scripted, criu):
    codex = [real(ws, "codex"), "exec", "-m", "scripted", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    codex += ["-c", "approval_policy=never", "Go."]
    with scripted([*(call("exec_command", cmd=command) for command in EDITS), "Done."]) as shepherd:
        assert shepherd("wrap", "--", *codex)[0] == "Done.\n"
        assert shepherd("fork", "codex@2", "--name", "other")[0] == "Done.\n"
    assert ws.get("other").read("log") == b"one\ntwo\nthree\n" and len(shepherd.server.requests) == 4 + 3
    assert all(request.body["stream"] for request in shepherd.server.requests)
    assert_reverts_across_the_edit(ws.get("codex"))
