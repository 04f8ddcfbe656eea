"""The requests that reach a run's background processes."""

import socket

from shepherd.runtime.engine.driver import Driver, request
from shepherd.sandbox.checkpoint import processes


@request
def look(driver: Driver) -> processes.Report | None:
    """It does not wait for a long command, and leaves out environments, which may hold secrets."""
    if not driver.recorder.turn.acquire(timeout=0.5):
        return None
    try:
        driver.check()
        report = driver.recorder.sandbox.look()
    finally:
        driver.recorder.turn.release()
    return report and report | {"processes": [one._asdict() for one in processes.listed(report)]}


@request
def dial(driver: Driver, directory: str) -> None:
    """Send a new socket in the run's network to the Unix socket in `directory`."""
    if not (made := driver.recorder.sandbox.tcp_socket_if_up()):
        with driver.recorder.turn:
            driver.wake()
            made = driver.recorder.sandbox.tcp_socket()
    with made, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.connect(f"{directory}/socket")
        socket.send_fds(sender, [b"\0"], [made.fileno()])
