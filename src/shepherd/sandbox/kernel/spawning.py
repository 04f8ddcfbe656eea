"""Start a child: a fork of this process, or a program in a new session, through the C library.

`os.posix_spawn` cannot make the session in a Python that was built against an old C library, as conda's is.
"""

import ctypes
import errno
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache

Spawn = Callable[[list[str], dict[str, str], Sequence[int]], int]

_SETSIGDEF, _SETSID = 4, 0x400 if sys.platform == "darwin" else 0x80
_Opaque = ctypes.c_long * 128  # More than any platform's attributes, actions or set of signals.
_libc = ctypes.CDLL(None)


def _check(code: int, program: str | None = None) -> None:
    if code:
        raise OSError(code, os.strerror(code), program)


@cache
def _attributes() -> ctypes.Array[ctypes.c_long]:
    attributes, ignored_by_python = _Opaque(), _Opaque()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        _libc.sigaddset(ignored_by_python, int(number))
    _check(_libc.posix_spawnattr_init(attributes))
    _check(_libc.posix_spawnattr_setsigdefault(attributes, ignored_by_python))
    _check(_libc.posix_spawnattr_setflags(attributes, ctypes.c_short(_SETSIGDEF | _SETSID)))
    return attributes


def _strings(words: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [*map(os.fsencode, words)]
    if b"\0" in b"".join(encoded):
        raise OSError(errno.EINVAL, "an argument or a variable holds a NUL")
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


_init, _dup2, _destroy = (_libc[f"posix_spawn_file_actions_{verb}"] for verb in ("init", "adddup2", "destroy"))
_posix_spawn = _libc.posix_spawn


def spawn(argv: list[str], env: dict[str, str], fds: Sequence[int]) -> int:
    """`fds` become its descriptors 0, 1, 2 and so on, in that order. Gives its id."""
    words, variables = _strings(argv), _strings(f"{name}={value}" for name, value in env.items())
    actions, pid = _Opaque(), ctypes.c_int()
    _check(_init(actions))
    try:
        for number, fd in enumerate(fds):
            _check(_dup2(actions, fd, number))
        _check(_posix_spawn(ctypes.byref(pid), words[0], actions, _attributes(), words, variables), argv[0])
    finally:
        _destroy(actions)
    return pid.value


def fork(work: Callable[[], object]) -> None:
    """Do `work` in a child that never returns."""
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
