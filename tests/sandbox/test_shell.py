"""The shell's state, and commands that would hang or flood it."""

import os
import sys
import tracemalloc
from pathlib import Path

import pytest
from disk import bash, committed, ok, python
from support import until

import shepherd as sp
from shepherd.cli.main import main
from shepherd.testing import Scripted, call

PROMPT = python("import getpass; getpass.getpass()")


def test_the_shell_state_holds_in_a_fork(ws, root):
    bash(root, f"mkdir sub; {sys.executable} -m venv --without-pip .venv")
    run = ws.open()
    ok(run, "cd sub; export A=1; f() { echo called; }; . ../.venv/bin/activate")
    probe = """basename "$PWD"; printenv A; f; python -c 'import os, sys; print(os.path.relpath(sys.prefix))'"""
    assert ok(run.fork(), probe) == ok(run, probe) == "sub\n1\ncalled\n../.venv\n"
    assert ok(run.revert(0), "echo ${A-unset}; type f >/dev/null 2>&1 || ls README") == "unset\nREADME\n"


def test_awkward_values_hold_too(ws):
    run = ws.open()
    ok(run, r"""v=$'a\n"b" \\ $x \xff'; list=(1 "2 3"); unset LANG; umask 027; alias l=ls; shopt -s nullglob""")
    probe = """printf '%s|' "$v" "${list[1]}" "${LANG-none}" "$(umask)" "$(alias l)" no-such-*"""
    assert run.fork().sh(probe).stdout_bytes == b"""a\n"b" \\ $x \xff|2 3|none|0027|alias l='ls'|"""


def test_strict_mode_and_exit_end_only_their_command(ws):
    run = ws.open()
    results = [run.sh(command) for command in ("set -euo pipefail", "false", "exit 3", "echo ok")]
    assert [result.exit_code for result in results] == [0, 1, 3, 0] and results[-1].stdout == "ok\n"


@pytest.mark.parametrize(
    "command",
    ["exec true", "kill -9 $$", "if", "echo 'open", "exec >/dev/null 2>&1", "trap 'exit 9' EXIT", "set -n", "PATH="],
)
def test_the_shell_outlives_its_own_abuse(ws, command):
    run = ws.open()
    run.sh("export A=1")
    run.sh(command)
    assert ok(run, "echo $A") == "1\n"


def test_a_removed_directory_does_not_strand_the_shell(ws):
    run = ws.open()
    ok(run, "mkdir gone; cd gone; rmdir ../gone")
    way_back = run.sh("cat README").stderr.partition("command with: ")[2].strip()
    assert ok(run, f"{way_back}; cat README") == "hello\n"


def _running(word):
    def arguments(process):
        try:
            return (process / "cmdline").read_bytes().split(b"\0")
        except OSError:
            return []

    return any(word.encode() in arguments(process) for process in Path("/proc").glob("[0-9]*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("command", "code"), [("sleep {} & exit 3", 3), ("setsid sleep {} & echo hi", 0)])
def test_a_child_does_not_hold_the_step_and_ends_with_the_run(ws, command, code):
    run, seconds = ws.open(), f"600.{int.from_bytes(os.urandom(4))}"
    result = run.sh(command.format(seconds), timeout=60)
    assert (result.exit_code, result.timed_out) == (code, False)
    until(lambda: _running(seconds))
    run.close()
    until(lambda: not _running(seconds))


@pytest.mark.parametrize(
    "command",
    ["cat", "read -r line", "git -p log", "seq 999 | ${PAGER:-more}", "git commit --amend", "cat /dev/tty", PROMPT],
)
def test_nothing_waits_for_a_person(ws, root, command):
    committed(root)
    assert not ws.open().sh(command, timeout=30).timed_out


def test_a_timeout_keeps_output_and_files(ws):
    run = ws.open()
    result = run.sh("echo begun | tee f; sleep 600", timeout=1)
    assert result.timed_out and result.stdout == "begun\n" == ok(run, "cat f")


def test_output_keeps_its_bytes(ws):
    run = ws.open()
    run.sh(r"printf '\377\000x'; printf '\376' >&2")
    outcome = ws.commit(run.head.id).outcome
    assert (outcome.stdout_bytes, outcome.stderr_bytes) == (b"\xff\0x", b"\xfe")


def test_a_flood_is_stored_in_bounded_memory_and_cut_for_the_model(ws):
    flood = "head -c 50000000 /dev/zero | tr '\\0' {}"

    @sp.task(model=Scripted([call("bash", command=f"{flood.format('o')}; {flood.format('e')} >&2"), "done"]))
    def shout(repo: sp.GitRepo) -> str:
        """Make noise."""

    tracemalloc.start()
    try:
        run = ws.run(shout, ws.repo())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40e6
    outcome, told = run.trace[2].outcome, run.trace[3].effect.messages[-1].text
    assert outcome.stdout_bytes == b"o" * 50_000_000 and outcome.stderr_bytes == b"e" * 50_000_000
    assert len(told) < 100_000 and "left out" in told


def test_log_and_show_spell_out_terminal_escapes(ws, root, capfd):
    ws.open(name="loud").sh("printf '\x1b]0;title\x07\x1b[2J<b>' | tee $'\\e[1mname'")
    for verb in ("log", "show"):
        assert not main(["-C", str(root), verb, "loud"])
        shown = capfd.readouterr().out
        assert "\x1b" not in shown and "\x07" not in shown and "[2J" in shown


def test_shell_options_that_are_turned_on_or_off_last(ws):
    run = ws.open()
    run.sh("shopt -s nullglob; shopt -u sourcepath")
    assert run.fork().sh("shopt -p nullglob sourcepath").stdout == "shopt -s nullglob\nshopt -u sourcepath\n"
    assert run.fork(at=0).sh("shopt -p nullglob sourcepath").stdout == "shopt -u nullglob\nshopt -s sourcepath\n"
