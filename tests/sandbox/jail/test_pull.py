"""Pulls from the real `docker-registry`, and from a scripted registry for tokens and faults. Both are on loopback."""

import base64
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import httpx2
import pytest
from image_files import layer, oci, programs
from support import environment, need, until

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.integrations import harbor, harbor_folder
from shepherd.sandbox.cache import budget
from shepherd.sandbox.rootfs import logins, pull, pulled, unpack
from shepherd.sandbox.rootfs.registry import Name

OCI = "application/vnd.oci.image."
BASE = layer({"bin/bash": b"a shell"})
LOGIN = base64.b64encode(b"ada:pass:word").decode()


def image(*layers, **config):
    """The blobs by digest, and the digests of the index and of this machine's manifest."""
    files = oci(layers, **config)
    blobs = {name[6:].replace("/", ":"): data for name, data in files.items() if name.startswith("blobs/")}
    index = json.loads(files["index.json"])["manifests"][0]["digest"]
    return blobs, index, json.loads(blobs[index])["manifests"][1]["digest"]


def files_of(layout):
    return {path.name for path in (layout / "blobs/sha256").iterdir()}


@pytest.fixture(autouse=True)
def config(monkeypatch, tmp_path):
    for name in ("REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "config.json"


@pytest.fixture
def registry(tmp_path):
    """Gives its address, and a function that pushes an image. Without a header of a login it refuses everything."""
    program = need(shutil.which("docker-registry"), "docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    hashed = subprocess.check_output(["perl", "-e", r'print crypt("pass:word", q($2b$04$) . "a" x 21 . "e")'], text=True)
    (tmp_path / "htpasswd").write_text(f"ada:{hashed}\n")
    settings = {"version": 0.1, "http": {"addr": host}, "storage": {"filesystem": {"rootdirectory": f"{tmp_path}/held"}}}
    settings["auth"] = {"htpasswd": {"realm": "test", "path": f"{tmp_path}/htpasswd"}}
    (tmp_path / "registry.yml").write_text(json.dumps(settings))
    client = httpx2.Client(base_url=f"http://{host}/v2/", auth=("ada", "pass:word"), trust_env=False)

    def is_up():
        with suppress(httpx2.ConnectError):
            return client.get("").raise_for_status()

    def push(name, tag, *layers, **config):
        blobs, _, own = image(*layers, **config)
        manifest = json.loads(blobs[own]) | {"schemaVersion": 2, "mediaType": f"{OCI}manifest.v1+json"}
        for part in (manifest["config"], *manifest["layers"]):
            part["mediaType"] = f"{OCI}config.v1+json" if part is manifest["config"] else f"{OCI}layer.v1.tar+gzip"
            place = client.post(f"{name}/blobs/uploads/").headers["location"]
            client.put(f"{place}&digest={part['digest']}", content=blobs[part["digest"]]).raise_for_status()
        put = client.put(f"{name}/manifests/{tag}", json=manifest, headers={"content-type": manifest["mediaType"]})
        return put.raise_for_status().headers["docker-content-digest"]

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "serve", tmp_path / "registry.yml"], **quiet) as server, client:
        try:
            until(is_up)
            yield host, push, server
        finally:
            server.kill()


@pytest.mark.namespaces
def test_a_run_starts_in_a_private_image(registry, config, root):
    host, push, _ = registry
    push("team/app", "v1", programs("bash", "cat"), layer({"etc/mark": b"pulled"}), Env=["WHO=image"])
    with pytest.raises(sp.ShepherdError, match=f"docker login {host}"):
        sp.workspace(root, image=f"docker://{host}/team/app:v1")
    config.write_text(json.dumps({"auths": {host: {"username": "ada", "password": "wrong"}}}))
    with pytest.raises(sp.ShepherdError, match="with your saved login"):
        sp.workspace(root, image=f"docker://{host}/team/app:v1")
    config.write_text(json.dumps({"auths": {f"https://{host}": {"auth": LOGIN}}}))
    with pytest.raises(sp.ShepherdError, match="There is no image"):
        sp.workspace(root, image=f"docker://{host}/team/app")
    with sp.workspace(root, image=f"docker://{host}/team/app:v1") as ws:
        assert ws.open().sh("cat /etc/mark; echo $WHO").stdout == "pulledimage\n"


@pytest.mark.namespaces
def test_a_harbor_task_needs_no_engine(registry, config, ws, tmp_path, monkeypatch):
    host, push, _ = registry
    push("task", "v1", programs("bash", "cat", "mkdir"), layer({"app/mark": b"pulled"}), WorkingDir="/app")
    task = shutil.copytree(Path(__file__).parents[3] / "examples/harbor/count-errors", tmp_path / "task")
    (task / "task.toml").write_text(f'[environment]\ndocker_image = "{host}/task:v1"\n')
    monkeypatch.setattr(harbor_folder, "_ENGINES", ())
    with pytest.raises(sp.ShepherdError, match=f"(?s)task task has no image.*docker login {host}"):
        harbor.problems(ws, task, model="idle")
    config.write_text(json.dumps({"auths": {host: {"auth": LOGIN}}}))
    assert harbor.problems(ws, task, model="idle")[0].start.read("mark") == b"pulled"


def test_a_tag_moves_between_processes_and_a_digest_needs_no_network(registry, config, caplog):
    host, push, server = registry
    config.write_text(json.dumps({"auths": {host: {"auth": LOGIN}}}))
    digest = push("app", "latest", BASE)
    first = unpack.locate(f"docker://{host}/app")
    assert unpack.locate(f"docker://{host}/app@{digest}") == first and digest[7:] in files_of(first)
    push("app", "latest", BASE, layer({"new": b""}))
    assert unpack.locate(f"docker://{host}/app") == first
    pull._known.clear()
    assert (second := unpack.locate(f"docker://{host}/app")) != first
    server.kill()
    server.wait()
    pull._known.clear()
    assert unpack.locate(f"docker://{host}/app@{digest}") == first and "last pulled" not in caplog.text
    assert unpack.locate(f"docker://{host}/app") == second and "last pulled" in caplog.text
    with pytest.raises(sp.ShepherdError, match="The connection to"):
        unpack.locate(f"docker://{host}/other")


@pytest.fixture
def pushed(registry, config):
    """Pushes an image, and gives its name."""
    host, push, _ = registry
    (podman := config.with_name("containers")).mkdir()
    (podman / "auth.json").write_text(json.dumps({"auths": {host: {"username": "ada", "password": "pass:word"}}}))
    return lambda name, *layers: push(name, "latest", *layers) and f"docker://{host}/{name}"


@pytest.mark.namespaces
def test_workspaces_that_start_together_share_one_pull(pushed, tmp_path):
    name, started = pushed("app", programs("bash")), []
    for place in (tmp_path / "a", tmp_path / "b"):
        place.mkdir()
        words = [sys.executable, "-m", "shepherd", "open", "--image", name]
        started.append(subprocess.Popen(words, cwd=place, env=environment(), text=True, stderr=subprocess.PIPE))
    assert "".join(one.communicate()[1] for one in started).count("Pulling") == 1
    assert [one.returncode for one in started] == [0, 0]


@pytest.mark.namespaces
def test_a_damaged_part_is_pulled_again_and_a_bad_image_goes_by_its_name(pushed, root):
    layout = unpack.locate(name := pushed("app", programs("bash")))
    for blob in layout.glob("blobs/sha256/*"):
        blob.write_bytes(b"damaged")
    with sp.workspace(root, image=name) as ws:
        assert ws.open().sh("echo whole").stdout == "whole\n"
    with sp.workspace(root, image=(name := pushed("bare", layer({"bin/sh": b""})))) as ws:
        with pytest.raises(sp.ShepherdError, match=f"Cannot use the image {name}: it has no bash"):
            ws.open()


def test_the_budget_and_gc_drop_the_images_used_longest_ago(pushed, ws, monkeypatch):
    def age(layout, seconds):
        os.utime(layout, (time.time() - seconds,) * 2)

    names = [pushed(name, BASE, layer({name: os.urandom(1 << 20)})) for name in ("old", "mid", "new")]
    old, mid, new = layouts = list(map(unpack.locate, names))
    (partial := pulled.directory() / "partial-killed").mkdir()
    (archive := pulled.directory() / "from-an-engine.tar").touch()
    age(old, 7200), age(mid, 3600)
    ws.open().close()
    store = ws._history.store
    monkeypatch.setenv("SHEPHERD_CACHE_MB", "2")
    with pulled.held():
        budget.enforce(store.cache)
    assert old.exists()
    budget.enforce(store.cache)
    assert [one.exists() for one in (*layouts, partial)] == [False, True, True, False]
    pushed("old", BASE)
    assert unpack.locate(names[0]) == old and len(files_of(old)) == 4  # The tag keeps its meaning in this process.
    age(mid, pulled.UNUSED + 1)
    assert 1 << 20 < maintenance.gc(store).freed < 2 << 20 and [one.exists() for one in layouts] == [True, False, True]
    maintenance.gc(store, 0)
    assert [path for path in pulled.directory().rglob("*") if not path.is_dir()] == [archive] and not new.exists()


def test_no_snapshot_holds_them(pushed, root, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "cache"))
    layout = unpack.locate(pushed("app", BASE))
    with sp.workspace(root) as ws, pytest.raises(FileNotFoundError):
        ws.open().read(layout.relative_to(root) / "index.json")


@pytest.mark.parametrize(("name", "value"), [("SSL_CERT_FILE", "/absent"), ("https_proxy", "odd://ada:secret@127.0.0.1:1")])
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with serving(lambda _: (404, {}, b"")) as host, pytest.raises(sp.ShepherdError, match=name) as raised:
        unpack.locate(f"docker://{host}/app")
    assert "secret" not in str(raised.value)


@contextmanager
def serving(answer):
    """`answer(request)` gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
            status, headers, data = answer(self)
            self.send_response(status)
            for pair in ({"content-length": len(data)} | headers).items():
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(data)

        def handle(self):
            if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":  # The start of TLS.
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        do_POST, log_message = do_GET, lambda *_: None

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("user", [None, "ada", logins.IDENTITY])
def test_tokens_helpers_and_redirects(config, tmp_path, monkeypatch, user):
    (blobs, index, own), logins_seen, fetched = image(BASE, layer({"a": b"1"})), [], []
    said = json.dumps({"Username": user, "Secret": "pass:word"}) if user else "credentials not found in native keychain"
    (helper := tmp_path / "docker-credential-test").write_text(f"#!/bin/sh\necho '{said}'; exit {int(not user)}")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    config.write_text('{"credsStore": "test", "auths": null}')

    def storage(request):
        fetched.append(request.headers.get("authorization"))
        return 200, {}, blobs[request.path[1:]]

    def answer(request):
        if request.path.startswith("/token"):
            form = parse_qs(request.body or request.path.partition("?")[2])
            assert (form["scope"], form["service"]) == (["repository:app:pull"], ["a, b"])
            logins_seen.append(form.get("refresh_token") or request.headers.get("authorization"))
            return 200, {}, b'{"access_token": "granted"}'
        if request.headers.get("authorization") != "Bearer granted":
            return 401, {"www-authenticate": f'Bearer realm="http://{host}/token",service="a, b"'}, b""
        *_, kind, version = request.path.split("/")
        moved = 307, {"location": f"http://{elsewhere}/{version}"}, b""
        return moved if kind == "blobs" else (200, {}, blobs.get(version, blobs[index]))

    with serving(storage) as elsewhere, serving(answer) as host:
        layout = unpack.locate(f"docker://{host}/app")
        assert unpack.locate(f"docker://{host}/app:same") == layout
    assert logins_seen[0] == {None: None, "ada": f"Basic {LOGIN}", logins.IDENTITY: ["pass:word"]}[user]
    assert fetched == [None] * 3 and files_of(layout) == {digest[7:] for digest in blobs.keys() - {index}}
    assert layout.name == own.replace(":", "-")


@pytest.mark.parametrize(
    ("spoiled", "answer", "told"),
    [
        ("manifests", (200, {}, b"<html>"), "not in the OCI format"),
        ("manifests", (200, {}, b'{"schemaVersion": 1}'), "no configuration"),
        ("manifests", (200, {}, b'{"config": {"digest": "sha256:../../x", "size": 1}}'), "not in the OCI format"),
        ("manifests", (200, {}, b'{"manifests": []}'), "not built for linux"),
        ("manifests", (200, {}, b" " * (17 << 20)), "larger than"),
        ("manifests", (429, {}, b""), "higher limit"),
        ("manifests", (401, {"www-authenticate": "Negotiate"}, b""), "not known"),
        ("manifests", (401, {"www-authenticate": 'Bearer realm="ftp:token"'}, b""), "without TLS"),
        ("blobs", (200, {"content-length": 99}, b"cut short"), "The connection to"),
        ("blobs", (200, {}, b"other"), "another digest"),
        ("blobs", (200, {}, b"long" * 9999), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_is_named_and_nothing_of_it_is_used(spoiled, answer, told):
    (blobs, _, own), faults = image(BASE), [answer]

    def serve(request):
        *_, kind, version = request.path.split("/")
        return faults.pop() if faults and kind == spoiled else (200, {}, blobs.get(version, blobs[own]))

    with serving(serve) as host:
        with pytest.raises(sp.ShepherdError, match=told):
            unpack.locate(f"docker://{host}/app")
        kept = list((unpack.locate(f"docker://{host}/app") / "blobs/sha256").iterdir())
    assert len(kept) == 3 and all(hashlib.sha256(path.read_bytes()).hexdigest() == path.name for path in kept)


def test_names_mean_what_they_do_to_docker():
    digest = "sha256:" + "0" * 64
    assert Name.parse("python") == Name.parse(f"index.{logins.HUB}/python") == (logins.HUB, "library/python", "latest")
    assert Name.parse("swebench/sweb.eval.x86_64.a_1776_b-1:v2") == (
        logins.HUB,
        "swebench/sweb.eval.x86_64.a_1776_b-1",
        "v2",
    )
    assert Name.parse(f"Host:5000/a/b:1@{digest}") == ("host:5000", "a/b", digest)
    assert Name.parse("localhost/a") == ("localhost", "a", "latest")
    for bad in ("", "Python", "a b", "a/../b", "a:b?c", "a@sha256:00", "a" * 600, "localhost:99999/a"):
        with pytest.raises(sp.ShepherdError, match="not the name of an image"):
            Name.parse(bad)


def test_logins_as_editors_and_podman_save_them(config, monkeypatch, tmp_path):
    text = json.dumps({"auths": {f"https://index.{logins.HUB}/v1/": {"auth": LOGIN}}}, indent=1)
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert logins.find(logins.HUB) == ("ada", "pass:word") and logins.find("other.example") is None
    for spoiled in (text.encode("utf-16"), text[:-3].encode()):
        config.write_bytes(spoiled)
        with pytest.raises(sp.ShepherdError, match="not the UTF-8 JSON") as raised:
            logins.find(logins.HUB)
        assert LOGIN not in str(raised.value)
    config.write_text('{"credsStore": "gone"}')
    with pytest.raises(sp.ShepherdError, match="Cannot run docker-credential-gone"):
        logins.find(logins.HUB)
    (podman := tmp_path / "auth.json").write_text(text)
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(podman))
    assert logins.find(logins.HUB) == ("ada", "pass:word")
