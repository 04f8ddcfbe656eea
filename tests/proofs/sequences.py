"""Generated operations, given both to the Lean model and to the runtime on real mounts.

Each side describes its state in the same words (`lean/Main.lean`), and the two descriptions must be equal.
"""

import functools
import os
import random
import shutil
import stat
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import shepherd as sp
from shepherd.sandbox import janitor
from shepherd.sandbox.cache import budget, layers
from shepherd.sandbox.overlay import backend as overlay
from shepherd.store.files import renames
from shepherd.store.files.scan import OPAQUE_XATTR
from shepherd.store.locks import Lock
from shepherd.testing import Scripted, call
from shepherd.trace import changes, tree
from shepherd.trace.commit import state
from shepherd.trace.grants import Policy, host_matches
from shepherd.trace.outcomes import Failed

LEAN = Path(__file__).parents[2] / "lean"
DIRECTORIES = ["a", "a/a", "a/b", "b", "b/a"]
FILES = ["c", *(f"{directory}/c" for directory in DIRECTORIES)]
START = dict.fromkeys(DIRECTORIES, "dir") | dict.fromkeys(FILES, "0")
PATTERNS = ["*", "*.test", "*.a.test", "a.test", "a.test:80", "b.a.test", "*.test:80"]
HOSTS = ["test", "a.test", "a.test:80", "a.test:81", "b.a.test", "b.a.test:80", "c.test", "other"]
LIST = 'shopt -s globstar nullglob; for p in **; do if [ -d $p ]; then v=dir; else read v <$p; fi; echo "$p=$v"; done'
BASH = {
    "write": "p=./{0}; [ -d ${{p%/*}} ] || mkdir -p ${{p%/*}}; echo {1} >$p",
    "mkdir": "mkdir -p {0}",
    "remove": "rm -rf {0}",
    "move": "[ -e {1} ] || mv -T {0} {1}",
}


class Disagreement(AssertionError):
    pass


@functools.cache
def lake(*arguments):
    with Lock(LEAN):  # Two builds at once would each rewrite the program that the other is about to run.
        done = subprocess.run([shutil.which("lake"), *arguments], cwd=LEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def joined(parts, separator=","):
    return separator.join(map(str, parts)) or "-"


def shown(files):
    return joined(sorted(f"{path}={value}" for path, value in files.items()))


def listing(output):
    return joined(sorted(output.split())) if output != "[no output]" else "-"


def bash(command):
    edits = [edit.split(":") for edit in command.split(",") if edit != "-"]
    return f"{{ :; {''.join(BASH[verb].format(*rest) + '; ' for verb, *rest in edits)}}} 2>/dev/null; {LIST} # {command}"


def handler(text):
    verb, path = text.split(":")

    def guard(effect, proceed):
        command = effect.command.rpartition("# ")[2]
        if verb == "refuse" and f"remove:{path}" in command.split(","):
            raise sp.Denied("denied")
        outcome = proceed(sp.Shell(bash(f"{command},remove:{path}")) if verb == "extend" and command != "-" else effect)
        for change in outcome.changes if verb == "veto" else ():
            if f"{change.path}/".startswith(f"{path}/") and any(e and not e.is_dir for e in (change.before, change.after)):
                raise sp.Denied("denied")
        return outcome

    return guard


@sp.task
def work(repo: sp.GitRepo) -> None:
    """opening"""


@sp.task
def edited(repo: sp.GitRepo) -> None:
    """edited"""


def nested_task(level, writable, inner):
    def outermost(repo, docs) -> None:
        """Probe."""

    def called(repo) -> None:
        """Probe."""

    function = called if level else outermost
    function.__name__ = f"level{level}"
    function.__annotations__["repo"] = sp.May[sp.GitRepo, sp.ReadWrite.only(*writable)]
    if not level:
        function.__annotations__["docs"] = sp.May[sp.GitRepo, sp.ReadOnly]
    return sp.task(tools=[inner] if inner else [])(function)


class Pair:
    """The model's process and a workspace. `counts` tells what the sequences have exercised."""

    def __init__(self, ws, model):
        self.ws, self.model, self.counts = ws, model, Counter()
        self.source, self.cache = ws._history.store.objects, ws._session.backend.layers.directory
        self.pushes, self.replies = [], []

    def reply(self, request):
        return self.replies.pop(0) if self.replies else "Done."

    def ask(self, request):
        self.log.append(request)
        print(request, file=self.model.stdin, flush=True)
        return self.model.stdout.readline().rstrip("\n")

    def agree(self, request, real):
        if (modelled := self.ask(request)) != real:
            raise Disagreement(f"model:   {modelled}\nruntime: {real}")

    def check(self, seed):
        """Raise `Disagreement`, with the input, unless both sides agree on all of one sequence."""
        self.random = chance = random.Random(seed)
        self.log, self.runs, self.commits = [], [], {}
        try:
            with patch.multiple(overlay, SEAL_AT=chance.choice([1, 1, 4, 40]), MOVE_AT_MOST=chance.choice([2, 24])):
                self._nested() if seed % 10 == 9 else self._history(with_agent=seed % 10 > 5)
                for run in self.runs:
                    run.discard()
                janitor.wait()
                self._layers()
        except Exception as error:
            raise Disagreement("\n".join([f"Seed {seed}, at the last of:", *self.log, str(error)])) from error
        finally:
            self.pushes.clear()

    # What the runtime holds

    def _files(self, world):
        found = tree.differences(self.source, tree.EMPTY, changes.work(self.source, world))
        return {path.decode(): "dir" if e.is_dir else self.source.get(e.id).decode().strip() for path, _, e in found}

    def _message(self, message):
        if message.role == "assistant":
            return f"calls:{len(message.tool_calls)}"
        if message.role == "tool" and message.is_error:
            return "not-run" if message.text.startswith("Not run") else message.text.removeprefix("Denied: ").split()[0]
        return listing(message.text) if message.role == "tool" else message.text.split()[0]

    def _commit(self, commit):
        effect, outcome = commit.effect, commit.outcome
        asked, result = effect.kind, "done"
        if isinstance(effect, sp.ModelCall):
            asked, result = joined(map(self._message, effect.messages), ";"), f"calls:{len(outcome.tool_calls)}"
        elif isinstance(effect, sp.Say):
            asked = effect.text
        elif isinstance(outcome, Failed):
            result = outcome.message
            self.counts["denials"] += commit.id not in self.commits
        elif isinstance(effect, sp.Shell):
            result = listing(outcome.stdout)
        return f"{asked} {result} {shown(self._files(state(commit).tree))}"

    def _state(self):
        """Every run's trace, and the commits that are new."""
        traces, new = [], []
        for run in self.runs:
            ids = (trace := run.trace).ids[: len(trace)]
            for oid in (oid for oid in ids if oid not in self.commits):
                new.append(f"{len(self.commits)} {self._commit(self.ws._history.store.commit(oid))}")
                self.commits[oid] = len(self.commits)
            traces.append(joined(self.commits[oid] for oid in ids))
        return " | ".join(traces + new)

    # Histories

    def _path(self):
        known = self.random.random() < 0.6
        return (
            self.random.choice(list(START)) if known else "/".join(self.random.choices("abc", k=self.random.randint(1, 3)))
        )

    def _command(self):
        def edit():
            p, q, content = self._path(), self._path(), self.random.randint(0, 2)
            write, remove = f"write:{p}:{content}", f"remove:{p}"
            remade = f"{remove},write:{p}/b:{content}"  # The kernel makes an opaque directory of this.
            return self.random.choice([write, write, remove, f"{remove},{write}", remade, f"mkdir:{p}", f"move:{p}:{q}"])

        return joined(edit() for _ in range(self.random.randint(1, 2)))

    def _turns(self):
        """Give the scripted model its next replies, and describe them."""
        turns = [[self._command() for _ in range(self.random.randint(1, 2))] for _ in range(self.random.randint(0, 1))]
        self.replies[:] = [[call("bash", command=bash(command)) for command in turn] for turn in turns]
        return "".join(f" {joined(turn, ';')}" for turn in turns)

    def _sh(self, number, command):
        try:
            self.runs[number].sh(bash(command))
            allowed = True
        except sp.Denied:
            allowed = False
        self.agree(f"sh {number} {command}", self._state())
        return allowed

    def _history(self, with_agent):
        chance = self.random
        guards = [
            f"{chance.choice(['refuse', 'veto', 'veto', 'extend'])}:{self._path()}" for _ in range(chance.randint(0, 2))
        ]
        start = " ".join(["start", shown(START), *reversed(guards)])
        with ExitStack() as installed:
            for text in guards:
                installed.enter_context(sp.handle(sp.Shell, handler(text)))
            turns = self._turns()
            self.runs.append(self.ws.run(work, self.ws.repo()) if with_agent else self.ws.open())
        if with_agent:
            self.ask(start)
            self.ask(f"resume 0{turns}")
            self.agree("history", self._state())
        else:
            self.agree(start, self._state())
            self._sh(0, self._command())
        verbs = {"sh": 5, "fork": 2, "revert": 2, "merge": 3} | ({"say": 3, "resume": 5, "replay": 2} if with_agent else {})
        for _ in range(chance.randint(3, 7)):
            (verb,) = chance.choices(list(verbs), list(verbs.values()))
            verb = "fork" if verb == "merge" and len(self.runs) == 1 else verb
            self.counts[verb] += 1
            # With two merges at most, two runs have one nearest common commit, as the model takes them to.
            if sum(line.startswith("merge") for line in self.log) + (verb == "merge") == 2:
                verbs.pop("merge", None)
            self._do(verb, chance.randrange(len(self.runs)))
        for number in range(len(self.runs)):
            self._sh(number, "-")
        stored = [f"{number} {self._commit(self.ws.commit(oid))}" for oid, number in self.commits.items()]
        self.agree("history", " | ".join([self._state(), *stored]))

    def _do(self, verb, number):
        chance, run, look = self.random, self.runs[number], self.random.random() < 0.7
        if verb == "sh":
            look = not self._sh(number, self._command())
        elif verb == "fork":
            self.runs.append(run.fork(at=(step := chance.randrange(len(run.trace)))))
            self.agree(f"fork {number} {step}", self._state())
            number = len(self.runs) - 1
            look = look and not self._sh(number, chance.choice(["-", self._command(), self._command()]))
        elif verb == "revert":
            run.revert(oid := chance.choice(list(self.commits)))
            self.agree(f"revert {number} {self.commits[oid]}", self._state())
        elif verb == "merge":
            other = chance.choice([n for n in range(len(self.runs)) if n != number])
            for side in (number, other) if chance.random() < 0.4 else ():
                self._sh(side, self._command())
            try:
                run.merge(self.runs[other])
            except sp.Conflict:
                self.counts["conflicts"] += 1
            self.agree(f"merge {number} {other}", self._state())
        elif verb == "say":
            run.say(note := f"note{len(self.log)}")
            return self.agree(f"say {number} {note}", self._state())
        elif verb == "resume":
            turns = self._turns()
            run.resume().wait()
            return self.agree(f"resume {number}{turns}", self._state())
        else:
            self.replies.clear()
            task = chance.choice([None, None, edited])
            again = run.replay(task)
            ids = [commit.id for commit in again.trace if task is None or commit.id in self.commits]
            again.discard()
            return self.agree(f"replay {number} {'edited' if task else 'opening'}", joined(map(self.commits.get, ids)))
        if look:  # Not always, as a look mounts a run that could have stayed idle.
            self._sh(number, "-")

    # Layers

    def _on_disk(self, layer):
        def walk(directory, prefix):
            for item in os.scandir(directory):
                if item.is_dir():
                    yield prefix + item.name, "opaque" if OPAQUE_XATTR in os.listxattr(item) else "dir"
                    yield from walk(item, f"{prefix}{item.name}/")
                else:
                    yield (
                        prefix + item.name,
                        "whiteout" if stat.S_ISCHR(item.stat().st_mode) else Path(item).read_text()[:-1],
                    )

        return dict(walk(f"{self.cache}/{layer.name}/work", "")) if "work" in layer.volumes else {}

    def _layers(self):
        """The model mounts each stack as it lies on disk, and compacts those that the runtime compacted."""
        known = {layer.name: layer for given, made in self.pushes for layer in given + made}
        entries = {name: self._on_disk(layer) for name, layer in known.items()}
        files = {name: self._files(layer.tree) for name, layer in known.items()}
        texts = {name: f"{shown(entries[name])};{shown(files[name])};{layer.weight}" for name, layer in known.items()}
        for given, made in self.pushes:
            newest = made[-1].name
            self.agree(" ".join(["mount", *(texts[layer.name] for layer in made[::-1])]), shown(files[given[-1].name]))
            if made != given:
                beneath = files[made[-2].name] if made[1:] else {}
                # The model has no times, so it needs no entry that says again what lies beneath.
                needed = {path: entry for path, entry in entries[newest].items() if beneath.get(path) != entry}
                self.agree(
                    " ".join(["compact", *(texts[layer.name] for layer in given[::-1])]), f"{len(made)} {shown(needed)}"
                )
                self.counts["compactions"] += 1
        for kind in ("whiteout", "opaque"):
            self.counts[f"{kind} layers"] += sum(kind in found.values() for found in entries.values())

    # Grants

    def _policies(self):
        """The algebra alone, with hosts and the system too."""
        chance, texts, policy = self.random, [], None
        for _ in range(chance.randint(2, 3)):
            paths = {path: chance.random() < 0.7 for path in chance.sample([".", *START], chance.randint(1, 5))}
            hosts, system = chance.sample(PATTERNS, chance.randint(0, 3)), chance.random() < 0.7
            texts.append(f"{shown({p: 'rw'[w] for p, w in paths.items()})};{joined(hosts)};{'system' if system else '-'}")
            asked = Policy.of(paths, tuple(hosts), system)
            policy = asked & policy if policy else asked
        access = "".join({None: "-", False: "r", True: "w"}[policy.access(path)] for path in START)
        reached = joined(host for host in HOSTS if any(host_matches(host, pattern) for pattern in policy.hosts))
        self.agree(
            f"nested {joined(START)} {joined(HOSTS)} {' '.join(texts)}", f"{access} {reached} {policy.system}".lower()
        )

    def _nested(self):
        """Three tasks, each called by the one before, try to write every file."""
        for _ in range(10):
            self._policies()
        chance, task = self.random, None
        top, docs = chance.choice([".", ".", "a"]), chance.choice(DIRECTORIES)
        inside = [os.path.relpath(path, top) for path in [top, top, *DIRECTORIES] if top in (".", path[0])]
        grants = [chance.sample(inside, chance.randint(1, 2)) for _ in range(3)]
        for level in (2, 1, 0):
            task = nested_task(level, grants[level], task)
        tries = "if [ ! -e $f ]; then printf -; elif true >>$f; then printf w; else printf r; fi"
        probe = call("bash", command=f"for f in {' '.join(FILES)}; do {tries}; done 2>/dev/null")
        self.replies[:] = [[probe, call("level1")], [probe, call("level2")], [probe]]
        self.runs.append(run := self.ws.run(task, self.ws.repo(top), self.ws.repo(docs)))
        seen = [commit.outcome.stdout for commit in run.trace if isinstance(commit.effect, sp.Shell)]
        asked = [{top: "r"} | {os.path.normpath(f"{top}/{path}"): "w" for path in grant} for grant in grants]
        asked[0].setdefault(docs, "r")
        for level in range(3):
            chain = " ".join(f"{shown(paths)};-;-" for paths in asked[: level + 1])
            self.agree(f"nested {joined(FILES)} - {chain}", f"{seen[level]} - false")
        self.counts["nested calls"] += 2


@contextmanager
def pair(root):
    """`root` is an empty directory, and the model has been built."""
    for path, content in START.items():
        (root / path).mkdir() if content == "dir" else (root / path).write_text(f"{content}\n")
    push = layers.Layers._push

    def watched(self, source, base, layer, slack=1):
        both.pushes.append(([*base, layer], made := push(self, source, base, layer, slack)))
        return made

    with (
        subprocess.Popen(
            [LEAN / ".lake/build/bin/model"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as model,
        patch.object(renames, "find", lambda *_: {}),  # The model has no renames, and here many files are equal by chance.
        patch.object(budget, "soon", lambda _: None),  # It would drop superseded layers before they are compared.
        sp.workspace(root, backend="overlay", model=Scripted(lambda request: both.reply(request))) as ws,
    ):
        both = Pair(ws, model)
        with patch.object(layers, "MAX_LAYERS", 2), patch.object(layers.Layers, "_push", watched):
            yield both
