"""Prints what a program can rely on, as JSON: `PYTHONPATH=RELEASE/src python surface.py >COMMIT.json`."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re

MODULES = ["shepherd", "shepherd.testing", "shepherd.meta"]
DOCUMENTED = {
    "shepherd.meta.cooperbench": ["run"],
    "shepherd.integrations.harbor": None,
    "shepherd.integrations.langgraph": None,
    "shepherd.integrations.mini_swe_agent": None,
    "shepherd.integrations.ray": None,
    "shepherd.integrations.trainer": None,
}


def parameters(function):
    """Each one's name, kind and default."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[one.name, one.kind.name, None if one.default is one.empty else _text(one.default)] for one in found]


def _text(value):
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def describe(name, value, found):
    found[name] = parameters(value) if callable(value) and name not in INTERNAL_CONSTRUCTORS else []
    if inspect.isclass(value):
        for base in value.__mro__[1:]:
            if base.__module__ == "builtins" or base.__name__ in ("ShepherdError", "Effect"):
                found[f"{name} is a {base.__name__}"] = []
        fields = [one.name for one in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        members = {key for base in value.__mro__ if base.__module__.startswith("shepherd") for key in vars(base)}
        for member in sorted({*fields, *members}):
            if not member.startswith("_") or member in PROTOCOLS:
                attribute = getattr(value, member, None)
                found[f"{name}.{member}"] = parameters(attribute) if inspect.isroutine(attribute) else []


PROTOCOLS = ("__enter__", "__exit__", "__await__", "__iter__", "__aiter__", "__call__", "__len__", "__getitem__")
# Programs are given these, and never make one.
INTERNAL_CONSTRUCTORS = {f"shepherd.{name}" for name in ("Run", "Workspace", "Commit", "GitRepo", "Task")}


def names(found):
    for path, listed in (dict.fromkeys(MODULES) | DOCUMENTED).items():
        try:
            module = importlib.import_module(path)
        except ImportError:
            found[f"missing {path}"] = []
            continue
        own = [key for key, value in vars(module).items() if key[0] != "_" and getattr(value, "__module__", "") == path]
        for name in listed or getattr(module, "__all__", own):
            describe(f"{path}.{name}", getattr(module, name), found)


def verbs(found):
    from shepherd.cli import main

    for verb in main.VERBS:
        actions = main.load(verb)[1]._actions
        positional = [one for one in actions if not one.option_strings]
        kinds = {None: None, "+": None, "?": "optional", "*": "optional", argparse.REMAINDER: "optional"}
        found[f"verb {verb}"] = [[one.dest, "POSITIONAL_ONLY", kinds[one.nargs]] for one in positional]
        for action in actions:
            for flag in action.option_strings:
                found[f"verb {verb} {flag}"] = [[f"takes {action.nargs}", "KEYWORD_ONLY", _text(action.default)]]
                found.update({f"verb {verb} {flag} {choice}": [] for choice in action.choices or ()})


def routes(found):
    from shepherd.ui.api import ROUTES, Api

    found.update({f"route {name}": parameters(getattr(Api, name)) for name in sorted(ROUTES)})


def surface():
    found = {}
    for part in (names, verbs, routes):
        part(found)
    return found


def breaks(old, new):
    """Why a call that suited the parameters `old` may not suit `new`."""
    for position, (name, kind, default) in enumerate(old):
        positional = kind.startswith("POSITIONAL")
        matches = new[position : position + 1] if positional else [one for one in new if one[0] == name]
        if kind.startswith("VAR"):
            matches = [[name, kind, None]] * any(one[1] == kind for one in new)
        if not matches or (kind != "POSITIONAL_ONLY" and matches[0][0] != name):
            yield f"lost {name}"
        elif matches[0][1] not in (kind, "POSITIONAL_OR_KEYWORD") or (default is not None and matches[0][2] != default):
            yield f"changed {name}"
    known = {name for name, _, _ in old}
    for position, (name, kind, default) in enumerate(new):
        renamed = kind.startswith("POSITIONAL") and position < len(old) and old[position][1] == "POSITIONAL_ONLY"
        if name not in known and default is None and not kind.startswith("VAR") and not renamed:
            yield f"needs {name}"


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface().items()) + "\n}")
