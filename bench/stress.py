"""Kills, full disks, power cuts and a crowd, with the store checked after each.

Disks are loop devices, or a tmpfs without root, mounted in a mount namespace of this script's own.
A power cut is a copy of a loop device's image: what the kernel had not written to it yet is lost.
"""

import argparse
import contextlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.runtime import internal
from shepherd.sandbox import janitor
from shepherd.sandbox.cache import layers, versions
from shepherd.store import location, objects
from shepherd.store.bundles import bundle
from shepherd.store.cache import Cache
from shepherd.store.files import checkout
from shepherd.trace import tree
from shepherd.trace.commit import work_tree

STAGES = ["commit", "fork", "compaction", "apply", "import", "gc", "undo", "sync", "live", "forks"]
BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")
ROUNDS_A_STORE = 24
DISK = 48 << 20
PATCH = "for i in {1..12}; do echo new >>src/$i; done; rm -r docs; mkdir -p lib/in; seq 40000 >lib/in/f; ln -s src link"


def files(root):
    paths = (path for path in root.rglob("*") if path.relative_to(root).parts[0] not in (".shepherd", "live", "mine"))
    return {path: path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes() for path in paths}


def start(work):
    """Run `work` in a child, and give its id. This process starts no sandbox and no thread, so it may fork."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def finish(child, allowed=(0,)):
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in allowed, f"a worker ended with {code}"
    return code


class Worker:
    """Uses a project as a program would, and writes down each thing that it was told is done."""

    def __init__(self, project, seed, name="main"):
        self.project, self.random, self.name = project, random.Random(seed), name
        self.ws = sp.workspace(project.root, backend=BACKEND)
        self.stage = lambda name: contextlib.nullcontext()
        # So that small projects take the paths of large ones.
        objects._EARLY_BYTES, versions._LEAST, versions._PER_ENTRY = 2000, 0, 1024
        layers.MAX_LAYERS, push = 3, layers.Layers._push

        def pushing(this, source, base, layer, **more):
            compacts = more.get("slack") == 0 and len(base) >= layers.MAX_LAYERS
            with self.stage("compaction") if compacts else contextlib.nullcontext():
                return push(this, source, base, layer, **more)

        layers.Layers._push = pushing

    def step(self, run, command=None):
        # Few contents, so that steps keep needing the very objects that `gc` is about to free.
        n, size = self.random.randrange(4), self.random.choice([9, 9, 20_000, 200_000])
        result = run.sh(command or f"echo {n} >src/{n}; seq {n} {size} >large")
        self.project.note("has", run.id, result.commit.id)

    def compare(self, run):
        """What a command sees is what the store has, so no cache was left torn."""
        found = tree.differences(self.ws._history.store.objects, tree.EMPTY, work_tree(run.head))
        expected = {f"{entry.id}  ./{path.decode()}" for path, _, entry in found if entry.kind == tree.FILE}
        result = run.sh("find . -type f -exec sha256sum {} +")
        assert set(result.stdout.splitlines()) == expected or self.project.filler.exists(), result

    def flushed(self):
        self.commit()
        shell("sync", "-f", self.project.root)
        self.project.note("synced")
        self.commit()

    def drop(self, run):
        self.project.note("drops", run.id)
        run.discard()

    def commit(self):
        with self.stage("commit"):
            self.step(self.ws.get(self.name))

    def fork(self):
        run = self.ws.get(self.name)
        with self.stage("fork"):
            fork = run.fork(self.random.randrange(len(run.trace)))
            self.project.note("has", fork.id, fork.head.id)
            self.compare(fork)
        self.step(fork)
        self.drop(fork) if self.random.random() < 0.7 else fork.close()

    def compaction(self):
        self.step(self.ws.get(self.name), f"for i in {{1..45}}; do echo {self.random.random()} >src/$i; done")

    def patch(self):
        """The run that is applied and undone. An undo that was cut off can be redone."""
        if (run := self.ws.get("patch")).head.step == 0:
            self.project.note("applied", None)
            run.redo()
        return run

    def undo(self):
        run = self.patch()
        self.project.note("applied", None)
        if not (self.project.root / "link").is_symlink():
            run.apply()
        with self.stage("undo"):
            run.undo()
            assert not (self.project.root / "link").is_symlink()
            run.redo()
        self.project.note("applied", True)

    def sync(self):
        """The user renames a file, which takes no room on a full disk."""
        [mine], run = (self.project.root / "mine").iterdir(), self.ws.get("synced")
        mine = mine.rename(mine.with_name(f"{self.random.random():.9f}"))
        with self.stage("sync"):
            commit = run.sync()
        self.project.note("has", run.id, commit.id)
        assert run.read(f"mine/{mine.name}") == b"the user's"

    def live(self):
        text = str(self.random.random())
        with self.stage("live"):
            self.step(self.ws.get("live"), f"for i in {{0..7}}; do echo -n {text} >live/$i || exit; done")
        assert (self.project.root / "live/7").read_text() == text or self.project.filler.exists()

    def forks(self):
        with self.stage("forks"):
            made = self.ws.get("many").forks(8)
        self.project.note("has", made[-1].id, made[-1].head.id)

    def apply(self):
        run = self.patch()
        applied = (self.project.root / "link").is_symlink()
        self.project.note("applied", None)
        with self.stage("apply"):
            run.unapply() if applied else run.apply()
        self.project.note("applied", not applied)

    def import_(self):
        for run in self.ws.runs():
            if run.name.startswith("visitor"):
                self.drop(run)
                maintenance.gc(self.ws._history.store)
        with self.stage("import"):
            [row] = bundle.load(self.ws._history.store, self.project.outside / "bundle")
        self.project.note("has", row.id, row.head)

    def gc(self):
        self.step(fork := self.ws.get(self.name).fork(), f"seq {self.random.randrange(9)} 200000 >garbage")
        self.drop(fork)
        with self.stage("gc"):
            maintenance.gc(self.ws._history.store, self.random.choice([0, None]))

    def until(self, stage, strike, times):
        """Repeat a stage. The first time measures it, and the later ones begin with `strike(seconds)`."""
        took = []

        @contextlib.contextmanager
        def watched():
            if took:
                strike(took[-1])
            began = time.monotonic()
            yield
            signal.setitimer(signal.ITIMER_REAL, 0)
            took.append(time.monotonic() - began)

        self.compare(self.ws.get(self.name))
        self.stage = lambda name: watched() if name == stage else contextlib.nullcontext()
        while len(took) < times:
            getattr(self, stage.replace("import", "import_"))()
            janitor.wait()  # Compaction is its work.


class Project:
    """A user's directory with a store. Its log lies outside, where no fault reaches."""

    def __init__(self, root, outside):
        self.root, self.outside, self.filler = root, outside, root.parent / "filler"
        (outside / "log").write_text("")
        for name in [*(f"src/{n}" for n in range(20)), "docs/a", "docs/b"]:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(name)
        for name in ["mine/file", *(f"live/{n}" for n in range(8))]:
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text("the user's")
        finish(start(self._prepare))
        with sp.workspace(root) as ws:
            before, _, after, _ = files(root), ws.get("patch").apply(), files(root), ws.get("patch").unapply()
        self.states = {False: [before], True: [after], None: [before, after]}

    def _prepare(self):
        with sp.workspace(self.root, backend=BACKEND) as ws:
            for name in ("main", "synced", "many"):
                ws.open(name=name)
            internal.make_live(ws.open(name="live"))
            ws.open(name="patch").sh(PATCH)
            visitor = ws.open(name="visitor")
            for n in range(3):
                visitor.sh(f"seq 1{n} 150000 >visit{n}")
            bundle.export(ws._history.store, [visitor._record], self.outside / "bundle")
            visitor.discard()

    def note(self, *entry):
        with open(self.outside / "log", "a") as log:
            log.write(json.dumps(entry) + "\n")

    def log(self):
        return [json.loads(line) for line in (self.outside / "log").read_text().splitlines()]

    def last(self, kind, default=False):
        return next((entry[1] for entry in reversed(self.log()) if entry[0] == kind), default)

    def verify(self, power_cut=False):
        """Gives the number of acknowledged steps that it found. A power cut may lose those since the last sync."""
        log = self.log()
        dropped = {entry[1] for entry in log if entry[0] == "drops"}
        promised = log[: max(n for n, entry in enumerate(log) if entry[0] == "synced")] if power_cut else log
        steps = [entry[1:] for entry in promised if entry[0] == "has" and entry[1] not in dropped]
        with sp.workspace(self.root) as ws:
            assert not (damage := maintenance.check(ws._history.store, full=True).damage), damage
            lines = {run: set(ws.get(run).trace.ids) for run in {run for run, _ in steps}}
            assert not (lost := [step for step in steps if step[1] not in lines[step[0]]]), f"lost {lost}"
            assert sum(run.name.startswith("many") for run in ws.runs()) % 8 == 1, "only some forks were made"
            written = {commit.read("live/0") for commit in ws.get("live").trace}
        assert files(self.root) in self.states[self.last("applied")], "the user's directory is torn"
        assert [path.read_text() for path in (self.root / "mine").iterdir()] == ["the user's"], "the user's file is lost"
        shown = [path.read_bytes() for path in (self.root / "live").iterdir()]
        assert len(shown) == 8 and len(set(shown)) == 1 and shown[0] in written, f"a live step is torn: {shown}"
        return len(steps)

    def kill(self, stage, seed, prelude=lambda worker: None):
        """Kill a worker inside a stage. An alarm that nothing handles ends it as SIGKILL would, and on time."""

        def work():
            worker = Worker(self, seed)
            prelude(worker)
            worker.until(stage, lambda took: signal.setitimer(signal.ITIMER_REAL, worker.random.uniform(1e-5, took)), 99)

        finish(start(work), [-signal.SIGALRM])

    def fill(self, stage, seed):
        """Tells whether the full disk stopped the worker, which must then have been told just that."""

        def strike(_):
            with open(self.filler, "ab", buffering=0) as file, contextlib.suppress(OSError):
                while True:
                    file.write(bytes(1 << 16))
            spare = random.Random(seed).choice([0, 0, 4, 16, 64, 256, 1024]) << 10
            os.truncate(self.filler, max(0, self.filler.stat().st_size - spare))

        def work():
            worker = Worker(self, seed)
            try:
                worker.until(stage, strike, 3)
                self.note("stopped", False)
            except sp.ShepherdError as error:
                assert "is full" in error.cause or "No space left" in error.cause, error
                self.note("stopped", True)
            janitor.wait()
            self.filler.unlink()
            worker.stage = lambda name: contextlib.nullcontext()
            worker.commit()  # The same process continues, once there is room.
            worker.compare(worker.ws.get("main"))
            worker.ws.close()

        finish(start(work))
        return self.last("stopped")


def shell(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def disk(top, image=None):
    """A small disk at `top/disk`: a new one, or the one that `image` holds."""
    (place := top / "disk").mkdir(exist_ok=True)
    if os.environ["SHEPHERD_STRESS_DISK"] == "tmpfs":
        shell("mount", "-t", "tmpfs", "-o", f"size={DISK}", "tmpfs", place)
    else:
        (top / "image").unlink(missing_ok=True)
        (top / "image").write_bytes(image or bytes(DISK))
        if image is None:
            shell("mkfs.ext4", "-q", "-m0", "-b4096", "-N8192", top / "image")
        shell("mount", "-o", "loop", top / "image", place)
    try:
        yield place
    finally:
        shell("umount", "--lazy", place)


def kills(top, count, stages, rng):
    checked = 0
    for number in range(count):
        if number % ROUNDS_A_STORE == 0:
            checkout.remove(top / "project")
            project = Project(top / "project", top)
        project.kill(stages[number % len(stages)], rng.random())
        checked += project.verify()
        if number % 100 == 99:
            print(f"{number + 1} kills", file=sys.stderr)
    return {"kills": count, "stages": stages, "steps looked up": checked}


def full_disks(top, count, stages, rng):
    stopped = dict.fromkeys(stages, 0)
    for stage in stages:
        with disk(top) as place:
            project = Project(place / "project", top)
            for _ in range(count):
                stopped[stage] += project.fill(stage, rng.random())
                project.verify()
                with sp.workspace(project.root) as ws:
                    maintenance.gc(ws._history.store, 0)
    return {"fills": count * len(stages), "stopped the work": stopped}


def power_cuts(top, count, stages, rng):
    lost_steps = 0
    for number in range(count):
        with disk(top) as place:
            project = Project(place / "project", top)
            project.kill(stages[number % len(stages)], rng.random(), Worker.flushed)
            image = None
            while image != (image := (top / "image").read_bytes()):  # Until a copy is of one moment.
                pass
        with disk(top, image):
            for cache in Cache.of(location.find(project.root)).directory.glob("overlay-*"):  # The machine has booted again.
                cache.rename(cache.with_name("overlay-earlier"))
            checkout.remove(Cache.of(location.find(project.root)).directory / "copy")
            project.verify(power_cut=True)
            with sp.workspace(project.root) as ws:
                known = {oid for (oid,) in ws._history.store.db.query("SELECT id FROM commits")}
            lost_steps += any(entry[0] == "has" and entry[2] not in known for entry in project.log())
            finish(start(lambda: (worker := Worker(project, 0)).compare(worker.ws.get("main"))))  # noqa: B023
    return {"cuts": count, "lost their last steps": lost_steps}


def crowd(top, rounds, _, rng):
    """Sixteen processes record and fork, and one more runs `gc` again and again."""
    checkout.remove(top / "project")
    project = Project(top / "project", top)

    def record(seed):
        worker = Worker(project, seed, f"worker-{seed}")
        worker.ws.open(name=worker.name)
        for _ in range(rounds):
            worker.commit()
            worker.fork()
            worker.compaction()
        worker.compare(worker.ws.get(worker.name))
        worker.ws.close()

    def collect():
        store = sp.workspace(project.root)._history.store
        while not project.last("ended"):
            project.note("freed", maintenance.gc(store, rng.choice([0, 1 << 20, None])).objects)
            assert not (damage := maintenance.check(store).damage), damage

    collector = start(collect)
    try:
        codes = [finish(child, (0, 1)) for child in [start(lambda seed=seed: record(seed)) for seed in range(16)]]
    finally:
        project.note("ended", True)
        finish(collector)
    assert not any(codes), codes
    freed = [entry[1] for entry in project.log() if entry[0] == "freed"]
    return {"processes": 16, "steps looked up": project.verify(), "collections": len(freed), "objects freed": sum(freed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--full-disks", type=int, default=10, help="for each stage")
    parser.add_argument("--power-cuts", type=int, default=60)
    parser.add_argument("--crowd", type=int, default=20, help="rounds for each of the sixteen")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/stress.json")
    args = parser.parse_args()
    if (args.full_disks or args.power_cuts) and "SHEPHERD_STRESS_DISK" not in os.environ:
        loops = os.geteuid() == 0 and os.path.exists("/dev/loop-control")
        if args.power_cuts and not loops:
            sys.exit("A power cut needs root and loop devices. Leave it out with --power-cuts 0.")
        unshare = ["unshare", "--mount", "--propagation=private", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        environment = os.environ | {"SHEPHERD_STRESS_DISK": "loop" if loops else "tmpfs"}
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], environment)
    logging.getLogger("shepherd").setLevel(logging.ERROR)
    top, results = Path(tempfile.mkdtemp(prefix="stress-")), {}
    stages = [stage for stage in STAGES if stage != "compaction" or BACKEND != "copy"]
    for part in (kills, full_disks, power_cuts, crowd):
        if count := getattr(args, part.__name__):
            results[part.__name__] = part(top, count, stages, random.Random(args.seed))
            print(part.__name__, json.dumps(results[part.__name__]), flush=True)
    checkout.remove(top)  # After a failure, it stays to be looked at.
    args.out.parent.mkdir(exist_ok=True)
    args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
