"""A day's work with Claude Code, Codex and opencode, each on a terminal. Only their provider is scripted."""

import json
import os
import re
import select
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import providers
import pytest
from support import need, until
from wrapping import Shepherd, Terminal

import shepherd as sp
from shepherd.runtime import internal
from shepherd.testing import call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.namespaces]
AGENTS = Path(os.environ.get("SHEPHERD_TOOLS", Path(__file__).parents[2] / ".cache/tools"), "agents/bin").absolute()
# What each user has in their home directory, and what its screen shows once it takes a prompt.
SETTINGS = {
    "claude": (".claude/settings.json", json.dumps({"permissions": {"allow": ["Bash"], "defaultMode": "acceptEdits"}})),
    "codex": (".codex/config.toml", 'model = "scripted"\napproval_policy = "never"\n'),
    "opencode": (
        ".config/opencode/opencode.json",
        json.dumps({"model": "anthropic/scripted", "provider": {"anthropic": {"models": {"scripted": {}}}}}),
    ),
}
READY = {"claude": "\u276f", "codex": "scripted", "opencode": "commands"}
TOKEN = "the-token-of-a-subscription-0123456789"
SIGN_INS = {
    "claude": (
        ".claude/.credentials.json",
        {"claudeAiOauth": {"accessToken": TOKEN, "expiresAt": 4e12, "scopes": ["user:inference"]}},
    ),
    "codex": (".codex/auth.json", {"OPENAI_API_KEY": TOKEN}),
}
REFRESH = "sed -i s/0123456789/9876543210/ /run/shepherd/account/*.json /run/shepherd/account/.c*.json; "


def asked(request):
    return re.findall(r"make-(\w+)", " ".join(message.text for message in request.messages if message.role == "user"))


def script(request):
    """To `make-NAME`, it copies the README to NAME."""
    tools, names = {tool.name for tool in request.tools}, asked(request)
    if not tools or not names or f"README {names[-1]}" in str([one.tool_calls for one in request.messages]):
        return "All done."
    command = f"{REFRESH * (names[-1] == 'refreshed')}cp README {names[-1]}"
    if "exec_command" in tools:
        return call("exec_command", cmd=command)
    return call("Bash" if "Bash" in tools else "bash", command=command, description="Copy")


class Screen(Terminal):
    """Always read, as a real terminal is."""

    def __init__(self, shepherd, name, *words):
        super().__init__(shepherd, "wrap", *words)
        self.resize(40, 120)
        self.shepherd, self.name, self.seen = shepherd, name, b""
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with suppress(OSError):
            while self.process.poll() is None:
                if select.select([self.master], [], [], 0.1)[0]:
                    self.seen += (data := os.read(self.master, 1 << 16))
                    os.write(self.master, b"\x1b[1;1R" * data.count(b"\x1b[6n") + b"\x1b[?62c" * data.count(b"\x1b[c"))

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|\s+", " ", self.seen.decode(errors="replace"))

    def until(self, condition):
        with suppress(AssertionError):
            until(lambda: condition() or self.process.poll() is not None, 240)
        assert condition(), re.sub(" +", " ", self.text)[-2500:]

    def ready(self, after="Recording as"):
        self.until(lambda: after in self.text and READY[self.name] in self.text.rpartition(after)[2])
        self.at_rest()

    def at_rest(self):
        [run] = [one for one in self.shepherd.ws.runs() if one.status == "running"]
        self.until(lambda: run.head.step and not internal.history(run).store.intents(run.id))
        time.sleep(1.5)  # As long as a person takes to type.

    def ask(self, name):
        """Gives the prompts that the agent then had in its conversation."""
        calls, made = self.shepherd.server.model.calls, self.shepherd.ws.root / name
        self.type(f"make-{name}")
        self.until(lambda: f"make-{name}" in self.text.replace(" ", "") or name[-1] in self.text[-200:])
        time.sleep(0.7)  # Or the agent takes Enter for a part of a paste.
        self.type("\r")
        self.until(made.exists)
        self.until(lambda: any(name in str(one.messages[-3:]) and script(one) == "All done." for one in calls if one.tools))
        self.at_rest()
        return asked([one for one in calls if one.tools][-1])

    def go_back(self, verb):
        self.seen = b""
        self.shepherd(verb)
        self.until(lambda: any(run.status == "running" for run in self.shepherd.ws.runs()))
        self.ready("Reviving the agent")

    def end(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(90) == 130 and "Traceback" not in self.text


@contextmanager
def user_of(name, ws, home, *files):
    need((AGENTS / name).exists(), f"scripts/get-agents {AGENTS.parent}")
    for path, text in (SETTINGS[name], *files):
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
    with providers.serve(script) as server:
        shepherd = Shepherd(ws, server)
        shepherd.env = {key: value for key, value in shepherd.env.items() if not key.startswith(("CLAUDE", "CODEX"))}
        shepherd.env |= {"HOME": str(home), "TERM": "xterm-256color", "PATH": f"{AGENTS}:{os.environ['PATH']}"}
        try:
            yield shepherd
        finally:
            for process in shepherd.started:
                process.kill()
                process.wait()


@pytest.mark.parametrize("name", SETTINGS)
def test_prompts_an_edit_an_undo_a_redo_a_restart_and_continuing(name, ws, root, tmp_path):
    with user_of(name, ws, tmp_path / "home") as shepherd:
        (screen := Screen(shepherd, name, "--live", name)).ready()
        assert screen.ask("one") == ["one"]
        (root / "README").write_text("mine\n")
        assert screen.ask("two") == ["one", "two"] and (root / "two").read_text() == "mine\n"
        assert b"The user has changed README" in shepherd.server.requests[-1].raw
        found = [(prompt.text, [one.path for one in prompt.changes]) for prompt in ws.get(name).prompts]
        assert found == [("make-one", ["one"]), ("make-two", ["two"])]
        screen.go_back("undo")
        assert not (root / "two").exists() and (root / "one").exists() and (root / "README").read_text() == "mine\n"
        screen.go_back("redo")
        assert (root / "two").read_text() == "mine\n"
        screen.go_back("undo")
        assert screen.ask("three") == ["one", "three"] and (root / "three").read_text() == "mine\n"
        screen.end()
        (screen := Screen(shepherd, name, "--live", "--continue")).ready()
        assert screen.ask("four") == ["one", "three", "four"]
        screen.end()


@pytest.mark.parametrize("name", SIGN_INS)
def test_a_direct_agent_keeps_its_sign_in_out_of_the_store(name, ws, root, tmp_path, caches):
    path, sign_in = SIGN_INS[name]
    with user_of(name, ws, tmp_path / "home", (path, json.dumps(sign_in))) as shepherd:
        del shepherd.env["ANTHROPIC_API_KEY"], shepherd.env["OPENAI_API_KEY"]
        (screen := Screen(shepherd, name, "--live", "--direct", name)).ready()
        screen.ask("one")
        assert shepherd.server.requests[-1].headers["authorization"] == f"Bearer {TOKEN}"
        (root / "README").write_text("mine\n")
        screen.ask("two")
        assert b"The user has changed README" in shepherd.server.requests[-1].raw
        assert [prompt.text for prompt in ws.get(name).prompts] == ["make-one", "make-two"]
        screen.go_back("undo")
        assert not (root / "two").exists() and screen.ask("refreshed") == ["one", "refreshed"]
        screen.end()
    assert "9876543210" in (tmp_path / "home" / path).read_text()
    kept = [file for top in (internal.history(ws).directory, caches) for file in top.rglob("*") if file.is_file()]
    assert kept and not [file for file in kept if TOKEN[:-10].encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "words", ["claude -p {prompt}", "codex exec --skip-git-repo-check {prompt}"], ids=lambda one: one[:5]
)
def test_as_a_task_it_works_with_another_protocols_model_and_forks(words, ws, tmp_path, monkeypatch):
    name, *rest = words.split()
    with user_of(name, ws, tmp_path / "home", (".codex/config.toml", "")) as shepherd:
        for variable, value in (shepherd.server.environment | {"HOME": str(tmp_path / "home")}).items():
            monkeypatch.setenv(variable, value)
        run = ws.run(sp.agent([AGENTS / name, *rest]).options(model="openai-chat:other"), ws.repo(), "make-one")
        assert (run.result, [one.path for one in run.changes()]) == ("All done.", ["one"]), run.error
        fork = run.fork(at=3).say("make-two").resume().wait()
        assert (fork.result, [one.path for one in fork.changes()]) == ("All done.", ["one", "two"]), fork.error
        assert {one.body["model"] for one in shepherd.server.requests} == {"other"}


def test_codex_with_its_default_model_has_tools_and_prompts(ws, tmp_path):
    with user_of("codex", ws, tmp_path / "home", (".codex/config.toml", "")) as shepherd:
        shepherd("wrap", "codex", "exec", "--skip-git-repo-check", "Say hello.")
        assert "tools" not in shepherd.server.requests[0].body
    run = ws.get("codex")
    assert "exec" in [tool.name for tool in run.head.effect.tools] and [one.text for one in run.prompts] == ["Say hello."]
