"""`shepherd setup`: get what can be had without root, and print the commands for the rest."""

from argparse import ArgumentParser, Namespace

from shepherd.admin import setup
from shepherd.cli import output
from shepherd.cli.admin import doctor


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = (
        "Get CRIU, with which forks keep their servers' memory, into your data directory. It needs no root. "
        "It exits with 1 if servers will still be restarted."
    )


def run(args: Namespace) -> int:
    findings = doctor.show(args, setup.set_up(lambda text: output.note(output.clean(text))))
    works = findings[-1].works
    summary = "\nForks keep their servers' memory." if works else "\nForks will restart their servers, without their memory."
    output.result(args, {"memory": works, "checks": [one._asdict() for one in findings]}, summary)
    return 0 if works else 1
