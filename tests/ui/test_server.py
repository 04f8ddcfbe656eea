import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from support import until

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.testing import Scripted, call
from shepherd.ui.api import Api


def request(server, path, body=None, **headers):
    with closing(HTTPConnection(*server.server_address)) as connection:
        text = body if body is None or isinstance(body, str) else json.dumps(body)
        headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path.format(token=server.token), text, headers)
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture
def run(ws):
    run = ws.open(name="work")
    run.write("secret", "words")
    return run


def test_it_listens_on_loopback_and_serves_its_owner(server, run, root):
    host, port = server.server_address
    assert host == "127.0.0.1"
    assert request(server, "/{token}/")[0] == 200
    assert request(server, "/{token}/apply", {"run": "work"}, Origin=f"http://{host}:{port}")[0] == 200
    assert (root / "secret").exists()


@pytest.mark.parametrize(
    ("prefix", "headers"),
    [
        ("/", {}),
        ("//", {}),
        ("/wrong/", {}),
        ("/{token}x/", {}),
        ("/{token}/", {"Origin": "http://elsewhere.test"}),
        ("/{token}/", {"Origin": "http://127.0.0.1:1"}),
        ("/{token}/", {"Origin": "null"}),
        ("/{token}/", {"Host": "elsewhere.test", "Origin": "http://elsewhere.test"}),
        ("/{token}/", {"Host": "127.0.0.1.elsewhere.test"}),
    ],
)
def test_no_token_or_a_foreign_site_is_refused(server, run, root, prefix, headers):
    assert request(server, prefix, **headers)[0] == 403
    assert request(server, prefix + "browse", {"ref": "work", "path": "secret"}, **headers)[0] == 403
    assert request(server, prefix + "apply", {"run": "work"}, **headers)[0] == 403
    assert not (root / "secret").exists()


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("../server.py", None, 404),
        ("apply", None, 404),
        ("_resumed", {"run": "work"}, 404),
        ("apply", "{", 400),
        ("apply", [], 400),
        ("apply", {}, 400),
        ("apply", {"run": 3}, 400),
        ("apply", {"run": "work", "paths": "secret"}, 400),
        ("apply", {"run": "nonesuch"}, 409),
        ("step", {"ref": "work@9"}, 409),
    ],
)
def test_a_bad_request_has_a_cause(server, run, path, body, status):
    code, answer = request(server, "/{token}/" + path, body)
    assert code == status and json.loads(answer)["cause"]


def test_a_window_on_a_graph(server, run):
    for number in range(6):
        run.write("n", str(number))
    run.fork(at=2, name="side").write("n", "side")
    page = server.api.rows("side", 0, 3, around=run.trace[3].id)
    assert (page["total"], page["start"], page["found"], page["lanes"]) == (9, 3, 4, 2)
    drawn = [(row["step"], row["lane"], row["opens"], row["ends"], row["mine"]) for row in page["rows"]]
    assert drawn == [(3, 1, True, True, True), (3, 0, False, False, False), (4, 0, False, False, False)]
    assert page["rows"][1]["run"] == run.id


def test_a_run_is_let_go_after_a_revert(server, run, ws):
    server.api.revert("work", "work@0")
    assert run.head.step == 0 and not ws._history.store.lock(run.id).taken()


def test_a_search_finds_long_output_any_case_and_files_that_came_and_went(server, run):
    def found(text):
        return [(hit["step"], hit["where"]) for hit in server.api.search("work", text)["hits"]]

    run.sh("seq 99990 120000; printf 'say \"%s\"' $'\\xc3\\x89t\\xc3\\xa9'; touch {gone,kept}.txt")
    run.sh("rm g*; echo 1 >>k*")
    assert found("110011") == found('SAY "été"') == [(2, "stdout")]
    assert found("kept.txt") == found("gone.txt") == [(3, "path"), (2, "path")]


def test_a_search_and_a_history_compare_only_the_steps_whose_paths_were_not_noted(ws, server, run, monkeypatch):
    run.sh("mkdir many; touch many/n{1..101}")
    run.sh("echo 1 >many/n$((9*11)); touch $'\\xff\\nodd'")
    run.sh("true")
    store, ids = ws._history.store, [commit.id for commit in run.trace]
    assert store.changed_paths(ids) == {ids[1]: ["secret"], ids[3]: ["many/n99", "\udcff\nodd"], ids[4]: []}
    for _ in ("with the index", "and without"):
        assert [hit["step"] for hit in Api(ws).search("work", "many/n99")["hits"]] == [3, 2]
        for path, steps in (("many", [3, 2]), ("many/n1", [2]), ("secret", [1]), ("man", [])):
            assert [step["step"] for step in server.api.history("work", path)["steps"]] == steps
        store.db.query("DELETE FROM changed")


def test_a_search_finds_a_tool_s_arguments_as_they_are_shown(ws, server):
    @sp.task
    def work(repo: sp.GitRepo) -> dict[str, str]:
        """Work."""

    script = [call("write", path="a", content='say "é"\n'), call("finish", result={"to": "a/b"})]
    run = ws.run(work.options(model=Scripted(script)), ws.repo())
    for text, where in (('content: say "É"', ["calls write"]), ('"to": "a/b"', ["calls finish"])):
        assert [hit["where"] for hit in server.api.search(run.id, text)["hits"]] == where


@pytest.mark.namespaces
def test_the_previews_of_a_killed_page_are_in_no_list_and_gc_removes_them(ws, root, run):
    store, code = ws._history.store, "from shepherd.cli.main import main; main(['ui', '--json'])"
    port = 8123
    run.sh(f"{sys.executable} -m http.server {port} --bind 127.0.0.1 & until curl -s localhost:{port}; do sleep 0.05; done")
    run.close()
    with subprocess.Popen([sys.executable, "-c", code], cwd=root, stdout=subprocess.PIPE) as page:
        try:
            url = urlsplit(json.loads(page.stdout.readline())["url"])
            other = SimpleNamespace(server_address=(url.hostname, url.port), token=url.path.strip("/"))
            assert request(other, "/{token}/preview", {"run": "work", "ref": run.head.id, "port": port})[0] == 200
            maintenance.gc(store)
            assert len(store.runs()) == 2 and ws.runs() == [run]
        finally:
            page.kill()
    assert ws.runs() == [run]
    until(lambda: maintenance.gc(store) and len(store.runs()) == 1)
    assert not list(store.directory.glob("locks/throwaway*"))


def test_a_plan_is_not_applied_once_the_run_has_left_its_step(server, run, root):
    head = run.head.id
    run.revert(0)
    code, answer = request(server, "/{token}/apply", {"run": "work", "head": head})
    assert code == 409 and b"no longer has that step" in answer and not (root / "secret").exists()


def test_undo_takes_only_the_prompt_that_was_shown(server, run):
    shown = server.api.prompts("work", 1)
    run.write("later", "work")
    body = {"run": "work", "prompt": shown["total"], "before": shown["prompts"][0]["before"], "files_only": False}
    assert request(server, "/{token}/undo", body)[0] == 409 and run.head.step == 2


def test_only_a_picture_is_served_as_one(server, run):
    run.write("a.svg", "<svg xmlns='http://www.w3.org/2000/svg'/>")
    for name in (run.head.changes[0].after.id, "0" * 64, "x"):
        assert request(server, "/{token}/image/" + name)[0] == 404
