"""The shape of the source. `make lint` checks its layers."""

import ast
import re
from collections import Counter
from pathlib import Path

import shepherd

SOURCE = Path(shepherd.__file__).parent
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imports(path):
    """Those inside functions and those for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{one.name}") in MODULES else node.module for one in node.names)
        elif isinstance(node, ast.Import):
            yield from (one.name for one in node.names)


def cycles(graph):
    def reached(start):
        found, todo = set(), [start]
        while todo:
            todo += (more := graph[todo.pop()] - found)
            found |= more
        return found

    reach = {name: reached(name) for name in graph}
    return {frozenset(other for other in reach[name] if name in reach[other]) for name in graph} - {frozenset()}


def test_no_import_cycle_has_more_than_three_modules():
    assert cycles({"a": {"b"}, "b": {"c"}, "c": {"a", "d"}, "d": set()}) == {frozenset("abc")}
    graph = {name: set(imports(path)) & MODULES.keys() for name, path in MODULES.items()}
    graph["shepherd"] = set()  # It imports the public names only when one is used.
    assert [sorted(cycle) for cycle in cycles(graph) if len(cycle) > 3] == []


def test_no_folder_has_more_than_twenty_modules():
    assert max(Counter(path.parent for path in MODULES.values()).values()) <= 20


def test_only_the_store_writes_a_status():
    assert [name for name, path in MODULES.items() if re.search(r"UPDATE runs SET status", path.read_text())] == [
        "shepherd.store.store"
    ]
