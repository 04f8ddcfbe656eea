"""A run has the user's Git settings, version managers, mirrors and certificates, and none of their credentials."""

import http.server
import os
import shutil
import ssl
import subprocess
import sys
import threading

import pytest
from disk import bash, committed, ok
from support import environment, need
from wheels import WHEEL, wheel

import shepherd as sp

BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (path := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(path))
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "NPM_", "XDG_CONFIG", "GIT_")) or name.endswith(("_CA_BUNDLE", "_CERT_FILE")):
            monkeypatch.delenv(name)
    return path


def outside(root, command):
    return subprocess.run(["bash", "-c", command], cwd=root, capture_output=True, text=True).stdout


def holds_no_secret(run):
    return not run.sh("env; git config -l; find ~ $(dirname ${GIT_CONFIG_SYSTEM:-~/x}) -type f -exec cat {} +").stdout.count(
        "SECRET"
    )


def test_git_agrees_with_the_users(ws, root, home):
    committed(root)
    bash(
        home,
        """echo '*.log' >ignore; echo '*.up filter=secret-upper' >attributes
        printf '[user]\nemail = work@example.com\n' >work""",
    )
    (home / ".gitconfig").write_text(f"""
        [user]\nname = "A \\"B\\""\nemail = home@example.com
        [core]\nexcludesFile = ~/ignore\nattributesFile = ~/attributes
        [includeIf "gitdir:{root}/"]\npath = work
        [filter "secret-upper"]\nclean = tr a-z A-Z
        [filter "crypt"]\nclean = openssl enc -pass pass:SECRET
        [alias]\nst = status --porcelain\nleak = !curl -u SECRET
        [http]\nextraHeader = X-Id: SECRET
        [credential]\nhelper = !echo password=SECRET
        [url "https://SECRET@example.com/"]\ninsteadOf = https://example.com/
        [github]\ntoken = SECRET
        [commit]\ngpgSign = true""")
    bash(root, "touch a.log; echo low >a.up")
    command = "git st; git config user.email; git config user.name; git hash-object a.up"
    run = ws.open()
    assert ok(run, command) == outside(root, command) and "work@" in run.head.outcome.stdout and holds_no_secret(run)
    ok(run, "git add -A; git commit -qm unsigned")


@pytest.mark.parametrize(
    "setting", ["--global core.hooksPath '~/hooks'", "core.hooksPath ~/hooks", "core.hooksPath $PWD/hooks"]
)
def test_hooks_run(ws, root, home, setting):
    committed(root)
    for place in (root, home):
        bash(place, "mkdir hooks; printf '#!/bin/sh\ntouch hooked\n' >hooks/pre-commit; chmod +x hooks/*")
    bash(root, f"git config {setting}")
    ok(run := ws.open(), "git -c user.name=A -c user.email=a@example.com commit -qm x --allow-empty")
    assert run.read("hooked") == b"" and not (root / "hooked").exists()


# Each is laid out as that version manager does it.
MANAGERS = {
    "fnm": """v=.local/share/fnm/node-versions/v1/installation; mkdir -p $v/{bin,lib} .local/state/fnm_multishells
        printf '#!/bin/sh\necho managed' >$v/bin/node; chmod +x $v/bin/node
        ln -s ~/$v .local/state/fnm_multishells/1; echo ~/.local/state/fnm_multishells/1/bin""",
    "asdf": r"""mkdir -p .asdf/{shims,installs/nodejs/1/bin}; echo 'nodejs 1' >.tool-versions
        printf '#!/bin/sh\necho managed' >.asdf/installs/nodejs/1/bin/node
        printf '#!/bin/sh\nv=$(cut -c8- %s/.tool-versions)
        exec ${ASDF_DATA_DIR:-~/.asdf}/installs/nodejs/$v/bin/node' ~ >.asdf/shims/node
        chmod -R +x .asdf; echo ~/.asdf/shims""",
    "mise": r"""d=.local/share/mise; mkdir -p $d/{shims,installs/node/1/bin} .config/mise
        printf '[tools]\nnode = "1"\n[env]\nKEY = "SECRET"\n' >.config/mise/config.toml
        printf '#!/bin/sh\necho managed' >$d/installs/node/1/bin/node
        printf '#!/bin/sh\nv=$(grep node ${MISE_GLOBAL_CONFIG_FILE:-~/.config/mise/config.toml} | tr -dc 0-9)
        exec ${MISE_DATA_DIR:-~/.local/share/mise}/installs/node/$v/bin/node' >$d/shims/node
        chmod -R +x $d; echo ~/$d/shims""",
}


@pytest.mark.parametrize("linked", [False, True], ids=["home", "linked home"])
@pytest.mark.parametrize("manager", MANAGERS)
def test_the_same_programs_run(root, home, tmp_path, monkeypatch, manager, linked):
    if linked:
        (tmp_path / "link").symlink_to(home)
        monkeypatch.setenv("HOME", str(tmp_path / "link"))
    monkeypatch.setenv("PATH", f"{outside(home, MANAGERS[manager]).strip()}:{os.environ['PATH']}")
    with sp.workspace(root, backend=BACKEND) as ws:
        assert ok(run := ws.open(), "node") == outside(root, "node") == "managed\n" and holds_no_secret(run)


def test_no_form_of_an_address_carries_a_secret(ws, home):
    (home / ".npmrc").write_text("registry=https://u:SECRET/x@a.test/ ; SECRET\n@b:registry=https://b.test/@b/?t=SECRET\n")
    (home / ".yarnrc").write_text('registry "https://y.test/?t=SECRET" # SECRET\n')
    (home / ".config/uv").mkdir(parents=True)
    (home / ".config/uv/uv.toml").write_text("index = [1]\n")
    run = ws.open()
    said = ok(run, "tail -2 ${NPM_CONFIG_GLOBALCONFIG:-~/.npmrc}; echo ${YARN_REGISTRY:-$(xargs <~/.yarnrc | cut -c10-)}")
    assert said == "registry=https://a.test/\n@b:registry=https://b.test/@b/\nhttps://y.test/\n" and holds_no_secret(run)


@pytest.fixture
def mirror(home):
    """A package mirror over TLS, whose certificate only `~/ca.pem` vouches for. That file has its key too."""
    need(shutil.which("openssl"), "openssl")
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    bash(home, f"openssl req {options} -keyout key -out cert 2>/dev/null; echo '# SECRET' | cat - key cert >ca.pem")
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            pages = {"simple": f'<a href="/{WHEEL}">{WHEEL}</a>'.encode(), WHEEL: wheel()}
            package = b'{"name": "left", "dist-tags": {"latest": "7.0.0"}, "versions": {"7.0.0": {"version": "7.0.0"}}}'
            body = pages.get(self.path.split("/")[1], package)
            self.send_response(200)
            self.send_header("Content-Type", "application/json" if body is package else "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(home / "cert", home / "key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"localhost:{server.server_port}", seen
        server.shutdown()


def test_pip_and_npm_use_the_users_mirror_and_certificates(ws, home, mirror, monkeypatch):
    need(shutil.which("npm"), "npm")
    address, seen = mirror
    (home / ".config/pip").mkdir(parents=True)
    (home / ".config/pip/pip.conf").write_text(f"\ufeff[global]\r\nindex-url = https://me:SECRET@{address}/simple\r\n")
    (home / ".npmrc").write_text(f'registry = "https://{address}/"\n//{address}/:_authToken=SECRET\ncafile=~/ca.pem\n')
    monkeypatch.setenv("PIP_CERT", str(home / "ca.pem"))
    run = ws.open(ws.network(address))
    ok(run, f"{sys.executable} -m pip install -q --disable-pip-version-check --target packages shepherd-sample")
    assert ok(run, "npm view --no-update-notifier left version") == "7.0.0\n" and run.read("packages/shepherd_sample.py")
    assert set(seen) == {None} and holds_no_secret(run) and "PRIVATE" not in ok(run, "cat $PIP_CERT")


@pytest.mark.namespaces
def test_ssh_accepts_the_systems_settings(root, tmp_path):
    need(shutil.which("ssh") and os.path.isdir("/etc/ssh/ssh_config.d"), "OpenSSH, with /etc/ssh/ssh_config.d")
    code = "import shepherd as sp; r = sp.workspace().open().sh('ssh -G example.invalid 2>&1'); print(r.exit_code, r.stdout)"
    command = [sys.executable, "-c", code]
    if os.geteuid() == 0:  # Root gives the system a setting, in a namespace of our own, and becomes another user.
        script = """mount -t tmpfs -o mode=755 none /etc/ssh/ssh_config.d; echo 'Port 2222' >/etc/ssh/ssh_config.d/a.conf
            mount -t tmpfs none /mnt; mkdir /mnt/project /mnt/home; chown 65534 /mnt/*; cd /mnt/project; unset XDG_CACHE_HOME
            HOME=/mnt/home exec setpriv --reuid=65534 --regid=65534 --clear-groups "$@" """
        command = ["unshare", "-m", "bash", "-ec", script, "bash", *command]
    done = subprocess.run(command, cwd=root, env=environment(), capture_output=True, text=True)
    if "Permission denied" in done.stderr:
        pytest.skip("another user cannot run this Python")
    assert done.stdout.startswith("0 ") and ("port 2222" in done.stdout or os.geteuid()), done
