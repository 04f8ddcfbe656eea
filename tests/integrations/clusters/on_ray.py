"""What test_ray.py runs inside a private network."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from cluster import two_nodes
from dice import Dice, best_of_and_optimize, problems, shape, total
from support import until

import shepherd as sp
from shepherd.meta import Problem, rollouts

OPTIONS = {"roots": 3, "siblings": 2, "seed": 5}


@dataclass
class Doomed(Dice):
    """Kills its worker in the middle of one rollout: the first to reach its last turn after four have finished."""

    marks: Path

    def complete(self, call):
        reply = super().complete(call)
        if not reply.tool_calls:
            with open(self.marks / "ends", "a") as ends:
                ends.write(f"{call.settings['seed']}\n")
            if len((self.marks / "ends").read_text().split()) > 4:
                try:
                    (self.marks / "killed").mkdir()
                except FileExistsError:
                    return reply
                os.kill(os.getpid(), signal.SIGKILL)
        return reply


def where(run):
    import ray

    run.sh("echo more >>note")
    return ray.get_runtime_context().get_node_id()


def meet(run, marks):
    """Two of these end only by running at once, and a node has room for one."""
    (marks / (node := where(run))).touch()
    until(lambda: len(list(marks.iterdir())) == 2, 120)
    return node


def main(scratch):
    import ray

    from shepherd.integrations.ray import RayExecutor

    (scratch / "root").mkdir()
    with two_nodes() as cluster, sp.workspace(scratch / "root") as ws, RayExecutor(scratch / "nodes") as executor:
        runs = [ws.open(), ws.open()]
        (marks := scratch / "marks").mkdir()
        nodes = list(executor.map(meet, runs, [marks] * 2))
        assert len(set(nodes)) == len(list((scratch / "nodes").glob("*/index.db"))) == 2
        print("each node has a store")

        local = shape(rollouts(problems(ws, 2), **OPTIONS))
        before = len(ws.runs())
        trees = rollouts(problems(ws, 2), **OPTIONS, executor=executor)
        assert shape(trees) == local
        assert len(ws.runs()) - before == 1 + 18
        assert {executor._made_on[leaf.run.head.id] for tree in trees for leaf in tree.leaves} == set(nodes)
        print("same trees")

        before = len(ws.runs())
        assert shape(rollouts(problems(ws, 2, model=Doomed(scratch)), **OPTIONS, executor=executor)) == local
        assert len(ws.runs()) - before == 1 + 18
        ends = (scratch / "ends").read_text().split()
        assert (scratch / "killed").exists() and (len(ends), len(set(ends))) == (19, 18)
        print("only the killed rollout ran again")

        def placed(order):
            time.sleep(1.5)  # Ray spills to another node until it hears that this one is free again.
            return [executor.submit(where, run.fork()).result() for run in runs[::order]]

        until(lambda: placed(1) == nodes and placed(-1) == nodes[::-1], 90)
        print("forks go where their prefix is")

        assert best_of_and_optimize(ws, executor) == ([(1, "finished")] * 2, 0, 1)
        print("best-of-N and the optimizer")

        source = (Path(__file__).parents[1] / "small_agent.py").read_text()
        small = sp.agent([sys.executable, "-ISc", source, "{prompt}"]).options(model=Dice())
        own = [Problem("dice", ws.prepare(small, ws.repo(), "Go."), total)]
        few = {"roots": 1, "siblings": 2, "seed": 5}
        assert shape(rollouts(own, **few, executor=executor)) == (here := shape(rollouts(own, **few)))
        assert [leaf[4] for leaf in here[0]] == ["finished"] * 3
        print("an agent that is a program")

        cluster.remove_node(cluster.second)
        until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, 120)
        assert executor.submit(where, runs[0]).result() == executor.submit(where, runs[1]).result()
        assert [run.read("note") for run in runs] == [b"more\n" * 2] * 2
        print("a node may go")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
