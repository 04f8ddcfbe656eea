"""Inside a keeper: the run's monotonic clocks, which go on from where an image left them."""

import errno
import os
import time

from shepherd.sandbox.kernel import linux

_NAMES = ("monotonic", "boottime")


def read() -> list[int]:
    return [time.clock_gettime_ns(clock) for clock in (time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME)]


def turn_to(readings: list[int]) -> None:
    """Enter a new time namespace. The caller's other threads must be ending, as the kernel lets in only a lone one."""
    with open("/proc/self/timens_offsets", "rb") as file:
        offsets = [int(seconds) * 10**9 + int(rest) for _, seconds, rest in map(bytes.split, file)]
    linux.unshare(linux.NEWTIME)
    with open("/proc/self/timens_offsets", "wb", buffering=0) as out:
        for name, offset, then, now in zip(_NAMES, offsets, readings, read(), strict=True):
            out.write(b"%s %d %d\n" % (name.encode(), *divmod(offset + then - now, 10**9)))
    namespace = os.open("/proc/self/ns/time_for_children", os.O_RDONLY)
    try:
        while True:
            try:
                return linux.setns(namespace, linux.NEWTIME)
            except OSError as error:
                if error.errno != errno.EUSERS:
                    raise
                time.sleep(0.0001)
    finally:
        os.close(namespace)
