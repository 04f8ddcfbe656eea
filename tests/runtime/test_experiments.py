"""What an experiment needs: many forks, single steps, tags and bundles."""

import pytest

import shepherd as sp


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
