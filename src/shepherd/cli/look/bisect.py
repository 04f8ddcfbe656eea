"""`shepherd bisect`."""

import sys
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render, running
from shepherd.cli.failures import UsageError
from shepherd.runtime import internal
from shepherd.runtime.control.bisecting import SKIP
from shepherd.runtime.run import Run
from shepherd.trace import export
from shepherd.trace.effects import Shell
from shepherd.trace.outcomes import ShellResult


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] RUN -- COMMAND..."
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("command", metavar="COMMAND", nargs="*", default=[], help=f"exit 0 is good, and {SKIP} skips a step")
    parser.add_argument("--timeout", type=common.positive(float), metavar="SECONDS", help="a check that takes longer fails")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    command = common.command_line(args.command, "bisect", args.run)
    found = running.workspace(args).get(args.run)
    results: dict[int, ShellResult] = {}

    def check(fork: Run) -> ShellResult:
        step = fork.head.step
        output.status(f"Checking step {step}")
        result = results[step] = internal.step(fork, Shell(command, args.timeout, ".")).outcome
        output.note(f"step {step}: { {0: 'passes', SKIP: 'skipped'}.get(result.exit_code, 'fails') }", "dim")
        if result.exit_code == 127 and len(results) == 1:
            raise UsageError(f"The check cannot be run: {result.stderr.strip()}", "Try it with `shepherd exec`.")
        return results[step]

    commit = found.bisect(check)
    prompt = next((one.text for one in found.prompts if one.before.step < commit.step <= one.after.step), None)
    lines = [
        "The check first fails after:",
        render.step(commit),
        *([f"of the prompt: {output.line(prompt, 200)}"] if prompt else []),
    ]
    output.result(args, export.outline(commit) | {"prompt": prompt, "checks": len(results)}, "\n".join(lines))
    if not args.json:
        failed = results[commit.step]
        if said := (failed.stdout + failed.stderr).splitlines()[-10:]:
            print(render.indented("\n".join(said)), file=sys.stderr)
        render.suggest((["show", f"{found.name}@{commit.step}"], "see what it did"))
