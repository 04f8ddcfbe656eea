import itertools
import json

import pytest
from dice import Dice, problems, shape, total
from footprint import footprint
from support import need, until

import shepherd as sp
from shepherd.meta import Problem, by_agent, by_entropy, rollouts, samples, write_samples
from shepherd.testing import Scripted, call

TURN, LAST = len("echo 1 | tee -a dice"), len("done")


def test_siblings_share_their_prefix_and_pay_for_their_suffix(ws):
    (tree,) = rollouts(problems(ws), roots=2, siblings=2, seed=0)
    assert len(tree.leaves) == 6
    for root in tree.roots:
        assert root.tokens == 3 * TURN + LAST
        for sibling in root.siblings:
            shared = root.turns[sibling.fork].step
            assert sibling.fork > 0
            assert sibling.run.trace[:shared] == root.run.trace[:shared]
            assert sibling.run.trace[shared] != root.run.trace[shared]
            assert sibling.tokens == (3 - sibling.fork) * TURN + LAST
    for leaf in tree.leaves:
        assert leaf.reward == sum(map(int, leaf.run.read("dice").split()))
        assert [change.path for change in leaf.run.changes()] == ["dice"]
    assert len(ws.runs()) == 7
    tree.discard()
    assert ws.runs() == [tree.problem.start]


def test_a_seed_fixes_the_trees_however_many_run_at_once(ws):
    some = problems(ws, 2)
    first, again, other = (
        shape(rollouts(some, roots=2, siblings=1, seed=s, parallel=p)) for s, p in ((1, 1), (1, 8), (2, 8))
    )
    assert first == again != other


def test_limits_count_the_prefix_and_a_leaf_can_go_on(ws):
    for limit in ({"max_turns": 2}, {"max_tokens": TURN + 1}):
        (tree,) = rollouts(problems(ws), roots=1, siblings=1, **limit)
        assert [(leaf.run.status, len(leaf.run.read("dice").split())) for leaf in tree.leaves] == [("exhausted", 2)] * 2
    with sp.workspace(ws.root, backend=ws.backend) as later:
        assert later.get(tree.leaves[1].run.id).resume(model=Dice()).wait().status == "finished"


def test_a_budget_ends_an_endless_supply_of_problems(ws):
    trees = rollouts(itertools.cycle(problems(ws)), roots=1, forks=0, budget=3 * (3 * TURN + LAST))
    assert len(trees) == 3


def test_a_budget_needs_token_counts(ws):
    with pytest.raises(sp.ShepherdError, match="how many tokens"):
        rollouts(problems(ws, model=Scripted(["done"])), budget=10)


def test_by_entropy_forks_where_the_model_was_least_sure(ws):
    (tree,) = rollouts(problems(ws), roots=1, siblings=1, choose=by_entropy)
    assert [sibling.fork for sibling in tree.roots[0].siblings] == [2]


def test_a_meta_agent_chooses_the_fork_point(ws):
    judge = Scripted([call("finish", result=[99, 5])])
    (tree,) = rollouts(problems(ws), roots=1, siblings=1, choose=by_agent(ws, judge))
    assert "steps: [3, 5, 7]" in judge.calls[0].messages[0].text
    assert [sibling.fork for sibling in tree.roots[0].siblings] == [2]


@pytest.mark.parametrize(("reply", "why"), [(call("finish", result=[99]), "It chose [99]"), ("Hm.", "no valid tool call")])
def test_a_meta_agent_that_fails_costs_only_the_siblings(ws, caplog, reply, why):
    (tree,) = rollouts(problems(ws), roots=1, choose=by_agent(ws, Scripted(lambda _: reply)))
    assert [leaf.run.status for leaf in tree.leaves] == ["finished"]
    assert why in caplog.text


@pytest.mark.namespaces
def test_a_rollout_leaves_no_descriptor_or_process(ws):
    def grown():
        return max(count - before[key] for key, count in footprint().items() if key in ("descriptors", "processes"))

    some = problems(ws)
    rollouts(some, roots=2, siblings=1)
    before = footprint()
    rollouts(some, roots=2, siblings=4)
    until(lambda: grown() < 10)  # Less than one for each rollout. SQLite keeps a descriptor after its first checkpoint.


def test_a_failure_of_the_server_or_the_verifier_is_no_score(ws):
    class Down(Dice):
        def complete(self, call):
            raise sp.ShepherdError("The server is down.")

    lost = Scripted(lambda _: call("nonsense"))
    some = [
        *problems(ws, model=Down()),
        *problems(ws, verify=lambda leaf: 1 / 0),
        *problems(ws, verify=lambda leaf: float("nan")),
        *problems(ws, model=lost),
    ]
    down, crashed, nan, own_fault = (tree.roots[0] for tree in rollouts(some, roots=1, forks=0))
    assert (down.reward, down.error) == (None, "The server is down.")
    assert crashed.reward is nan.reward is None
    assert "ZeroDivisionError" in crashed.error
    assert (own_fault.run.status, own_fault.reward) == ("failed", 0)
    with pytest.raises(sp.ShepherdError, match="The server is down"):
        rollouts(some[:1])


@pytest.mark.parametrize(
    ("asks", "why"), [(False, "no model call"), (True, "called other, and the policy is scripted-dice")]
)
def test_a_rollout_that_never_calls_the_policy_is_named(ws, caplog, asks, why):
    @sp.task
    def elsewhere() -> None:
        if asks:
            sp.ask("Well?", model=Scripted(["So."], name="other"))

    trees = rollouts([Problem("none", ws.prepare(elsewhere), lambda _: 1)], roots=2, model=Dice())
    assert list(samples(trees)) == [] and caplog.text.count("no samples") == 1 and why in caplog.text


def test_a_task_with_a_body_forks_at_its_model_calls(ws):
    @sp.task
    def twice(repo: sp.GitRepo) -> None:
        for _ in range(2):
            repo.sh(f"echo {sp.ask('A digit?')} >>dice")

    model = Scripted(lambda request: str(request.settings["seed"] % 1000))
    start = ws.prepare(twice.options(model=model), ws.repo())
    (tree,) = rollouts([Problem("body", start, total)], roots=1, siblings=2, seed=0)
    lines = [leaf.run.read("dice").split() for leaf in tree.leaves]
    assert (len({first for first, _ in lines}), len({second for _, second in lines}), len(model.calls)) == (1, 3, 4)


@pytest.mark.parametrize(
    "options",
    [{"roots": 0}, {"siblings": -1}, {"budget": 1.5}, {"choose": lambda *_: [9]}, {"choose": "entropy"}, {"problems": None}],
)
def test_bad_options_are_refused(ws, options):
    with pytest.raises(sp.ShepherdError, match="is not a"):
        rollouts(**{"problems": problems(ws)} | options)
    assert "running" not in [run.status for run in ws.runs()]


def test_each_sampled_token_is_unmasked_once(ws):
    (tree,) = rollouts(problems(ws), roots=2, siblings=2, seed=3)
    rows = list(samples([tree]))
    assert sum(sum(row["loss_mask"]) for row in rows) == tree.tokens
    for row, leaf in zip(rows, tree.leaves, strict=True):
        assert bytes(itertools.compress(row["input_ids"], row["loss_mask"])).decode() == "".join(
            c.outcome.text for c in leaf.turns
        )
        credit = [one for one, turn in zip(leaf.advantages, leaf.turns, strict=True) for _ in turn.outcome.text]
        assert list(itertools.compress(row["advantages"], row["loss_mask"])) == credit
        assert [bool(one) for one in row["logprobs"]] == [bool(one) for one in row["loss_mask"]]


def test_a_prompt_that_does_not_extend_the_last_starts_a_new_sample(ws):
    class Forgetful(Dice):
        def complete(self, call):
            reply = super().complete(call)
            reply.details["prompt_token_ids"] = [len(call.messages)]
            return reply

    rows = list(samples(rollouts(problems(ws, model=Forgetful()), roots=1, forks=0)))
    assert [row["input_ids"][0] for row in rows] == [1, 3, 5, 7]


def test_a_failed_write_keeps_the_old_file(ws, tmp_path):
    (path := tmp_path / "data.jsonl").write_text("old")
    with pytest.raises(sp.ShepherdError, match="no token ids"):
        write_samples(rollouts(problems(ws, model=Scripted(["done"])), roots=1), path)
    assert path.read_text() == "old"
    assert write_samples(rollouts(problems(ws), roots=1, forks=0), path) == 1
    assert json.loads(path.read_text())["problem"] == "dice-0"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "loader"), [("data.jsonl", "from_json"), ("data.parquet", "from_parquet")])
def test_datasets_loads_what_was_written(ws, tmp_path, name, loader):
    from importlib.util import find_spec

    need(find_spec("datasets"), "datasets")
    from datasets import Dataset

    trees = rollouts(problems(ws), roots=2, siblings=1, seed=0)
    write_samples(trees, tmp_path / name)
    loaded = getattr(Dataset, loader)(str(tmp_path / name), cache_dir=str(tmp_path / "cache"))
    for got, wanted in zip(loaded, samples(trees), strict=True):
        assert got == wanted | {"advantages": pytest.approx(wanted["advantages"])}
