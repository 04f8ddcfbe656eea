"""The proofs build, rest on Lean's own axioms alone, and leave no file unchecked."""

import re
import shutil
import subprocess

import pytest
from proofs.sequences import LEAN, lake
from support import need

PROMISES = """
    history_only_grows fork_equals_parent_at_that_step step_changes_no_other_branch revert_restores_and_can_be_reverted
    replay_gives_the_trace fork_prompt_extends_shared_prefix denied_effect_changes_nothing
    nested_task_never_gains_authority compaction_keeps_the_tree disjoint_merges_commute
    sync_keeps_both_sides undo_keeps_the_users_edits
""".split()
LEANS_OWN = {"propext", "Classical.choice", "Quot.sound"}
# These leave a proof open, or let the program differ from the definitions that the proofs are about.
ESCAPES = re.compile(r"\b(sorry|admit|axiom|native_decide|unsafe|implemented_by|extern|set_option)\b")


def sources(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*.lean"))
    return {
        ".".join(path.with_suffix("").parts): (directory / path).read_text() for path in paths if path.parts[0] != ".lake"
    }


def unimported(modules):
    reached, todo = set(), ["Shepherd"]
    while todo:
        reached.add(name := todo.pop())
        todo += set(re.findall(r"^import (\S+)", modules[name], re.MULTILINE)) - reached
    return modules.keys() - reached - {"Main"}


def foreign_axioms(names, directory, more=""):
    """For each theorem, what Lean says that it rests on, besides its own axioms."""
    need(shutil.which("lake"), "Lean 4 (scripts/get-lean)")
    lake("build")
    (file := directory / "Axioms.lean").write_text(
        "\n".join(["import Shepherd", "open Shepherd", more, *(f"#print axioms {name}" for name in names)])
    )
    said = subprocess.run(["lake", "env", "lean", file], cwd=LEAN, capture_output=True, text=True).stdout
    found = re.findall(r"(\w+)' (?:depends on axioms: \[([^]]*)|does not depend)", said)
    return {name: set(re.findall(r"[\w.]+", axioms)) - LEANS_OWN for name, axioms in found}


def test_every_file_is_imported():
    modules = sources(LEAN)
    assert not unimported(modules)
    assert unimported(modules | {"Shepherd.Proofs.Stray": "import Shepherd"}) == {"Shepherd.Proofs.Stray"}


def test_no_file_has_a_way_round_the_kernel():
    assert {name: found for name, text in sources(LEAN).items() if (found := ESCAPES.findall(text))} == {}


def test_the_docs_name_each_promise():
    assert re.findall(r"^theorem (\w+)", sources(LEAN)["Shepherd"], re.MULTILINE) == PROMISES
    assert re.findall(r"^\| `(\w+)` \|", (LEAN.parent / "docs/proofs.md").read_text(), re.MULTILINE) == PROMISES


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_promises_rest_on_leans_own_axioms(tmp_path):
    planted = "theorem open_ : 1 = 2 := sorry\naxiom ours : False\ntheorem assumed : 1 = 2 := ours.elim"
    found = foreign_axioms([*PROMISES, "open_", "assumed"], tmp_path, planted)
    assert found == {name: set() for name in PROMISES} | {"open_": {"sorryAx"}, "assumed": {"ours"}}
