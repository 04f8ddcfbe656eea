"""The agents that Shepherd knows: where each keeps its settings, and how it is pointed, started again and signed in."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from shepherd.errors import ShepherdError

_CLAUDE_PREFERENCES = ("theme", "editorMode", "verbose", "autoCompactEnabled", "preferredNotifChannel")


class Account(NamedTuple):
    """For --direct. The variable `moved_by` gives `folder` of the home directory another place, and `file` is in it.

    `kept` are the folder's other entries that belong in the run's home. `address` names a provider of the user's own.
    """

    folder: str
    file: str
    moved_by: str
    hosts: Sequence[str]
    address: str
    kept: Sequence[str] = ()


class Agent(NamedTuple):
    """`settings` are paths in the home directory. The words `resume` continue a conversation, as do `resumes`."""

    name: str = ""
    settings: Sequence[str] = ()
    env: Mapping[str, str] = {}
    resume: Sequence[str] = ()
    resumes: Sequence[str] = ()
    account: Account | None = None


def _under(folder: str, names: str) -> list[str]:
    return [f"{folder}/{name}" for name in names.split()]


_CODEX = "config.toml AGENTS.md prompts rules skills"
_KNOWN = (
    Agent(
        "claude",
        _under(".claude", "settings.json CLAUDE.md keybindings.json commands agents skills rules output-styles"),
        # A suggestion is a model call that would read as a prompt.
        {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
            "IS_SANDBOX": "1",
        },
        ["--continue"],
        ["--continue", "-c", "--resume", "-r"],
        Account(
            ".claude",
            ".credentials.json",
            "CLAUDE_SECURESTORAGE_CONFIG_DIR",
            ["api.anthropic.com:443", "platform.claude.com:443"],
            "ANTHROPIC_BASE_URL",
        ),
    ),
    Agent(
        "codex",
        _under(".codex", _CODEX),
        {},
        ["resume", "--last"],
        ["resume"],
        Account(
            ".codex",
            "auth.json",
            "CODEX_HOME",
            ["chatgpt.com:443", "auth.openai.com:443", "api.openai.com:443"],
            "OPENAI_BASE_URL",
            [*_CODEX.split(), "sessions"],
        ),
    ),
    Agent(
        "opencode",
        _under(".config/opencode", "opencode.json opencode.jsonc tui.json AGENTS.md agent agents command commands themes"),
        {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1"},
        ["--continue"],
        ["--continue", "-c", "--session", "-s"],
    ),
    Agent("mini", [".config/mini-swe-agent"], {"MSWEA_CONFIGURED": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}),
)


def of(argv: Sequence[str]) -> Agent:
    """An agent that is not known has no name."""
    return next((agent for agent in _KNOWN if agent.name == os.path.basename(argv[0])), Agent())


def account(argv: Sequence[str]) -> Account:
    if found := of(argv).account:
        return found
    raise ShepherdError(
        "--direct is for Claude Code and Codex.", "Leave it out, and set ANTHROPIC_API_KEY or OPENAI_API_KEY."
    )


def is_resuming(argv: Sequence[str]) -> bool:
    return not set(of(argv).resumes).isdisjoint(argv[1:])


def resuming(argv: Sequence[str]) -> list[str]:
    """The command line that continues the agent's last conversation, unless it names one."""
    at = 2 if of(argv).name == "codex" and list(argv[1:2]) == ["exec"] else 1
    return list(argv) if is_resuming(argv) else [*argv[:at], *of(argv).resume, *argv[at:]]


def again(argv: Sequence[str], asked: Sequence[str], *, resume: bool = True) -> list[str]:
    """A known agent's command line without the prompts that were `asked`, and that continues their conversation."""
    if not of(argv).resume:
        return list(argv)
    words = [word for word, following in pairwise([*argv, ""]) if not (word == "--prompt" and following.strip() in asked)]
    words = [words[0], *(word for word in words[1:] if word.strip() not in asked)]
    return resuming(words) if resume and asked else words


def first_files(agent: Agent, root: str) -> dict[str, bytes]:
    """What the agent would write in its home once the user had answered its first questions."""
    if agent.name != "claude":
        return {}
    users: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):
        users = dict(json.loads((Path.home() / ".claude.json").read_bytes()))
    state = {name: users[name] for name in _CLAUDE_PREFERENCES if name in users}
    state |= {"hasCompletedOnboarding": True, "projects": {root: {"hasTrustDialogAccepted": True}}}
    return {".claude.json": json.dumps(state).encode()}


def with_options(argv: Sequence[str], options: Sequence[str]) -> list[str]:
    return [argv[0], *options, *argv[1:]]


def codex_settings(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("-c", setting)]


def prepared(argv: Sequence[str], root: str) -> list[str]:
    """Codex's own sandbox cannot start inside ours, which takes its place. Its approval policy stays the user's."""
    if of(argv).name != "codex":
        return list(argv)
    trusted = f'projects={{{json.dumps(root, ensure_ascii=False)}={{trust_level="trusted"}}}}'
    settings = 'sandbox_mode="danger-full-access"', "check_for_update_on_startup=false", "features.daemon_auto_start=false"
    return with_options(argv, codex_settings(trusted, *settings))


def unattended(argv: Sequence[str], model: str | None) -> tuple[list[str], dict[str, str]]:
    """The command line and the variables for a task's program, which has nobody to ask. `model` is its task's."""
    agent, (provider, _, name) = of(argv).name, (model or "").partition(":")
    if agent == "codex" and model:  # For its own models it has tools that no other protocol can carry.
        return with_options(argv, codex_settings(f"model={json.dumps(name if provider == 'openai' else 'policy')}")), {}
    if agent == "claude" and provider == "anthropic":  # It shapes a request for the model that it names.
        return list(argv), {"ANTHROPIC_MODEL": name}
    if agent == "mini":  # It needs a model's name, and stops at one whose price it does not know.
        own = {"MSWEA_MODEL_NAME": f"anthropic/{name}" if provider == "anthropic" else "openai/policy"}
        return with_options(argv, ["--exit-immediately"]), own | {"MSWEA_COST_TRACKING": "ignore_errors"} if model else {}
    return list(argv), {}


def pointed(argv: Sequence[str], env: dict[str, str], gateway: str) -> tuple[list[str], dict[str, str]]:
    """The command line and the variables with which an agent takes the gateway for its provider, and asks nothing."""
    name = of(argv).name
    if name == "claude" and "ANTHROPIC_API_KEY" in env:  # It would ask whether to use a key.
        return list(argv), {("ANTHROPIC_AUTH_TOKEN" if key == "ANTHROPIC_API_KEY" else key): env[key] for key in env}
    if name == "codex":  # It takes its provider from its configuration alone, and wants a sign-in unless that is custom.
        provider = f'{{name="Shepherd", base_url="{gateway}/v1", env_key="OPENAI_API_KEY"}}'
        return with_options(argv, codex_settings("model_provider=shepherd", f"model_providers.shepherd={provider}")), env
    return list(argv), env
