"""Calls that go to a second store and back, with no Ray in between."""

import io
import random
import threading
from concurrent.futures import Executor, Future

import pytest
from dice import Dice, best_of_and_optimize, problems, roll, shape

import shepherd as sp
from shepherd.integrations import shipping
from shepherd.meta import rollouts


class Elsewhere(Executor):
    def __init__(self, directory):
        self.directory, self.fetched, self.meanwhile = directory, [], lambda: None

    def submit(self, function, /, *args, **kwargs):
        site, job = shipping.pack(function, args, kwargs)

        def fetch(heads, have):
            shipping.send(site.history.directory, heads, have, file := io.BytesIO())
            self.fetched.append(file.tell())
            file.seek(0)
            return file

        result = shipping.work(job, self.directory, fetch)
        self.meanwhile()
        value, error = shipping.land(site, job, result)
        future = Future()
        future.set_exception(error) if error else future.set_result(value)
        return future


@pytest.fixture
def far(tmp_path):
    return Elsewhere(tmp_path / "node")


def test_trees_are_the_same_and_come_home_as_ordinary_runs(ws, far):
    some = problems(ws)
    trees = rollouts(some, roots=2, siblings=1, seed=1, executor=far)
    assert len(ws.runs()) == 5
    assert len(far.fetched) == 1
    assert shape(trees) == shape(rollouts(some, roots=2, siblings=1, seed=1))
    assert trees[0].leaves[1].run.fork(2).resume().wait().status == "finished"


def test_files_that_a_node_has_are_not_sent_again(ws, root, far):

    (root / "noise").write_bytes(random.Random(0).randbytes(200_000))
    for _ in range(2):
        assert far.submit(lambda run: len(run.read("noise")), ws.open()).result() == 200_000
    assert far.fetched[0] > 200_000 > 100 * far.fetched[1]


def test_runs_and_commits_in_a_result_come_home(ws, far):
    def job(run):
        fork = run.fork(name="made")
        return {"fork": fork, "commit": fork.resume().wait().head, "same": run}

    start = ws.prepare(roll.options(model=Dice()), ws.repo())
    got = far.submit(job, start).result()
    assert got == {"fork": ws.get("made"), "commit": ws.get("made").head, "same": start}
    assert (start.status, got["fork"].status, got["fork"]._record.info.source.run) == ("paused", "finished", start.id)
    assert got["fork"].fork(0).resume().wait().status == "finished"


def test_a_run_that_moved_on_both_sides_keeps_both_ways(ws, far):
    run = ws.open()
    far.meanwhile = lambda: run.write("a", "home")
    theirs = far.submit(lambda there: there.write("a", "node") and there, run).result()
    assert (run.read("a"), theirs.read("a")) == (b"home", b"node")


def test_an_error_comes_home_with_the_steps_before_it(ws, far):
    run = ws.open()
    with pytest.raises(ZeroDivisionError):
        far.submit(lambda there: there.write("a", "1") and 1 / 0, run).result()
    assert run.read("a") == b"1"


def test_what_cannot_travel_is_named(ws, far):
    for extra, cause in ((ws, "A workspace"), (threading.Lock(), "lock")):
        with pytest.raises(sp.ShepherdError, match=cause):
            far.submit(print, ws.open(), extra)


def test_best_of_and_the_optimizer_take_the_same_argument(ws, far):
    assert best_of_and_optimize(ws, far) == ([(1, "finished")] * 2, 0, 1)
