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
