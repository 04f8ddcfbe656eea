"""The verbs that need no model."""

import base64
import io
import json
import shutil
import subprocess
import sys

import pytest
from support import environment, need, python

from shepherd.cli.main import VERBS, load


@pytest.fixture
def work(cli):
    """A run of three steps."""
    cli("open", "--name", "work")
    for command in ("echo 1 >a", "echo 2 >>a; rm README", "echo y = 2 >>src/app.py"):
        cli("exec", "work", "--", command)


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_help_and_json(verb):
    assert "--json" in load(verb)[1].format_help()


def test_reading_imports_no_sandbox_and_no_library(work, root):
    code = "import sys; from shepherd.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    for words in (["--help"], ["log", "work"], ["ls"]):
        loaded = python(code, root, *words).splitlines()[-1].split()
        assert not [name for name in loaded if name.startswith(("shepherd.sandbox", "pydantic", "openai", "asyncio"))]
        assert ("shepherd.store" in loaded) == (words != ["--help"])


def test_exec_passes_on_output_and_code(cli):
    name = cli("open").out.strip()
    assert cli("exec", name, "--", "echo out; echo err >&2; exit 7", code=7)[1:] == ("out\n", "err\n")
    assert cli("exec", name, "--", "echo", "a  b", "--", "--json", "$HOME").out == "a  b -- --json $HOME\n"
    assert "time" in cli("exec", name, "--timeout", "0.1", "--", "sleep 9", code=124).err
    outcome = cli.json("exec", name, "--", r"printf '\377'")["outcome"]
    assert base64.b64decode(outcome["stdout_base64"]) == b"\xff"


def test_looking(cli, work, root):
    assert [(run["name"], run["status"], run["step"]) for run in cli.json("ls")] == [("work", "open", 3)]
    steps = cli.json("log", "work")["steps"]
    assert steps[2]["changes"] == [{"path": "README", "kind": "deleted"}, {"path": "a", "kind": "modified"}]
    assert cli("log", "-n", 2).out.startswith(f"2 {steps[2]['id'][:8]} $ echo 2 >>a; rm README  -README ~a\n3 ")
    assert cli("cat", "work@1", "a").out == "1\n"
    assert cli.json("cat", steps[2]["id"][:6], "a")["content"] == "1\n2\n"
    assert "\n+2\n" in cli("show", "work@2").out
    assert cli.json("show", "work@-1")["effect"]["command"] == "echo y = 2 >>src/app.py"
    assert [change["path"] for change in cli.json("diff", "work@2", "work")["changes"]] == ["src/app.py"]
    assert "3 files, 3 lines added, 1 removed" in cli("diff", "work", "--stat").out
    assert not (root / "a").exists()


def test_a_piped_diff_is_a_patch(cli, work, root):
    cli("exec", "work", "--", r"printf '\0\1' >binary; printf 'caf\351\r\n\033' >latin")
    patch = subprocess.run([sys.executable, "-m", "shepherd", "diff"], env=environment(), capture_output=True).stdout
    subprocess.run([need(shutil.which("git"), "git"), "apply"], input=patch, check=True, capture_output=True)
    assert [(root / name).read_bytes() for name in ("a", "binary", "latin")] == [b"1\n2\n", b"\0\1", b"caf\xe9\r\n\x1b"]


def test_the_workspace_is_found_from_below_and_by_option(cli, work, root, tmp_path, monkeypatch):
    monkeypatch.chdir(root / "src")
    assert len(cli.json("ls")) == 1
    (root / "src/.git").mkdir()
    assert cli.json("ls") == []
    assert not (root / "src/.shepherd").exists()
    assert len(cli.json("-C", root, "ls")) == 1
    cli("open", "--store", tmp_path / "elsewhere", "--name", "apart")
    assert [run["name"] for run in cli.json("ls", "--store", tmp_path / "elsewhere")] == ["apart"]


def test_a_revert_is_undone_by_the_command_that_log_gives(cli, work):
    head = cli.json("revert", "work@1")["shelved"]
    cli("exec", "work", "--", "echo other >a")
    hint = cli("log", "work").out.split("`")[1].split()
    assert hint == ["shepherd", "revert", "work", head[:8]]
    cli(*hint[1:])
    assert cli("cat", "work", "a").out == "1\n2\n"
    assert cli("log", "work").out.count("shelved") == 1


def test_revert_never_guesses_the_run(cli, work):
    cli("fork", "work", "--name", "twin")
    shared = cli.json("show", "work@1")["id"]
    assert "Both work and twin" in cli("revert", shared, code=2).err
    assert cli.json("revert", "twin", "1")["head"] == shared
    assert [run["step"] for run in cli.json("ls")] == [3, 1]


def test_the_graph(cli, work):
    cli("fork", "work@1", "--name", "side")
    cli("exec", "side", "--", "true")
    cli("exec", "side", "--", "false", code=1)
    cli("revert", "side@2")
    cli("exec", "side", "--", ":")
    cli("fork", "work", "--name", "onward")
    cli("exec", "onward", "--", "true")
    drawn = cli("log", "side", "--graph").out
    for step in (graph := cli.json("log", "side", "--graph"))["steps"]:
        drawn = drawn.replace(step["id"][:8] + " ", "")
    assert drawn.splitlines() == [
        "● 0 start",
        "● 1 $ echo 1 >a  +a",
        "├─╮ side",
        "│ ● 2 $ true",
        "│ ├─╮ left behind by a revert of side",
        "│ │ ◉ 3 $ false  exit 1  (shelved by side)",
        "│ ◉ 3 $ :  (side: open)",
        "● 2 $ echo 2 >>a; rm README  -README ~a",
        "◉ 3 $ echo y = 2 >>src/app.py  ~src/app.py  (work: open)",
        "◉ 4 $ true  (onward: open)",
    ]
    assert [len(run["shelved"]) for run in graph["runs"]] == [0, 1, 0]


def test_merge_apply_unapply_discard(cli, work, root):
    cli("fork", "work@0", "--name", "side")
    cli("exec", "side", "--", "echo '*.log' >.gitignore; touch b x.log")
    cli("merge", "side", "work")
    assert cli.json("apply", "side")["ignored"] == 1
    assert sorted(path.name for path in root.iterdir()) == [".gitignore", ".shepherd", "a", "b", "src"]
    cli("unapply", "side")
    (root / "README").write_text("mine\n")
    assert cli.json("apply", "side", code=1)["error"]["conflicts"] == ["README"]
    cli("discard", "side", "nonesuch", code=1)
    cli("discard", "side")
    assert [run["name"] for run in cli.json("ls")] == ["work"]


def test_grants(cli):
    cli("open", "--name", "narrow", "--read-only", "src", "--unenforced")
    assert cli.json("show", "narrow")["effect"]["policy"]["paths"] == {".": True, "src": False}
    cli("open", "--name", "reader", "--read-only", ".")
    cli("exec", "reader", "--", "echo x >README", code=1)


@pytest.mark.namespaces
def test_outside_contact_is_shown(cli, serve):
    host = f"127.0.0.1:{serve([]).server_port}"
    cli("open", "--name", "net", "--network", host)
    cli("exec", "net", "--", f"curl -s --noproxy '' http://{host}/ || wget -qO- http://{host}/; true")
    assert f"outside: {host}" in cli("log", "net").out
    assert "cannot be undone" in cli("fork", "net@0").err
    assert cli.json("revert", "net@0")["outside"] == [host]


def test_shell(cli, work, monkeypatch):
    def shell(ref, typed):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return cli("shell", ref).out

    assert shell("work@1", "cd src\nfor f in ../a; do\ncat $f\ndone\nexit\necho no\n") == "1\n"
    assert len(cli.json("ls")) == 1
    shell("work@1", "cat >new <<E\ntext\nE\n")
    shell("work", "true\n")
    assert [(run["name"], run["step"]) for run in cli.json("ls")] == [("work", 4), ("work-fork", 2)]
    assert cli("cat", "work-fork", "new").out == "text\n"


def test_follow_prints_steps_as_they_come(ws, terminal):
    run = ws.open(name="live")
    run.sh("echo first")
    watching = terminal("log", "live", "--follow", "--json").expect("echo first")
    run.sh("echo second")
    watching.expect("echo second")
    run.revert(1)
    watching.expect('"revert"')
    run.close()
    assert watching.end() == 0
    assert json.loads(watching.screen[watching.screen.index("{") :].partition("\r")[0])["step"] == 0


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", ["redo", "revert", "replay", "resume"]),
        ("log ", ["work"]),
        ("log --gra", ["--graph"]),
        ("fork --name x work@", ["work@0", "work@1", "work@2", "work@3"]),
        ("fork --name ", []),
        ("open --backend c", ["copy"]),
        ("cat work s", ["src/app.py"]),
        ("show nonesuch@", []),
    ],
)
def test_completion(cli, work, typed, offered):
    assert cli("completion", "--complete", "--", *typed.split(" ")).out.split() == offered


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_in_a_real_shell(work, tmp_path, shell):
    (tmp_path / "shepherd").write_text(f'#!/bin/sh\nexec {sys.executable} -m shepherd "$@"\n')
    (tmp_path / "shepherd").chmod(0o755)
    script = {
        "bash": """eval "$(shepherd completion bash)"; COMP_LINE="shepherd log wo" COMP_POINT=15
                   _shepherd shepherd wo; echo "${COMPREPLY[@]}" """,
        "zsh": """eval "$(shepherd completion zsh)"; compadd() { print -l ${(P)2} }
                  words=(shepherd log wo) CURRENT=3; $_comps[shepherd]""",
        "fish": "shepherd completion fish | source; complete -C 'shepherd log wo'",
    }[shell]
    env = environment(HOME=str(tmp_path))
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    done = subprocess.run([need(shutil.which(shell), shell), "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "work\n", done.stderr


def test_ls_chooses_by_tags_and_status(cli):
    cli("open", "--name", "one", "--tag", "sweep=a", "--tag", "note=x=y")
    cli("open", "--name", "two", "--tag", "sweep=b")
    assert [run["tags"] for run in cli.json("ls", "--tag", "sweep=a")] == [{"sweep": "a", "note": "x=y"}]
    assert "sweep=b" in cli("ls", "--status", "open").out and cli.json("ls", "--status", "failed") == []
    assert "No run matches" in cli("ls", "--tag", "sweep=b", "--tag", "note=x=y").err
    assert "sweep=VALUE" in cli("ls", "--tag", "sweep", code=2).err


def test_the_graph_marks_a_shelved_head_that_another_run_has(cli):
    cli("open", "--name", "first")
    cli("exec", "first", "--", "true")
    cli("fork", "first", "--name", "twin")
    cli("revert", "first@0")
    assert "(twin: open, shelved by first)" in cli("log", "first", "--graph").out
    cli("exec", "twin", "--", "true")
    assert "(shelved by first)" in cli("log", "first", "--graph").out
    cli("revert", "first", cli.json("show", "twin@1")["id"])
    assert "shelved" not in cli("log", "first", "--graph").out
