"""`shepherd run`: a prompt, or a task from a file."""

import inspect
import json
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from shepherd import models
from shepherd.cli import common, drive, output, running
from shepherd.cli.failures import UsageError
from shepherd.errors import Invalid, ShepherdError
from shepherd.models.settings import Settings
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.runtime.tasks import values
from shepherd.runtime.tasks.handles import GitRepo, Network, System
from shepherd.runtime.tasks.task import Task, from_file, has_body, signature_of
from shepherd.runtime.workspace import Workspace

_FILLERS = ("a", "an", "and", "for", "in", "it", "of", "on", "please", "that", "the", "this", "to", "up")
_Call = tuple["Task[..., Any]", dict[str, Any]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("what", metavar="PROMPT|FILE.py:TASK", help="what to do; `-` reads the prompt from standard input")
    parser.add_argument("--arg", action="append", default=[], metavar="K=V", help="an argument of the task: text or JSON")
    parser.add_argument("--model", help="anthropic:NAME, openai:NAME or openai-chat:NAME (default: $SHEPHERD_MODEL)")
    parser.add_argument("--setting", action="append", default=[], metavar="K=V", help="for the model: temperature=0")
    parser.add_argument("--name", help="the run's name")
    parser.add_argument("--approve", action="store_true", help="show the diff of each write, and ask before it lands")
    common.tag_option(parser)
    common.live_option(parser)
    common.in_image_option(parser)
    budgets = parser.add_argument_group("budgets (by default: none)")
    budgets.add_argument("--max-steps", type=common.positive(int), metavar="N")
    budgets.add_argument("--max-tokens", type=common.positive(int), metavar="N")
    budgets.add_argument("--timeout", type=common.positive(float), metavar="SECONDS")
    common.grant_options(parser)
    common.sandbox_options(parser, image=True)


def run(args: Namespace) -> int:
    ws = running.workspace(args)
    output.keep_stdout_for_json(args)
    names_task = re.fullmatch(r"\S+\.py(:\w*)?", args.what) or os.path.isfile(args.what.rpartition(":")[0])
    task, arguments = _from_file(ws, args) if names_task else _from_prompt(ws, args)
    options = {
        key: value for key in ("name", "max_steps", "max_tokens", "timeout") if (value := vars(args)[key]) is not None
    }
    options["tags"] = common.pairs("--tag", args.tag)
    if args.image:  # It comes before the task's own.
        options["image"] = args.image
    if args.setting:
        settings = {key: _guess(text) for key, text in common.pairs("--setting", args.setting).items()}
        options["settings"] = {**task.settings, **settings}
        Settings.of(options["settings"])
    if model := args.model or task.model or os.environ.get("SHEPHERD_MODEL"):
        options["model"] = model
        if not has_body(task):
            models.resolve(model)  # A wrong name is refused before there is a run.
    elif not has_body(task):
        hint = "Give --model anthropic:NAME, openai:NAME or openai-chat:NAME, or set SHEPHERD_MODEL."
        raise UsageError("No model was given.", f"{hint} `shepherd demo` needs none.")

    def begin() -> Run:
        if not args.live:
            return ws.start(task.options(**options), **arguments)
        internal.make_live(made := ws.prepare(task.options(**options), **arguments))
        return made.resume()

    return drive.foreground(args, begin, -1, asks=args.approve)


def _from_prompt(ws: Workspace, args: Namespace) -> _Call:
    """A task with no body, whose signature is the grants of the command line."""
    if args.arg:
        raise UsageError("--arg is for a task in a file.", "Put the value in the prompt.")
    if args.what == "-" and args.approve:
        raise UsageError("--approve reads your answers from standard input.", "Give the prompt as an argument.")
    prompt = common.text(sys.stdin.buffer.read() if args.what == "-" else args.what, "The prompt")
    if not prompt.strip():
        raise UsageError("The prompt is empty.", 'Say what to do, as in: shepherd run "make the tests pass"')
    arguments: dict[str, Any] = {}
    for handle in running.granted(ws, args):
        stem = type(handle).__name__.lower().removeprefix("git")
        arguments[f"{stem}{len(arguments) + 1}" if stem in arguments else stem] = handle

    def prompted() -> None: ...

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in arguments]
    vars(prompted)["__signature__"] = inspect.Signature(parameters)
    prompted.__annotations__ = {name: type(handle) for name, handle in arguments.items()} | {"return": str}
    words = [word for word in re.findall(r"\w+", prompt[:200].lower()) if word not in _FILLERS]
    prompted.__name__, prompted.__doc__ = "-".join(words[:3])[:24].rstrip("-") or "run", prompt
    return Task(prompted).options(instruction=prompt), arguments


def _from_file(ws: Workspace, args: Namespace) -> _Call:
    """Its signature holds its grants. A handle that is given no value gets all that the signature allows."""
    if args.network or args.system or args.read_only or args.in_image:
        raise UsageError("A task's grants are in its signature.", "Narrow one with --arg, as in --arg repo=src.")
    task, given = _load(args.what), common.pairs("--arg", args.arg)
    parameters = signature_of(task).parameters
    if unknown := given.keys() - parameters.keys():
        raise UsageError(f"{task.name} takes no `{min(unknown)}`.", f"It takes: {', '.join(parameters) or 'nothing'}.")
    repos = [name for name, parameter in parameters.items() if parameter.kind is GitRepo]
    arguments: dict[str, Any] = {}
    for name, parameter in parameters.items():
        text, kind = given.get(name), parameter.kind
        if kind is GitRepo and (text or len(repos) == 1):
            arguments[name] = ws.repo(common.within(ws.root, text) if text else ".")
        elif kind is Network or kind is System:
            arguments[name] = ws.system() if kind is System else ws.network(*(text.split(",") if text else ()))
        elif text is not None and getattr(kind, "__name__", "") in ("Run", "Task") and "shepherd" in kind.__module__:
            arguments[name] = ws.get(text) if kind.__name__ == "Run" else _load(text)
        elif text is not None and kind is not GitRepo:
            try:
                arguments[name] = values.load(kind, _guess(text), f"`{name}` of {task.name}")
            except Invalid as error:
                try:
                    arguments[name] = values.load(kind, text, name)
                except Invalid:
                    raise UsageError(error.cause, error.hint) from None
        elif signature_of(task).shape.parameters[name].default is inspect.Parameter.empty:
            raise UsageError(f"{task.name} needs `{name}`.", f"Give --arg {name}={'DIR' if kind is GitRepo else 'VALUE'}.")
    return task, arguments


def _load(what: str) -> Task[..., Any]:
    import traceback

    path, _, name = what.rpartition(":") if not what.endswith(".py") else (what, "", "")
    if not os.path.isfile(path):
        raise UsageError(f"There is no file {path or what}.", "Give FILE.py:TASK, or a prompt of more than one word.")
    try:
        tasks = {key: value for key, value in from_file(path).items() if isinstance(value, Task)}
    except ShepherdError:
        raise
    except Exception as error:
        lines = [one.lineno for one in traceback.extract_tb(error.__traceback__) if one.filename == os.path.abspath(path)]
        where = f"{path}, line {lines[-1]}," if lines else path
        raise ShepherdError(f"{where} cannot be loaded: {type(error).__name__}: {error}", "Fix the file.") from error
    if name in tasks or (not name and len(tasks) == 1):
        return tasks[name or min(tasks)]
    hint = f"It has: {', '.join(f'{path}:{one}' for one in tasks)}." if tasks else "Mark a function with @task."
    raise UsageError(f"{path} has no task {name}." if name else f"{path} has {len(tasks)} tasks.", hint)


def _guess(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
