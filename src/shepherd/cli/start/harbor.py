"""`shepherd harbor PATH`: run Harbor tasks, and report avg@k."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean

from shepherd.cli import output, running
from shepherd.cli.failures import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a task's folder, or a folder of tasks")
    parser.add_argument("--model", help="as in `run`; or `oracle`, the reference solution; or `idle`")
    parser.add_argument("-k", type=int, default=1, help="attempts at each task (1)")
    parser.add_argument("--max-turns", type=int, metavar="N", help="model calls in an attempt")
    parser.add_argument("--parallel", type=int, default=4, metavar="N", help="attempts under way at once (4)")
    parser.add_argument("--images", metavar="DIR", help="take a task's image from DIR/NAME.tar, if that is there")
    parser.add_argument("-i", "--include", action="append", default=[], metavar="GLOB", help="only the tasks so named")
    parser.add_argument("-x", "--exclude", action="append", default=[], metavar="GLOB", help="not the tasks so named")
    parser.add_argument("--journal", metavar="FILE", help="keep the scores here; the same command resumes from it")
    parser.add_argument("--output", action="store_true", help="print what the verifier said of each attempt that failed")


def run(args: Namespace) -> int:
    from shepherd.integrations import harbor_folder, harbor_job

    if not (model := args.model or os.environ.get("SHEPHERD_MODEL")):
        raise UsageError("No model was given.", "Give --model anthropic:NAME, or --model oracle to check the tasks.")
    if args.k < 1:
        raise UsageError(f"-k {args.k} is not a number of attempts.", "Give 1 or more.")
    ws = running.workspace(args, warns=True)
    folders = harbor_folder.find(Path(args.path), args.include, args.exclude)
    done: dict[Path, list[harbor_job.Attempt]] = {folder.path: [] for folder in folders}
    output.status(f"Running {output.count(len(folders) * args.k, 'attempt')}")
    options = {name: getattr(args, name) for name in ("images", "max_turns", "parallel", "journal")}
    for folder, attempt in harbor_job.attempts(ws, folders, model, count=args.k, **options):
        done[folder.path].append(attempt)
        output.status(f"{sum(map(len, done.values()))} of {output.count(len(folders) * args.k, 'attempt')} done")
    tasks, rows, means = [], [], []
    for path, attempts in done.items():
        means.append(mean := fmean(attempt.reward or 0.0 for attempt in attempts))
        tasks.append({"task": path.name, "mean": mean, "attempts": [attempt._asdict() for attempt in attempts]})
        rows.append([output.clean(path.name), f"{mean:.2f}", output.clean(" ".join(attempt.run for attempt in attempts))])
        for attempt in attempts:
            if attempt.reward is None:
                output.note(f"{attempt.run} has no score, and counts as 0. {output.clean(attempt.error or '')}")
            elif args.output and attempt.reward < 1:
                said = attempt.output.strip() or "The verifier printed nothing."
                output.note(output.clean(f"{path.name}: {attempt.run} scored {attempt.reward:g}.\n{said}"))
    text = f"{output.table(rows, ['task', 'mean', 'runs'])}\navg@{args.k}: {fmean(means):.3f}"
    output.result(args, {"k": args.k, "avg_at_k": fmean(means), "tasks": tasks}, text)
    return int(any(attempt.reward is None for attempts in done.values() for attempt in attempts))
