"""What one machine holds: the memory of live branches, and what many short rollouts cost and leave behind.

    python bench/scale.py [--branches 1000] [--rollouts 1000]

The agent is scripted: three commands and a last reply. The verifier runs one command. CRIU is off unless
SHEPHERD_CRIU names it: its dumps come and go, and lie on disk. CPU times need an otherwise idle machine.
"""

import argparse
import io
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from dice import problems
from footprint import footprint

import shepherd as sp
from shepherd.integrations import shipping
from shepherd.meta import rollouts
from shepherd.sandbox import janitor
from shepherd.sandbox.overlay.spares import Arranged

HELD = ("processes", "descriptors", "mounts", "threads")


def settled():
    """Keepers end, and spare ones start, a moment after a run closes. So wait for two readings that agree."""
    janitor.wait()
    last, now = None, footprint()
    while last is None or any(last[key] != now[key] for key in HELD):
        time.sleep(0.4)
        last, now = now, footprint()
    return now


def cpu():
    """Seconds that the whole machine was busy. No process is charged for a keeper that has ended, or for its unmounting."""
    user, nice, system, _, _, hard, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + hard + soft) / os.sysconf("SC_CLK_TCK")


def live_branches(ws, count):
    """Each branch has its own sandbox up, a file of its own and a process that is running."""
    base = ws.open()
    base.sh("true")
    before, in_driver, branches = settled(), len(os.listdir("/proc/self/fd")), base.forks(count)
    for number, branch in enumerate(branches):
        branch.sh(f"echo {number} >mine; sleep 3600 &")
    after, in_driver = settled(), len(os.listdir("/proc/self/fd")) - in_driver
    assert after["processes"] - before["processes"] >= 2 * count, "some branches are not live"
    assert [branch.sh("cat mine").stdout for branch in branches] == [f"{number}\n" for number in range(count)]
    for branch in (base, *branches):
        branch.discard()
    each = {f"{key}_each": round((after[key] - before[key]) / count, 2) for key in ("pss_mb", *HELD[:3])}
    return {"count": count, "driver_descriptors_each": round(in_driver / count, 2)} | each


def spare_keepers(ws, count=50):
    """What one costs, of the two that a workspace keeps ready for forks."""
    (run := ws.open()).sh("true")
    like = ws._dispatcher.local(run.id).recorder.sandbox._mounted.arranged
    before, used = settled(), cpu()
    spares = [Arranged(like.source, ws._session.backend.layers, like.plan) for _ in range(count)]
    time.sleep(2)
    used, after = cpu() - used, settled()
    for spare in spares:
        spare.clear_away()
    run.discard()
    return {
        "cpu_ms_each": round(used / count * 1000, 1),
        "pss_mb_each": round((after["pss_mb"] - before["pss_mb"]) / count, 2),
    }


def many_rollouts(ws, count):
    """In five rounds, after two trees to warm up. A tree has 2 roots with 4 siblings each."""
    some, rounds, done = problems(ws, max(count // 50, 1)), [], 0
    rollouts(some[:2], roots=2)
    first, seconds, used, stored = settled(), 0.0, 0.0, size(ws)
    for _ in range(5):
        began, busy = time.monotonic(), cpu()
        leaves = [leaf for tree in rollouts(some, roots=2) for leaf in tree.leaves]
        seconds += time.monotonic() - began
        janitor.wait()
        used += cpu() - busy
        assert not (errors := [leaf.error for leaf in leaves if leaf.reward is None]), errors[0]
        done += len(leaves)
        rounds.append(settled())
    return {
        "count": done,
        "seconds": round(seconds, 1),
        "cpu_ms_each": round(used / done * 1000, 1),
        "stored_kb_each": round((size(ws) - stored) / done / 1000, 1),
        "growth": {key: rounds[-1][key] - first[key] for key in HELD},
        "rounds": [{key: round(value) for key, value in one.items()} for one in (first, *rounds)],
    }


def size(ws):
    return ws._history.store.db.query("SELECT sum(size) FROM objects")[0][0]


def shipped(ws, directory, count=30):
    """The caller's share of a rollout that runs on another node, without Ray's own."""
    start, home, sent = problems(ws)[0].start, 0.0, 0

    def fetch(heads, have):
        shipping.send(ws._history.directory, heads, have, file := io.BytesIO())
        return io.BytesIO(file.getvalue())

    for _ in range(count):
        began = time.thread_time()
        site, job = shipping.pack(lambda run: run.resume().wait(), (start.fork(),), {})
        home += time.thread_time() - began
        result = shipping.work(job, directory, fetch)
        began = time.thread_time()
        run, _ = shipping.land(site, job, result)
        assert len([commit.outcome for commit in run.trace]) == 8
        home += time.thread_time() - began
        sent += len(job.payload) + len(result.bundle) + len(result.payload)
    return {"caller_cpu_ms_each": round(home / count * 1000, 1), "kb_each": round(sent / count / 1000, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--branches", type=int, default=1000)
    parser.add_argument("--rollouts", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/scale.json")
    args = parser.parse_args()
    os.environ.setdefault("SHEPHERD_CRIU", "off")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))  # As in most shells.
    result = {}

    def keep(name, figures):
        result[name] = figures
        print(name, json.dumps(figures), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "root")).mkdir()
        with sp.workspace(root, backend="overlay") as ws:
            # Branches come first, or they would reuse memory that the rollouts had freed, and seem smaller.
            keep("live_branches", live_branches(ws, args.branches))
            keep("spare_keepers", spare_keepers(ws))
            keep("rollouts", many_rollouts(ws, args.rollouts))
            keep("shipping", shipped(ws, Path(scratch, "node")))
    args.out.write_text(json.dumps(result, indent=1) + "\n")
    if result["live_branches"]["pss_mb_each"] >= 10 or max(result["rollouts"]["growth"].values()) > 0:
        sys.exit("A target was missed: under 10 MB for each branch, and no growth.")


if __name__ == "__main__":
    main()
