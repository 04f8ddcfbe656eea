"""`shepherd harbor PATH`: run Harbor tasks, and report avg@k."""

import os
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a task's folder, or a folder of tasks")
    parser.add_argument("--model", help="as in `run`; or `oracle`, the reference solution; or `idle`")
    parser.add_argument("-k", type=int, default=1, help="attempts at each task (1)")
    parser.add_argument("--max-turns", type=int, metavar="N", help="model calls in an attempt")
    parser.add_argument("--parallel", type=int, default=4, metavar="N", help="attempts under way at once (4)")
    parser.add_argument("--images", metavar="DIR", help="take a task's image from DIR/NAME.tar, if that is there")


def run(args: Namespace) -> int:
    from shepherd.integrations import harbor
    from shepherd.meta import avg_at_k, rollouts

    if not (model := args.model or os.environ.get("SHEPHERD_MODEL")):
        raise common.UsageError("No model was given.", "Give --model anthropic:NAME, or --model oracle to check the tasks.")
    if args.k < 1:
        raise common.UsageError(f"-k {args.k} is not a number of attempts.", "Give 1 or more.")
    output.status("Preparing the tasks")
    problems = harbor.problems(running.workspace(args), args.path, model=model, images=args.images)
    output.status(f"Running {output.count(len(problems) * args.k, 'attempt')}")
    try:
        trees = rollouts(problems, roots=args.k, forks=0, max_turns=args.max_turns, parallel=args.parallel)
    finally:
        for problem in problems:
            problem.start.discard()
    tasks, rows = [], []
    for tree in trees:
        attempts = [{"run": root.run.name, "reward": root.reward, "error": root.error} for root in tree.roots]
        tasks.append({"task": tree.problem.name, "mean": avg_at_k([tree]), "attempts": attempts})
        rows.append([output.clean(tree.problem.name), f"{avg_at_k([tree]):.2f}", " ".join(r.run.name for r in tree.roots)])
    unscored = [root for tree in trees for root in tree.roots if root.reward is None]
    for root in unscored:
        output.note(f"{root.run.name} has no score, and counts as 0. {output.clean(root.error or '')}")
    text = f"{output.table(rows, ['task', 'mean', 'runs'])}\navg@{args.k}: {avg_at_k(trees):.3f}"
    output.result(args, {"k": args.k, "avg_at_k": avg_at_k(trees), "tasks": tasks}, text)
    return int(bool(unscored))
