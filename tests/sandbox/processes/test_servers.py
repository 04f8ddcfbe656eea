"""Real servers, each forked with its state and then used. `scripts/get-servers` installs those from npm and PyPI."""

import glob
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import servers
from servers import listening
from support import need

pytestmark = [pytest.mark.namespaces, pytest.mark.slow]
INSTALLED = Path(os.environ.get("SHEPHERD_TOOLS", ".cache/tools"), "servers").absolute()
PYTHON = f"PYTHONPATH={INSTALLED}/python {sys.executable}"


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    servers.need_criu()
    if INSTALLED.is_dir():
        monkeypatch.setenv("SHEPHERD_SHOW", str(INSTALLED))


def out(run, command):
    result = run.sh(command, 120)
    assert result.exit_code == 0, (result.stdout, result.stderr, run.logs())
    return result.stdout.strip()


def forked(run):
    """A fork of a fork, so that what was restored is dumped again."""
    for _ in range(2):
        run = run.fork()
        assert run.restored.processes == "memory", run._record.info.restored.why
        run.sh("true")
    return run


def get(run, port, path=""):
    return out(run, f"curl -sSf localhost:{port}/{path}")


LISTENER = """
import fs from "node:fs";
const client = await (await fetch("http://127.0.0.1:5173/@vite/client")).text();
await fetch("http://127.0.0.1:5173/main.js");
const headers = { connection: "upgrade", upgrade: "websocket", "sec-websocket-version": 13 };
headers["sec-websocket-protocol"] = "vite-hmr";
headers["sec-websocket-key"] = Buffer.alloc(16).toString("base64");
(await import("node:http")).get("http://127.0.0.1:5173/?token=" + client.match(/wsToken = "(.*)"/)[1], { headers })
  .on("upgrade", (_, socket) => {
    fs.writeFileSync("/tmp/heard", "");
    socket.on("data", (data) => fs.appendFileSync("/tmp/heard", data));
  });
"""


def start_vite(run):
    need((INSTALLED / "node_modules/.bin/vite").exists(), "Vite")
    run.write("index.html", '<script type="module" src="/main.js"></script>')
    run.write("main.js", "document.title = 'one'; import.meta.hot.accept();")
    out(run, f"{INSTALLED}/node_modules/.bin/vite --host 127.0.0.1 & {listening(5173)}")


def test_vite_reloads_a_module_for_a_client_that_was_connected(ws):
    run = ws.open()
    start_vite(run)
    run.write("listener.mjs", LISTENER)
    out(run, "node listener.mjs & until [ -e /tmp/heard ]; do sleep 0.05; done")
    fork = forked(run)
    out(fork, """sed -i s/one/two/ main.js; until grep -aq '"js-update"' /tmp/heard; do sleep 0.05; done""")
    assert "'two'" in get(fork, 5173, "main.js")
    assert "'one'" in get(run, 5173, "main.js")


def test_node_compiles_webassembly_before_and_after(ws):
    need(shutil.which("node"), "Node")
    module = "0061736d010000000105016000017f03020100070501016600000a06010400410"
    code = f"""let n = 0; require("http").createServer((_, reply) => reply.end("" + new WebAssembly.Instance(
        new WebAssembly.Module(Buffer.from("{module}" + ++n + "0b", "hex"))).exports.f())).listen(3000, "127.0.0.1")"""
    run = ws.open()
    out(run, f"node -e {shlex.quote(code)} & {listening(3000)}")
    assert (get(run, 3000), get(forked(run), 3000)) == ("1", "2")


def test_postgresql_is_the_same_server(ws):
    programs = need(glob.glob("/usr/lib/postgresql/*/bin"), "PostgreSQL")[0]
    run, owner = ws.open(), ""
    if os.geteuid() == 0:  # It refuses to be root.
        run, owner = ws.open(ws.repo(), ws.system()), "setpriv --reuid=65534 --regid=65534 --clear-groups"
    start = f"{owner} {programs}/pg_ctl -D data -o '-k /tmp' -l log start"
    out(run, f"mkdir -m 777 /tmp/pg; cd /tmp/pg; {owner} {programs}/initdb --no-sync -U me data && {start}")

    def sql(where, text):
        return out(where, f"{programs}/psql -h /tmp -U me -d postgres -qAtc '{text}'")

    began = sql(run, "create unlogged table kept as select 1 as n; select pg_postmaster_start_time()")
    fork = forked(run)
    assert sql(fork, "select pg_postmaster_start_time()") == began
    assert sql(fork, "insert into kept values (2); select sum(n) from kept") == "3"
    assert sql(run, "select sum(n) from kept") == "1"
    # While a child of a killed server lives, a new one must not start. It tells by who is attached to its segment.
    for one in (run, fork):
        out(one, "pkill -STOP -f 'postgres: check'; kill -9 $(head -n 1 data/postmaster.pid); sleep 0.2")
        assert "still in use" in one.sh(f"{start}; cat log", 60).stdout
        out(one, f"pkill -9 postgres; while pgrep postgres; do sleep 0.05; done; {start}")
        assert sql(one, "select pg_postmaster_start_time()") != began


def test_uvicorn_keeps_its_workers(ws):
    need((INSTALLED / "python/uvicorn").exists(), "uvicorn")
    app = """
import os
token = os.urandom(8).hex()
open("/tmp/tokens", "a").write(token + "\\n")
async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": token.encode()})
"""
    run = ws.open()
    run.write("app.py", app)
    ready = "until [ $(cat /tmp/tokens 2>/dev/null | wc -l) = 2 ] && curl -s localhost:8000; do sleep 0.1; done"
    out(run, f"{PYTHON} -m uvicorn app:app --workers 2 --lifespan off & {ready}")
    tokens, fork = out(run, "cat /tmp/tokens").split(), forked(run)
    assert {get(fork, 8000) for _ in range(3)} <= set(tokens)
    assert out(fork, "sleep 1; cat /tmp/tokens").split() == tokens  # Its supervisor has pinged them, and replaced none.


def test_a_jupyter_kernel_keeps_its_variables(ws):
    need((INSTALLED / "python/ipykernel").exists(), "ipykernel")
    client = """
import sys, jupyter_client
client = jupyter_client.BlockingKernelClient(connection_file="/tmp/kernel.json")
client.load_connection_file()
client.start_channels()
reply = client.execute(sys.argv[1], user_expressions={"x": "x"}, reply=True)
print(reply["content"]["user_expressions"]["x"]["data"]["text/plain"])
"""
    run = ws.open()
    run.write("client.py", client)
    out(run, f"{PYTHON} -m ipykernel -f /tmp/kernel.json & until [ -s /tmp/kernel.json ]; do sleep 0.1; done")
    assert out(run, f"{PYTHON} client.py 'x = 41'") == "41"
    assert out(forked(run), f"{PYTHON} client.py 'x += 1'") == "42"


def test_a_jvm_keeps_its_heap(ws):
    need(shutil.which("javac"), "a JDK")
    source = """public class Count { static int n; public static void main(String[] arguments) throws Exception {
        var server = com.sun.net.httpserver.HttpServer.create(new java.net.InetSocketAddress("127.0.0.1", 8080), 0);
        server.createContext("/", call -> {
            System.gc(); call.sendResponseHeaders(200, 0);
            call.getResponseBody().write(("" + ++n).getBytes()); call.close(); });
        server.start(); } }"""
    run = ws.open()
    run.write("Count.java", source)
    out(run, f"java -Xmx128m Count.java & {listening(8080)}")
    assert (get(run, 8080), get(forked(run), 8080)) == ("1", "2")


def test_tmux_keeps_its_shell(ws):
    need(shutil.which("tmux"), "tmux")

    def type_in(where, line, wanted):
        out(
            where,
            f"tmux send-keys {shlex.quote(line)} Enter; until tmux capture-pane -p | grep -x {wanted}; do sleep 0.05; done",
        )

    run = ws.open()
    out(run, "tmux new-session -d 'bash --norc'")
    type_in(run, "n=41; echo $n", 41)
    fork = forked(run)
    type_in(fork, "echo $((n + 1))", 42)
    assert "41" in out(fork, "tmux capture-pane -p").split()


def test_redis_keeps_its_data_beside_chromium(ws):
    need(shutil.which("redis-server") and shutil.which("chromium"), "Redis and Chromium")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --disable-component-update --no-first-run"
    run = ws.open()
    out(run, f"redis-server --save '' & chromium {flags} --remote-debugging-port=9222 about:blank & {listening(9222)}")
    assert out(run, f"{listening(6379)}; redis-cli incr n") == "1"
    fork = run.fork()
    assert out(fork, "redis-cli incr n") == "2"
    assert "Chrome/" in get(fork, 9222, "json/version")
    fates = {fate["command"].split()[0].rpartition("/")[2]: fate["how"] for fate in fork._record.info.restored.each}
    assert (fates["redis-server"], fates["chromium"]) == ("memory", "restarted")
    assert "runs a Chromium browser" in fork._record.info.restored.why  # And so no step waited for a dump of it.
    assert "lost" not in fates.values(), fork._record.info.restored
