import json
from contextlib import closing
from http.client import HTTPConnection

import pytest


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
    def found(text, thorough=False):
        return [(hit["step"], hit["where"]) for hit in server.api.search("work", text, thorough)["hits"]]

    run.sh("seq 99990 120000; printf 'say \"%s\"' $'\\xc3\\x89t\\xc3\\xa9'; touch {gone,kept}.txt")
    run.sh("rm g*; echo 1 >>k*")
    assert found("110011") == found('SAY "été"') == [(2, "stdout")]
    assert found("kept.txt") == found("gone.txt", thorough=True) == [(3, "path"), (2, "path")]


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
