"""The zygote: a lean process that forks keepers, so that the threaded caller never has to.

It makes the one user namespace that owns all of a driver's runs, and is PID 1 of a namespace that
holds every keeper and task process. When its driver goes, it exits, and the kernel ends the rest.

The user is 0 in that namespace. Keepers whose commands have the user's own id come from a second zygote, in a
namespace inside the first, so that one task process can enter sandboxes of both kinds.
"""

import gc
import os
import signal
import socket
from functools import partial
from typing import Any

from shepherd.sandbox import hidden, wire
from shepherd.sandbox.keeper import overlay_keeper
from shepherd.sandbox.kernel import linux
from shepherd.sandbox.kernel.spawning import fork


def _keep(driver: socket.socket, fd: int) -> None:
    driver.close()
    overlay_keeper.main(socket.socket(fileno=fd))


def _launch(request: dict[str, Any], fds: list[int]) -> None:
    for number, fd in enumerate([os.dup(fd) for fd in fds], start=1):
        os.dup2(fd, number)
    os.execve(request["argv"][0], request["argv"], request["env"])


def _nest(outer: socket.socket, fd: int, user: int, group: int) -> None:
    outer.close()
    driver = socket.socket(fileno=fd)
    try:
        linux.unshare(linux.NEWUSER)
        for name, text in (("setgroups", b"deny"), ("uid_map", b"%d 0 1" % user), ("gid_map", b"%d 0 1" % group)):
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text)
        linux.unshare(linux.NEWPID)
    except OSError as error:
        wire.send(driver, str(error.strerror))
        return
    wire.send(driver, None)
    fork(partial(_serve, driver))


def _serve(driver: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    own = os.open("/proc/self/ns/pid", os.O_RDONLY)
    hidden.secrets()  # Found once, for every keeper.
    linux.leave_keyring()
    gc.freeze()  # A collection in a keeper would copy every page that it shares with us.
    while True:
        try:
            request, fds = wire.receive(driver)
        except EOFError:
            return
        if request["op"] == "keeper":
            linux.unshare(linux.NEWPID)
            fork(partial(_keep, driver, fds[0]))
            linux.setns(own, linux.NEWPID)
        elif request["op"] == "nest":
            fork(partial(_nest, driver, fds[0], *request["ids"]))
        else:
            fork(partial(_launch, request, fds))
        for fd in fds:
            os.close(fd)


def main(fd: int) -> None:
    driver = socket.socket(fileno=fd)
    driver.set_inheritable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        linux.unshare(linux.NEWUSER)
        wire.send(driver, None)
        wire.receive(driver)  # The driver has mapped our ids.
        linux.unshare(linux.NEWPID)
        wire.send(driver, None)
    except OSError as error:
        wire.send(driver, str(error.strerror))
        return
    except EOFError:
        return
    fork(partial(_serve, driver))
    driver.close()
    os.wait()
