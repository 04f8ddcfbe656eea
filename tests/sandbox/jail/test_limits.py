import sys

import pytest

import shepherd as sp
from shepherd.sandbox import limits


def hit(result):
    return [note["limit"] for note in result.notes if note["kind"] == "limit"]


def test_time(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_LIMITS", "time=0.2s")
    run = ws.open()
    result = run.sh("sleep 60")
    assert result.timed_out and hit(result) == ["time"]
    assert run.sh("sleep 0.3", timeout=60).exit_code == 0


def test_output(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_LIMITS", "output=1K")
    result = ws.open().sh("head -c 100000 /dev/zero")
    assert (len(result.stdout), result.exit_code, hit(result)) == (1024, 0, ["output"])


def test_memory_counts_every_process_and_kills_the_largest(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_LIMITS", "memory=100M")
    hold = sys.executable + " -Sc 'import time; x = b\"x\" * (%d << 20); time.sleep(60)'"
    result = ws.open().sh(f"{hold % 30} & small=$!; {hold % 85}; echo $?; kill $small && echo alive", timeout=50)
    assert (result.stdout, hit(result)) == ("137\nalive\n", ["memory"])


def test_processes(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_LIMITS", "processes=20")
    run = ws.open()
    result = run.sh("for i in {1..40}; do sleep 60 & done; wait", timeout=50)
    assert (result.exit_code, hit(result)) == (137, ["processes"])
    assert run.sh("echo on").stdout == "on\n"


def test_spellings(monkeypatch):
    monkeypatch.setenv("SHEPHERD_LIMITS", " time=2h, Memory = 1.5GiB,output=10mb,processes=7,")
    assert limits.current() == (7200, 10 << 20, 3 << 29, 7)


@pytest.mark.parametrize("text", ["memory", "memory=0", "memory=-1", "disk=1G", "time=1G", "processes=0.5"])
def test_a_bad_limit_is_refused(ws, monkeypatch, text):
    monkeypatch.setenv("SHEPHERD_LIMITS", text)
    with pytest.raises(sp.ShepherdError, match="is not a limit"):
        ws.open().sh("true")
