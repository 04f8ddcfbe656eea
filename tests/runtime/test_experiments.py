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
