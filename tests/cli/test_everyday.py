"""The verbs of daily use."""

from shepherd.store.store import Store
from shepherd.testing import call


def test_undo_sync_and_parts_of_an_apply(cli, root, monkeypatch):
    cli("open", "--name", "work")
    cli("open", "--name", "idle")
    cli("exec", "work", "echo 'x = 2' >src/app.py; touch extra")
    cli("exec", "work", "echo broken >>README")
    assert cli("log", "work", "--prompts").out.splitlines()[-2:] == ["step 2  $ echo broken >>README", "  modified  README"]
    assert [one["step"] for one in cli.json("log", "work", "--grep", "BROKEN")["steps"]] == [2]
    assert cli("exec", "work@1", "--", "cat", "README").out == "hello\n"
    assert len(Store(root / ".shepherd").runs()) == 2
    assert cli.json("bisect", "work", "--", "! grep -q broken README")["step"] == 2
    assert "cannot be run" in cli("bisect", "work", "--", "no-such-check", code=2).err
    assert [one["step"] for one in cli.json("blame", "work", "README")] == [0, 2]
    assert "(yours)" in cli("blame", "work", "README").out
    monkeypatch.chdir(root / "src")
    assert len(cli("log", "work", "--", "app.py").out.splitlines()) == 1
    assert cli.json("diff", "work", "--", ".")["changes"] == [{"path": "src/app.py", "kind": "modified"}]
    assert "extra" in cli("apply", "work", "--dry-run").out and not (root / "extra").exists()
    assert "outside" in cli("apply", "work", "../..", code=1).err
    cli("apply", "work", "--all", "../README")
    assert [(one["applied"], one["prompt"]) for one in cli.json("ls")][1] == (None, None) and "partly" in cli("ls").out
    assert "modified  README" in cli("undo").out and (root / "README").read_text() == "hello\n"
    cli("redo")
    assert (root / "README").read_text() == "hello\nbroken\n" and not (root / "extra").exists()
    (root / "src/app.py").write_text("x = 3\n")
    assert cli.json("sync", "work", code=1)["error"]["versions"] == {"src/app.py": [["x = 2\n", "x = 3\n"]]}
    assert "--markers" in cli("apply", "work", code=1).err
    assert "conflict  src/app.py" in cli("apply", "work", "--markers", code=1).out
    (root / "src/app.py").write_text("x = 4\n")
    cli("sync", "work")
    assert cli("cat", "work", "src/app.py").out == "x = 4\n" and cli.json("ls")[0]["applied"] == "yes"
    cli("fork", "work", "--name", "online", "--network", "example.com")
    assert cli("exec", "online", "echo $https_proxy").out.startswith("http://")
    assert [line.split()[0] for line in cli("--help").out.splitlines()[5:10]] == ["wrap", "log", "diff", "undo", "apply"]


def test_a_run_is_not_listed_as_applied_once_an_undo_has_taken_all_of_it_back(cli):
    cli("open", "--name", "work")
    cli("exec", "work", "touch extra")
    for verb, listed in [("apply", "yes"), ("undo", None), ("redo", "yes")]:
        cli(verb, "work")
        assert cli.json("ls")[0]["applied"] == listed, verb


def test_a_live_task(cli, root, serve):
    serve([call("bash", command="cp README copy"), "Done."] * 2)
    assert "in your directory" in cli("run", "--live", "Copy it", "--name", "copy").err
    assert (root / "copy").read_text() == "hello\n"
    (root / "README").write_text("mine\n")
    cli("say", "copy", "Again")
    cli("resume", "copy")
    assert (root / "copy").read_text() == "mine\n"
    cli("undo")
    assert (root / "copy").read_text() == "hello\n" and (root / "README").read_text() == "mine\n"
