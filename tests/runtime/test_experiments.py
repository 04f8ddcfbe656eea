"""What an experiment needs: many forks, single steps, tags and bundles."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python

import shepherd as sp
from shepherd.testing import Scripted, call


def test_forks_are_of_one_step_and_apart(ws):
    run = ws.open()
    run.write("n", "1")
    run.write("n", "2")
    forks = run.forks(3, at=1)
    assert len({fork.name for fork in forks}) == 3 and {fork.head for fork in forks} == {run.trace[1]}
    forks[0].sh("echo 0 >> n")
    forks[1].sh("echo 1 >> n")
    assert [one.read("n") for one in (*forks, run)] == [b"10\n", b"11\n", b"1", b"2"]
    assert [len(one.trace) for one in (*forks, run)] == [3, 3, 2, 3]
    assert run.forks(0) == [] and run.forks(1)[0].head == run.head


@pytest.mark.parametrize("count", [-1, 2.0, True, "2", None, 10**9])
def test_a_bad_count_makes_no_fork(ws, count):
    run = ws.open()
    with pytest.raises(sp.ShepherdError, match="not a number of forks"):
        run.forks(count)
    assert ws.runs() == [run]


def test_forks_are_all_made_or_none(ws, monkeypatch):
    run, store = ws.open(), ws._history.store
    real, calls = store.add_run, iter(range(3))

    def add_run(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(store, "add_run", add_run)
    with pytest.raises(KeyboardInterrupt):
        run.forks(3)
    assert ws.runs() == [run]


@sp.task
def spread(run: sp.May[sp.Run, sp.ReadWrite]) -> list[str]:
    return [fork.sh(f"echo {number}").stdout for number, fork in enumerate(run.forks(2))]


def test_a_body_makes_forks_and_a_replay_makes_no_more(ws):
    done = ws.run(spread, ws.open())
    assert done.result == ["0\n", "1\n"] and len(ws.runs()) == 4
    assert done.replay().result == done.result and len(ws.runs()) == 5


@sp.task(tags={"sweep": "a"})
def nothing(repo: sp.GitRepo) -> int:
    return 1


@sp.task
def starter(repo: sp.GitRepo) -> dict:
    return sp.start(nothing.options(tags={"seed": 9}), repo).wait().tags


def test_tags_pass_to_forks_replays_and_children(ws):
    one = ws.run(nothing.options(tags={"seed": 1, "lr": 1e-4}), ws.repo())
    two, by_hand = ws.prepare(nothing.options(tags={"seed": 2}), ws.repo()), ws.open(tags={"seed": True})
    fork, replay = two.fork(), one.replay(task=nothing.options(tags={"sweep": "b"}))
    assert replay.tags == {"sweep": "b", "seed": 1, "lr": 1e-4}
    assert ws.runs(tags={"sweep": "a"}) == [one, two, fork] and ws.runs(tags={"sweep": "a", "seed": 2}) == [two, fork]
    assert ws.runs(tags={"seed": 1}) == ws.runs(tags={"lr": "1e-4"}) == ws.runs(status="finished") == [one, replay]
    assert ws.runs(tags={"sweep": "a"}, status="finished") == [one] and ws.runs(tags={"other": ""}) == []
    assert ws.runs(status=["open", "paused"]) == [two, by_hand, fork]
    assert starter.options(tags={"sweep": "c", "by": "me"})(ws.repo()) == {"sweep": "a", "seed": 9, "by": "me"}


@pytest.mark.parametrize("tags", [["a"], {"a=b": 1}, {"": 1}, {1: 1}, {"a": None}, {"a": float("nan")}, {"a": "x" * 1001}])
def test_bad_tags_are_refused(ws, tags):
    for use in (nothing.options, ws.open, ws.runs):
        with pytest.raises(sp.ShepherdError, match="tag"):
            use(tags=tags)


def test_an_unknown_status_is_refused(ws):
    with pytest.raises(sp.ShepherdError, match="'done' is not a status"):
        ws.runs(status="done")


def test_a_bundle_from_python(ws, tmp_path):
    run, other = ws.open(name="mine", tags={"seed": 1}), tmp_path / "other"
    first = run.write("a", "1")
    sent = run.export(tmp_path / "first")
    run.write("b", "2")
    assert run.export(str(tmp_path / "rest"), since=[first]).objects < sent.objects
    assert sent.size == (tmp_path / "first").stat().st_size
    other.mkdir()
    with sp.workspace(other, backend=ws.backend) as there:
        for path, why in ((tmp_path / "rest", "builds on"), (tmp_path / "none", "Cannot read"), (None, "not a path")):
            with pytest.raises(sp.ShepherdError, match=why):
                there.load(path)
        assert there.load(tmp_path / "first").head == first
        loaded = there.load(tmp_path / "rest", name="later")
        assert (loaded.name, loaded.tags, loaded.fork().sh("cat a b").stdout) == ("later", {"seed": 1}, "12")
    for path in (tmp_path, "", tmp_path / "no/such"):
        with pytest.raises(sp.ShepherdError):
            run.export(path)


@sp.task(model=Scripted([[call("bash", command="echo 1 >a"), call("bash", command="echo 2 >b")], "done"]))
def two_commands(repo: sp.GitRepo) -> str:
    """Write two files."""


def stepped(run, steps):
    return run.resume(steps=steps).wait().status, run.head.step


def test_an_agent_goes_step_by_step(ws):
    run = ws.prepare(two_commands, ws.repo())
    assert [stepped(run, 1), stepped(run, 1)] == [("paused", 1), ("paused", 2)]
    assert [change.path for change in run.changes()] == ["a"]
    assert stepped(run.fork(), 1) == stepped(run.fork(at=0), 3) == ("paused", 3)
    run.sh("true")
    assert stepped(run, 1) == ("paused", 4) and stepped(run, 9) == ("finished", 5)
    assert run.fork(at=1).resume(steps=1).wait().resume().wait().result == run.result == "done"


@sp.task
def timed(repo: sp.GitRepo) -> float:
    repo.sh("true")
    return time.time()


@sp.task
def busy(repo: sp.GitRepo) -> None:
    timed(repo)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(repo.sh, ["echo 1", "echo 2", "echo 3"]))


def test_nested_tasks_and_threads_make_no_step_too_many(ws):
    run = ws.prepare(busy, ws.repo())
    assert [stepped(run, 1) for _ in range(6)] == [("paused", step) for step in range(1, 7)]
    assert [commit.effect.kind for commit in run.trace[1:4]] == ["shell", "finish", "task"]
    assert stepped(run.fork(at=3), 2) == ("paused", 5)  # Catching up on the record counts for nothing.
    assert run.resume(steps=5).wait().status == "finished"


@sp.task
def pace(run: sp.May[sp.Run, sp.ReadWrite]) -> int:
    reached = run.resume(steps=1).wait().head.step
    run.resume().wait()
    return reached


def test_steps_from_another_process_and_from_a_body(ws, root):
    run = ws.prepare(two_commands.options(name="slow"), ws.repo()).resume(steps=1).wait()
    code = "import shepherd as sp; print(sp.workspace().get('slow').resume(steps=1).wait().head.step)"
    assert python(code, root) == "2"
    pacer = ws.run(pace, run)
    assert (pacer.result, run.status) == (3, "finished")
    calls = [one.effect.arguments for one in pacer.trace[1:] if getattr(one.effect, "name", "") == "run_resume"]
    assert ["steps" in arguments for arguments in calls] == [True, False]  # The second is as older records have it.


@pytest.mark.parametrize("steps", [0, -1, 1.0, True, "1"])
def test_a_bad_number_of_steps_is_refused(ws, steps):
    run = ws.prepare(two_commands, ws.repo())
    with pytest.raises(sp.ShepherdError, match="not a number of steps"):
        run.resume(steps=steps)
    assert (run.status, run.head.step) == ("paused", 0)
