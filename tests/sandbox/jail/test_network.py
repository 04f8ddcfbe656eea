"""The proxy. Every server here is the test's own, on loopback."""

import http.server
import shutil
import socket
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from support import need
from wheels import WHEEL, wheel

from shepherd import GitRepo, Network, task
from shepherd.sandbox.net import addresses, proxy
from shepherd.trace.effects import Start
from shepherd.trace.grants import Policy


@pytest.mark.parametrize(
    ("kind", "examples"),
    {
        "public": "93.184.216.34 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808 172.32.0.1",
        "loopback": "127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
        "private": "10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 fd12::1 fec0::1 ::ffff:10.0.0.1 224.0.0.1 255.255.255.255",
        "link-local": "169.254.169.254 fe80::1%eth0 ::ffff:169.254.0.1 fd00:ec2::254",
    }.items(),
)
def test_kinds_of_address(kind, examples):
    assert {address: addresses.kind(address) for address in examples.split()} == dict.fromkeys(examples.split(), kind)


@pytest.mark.parametrize(
    ("grant", "asked", "address", "allowed"),
    [
        ("*", "example.com:443", "93.184.216.34", True),
        ("*", "example.com:443", "10.0.0.1", False),
        ("*", "localhost:80", "127.0.0.1", False),
        ("*", "169.254.169.254:80", "169.254.169.254", False),
        ("*.example.com", "a.example.com:443", "93.184.216.34", True),
        ("*.example.com", "a.example.com:443", "192.168.0.1", False),
        ("*.example.com", "badexample.com:443", "93.184.216.34", False),
        ("example.com", "EXAMPLE.com.:443", "93.184.216.34", True),
        ("example.com", "example.com.evil.test:443", "93.184.216.34", False),
        ("example.com:443", "example.com:22", "93.184.216.34", False),
        ("index.corp", "index.corp:443", "10.0.0.1", True),
        ("example.com", "example.com:80", "127.0.0.1", False),
        ("example.com", "example.com:80", "169.254.169.254", False),
        ("localhost:8000", "localhost:8000", "::1", True),
        ("localhost:8000", "localhost:8001", "127.0.0.1", False),
        ("::1", "[::1]:80", "::1", True),
        ("[::1]:80", "[::1]:80", "::1", True),
    ],
)
def test_what_a_grant_allows(grant, asked, address, allowed):
    assert (addresses.refusal([grant], *addresses.split(asked), address) is None) == allowed


@pytest.mark.parametrize("text", ["a@b:80", "a:0", "a:65536", "a b:80", "a..b:80", ":80", "a", "a:80\n", "[a]b:80"])
def test_what_is_no_host(text):
    assert addresses.split(text) is None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pages = {"/simple/shepherd-sample/": f'<a href="/{WHEEL}">{WHEEL}</a>'.encode(), f"/{WHEEL}": wheel()}
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(pages.get(self.path, b"hello"))

    do_POST = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    for name in ("http", "https", "all", "no"):
        monkeypatch.delenv(f"{name}_proxy", raising=False)
        monkeypatch.delenv(f"{name}_proxy".upper(), raising=False)
    with ExitStack() as stack:

        def serve():
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield serve


def curl(server, options=""):
    need(shutil.which("curl"), "curl")
    return f"curl -sSf -m 20 {options} http://{server.host}/"


def notes(result):
    return [(note["kind"], note["host"]) for note in result.notes if "host" in note]


def test_there_is_no_network_by_default(ws, serve):
    server = serve()
    assert ws.open().sh(curl(server)).exit_code
    assert server.seen == []


def test_only_named_hosts_are_reached_and_each_is_recorded(ws, serve):
    named, other = serve(), serve()
    run = ws.open(ws.network(named.host))
    for options in ("", "--proxytunnel"):
        result = run.sh(curl(named, options))
        assert (result.stdout, notes(result)) == ("hello", [("contact", named.host)])
        result = run.sh(curl(other, options))
        assert result.exit_code and notes(result) == [("refused", other.host)]
    assert run.sh(curl(other, "--noproxy '*'")).exit_code
    assert run.fork().sh(curl(named, "-d posted")).stdout == "hello"
    assert named.seen[-1].body == b"posted" and "Proxy-Authorization" not in named.seen[-1].headers
    assert (len(named.seen), other.seen) == (3, [])


def test_any_host_does_not_mean_loopback(ws, serve):
    server = serve()
    result = ws.open(ws.network()).sh(curl(server, "--noproxy ''"))
    assert "loopback address" in result.notes[0]["text"] and server.seen == []


@pytest.mark.slow
def test_pip_installs_from_a_named_index(ws, serve):
    named, other = serve(), serve()
    run = ws.open(ws.network(named.host))
    pip = f"{sys.executable} -m pip --isolated install --disable-pip-version-check --retries 0 -t lib shepherd-sample -i"
    refused = run.sh(f"PIP_CONFIG_FILE=/dev/null {pip} http://{other.host}/simple")
    assert refused.exit_code and notes(refused) == [("refused", other.host)] and other.seen == []
    result = run.sh(f"PIP_CONFIG_FILE=/dev/null {pip} http://{named.host}/simple")
    assert result.exit_code == 0, result.stderr
    assert notes(result) == [("contact", named.host)]
    assert run.sh(f"{sys.executable} lib/shepherd_sample.py").stdout == "installed\n"


def test_going_back_across_contact_says_so(ws, serve, caplog):
    server = serve()
    run = ws.open(ws.network(server.host))
    run.sh("true")
    run.sh(curl(server))
    run.sh("true")
    run.fork(at=2)
    assert "cannot be undone" not in caplog.text
    run.fork(at=1)
    run.revert(0)
    assert caplog.text.count(f"reached {server.host}. That cannot be undone") == 2


@task
def fetch(repo: GitRepo, network: Network, command: str) -> str:
    return repo.sh(command).stdout


@task
def offline(repo: GitRepo, command: str) -> str:
    return repo.sh(command).stdout


@task
def parent(repo: GitRepo, one: Network, two: Network, host: str, command: str) -> list[str]:
    import urllib.request

    address = "http://127.0.0.1:" + repo.sh("echo -n ${http_proxy##*:}").stdout
    own = urllib.request.urlopen(f"http://{host}/").read().decode()
    return [own, fetch(repo, one, command), fetch(repo, two, command), offline(repo, f"http_proxy={address} {command}")]


def test_a_nested_task_reaches_only_its_own_hosts(ws, serve):
    one, two = serve(), serve()
    assert parent(ws.repo(), ws.network(one.host), ws.network(two.host), one.host, curl(one)) == ["hello", "hello", "", ""]


@pytest.fixture
def bare():
    """A proxy with no sandbox around it: gives it, and a function that sends bytes with its password in them."""
    with ExitStack() as stack:

        def bare(*hosts):
            served = proxy.Proxy(Start("/", Policy((), hosts)))
            served.attach(SimpleNamespace(tcp_socket=socket.socket))
            stack.callback(served.detach)
            url = urlsplit(served.environment(hosts)["http_proxy"])
            password = b"Proxy-Authorization: " + proxy._basic(f"{url.username}:{url.password}")

            def send(text):
                with socket.create_connection(("127.0.0.1", served.port), 20) as client:
                    client.sendall(text.encode().replace(b"PASSWORD", password).replace(b"\n", b"\r\n"))
                    return client.makefile("rb").read().decode()

            return served, send

        yield bare


def test_bad_requests_are_answered(bare, serve):
    server = serve()
    _, send = bare(server.host)
    assert " 400 " in send("\x16\x03 nonsense\n\n")
    assert " 400 " in send("GET / HTTP/1.1\nHost: a\nPASSWORD\n\n")
    assert " 400 " in send(f"GET http://{server.host}@{server.host}/ HTTP/1.1\nHost: a\nPASSWORD\n\n")
    assert " 407 " in send(f"GET http://{server.host}/ HTTP/1.1\nHost: a\n\n")
    assert server.seen == []


def test_it_chains_to_the_users_proxy(bare, serve, monkeypatch):
    theirs = serve()
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:p%40ss@{theirs.host}")
    monkeypatch.setattr(proxy, "_resolve", lambda *_, must: [])  # As behind a proxy: only it knows outside names.
    served, send = bare("named.test")
    second = "GET http://other.test/ HTTP/1.1\nHost: other.test\nPASSWORD\n\n"
    assert send("GET http://named.test/a?b HTTP/1.1\nHost: other.test\nPASSWORD\n\n" + second).endswith("hello")
    assert send("CONNECT named.test:443 HTTP/1.1\nHost: named.test\nPASSWORD\n\n").endswith("established\r\n\r\nhello")
    assert " 403 " in send(second)
    assert [(one.path, one.headers["Host"]) for one in theirs.seen] == [
        ("http://named.test/a?b", "named.test"),
        ("named.test:443", "named.test:443"),
    ]
    assert {one.headers["Proxy-Authorization"] for one in theirs.seen} == {"Basic bWU6cEBzcw=="}
    assert [note["host"] for note in served.take()] == ["named.test:80", "named.test:443", "other.test:80"]
