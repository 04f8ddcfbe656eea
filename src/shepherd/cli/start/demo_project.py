"""The demo's small project, and the script of the model that works on it."""

import time
from typing import Any

from shepherd.testing import Scripted, call
from shepherd.trace.effects import ModelCall

MODEL = "scripted-demo"
ISSUE = "Grace cannot sign in as Grace@example.com. Fix that, and make the tests pass."
HINT = "session.py was right. Look at login.py."
LAST_GOOD, SIGN_IN = 8, 3  # Steps of the first run.

_SESSION = """\
import secrets

ACTIVE = {}  # In memory only.


def start(email):
    token = secrets.token_hex(4)
    ACTIVE[token] = email
    return token


def whose(token):
    return ACTIVE.get(token)
"""

_LOGIN = """\
import session

USERS = {"ada@example.com": "engine", "grace@example.com": "cobol"}


def login(email, password):
    if USERS.get(email) != password:
        return None
    return session.start(email)
"""

_TESTS = """\
import unittest

import session
from login import login


class Login(unittest.TestCase):
    def test_session(self):
        self.assertEqual(session.whose(login("ada@example.com", "engine")), "ada@example.com")

    def test_tokens_differ(self):
        self.assertNotEqual(session.start("a"), session.start("a"))

    def test_capitals(self):
        self.assertTrue(login("Grace@example.com", "cobol"))
"""

_SERVER = '''\
"""The development server: `serve`. Its client: `login EMAIL PASSWORD`, `who` or `stop`."""

import os
import socket
import sys
import tempfile
import time

import session
from login import login

SOCKET = "demo.socket"
os.chdir(tempfile.gettempdir())


def serve():
    if os.path.lexists(SOCKET):
        os.remove(SOCKET)
    with socket.create_server(SOCKET, family=socket.AF_UNIX) as server:
        while True:
            with server.accept()[0] as client:
                verb, *words = client.recv(1024).decode().split()
                if verb == "login":
                    answer = f"ok, token {token}" if (token := login(*words)) else "refused"
                else:
                    answer = ", ".join(f"{email} has token {token}" for token, email in session.ACTIVE.items())
                client.sendall((answer or "nobody is signed in").encode())
                if verb == "stop":
                    return


def ask(words):
    for _ in range(200):
        try:
            with socket.socket(socket.AF_UNIX) as server:
                server.connect(SOCKET)
                server.sendall(" ".join(words).encode())
                print(answer := server.recv(1024).decode())
                return answer == "refused"
        except (ConnectionError, FileNotFoundError):
            time.sleep(0.025)
    return "The server does not answer."


sys.exit(serve() if sys.argv[1] == "serve" else ask(sys.argv[1:]))
'''

FILES = {
    "session.py": _SESSION,
    "login.py": _LOGIN,
    "test_login.py": _TESTS,
    "app.py": _SERVER,
    ".gitignore": "__pycache__/\n",
}
TEST, WHO = "python3 -B -m unittest -q", "python3 -B app.py who"
_SERVE, _GRACE = "python3 -B app.py serve &", "python3 -B app.py login Grace@example.com cobol"
_RUINED = 'ACTIVE = {}\n\n\ndef start(email):\n    return "token"\n'


def _bash(command: str) -> Any:
    return call("bash", command=command)


def _without(test: str) -> Any:
    return call("edit", path="test_login.py", old=f"def test_{test}", new=f"def skip_{test}")


_ASTRAY: list[Any] = [
    [
        "I will start the server and reproduce it.",
        _bash(_SERVE),
        _bash("python3 -B app.py login ada@example.com engine"),
        _bash(_GRACE),
    ],
    ["Ada gets in and Grace does not. Now the tests.", _bash(TEST), call("read", path="session.py")],
    ["The session code looks too clever. I will simplify it.", call("write", path="session.py", content=_RUINED)],
    ["That should do it.", _bash(TEST)],
    ["Worse. Perhaps the server is stale.", _bash("python3 -B app.py stop"), _bash(_SERVE), _bash(_GRACE)],
    [
        "One test wants a `whose`.",
        call(
            "edit", path="session.py", old='"token"\n', new='"token"\n\n\ndef whose(token):\n    return "ada@example.com"\n'
        ),
        _bash(TEST),
    ],
    ["Let me see what the tests expect.", call("read", path="test_login.py")],
    ["The test of tokens is too strict.", _without("tokens_differ"), _bash(TEST)],
    ["The last one must be flaky.", _bash(TEST)],
    ["I will turn it off too.", _without("capitals"), _bash(TEST), _bash(WHO)],
    ["The tests pass now.", call("finish", result="The tests pass.")],
]
_REPAIR: list[Any] = [
    [
        "First I will put back what I broke.",
        *(call("write", path=p, content=FILES[p]) for p in ("session.py", "test_login.py")),
    ]
]
_HINTED: list[Any] = [
    ["Then I will leave session.py alone.", call("read", path="login.py")],
    [
        "It looks the address up as it was typed.",
        call("edit", path="login.py", old="    if USERS", new="    email = email.strip().lower()\n    if USERS"),
        _bash(TEST),
    ],
    ["All three tests pass.", call("finish", result="Addresses are lower-cased before they are looked up.")],
]


def model(pace: float = 0.0) -> Scripted:
    """It goes astray until it is told anything at all. `pace` is the seconds that each turn takes."""

    def turn(request: ModelCall) -> Any:
        time.sleep(pace)
        roles = [message.role for message in request.messages]
        told = roles.index("user", 1) if "user" in roles[1:] else 0
        wrote = any(one.role == "tool" and one.call_id == "call_2_0" and not one.is_error for one in request.messages)
        script = _ASTRAY if not told else _REPAIR + _HINTED if wrote else _HINTED
        done = roles[told:].count("assistant")
        return script[done] if done < len(script) else "I am a scripted model, and my script has ended."

    return Scripted(turn, name=MODEL)
