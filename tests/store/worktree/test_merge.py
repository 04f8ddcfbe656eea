"""Merging runs, and agreement with real Git on diffs, merges and ignore rules."""

import os
import random
import shutil
from pathlib import Path

import pytest
from disk import bash, committed, git, listing, ok, paths, seen

import shepherd as sp
from shepherd.store.ignore import Index, Rules
from shepherd.trace import lines

TEN = [f"{n}\n" for n in range(1, 11)]


def put(run, number, text):
    content = run.read("a").decode().splitlines(keepends=True)
    content[number - 1] = f"{text}\n"
    run.write("a", "".join(content))
    return run


@pytest.fixture
def run(ws, root):
    (root / "a").write_text("".join(TEN))
    return ws.open()


def test_a_merge_is_a_step_that_commands_see(run):
    other = put(run.fork(), 9, "theirs")
    ok(other, "rm -r src; mkdir lib; touch lib/new; chmod +x README")
    ok(put(run, 2, "ours"), "echo more >>README")
    assert run.conflicts(other) == []
    step = run.merge(other)
    assert isinstance(step.effect, sp.Merge) and paths(step.changes) == ["README", "a", "lib/new", "src/app.py"]
    files = seen(run)
    assert files["a"][2].split()[1::7] == [b"ours", b"theirs"] and files["README"][1:] == (0o755, b"hello\nmore\n")
    assert run.merge(other).changes == [] and "src" in seen(run.revert(step.step - 1))


def test_a_conflict_names_its_lines_and_makes_no_step(run):
    other = put(put(run.fork(), 3, "theirs"), 8, "theirs")
    head = put(put(run, 4, "ours"), 8, "ours").head
    assert [(clash.path, clash.lines) for clash in run.conflicts(other)] == [("a", ((3, 4), (8, 8)))]
    with pytest.raises(sp.Conflict, match="a, lines 3-4, 8: "):
        run.merge(other)
    assert run.head == head


def test_earlier_merges_move_the_base(run):
    other, third = put(run.fork(), 5, "one"), run.fork()
    run.merge(other)
    third.merge(other)
    run.merge(put(other, 5, "two"))
    assert put(run, 5, "three").conflicts(other) == run.conflicts(third) == []
    other.merge(run)
    third.merge(other)
    assert other.read("a") == third.read("a") == run.read("a")


def test_two_nearest_commits_are_both_the_base(run):
    left, right, other = put(run.fork(), 2, "left"), put(run.fork(), 8, "right"), run.fork()
    for one in (run, other):
        one.merge(left)
        one.merge(right)
    run.merge(put(put(other, 2, "LEFT"), 8, "RIGHT"))
    assert run.read("a") == other.read("a")


def test_a_denied_merge_does_not_count(run):
    def deny(effect, proceed):
        raise sp.Denied("no")

    other = put(run.fork(), 5, "theirs")
    with sp.handle(sp.Merge, deny):
        guarded = run.fork()
    with pytest.raises(sp.Denied):
        guarded.merge(other)
    run.merge(guarded)
    assert paths(run.merge(other).changes) == ["a"]


def test_runs_of_different_snapshots_share_only_their_changes(ws, run):
    part = ws.open(ws.repo("src"))
    run.write("src/app.py", "x = 2\n")
    part.merge(run)
    part.write("src/app.py", "x = 3\n")
    assert paths(run.merge(part).changes) == ["src/app.py"] and run.read("README")
    run.write("new", "")
    assert [str(clash) for clash in part.conflicts(run)] == ["new: changed there, and not writable here"]


def test_ignored_files_are_merged_on_request(run):
    run.write(".gitignore", "*.log")
    (other := run.fork()).write("x.log", "")
    assert run.fork().merge(other).changes == [] and paths(run.merge(other, all=True).changes) == ["x.log"]


def test_git_applies_the_diff_both_ways(ws, root, tmp_path):
    bash(
        root,
        r"""seq 99 >long; printf 'a\r\nb\r\n' >crlf; printf 'caf\xe9\n' >latin; printf '\0a' >binary; printf a >open
        : >empty; echo 1 >to-link; ln -s README from-link; ln -s a link; echo 1 >to-dir; echo 1 >'a b'; echo 1 >tool""",
    )
    run = ws.open()
    ok(
        run,
        r"""set -e; seq 99 | sed '1d; s/^20/x/; s/^27/y/; s/^35/z/; $d' >long; printf 'a\r\nc\r\n' >crlf; echo >>latin
        head -c 999 /dev/urandom >>binary; printf b >>open; rm -r empty to-link from-link link to-dir src; : >made
        ln -s README to-link; echo 2 >from-link; ln -s b link; mkdir to-dir; echo 2 >to-dir/f; echo 2 >src; chmod +x tool
        echo 2 | tee 'a b' $'tab\t"\\' $'new\nline' ünï; printf -- '--- a\f\n\n' >>README""",
    )
    plain = shutil.copytree(root, tmp_path / "plain", symlinks=True, ignore=shutil.ignore_patterns(".shepherd"))
    git(plain, "apply", input=run.diff().encode())
    assert listing(plain) == seen(run)
    git(plain, "apply", "-R", "--exclude=*-link", input=run.diff().encode())
    assert [item for item in listing(plain).items() if "-link" not in item[0] and item not in listing(root).items()] == []


def _edited(rng, text, pool):
    text = list(text)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(text) + 1)
        text[at : at + rng.randint(0, 3)] = rng.choices(pool, k=rng.randint(0, 3))
    return text


def test_hunks_turn_any_text_into_any_other():
    rng = random.Random(1)
    for _ in range(800):
        pool = [b"%d\n" % n for n in range(rng.randint(1, 12))]
        old = rng.choices(pool, k=rng.randint(0, 25))
        new, made = _edited(rng, old, pool), list(old)
        for hunk in reversed(lines.hunks(old, new)):
            made[hunk.start : hunk.end] = new[hunk.new_start : hunk.new_end]
        assert made == new and lines.merge(old, new, old) == lines.merge(old, old, new) == lines.merge(old, new, new) == (
            new,
            [],
        )


def test_a_long_text_that_repeats_itself_gives_small_hunks():
    old = [b"a\n", b"b\n", b"c\n"] * 50_000
    assert len(lines.hunks(old, [b"top\n", *old[:70_000], *old[70_001:], b"end\n"])) == 3


def test_merges_agree_with_git(tmp_path):
    rng, verdicts = random.Random(2), set()
    for _ in range(150):
        base = [b"\n" if n % 5 == 0 else b"line %d\n" % n for n in range(30)]
        ours, theirs = (_edited(rng, base, [b"%s %d\n" % (side, n) for n in range(99)]) for side in (b"ours", b"theirs"))
        for name, text in (("ours", ours), ("base", base), ("theirs", theirs)):
            (tmp_path / name).write_bytes(b"".join(text))
        expected = git(tmp_path, "merge-file", "-p", "ours", "base", "theirs", check=False)
        merged, conflicts = lines.merge(base, ours, theirs)
        assert bool(conflicts) == bool(expected.returncode) and (conflicts or b"".join(merged) == expected.stdout)
        verdicts.add(bool(conflicts))
    assert verdicts == {True, False}


def test_ignore_rules_agree_with_git(tmp_path):
    rng, names = random.Random(3), ["a", "b", "a.o", "[x]", "c d ", "#e"]
    globs = [
        "a",
        "b",
        "*",
        "**",
        "*.o",
        "?",
        "[a-b]",
        "[!a]",
        "[[:alpha:]]*",
        r"\[x]",
        "[[]x]",
        "[",
        r"c d\ ",
        r"\#e",
        "a*o",
    ]
    files = [f"{x}/{y}/{z}" for x in "ab" for y in "ab" for z in names] + [f"{x}{z}" for x in ("", "a/") for z in names[2:]]
    for path in files:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    git(tmp_path, "init", "-q", "--template=")

    def pattern():
        glob = "/".join(rng.choices(globs, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!", "/", "!/", "#"]) + glob + rng.choice(["", "", "/", "  ", "\r"])

    def ignored(path):
        rules, directory = Rules(), Path()
        for name in path.split("/"):
            rules = rules.plus(texts.get(str(directory), b""))
            verdict, rules, directory = rules.ignores(name.encode(), False), rules.inside(name.encode()), directory / name
        return verdict

    for _ in range(int(os.environ.get("SHEPHERD_TEST_ROUNDS", 150))):
        texts = {directory: "\n".join(pattern() for _ in range(3)).encode() for directory in (".", "a", "a/b")}
        for directory, text in texts.items():
            (tmp_path / directory / ".gitignore").write_bytes(text)
        kept = git(tmp_path, "ls-files", "-zo", "--exclude-standard").stdout.decode().split("\0")
        assert {path for path in files if not ignored(path)} == set(kept) & set(files), texts


def test_no_pattern_takes_exponential_time():
    rules = Rules().plus(b"*a" * 40 + b"b\n" + b"**/a/" * 40 + b"b")
    for _ in range(100):
        rules = rules.inside(b"a")
    assert not rules.ignores(b"a" * 200, False)


@pytest.mark.parametrize(("version", "hash"), [("2", "sha1"), ("3", "sha1"), ("4", "sha1"), ("2", "sha256")])
def test_every_kind_of_index_is_read(root, version, hash):
    git(root, "init", "-q", f"--object-format={hash}")
    (root / f"src/{'n' * 200}").touch()
    committed(root)
    (root / "z").touch()
    git(root, "add", "-N" if version != "2" else "-v", "z")
    git(root, "update-index", "--index-version", version)
    assert Index((root / ".git/index").read_bytes).paths == {b"README", b"src", b"src/app.py", b"src/" + b"n" * 200, b"z"}
