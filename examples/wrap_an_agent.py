"""`shepherd wrap` around a tiny agent that knows nothing of Shepherd. Its provider is a scripted server on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

AGENT = """
import json, os, subprocess, time, urllib.request

messages = [{"role": "user", "content": "Write the notes."}]
while True:
    body = json.dumps({"model": "scripted", "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    try:
        reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    except (OSError, ValueError):
        time.sleep(0.1)
        continue
    if reply["content"] == "Done.":
        break
    print("agent $", reply["content"], flush=True)
    messages += [reply, {"role": "user", "content": subprocess.getoutput(reply["content"])}]
"""
NOTE = "Keep the notes."


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        second = "echo final >> notes.txt" if messages[-1]["content"] == NOTE else "rm notes.txt"
        text = ["echo draft > notes.txt", second, "Done."][sum(message["role"] == "assistant" for message in messages)]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": text}}]}).encode())

    def log_message(self, *_):
        pass


def shepherd(*words):
    print("\n$ shepherd", *words, flush=True)
    provider = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1", "OPENAI_API_KEY": "a-dummy-key"}
    command = [sys.executable, "-m", "shepherd", *words]
    subprocess.run(command, cwd=project, env=os.environ | provider, stdin=subprocess.DEVNULL, check=True)


server = HTTPServer(("127.0.0.1", 0), Scripted)
threading.Thread(target=server.serve_forever, daemon=True).start()

with tempfile.TemporaryDirectory() as project:
    Path(project, "tiny_agent.py").write_text(AGENT)
    shepherd("wrap", "--name", "first", "--", sys.executable, "tiny_agent.py")
    shepherd("log", "first")
    shepherd("fork", "first@2", "--name", "second", "--say", NOTE)  # With CRIU, the agent's own process continues.
    shepherd("cat", "second", "notes.txt")
