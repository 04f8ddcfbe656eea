"""The meta-agents' numbers are right, or they say that they do not know. Every model here is scripted."""

import itertools
import json
import math
import random
import threading

import pytest
from dice import Dice, problems

import shepherd as sp
from shepherd.meta import Decision, Edit, NewTask, Problem, optimize, rollouts, samples, scores, shorten, supervise
from shepherd.testing import Scripted, call


@sp.task
def work(repo: sp.GitRepo) -> str:
    """Work."""


def bash(command):
    return call("bash", command=command)


def prepare(ws, *turns):
    return ws.prepare(work.options(model=Scripted(turns[0] if callable(turns[0]) else turns)), ws.repo())


# Rollouts


def test_a_verifier_sees_the_result_before_and_after_its_own_commands(ws):
    @sp.task
    def body(repo: sp.GitRepo) -> str:
        answer = sp.ask("What?")
        with open(repo.path / "a", "a") as file:
            file.write(answer)
        return answer

    def verify(leaf):
        return leaf.result == "42" == leaf.sh("cat a; touch b").stdout.strip() == leaf.result, leaf.status

    agent, asked = Scripted([bash("echo 42 >a"), call("finish", result="42")]), Scripted(["42"])
    starts = [ws.prepare(work.options(model=agent), ws.repo()), ws.prepare(body.options(model=asked), ws.repo())]
    trees = rollouts([Problem("p", start, verify) for start in starts], roots=1, forks=0)
    assert [(tree.roots[0].reward, tree.roots[0].feedback) for tree in trees] == [(1, "finished")] * 2
    assert (len(agent.calls), len(asked.calls)) == (2, 1)


def test_a_second_models_tokens_get_no_advantage(root, ws):
    judge = Dice()
    judge.name = "judge"

    @sp.task
    def consult(repo: sp.GitRepo) -> None:
        sp.ask("first")
        sp.ask("advice", model=judge)
        sp.ask("second")

    (tree,) = rollouts(
        [Problem("p", ws.prepare(consult.options(model=Dice()), ws.repo()), lambda _: 1)], roots=1, siblings=1
    )
    assert [[turn.step for turn in leaf.turns] for leaf in tree.leaves] == [[1, 3], [3]]
    assert not any(b"advice" in bytes(row["input_ids"]) for row in samples([tree]))
    with sp.workspace(root, model=Dice(), backend=ws.backend) as other:
        unsure = [Problem("p", other.prepare(consult, other.repo()), lambda _: 1)]
        with pytest.raises(sp.ShepherdError, match="any may be the policy"):
            list(samples(rollouts(unsure, roots=1, forks=0)))
        assert len(list(samples(rollouts(unsure, roots=1, forks=0, model=Dice())))) == 2


def test_the_policy_is_the_model_that_goes_on_from_another_models_turns(ws):
    teacher = Scripted([bash("true"), "Done."], name="teacher")
    run = ws.run(work.options(model=teacher), ws.repo()).fork(2)
    run.resume(model=Scripted([bash("true"), bash("true"), "Done."], name="pupil")).wait()
    (tree,) = rollouts([Problem("p", run.fork(4), lambda _: 1)], roots=1, forks=0)
    assert [turn.effect.model for turn in tree.roots[0].turns] == ["pupil"]


def test_trees_are_yielded_as_they_finish(ws):
    release = threading.Event()
    slow = Problem("slow", prepare(ws, lambda _: release.wait(60) and "Done."), lambda _: 1)
    trees = rollouts([slow, *problems(ws)], roots=1, forks=0, stream=True)
    assert next(trees).problem.name == "dice-0"
    release.set()
    assert [tree.problem.name for tree in trees] == ["slow"]


# The optimizer


@sp.task(instruction="Copy.")
def stage(text: str) -> str | int:
    return sp.ask(text)


@sp.task
def flow(text: str) -> str:
    return str(stage(text))


@sp.task
def answer(text: str) -> str:
    """Answer."""


def rows(texts):
    return [{"text": text} for text in texts]


@pytest.mark.parametrize("chance", [0.1, 0.3, 0.5])
def test_between_equal_coins_an_interval_shows_a_gain_in_under_1_of_20(chance):
    moves = chance * (1 - chance)
    for count in range(1, 26):
        claims = 0
        for up in range(count + 1):
            for down in range(min(up, count - up + 1)):
                if scores.interval([1] * up + [-1] * down + [0] * (same := count - up - down), 1)[0] > 0:
                    ways = math.comb(count, up) * math.comb(count - up, down)
                    claims += ways * moves ** (up + down) * (1 - 2 * moves) ** same
        assert claims < 0.03, count
    assert scores.interval([1] * 4, 1)[0] < 0 < scores.interval([1] * 5, 1)[0]


def test_a_gain_that_does_not_repeat_is_not_kept(ws):
    luck = iter([1])
    found = optimize(
        ws,
        answer.options(model=Scripted(lambda request: str("Lucky" in request.messages[0].text and next(luck, 0)))),
        rows("a"),
        lambda example, run: run.result == "1",
        held_out=rows("b"),
        proposer=lambda brief: Edit("answer", "Lucky."),
        rounds=1,
    )
    assert found.candidates[1].verdict == "no gain when repeated" and not found.diff and not found.improved


@pytest.mark.slow
def test_on_pure_noise_a_gain_is_claimed_in_at_most_1_of_20_seeds(ws):
    def search(seed):
        counts, names = {}, itertools.count()

        def noise(example, run):
            prompt = run.trace[1].effect.messages[0].text
            return random.Random(f"{seed} {prompt} {next(counts.setdefault(prompt, itertools.count()))}").random() < 0.5

        task, proposer = answer.options(model=Scripted(["x"])), lambda brief: Edit("answer", f"Try {next(names)}.")
        return optimize(ws, task, rows("abcdefghij"), noise, held_out=0.5, proposer=proposer, rounds=4, sample=2, seed=seed)

    found = [search(seed) for seed in range(20)]
    assert any(one.diff for one in found) and sum(one.improved for one in found) <= 1


def test_the_pool_keeps_a_weaker_candidate_and_the_proposer_reads_feedback(ws):
    briefs = []

    def proposer(brief):
        briefs.append(brief)
        knows = brief.tasks["answer"].instruction
        return Edit("answer", "Knows ab" if len(briefs) == 1 else "Knows abcd" if knows == "Knows c" else "Knows c")

    def metric(example, run):
        return example["text"][0] in run.result, f"It must know {example['text']}."

    model = Scripted(lambda request: "".join(request.messages[0].text.partition("Knows ")[2].split()[:1]) or "-")
    train, held = rows(["a", "b", "c", "c2", "c3"]), rows(f"d{n}" for n in range(5))
    found = optimize(ws, answer.options(model=model), train, metric, held_out=held, proposer=proposer, sample=5, repeats=1)
    assert [(one.score, one.parent) for one in found.candidates if one.score][:2] == [(0.4, 0), (0.6, 1)]
    assert all(one.feedback == f"It must know {one.example['text']}." for brief in briefs for one in brief.failures)
    assert (found.before, found.after, found.improved) == (0, 1, True) and "a gain" in str(found)
    assert all(one.held_out is None for brief in briefs for one in brief.tried)


def test_failures_and_candidates_unpack_as_they_were_released(ws):
    def proposer(brief):
        ((example, run, score),) = brief.failures
        assert (example, run.result, score, brief.failures[0].feedback) == ({"text": "a"}, "x", 0, "No.")

    task = answer.options(model=Scripted(["x"]))
    found = optimize(ws, task, rows("a"), lambda *_: (0, "No."), held_out=rows("b"), proposer=proposer)
    assert [candidate[:-1] for candidate in found.candidates] == [(None, "baseline", 0, 2)]
    assert (found.candidates[0].score, found.candidates[0].parent) == (0, None)


def test_a_model_writes_a_sub_task_with_a_tool_and_a_result_type(ws):
    def length(text: str) -> int:
        """Count letters."""
        return len(text)

    def turn(request):
        if not any(tool.name == "length" for tool in request.tools):
            return "?"
        last = request.messages[-1]
        return (
            call("finish", result=int(last.text))
            if last.role == "tool"
            else call("length", text=last.text.split()[-1].strip('"'))
        )

    new = {"prompt": "Measure it.", "tools": ["length"], "returns": "int"}
    proposer = Scripted([call("finish", result={"task": "stage", "new": new})])
    options = {"held_out": rows(["abc"]), "choices": [length], "rounds": 1}
    task = flow.options(model=Scripted(turn))

    def metric(example, run):
        return {"score": run.result == str(len(example["text"])), "feedback": "Count them."}

    found = optimize(ws, task, rows(["ab"]), metric, proposer=proposer, **options)
    assert found.after == 1 and "+tools: length\n+returns: int\n+Measure it." in found.diff and found.task("abcd") == "4"
    assert "Feedback: Count them." in proposer.calls[0].messages[0].text
    wrong = optimize(ws, task, rows(["ab"]), metric, proposer=lambda _: Edit("stage", new=NewTask("x", ["rm"])), **options)
    assert wrong.candidates[1].verdict.startswith("invalid: There is no tool rm.")


def test_a_malformed_journal_or_example_is_named_with_its_field(ws, tmp_path):
    def search(examples=None):
        task, proposer = answer.options(model=Scripted(["x"])), lambda _: Edit("answer", "Other.")
        return optimize(ws, task, examples or rows("ab"), lambda *_: 0, proposer=proposer, rounds=1, journal=journal)

    journal = tmp_path / "journal"
    search()
    good = journal.read_text()
    for old, new, said in [
        ('"score": 0.0', '"score": "high"', "journal, line 2, has 'high' for `score`"),
        ('"score": 0.0', '"score": NaN', "journal, line 2, has 'NaN' for `score`"),
        ('"calls"', '"call"', "journal, line 2, has no `calls`"),
        ('["trial', "[trial", "journal, line 2, is not a key"),
        ('"run": "', '"run": "gone', "journal has 'gone.* for `run`"),
        ('"task": "answer"', '"task": 3', "journal has an edit with a wrong `task`"),
    ]:
        journal.write_text(bad := good.replace(old, new, 1))
        with pytest.raises(sp.ShepherdError, match=said):
            search()
        assert journal.read_text() == bad
    (table := tmp_path / "rows.jsonl").write_text(json.dumps({"text": "a"}) + "\n{}\n")
    with pytest.raises(sp.ShepherdError, match=r"Example 2 of .*rows\.jsonl has no `text`"):
        search(table)


# The supervisor


@pytest.mark.parametrize(("first", "poll"), [("true", "sleep 0.05; false"), ("sleep 60 &", "test -e ready")])
def test_a_worker_that_polls_is_not_stuck_until_patience_ends(ws, first, poll):
    done = supervise(ws, [prepare(ws, bash(first), *[bash(poll)] * 6, bash("touch ok"), "Done.")])
    assert not done.decisions and done.merged.read("ok") == b""
    endless = prepare(ws, lambda request: bash(poll if len(request.messages) > 1 else first))
    assert supervise(ws, [endless], lambda _: Decision("discard"), patience=0.2).left_out == [endless]


def test_work_that_merges_but_fails_the_check_is_sent_back_or_left_out(ws, root):
    (root / "lib.sh").write_text("old() { :; }\n")
    check = ". ./lib.sh; test ! -e use.sh || . ./use.sh"

    def renamer():
        return prepare(ws, bash("sed -i s/old/new/ lib.sh"), "Done.")

    user = prepare(ws, bash("echo old >use.sh"), "Done.", bash("cut -c1-3 lib.sh >use.sh"), "Fixed.")
    done = supervise(ws, [renamer(), user], check=check)
    ((situation, decision),) = done.decisions
    assert (situation.kind, situation.worker, decision.action) == ("check", user, "note") and "not found" in decision.note
    assert done.merged.read("use.sh") == b"new\n" and not done.left_out
    stubborn = prepare(ws, bash("echo old >use.sh"), "Done.", "No.", "No.")
    done = supervise(ws, [renamer(), stubborn], check=check)
    assert done.left_out == [stubborn] and [change.path for change in done.merged.changes()] == ["lib.sh"]


def test_a_body_that_fails_the_check_is_left_out(ws):
    @sp.task
    def spoil(repo: sp.GitRepo) -> None:
        (repo.path / "README").unlink()

    done = supervise(ws, [worker := ws.prepare(spoil, ws.repo())], check=lambda run: not run.changes())
    assert done.left_out == [worker] and not done.merged.changes()


# shorten


def test_an_agents_run_is_shortened_to_a_finished_conversation_with_no_model_or_function_call(ws):
    sent = []

    def notify(text: str) -> str:
        """Tell someone."""
        sent.append(text)
        return "ok"

    turns = [bash("ls"), [bash("touch junk"), bash("export N=7")], call("notify", text="hi"), bash("rm junk")]
    model = Scripted([*turns, bash("echo $N >n"), bash("cat n"), call("finish", result="seven")])
    run = ws.run(work.options(model=model, tools=[notify]), ws.repo())
    short, removed = shorten(run, lambda leaf: leaf.result == "seven" and not leaf.sh("grep 7 n && ! ls junk").exit_code)
    assert [one.effect.command for one in short.trace if isinstance(one.effect, sp.Shell)] == ["export N=7", "echo $N >n"]
    assert (short.result, len(removed), len(model.calls), sent) == ("seven", 5, 7, ["hi"])
    assert ws.runs() == [run, short]


def test_a_run_by_hand_and_a_bodys_run_are_shortened(ws):
    @sp.task
    def build(repo: sp.GitRepo) -> None:
        for command in ("ls", "cp app.py ../copy", "touch junk"):
            repo.sh(f"cd src; {command}")
        (repo.path / "own").write_text("x")

    run = ws.open()
    run.write("a", "1"), run.sh("touch b"), run.sh("cp a c")
    assert [one.step for one in shorten(run, "grep 1 c").removed] == [2]
    with pytest.raises(sp.ShepherdError, match="does not pass"):
        shorten(run, "false")
    short, removed = shorten(ws.run(build, ws.repo()), "test -e copy -a -e own")
    assert [change.path for change in short.changes()] == ["copy", "own"] and len(removed) == 2
