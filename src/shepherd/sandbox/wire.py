"""Messages between Shepherd's own processes: a length, a body, and perhaps some descriptors."""

import errno
import marshal
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

NOTES, FAILURE = "notes", "failure"  # A keeper writes one of these last in an image: it is complete, or never will be.
_FLAGS = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_ROOM = socket.CMSG_SPACE(16 * 4)


def dialer() -> socket.socket:
    """A TCP socket that can reach both loopback addresses, or only IPv4's on a host that has no other."""
    try:
        made = socket.socket(socket.AF_INET6)
    except OSError:
        return socket.socket()
    made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return made


def send_bytes(channel: socket.socket, body: bytes, fds: Sequence[int] = ()) -> None:
    data = len(body).to_bytes(8) + body
    # Not `socket.send_fds`, which in newer Pythons imports a module, as a keeper cannot.
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds)
    sent = channel.sendmsg([data], [rights]) if fds else 0
    if sent < len(data):
        channel.sendall(memoryview(data)[sent:])


def receive_bytes(channel: socket.socket) -> tuple[bytes, list[int]]:
    """One message. Raises `EOFError` once the other side is gone."""
    try:
        header, extras, flags, _ = channel.recvmsg(8, _ROOM, _FLAGS)
        fds = [fd for _, _, data in extras for fd in memoryview(data).cast("i")]
        if flags & socket.MSG_CTRUNC:
            for fd in fds:
                os.close(fd)
            raise OSError(errno.EMFILE, "Too many open files")
        for fd in fds:
            os.set_inheritable(fd, False)
        return _exactly(channel, int.from_bytes(header + _exactly(channel, 8 - len(header)))), fds
    except ConnectionError as error:
        raise EOFError from error


def _exactly(channel: socket.socket, count: int) -> bytes:
    parts = []
    while count:
        if not (part := channel.recv(min(count, 1 << 20))):
            raise EOFError
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def send(channel: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    send_bytes(channel, marshal.dumps(message), fds)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    body, fds = receive_bytes(channel)
    return marshal.loads(body), fds
