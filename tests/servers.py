"""Servers that keep a count in memory, and the commands that start and ask them."""

import sys

from support import need

from shepherd.sandbox.checkpoint import program

PYTHON = """
import http.server, sqlite3, threading
db = sqlite3.connect("hits.db", check_same_thread=False, isolation_level=None)
db.execute("PRAGMA journal_mode=WAL")
db.execute("CREATE TABLE IF NOT EXISTS hits (n)")
count, lock = 0, threading.Lock()

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        global count
        with lock:
            count += 1
            db.execute("INSERT INTO hits VALUES (?)", [count])
            [(rows,)] = db.execute("SELECT count(*) FROM hits")
            print("served", count, flush=True)
            self.wfile.write(b"%d %d" % (count, rows))

threading.Thread(target=threading.Event().wait).start()
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
NODE = """
let count = 0, seen = new Set();
require("fs").watch("src", (_, name) => seen.add(name));
const answer = (_, reply) => setImmediate(() => reply.end(`\\n${++count} ${[...seen]}`));
require("http").createServer(answer).listen(3000, "127.0.0.1");
"""


def need_criu():
    try:
        program.path()
    except program.Missing as missing:
        need(False, f"CRIU ({missing})")


def listening(port):
    return f"until (: <>/dev/tcp/127.0.0.1/{port}) 2>/dev/null; do sleep 0.01; done"


def start_python(run, more=""):
    run.write("server.py", PYTHON)
    return run.sh(f"{sys.executable} -S server.py {more} & {listening(8000)}", timeout=60)


def start_node(run):
    run.write("server.js", NODE)
    return run.sh(f"node server.js & {listening(3000)}", timeout=60)


def request(port=8000):
    return rf"exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && tail -n 1 <&3"


def ask(run, port=8000):
    result = run.sh(request(port), timeout=60)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()
