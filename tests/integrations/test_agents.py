"""What `wrap` does for any agent from one day to the next, and what it brings of a known one's settings."""

import io
import json
import tarfile
from types import SimpleNamespace

import providers
import pytest
from wrapping import Shepherd

from shepherd.integrations.wrap import asking, direct
from shepherd.runtime.program import agents, home
from shepherd.trace.effects import ModelCall
from shepherd.trace.messages import Message


def test_continue_has_the_last_home_and_from_has_a_steps_files(ws, root):
    with providers.serve([]) as server:
        shepherd = Shepherd(ws, server)
        assert "No agent has been" in shepherd("wrap", "--continue", code=1)[1]
        shepherd("wrap", "bash", "-c", "echo x >>~/visits; cat ~/visits README; echo theirs >README")
        (root / "README").write_text("mine\n")
        assert shepherd("wrap", "--continue")[0] == "x\nx\nmine\n"
        assert shepherd("wrap", "--from", "bash@1", "--name", "anew", "sh", "-c", "cat ~/visits README")[0] == "x\ntheirs\n"
    assert (root / "README").read_text() == "mine\n" and [one.path for one in ws.get("anew").changes()] == ["README"]


def test_settings_come_without_their_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    env = {"ANTHROPIC_BASE_URL": "https://elsewhere", "GITHUB_TOKEN": "hunter2", "MAX_THINKING_TOKENS": "9"}
    files = {
        ".claude/settings.json": json.dumps({"apiKeyHelper": "get-key", "env": env, "model": "opus"}),
        ".codex/config.toml": 'url = "https://me:hunter2@host/"\nbearer_token = "hunter2"\n',
        ".codex/auth.json": "hunter2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    archive, _ = home.pack([], "dummy", [*agents.of(["claude"]).settings, *agents.of(["codex"]).settings])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        claude, codex = (tar.extractfile(member).read() for member in tar)
    assert json.loads(claude) == {"env": {"GITHUB_TOKEN": "", "MAX_THINKING_TOKENS": "9"}, "model": "opus"}
    assert codex == b'url = "https://host/"\nbearer_token = ""\n'


def test_settings_with_a_quote_beside_a_secret_stay_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    given = {"command": 'TOKEN="hunter2" notify', "env": {"A_PASSWORD": 'hun"ter2', "B_PASSWORD": "hun'ter2"}}
    (tmp_path / "settings.json").write_text(json.dumps(given))
    with tarfile.open(fileobj=io.BytesIO(home.pack([], "dummy", ["settings.json"])[0])) as tar:
        found = json.load(tar.extractfile("settings.json"))
    assert found == {"command": 'TOKEN="" notify', "env": {"A_PASSWORD": "", "B_PASSWORD": ""}}


@pytest.mark.parametrize(("token", "kept"), [("new", "new"), ("", "old")])
def test_only_a_sign_in_with_its_tokens_replaces_the_users(tmp_path, monkeypatch, token, kept):
    def sign_in(token):
        return json.dumps({"claudeAiOauth": {"accessToken": token, "refreshToken": token, "scopes": ["all"]}}).encode()

    account = agents.account(["claude"])
    monkeypatch.setenv(account.moved_by, str(tmp_path))
    (tmp_path / account.file).write_bytes(sign_in("old"))
    sandbox = SimpleNamespace(execute=lambda *_: SimpleNamespace(exit_code=0, stdout_bytes=sign_in(token)))
    recorder = SimpleNamespace(sandbox=sandbox, batch=None, start=SimpleNamespace(policy=None))
    (lent := direct.SignIn(account)).lend(recorder, "/exchange")
    lent.exchange(recorder)
    assert (tmp_path / account.file).read_bytes() == sign_in(kept)


@pytest.mark.parametrize(
    ("argv", "again"),
    [
        ("claude --model opus Fix", "claude --continue --model opus"),
        ("claude --resume ID", "claude --resume ID"),
        ("codex -m big Fix", "codex resume --last -m big"),
        ("opencode --prompt Fix", "opencode --continue"),
    ],
)
def test_an_agent_that_starts_again_is_not_asked_again(argv, again):
    assert agents.again(argv.split(), ["Fix"]) == again.split()


def test_only_the_users_own_messages_are_prompts():
    finder = asking.Asking()

    def found(*tail):
        return finder.new_prompt(ModelCall("m", [Message("assistant", "Hm."), *(Message(*pair) for pair in tail)]))

    assert found(("user", "<system-reminder>x</system-reminder>Fix <b>it</b>")) == "Fix <b>it</b>"
    assert found(("user", "Fix <b>it</b>")) is None  # A retry.
    assert found(("tool", "ok"), ("user", "The text of a skill")) is None
    finder.at_work = True
    assert found(("user", "A task for a subagent")) is None
    assert found(("tool", "no"), ("user", "[Request interrupted by user]"), ("user", "Stop")) == "Stop"
