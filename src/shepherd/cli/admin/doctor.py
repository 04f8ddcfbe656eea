"""`shepherd doctor`: try each capability for real, and say what fixes those that are missing."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from shepherd.admin import doctor
from shepherd.cli import common, output


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Try what this host can do. It exits with 1 only if no backend can run a jailed command."


def show(args: Namespace, found: Iterable[doctor.Finding]) -> list[doctor.Finding]:
    """Print each finding as it comes."""
    findings = []
    for finding in found:
        findings.append(finding)
        if not args.json:
            mark = output.paint("ok     ", "green") if finding.works else output.paint("missing", "yellow")
            print(f"{mark}  {finding.name:<22}{output.clean(finding.detail)}", flush=True)
            if finding.remedy and not finding.works:
                print(f"{'':<31}{output.paint(output.clean(finding.remedy), 'cyan')}", flush=True)
    return findings


def run(args: Namespace) -> int:
    findings = show(args, doctor.examine(args.root or common.find_root(), args.store))
    backend = next(
        (name for name in ("overlay", "copy") for one in findings if one.name == f"{name} backend" and one.works), None
    )
    summary = f"\nRuns here use the {backend} backend." if backend else "\nNo backend can enforce grants here."
    output.result(args, {"backend": backend, "checks": [one._asdict() for one in findings]}, summary)
    return 0 if backend else 1
