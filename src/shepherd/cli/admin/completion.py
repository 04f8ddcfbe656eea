"""`shepherd completion`. The scripts only call back here, so they never go stale."""

import os
import shlex
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from contextlib import suppress

from shepherd.cli import common, main, output
from shepherd.cli.failures import UsageError
from shepherd.errors import ShepherdError
from shepherd.trace import tree
from shepherd.trace.commit import objects, work_tree

_SCRIPTS = {
    "bash": """\
_shepherd() {
    local IFS=$' \\t\\n' line=${COMP_LINE:0:COMP_POINT} words
    read -ra words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    local kept=${words[${#words[@]}-1]%"$2"}
    IFS=$'\\n'
    COMPREPLY=($(shepherd completion --complete -- "${words[@]:1}" 2>/dev/null))
    COMPREPLY=("${COMPREPLY[@]#"$kept"}")
}
complete -o default -F _shepherd shepherd""",
    "zsh": """\
_shepherd() {
    local -a found
    found=(${(f)"$(shepherd completion --complete -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _shepherd shepherd""",
    "fish": """\
function __shepherd
    set -l word (commandline -ct)
    shepherd completion --complete -- (commandline -opc)[2..] "$word" 2>/dev/null | string match -e ''
    or __fish_complete_path "$word"
end
complete -c shepherd -f -a '(__shepherd)'""",
}
_MODELS = ("anthropic:", "openai:", "openai-chat:")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = 'In ~/.bashrc: eval "$(shepherd completion bash)". For fish: shepherd completion fish | source'
    parser.add_argument("shell", nargs="?", choices=list(_SCRIPTS))
    parser.add_argument("--complete", action="store_true", help=SUPPRESS)
    parser.set_defaults(command=[])


def run(args: Namespace) -> None:
    if args.complete:
        *before, word = args.command or [""]
        with suppress(ShepherdError):
            for found in _candidates(args, before, word):
                if found.startswith(word) and found.isprintable():
                    print(found)
    elif args.shell:
        output.result(args, {"script": _SCRIPTS[args.shell]}, _SCRIPTS[args.shell])
    else:
        raise UsageError("No shell was named.", f"Give one of: {', '.join(_SCRIPTS)}.")


def _candidates(args: Namespace, before: list[str], word: str) -> list[str]:
    verb, *rest = main.verb_first(before) or ["help"]
    if verb == "help" or "--" in rest:
        return [] if rest or before[-1:] in (["-C"], ["--store"]) else list(main.VERBS)
    actions = [action for action in main.load(verb)[1].actions if action.help != SUPPRESS]
    flags = {flag: action for action in actions for flag in action.option_strings}
    places = [action for action in actions if not action.option_strings]
    given: list[str] = []
    waiting: Action | None = None
    for typed in rest:
        if waiting:
            if waiting.dest in ("root", "store"):
                setattr(args, waiting.dest, typed)
            waiting = None
        elif typed.startswith("-"):
            waiting = flags[typed] if typed in flags and flags[typed].nargs != 0 else None
        else:
            given.append(typed)
    if word.startswith("-") and not waiting:
        return list(flags)
    repeated = [action for action in places[-1:] if action.nargs in ("+", "*")]
    action = waiting or next(iter(places[len(given) :] or repeated), None)
    if action is None:
        return []
    if action.choices or action.dest == "model":
        return list(action.choices or _MODELS)
    if verb == "cat" and action.dest == "path":
        return _paths(args, given[0], word)
    if action.metavar not in ("RUN", "REF", "OTHER"):
        return []
    history = common.history(args)
    name, at, _ = word.partition("@")
    if at and action.metavar == "REF":
        return [f"{name}@{step}" for step in range(history.trace(history.record(name)).head.step + 1)]
    return [one.name for one in history.records()]


def _paths(args: Namespace, ref: str, word: str) -> list[str]:
    commit = common.history(args).commit(ref)
    directory = word[: word.rfind("/") + 1]
    inside = tree.inside(tree.lookup(objects(commit), work_tree(commit), directory))
    entries = {directory + os.fsdecode(name): entry for name, entry in tree.entries(objects(commit), inside).items()}
    found = [path + "/" * entry.is_dir for path, entry in entries.items() if path.startswith(word)]
    # A lone directory is entered, as the shell would put a space after it. No name that needs quoting is offered.
    found = _paths(args, ref, found[0]) or found if len(found) == 1 and found[0].endswith("/") else found
    return [path for path in found if shlex.quote(path) == path]
