"""Inside a task's process: times that are recorded, and random numbers and ids that come from a seed."""

import ctypes
import datetime
import gc
import random
import time
import uuid
from collections import deque
from collections.abc import Sequence

_real = time.time_ns
_EXACT, _MOST, _TICK = 200, 20_000, 1_000_000


class Clock:
    """Readings since the last effect, as a flat list of (nanoseconds, times read).

    After the first hundred it moves by whole milliseconds, so that a busy loop stays cheap to record.
    """

    def __init__(self) -> None:
        self._read: list[int] = []
        self._recorded: deque[int] = deque()

    def expect(self, readings: Sequence[int]) -> None:
        self._recorded = deque(readings)

    def take(self) -> list[int]:
        read, self._read = self._read, []
        return read

    def now(self) -> int:
        read, recorded = self._read, self._recorded
        if recorded:
            value = recorded[0]
            recorded[1] -= 1
            if not recorded[1]:
                recorded.popleft(), recorded.popleft()
        else:
            value = _real()
            if len(read) >= _MOST:
                return value
            if len(read) >= _EXACT and value - read[-2] < _TICK:
                value = read[-2]
        if read and read[-2] == value:
            read[-1] += 1
        else:
            read += [value, 1]
        return value

    def seconds(self) -> float:
        return self.now() / 1e9

    def install(self, seed: str) -> None:
        random.seed(seed)
        ids = random.Random(f"ids {seed}")
        time.time_ns = self.now
        time.time = self.seconds
        uuid.uuid4 = lambda: uuid.UUID(int=ids.getrandbits(128), version=4)
        # `datetime` reads the clock in C. A subclass would break `isinstance`, so the type itself is changed.
        methods = gc.get_referents(datetime.datetime.__dict__)[0]
        methods["now"] = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
        methods["utcnow"] = classmethod(lambda cls: cls.now(datetime.UTC).replace(tzinfo=None))
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))
