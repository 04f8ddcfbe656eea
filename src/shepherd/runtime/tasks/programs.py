"""`sp.agent`: an agent that is a program of its own, as a task."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.runtime.tasks.handles import GitRepo, Network, System
from shepherd.runtime.tasks.task import Task, task

PROMPT = "{prompt}"
_NO_NETWORK, _NO_SYSTEM = Network(()), System(_writable=False)


@task(instruction="")
def program(repo: GitRepo, prompt: str, network: Network = _NO_NETWORK, system: System = _NO_SYSTEM) -> str:  # type: ignore[empty-body]
    """Run the agent in `repo` on `prompt`, and give what it prints."""


@task(instruction="")
def program_in_image(system: System, prompt: str, network: Network = _NO_NETWORK) -> str:  # type: ignore[empty-body]
    """The same, in the working directory of the run's image."""


def agent(
    argv: Sequence[str | os.PathLike[str]],
    *,
    home: Sequence[str | os.PathLike[str]] = (),
    env: Mapping[str, str] | None = None,
    in_image: bool = False,
) -> Task[..., str]:
    """A task `(repo, prompt, network=, system=)` that runs a program, and records its model calls at a gateway.

    `{prompt}` in `argv` stands for the prompt, which otherwise goes to the program's standard input. `home` lists paths
    of your home directory to copy into the run's, less their keys. `env` has more variables, which the store keeps.
    With `in_image` the task is `(system, prompt, network=)`, and works on an image's own files.
    """
    from shepherd.models.gateway import upstream

    words, paths = _texts(argv, "argv", '["claude", "-p", "{prompt}"]'), _texts(home, "home", '["~/.codex/config.toml"]')
    if not words or not os.path.basename(words[0]) or PROMPT in words[0]:
        raise ShepherdError("The agent has no program.", 'Give its command line, as in ["claude", "-p", "{prompt}"].')
    if not isinstance(env, Mapping | None):
        raise ShepherdError(f"env={env!r:.60} is not a set of variables.", 'Give a dict, as in {"NAME": "value"}.')
    for name, value in (env := dict(env or {})).items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and _is_text(value)):
            raise ShepherdError(f"env has {name!r:.60}, which is not a variable with a text.", 'Write {"NAME": "value"}.')
    if any(map(upstream.holds_key, (*words, *env.values()))):
        raise ShepherdError("An argument or a variable holds an API key.", "Leave it out: the gateway adds it.")
    return (program_in_image if in_image else program)._running({"argv": words, "home": paths, "env": env})


def for_image(given: object) -> Task[..., str]:
    """The same agent with the same options, as if it had been made with `in_image`."""
    if not (isinstance(given, Task) and given._program):
        raise ShepherdError(f"{given!r:.60} is not an agent.", 'Make one with sp.agent(["NAME", "{prompt}"]).')
    return program_in_image._running(given._program).options(**given._options)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _texts(given: Any, what: str, example: str) -> list[str]:
    if isinstance(given, list | tuple):
        texts = [os.fspath(one) if isinstance(one, os.PathLike) else one for one in given]
        if all(map(_is_text, texts)):
            return texts
    raise ShepherdError(f"{what}={given!r:.60} is not a list of strings.", f"Give one such as {example}.")
