"""What the driver knows of a sandbox that is up."""

import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from shepherd.sandbox.cache import integrity
from shepherd.sandbox.cache.layers import Stack
from shepherd.sandbox.launcher import Keeper
from shepherd.sandbox.overlay.spares import Arranged
from shepherd.sandbox.overlay.tracking import TRACK_AT, TrackingScanner


@dataclass
class Mounted:
    """A keeper, the layers that it stands on, and a scanner for each of its upper directories."""

    arranged: Arranged
    stack: Stack
    scanners: dict[bytes, TrackingScanner] = field(default_factory=dict)
    image: str | None = None  # Of the last dump.
    mapped: set[bytes] = field(default_factory=set)  # As of the last freeze.
    shared: bool = False  # Whether /dev/shm has files, as of the last command or freeze.
    given: int = 0  # How many files were given to other users on mounting. Sealing would not make those fewer.
    anchored: int = 0  # The weight when the anchor last moved.
    made: int = field(default_factory=time.time_ns)
    scanned: int = 0  # When the upper directories were last scanned, in nanoseconds.
    entered: bool = False  # Whether a task's process may write in them between two steps.
    followed: bool = False  # Whether spares were asked for since it came up.

    @property
    def keeper(self) -> Keeper:
        return self.arranged.keeper

    @property
    def side(self) -> Keeper:
        return self.arranged.side

    @property
    def scratch(self) -> str:
        return self.arranged.scratch

    def is_untouched(self) -> bool:
        """Whether nothing has changed in the upper directories since the last scan."""
        upper = f"{self.scratch}/upper"
        return os.path.isdir(upper) and not (self.scanned and any(integrity.newer(upper, self.scanned)))

    @property
    def weight(self) -> int:
        return sum(scanner.count for scanner in self.scanners.values())

    def expect_scan(self, *, frozen: bool, being_written: Collection[bytes] | None) -> None:
        """Track changes while processes keep the layer from being sealed. A task's own is not frozen for a scan."""
        for scanner in self.scanners.values():
            scanner.being_written = being_written
            if self.entered or not frozen:
                scanner.stop_tracking()
            elif scanner.count >= TRACK_AT:
                scanner.track()

    def clear_away(self) -> None:
        for scanner in self.scanners.values():
            scanner.stop_tracking()
        self.arranged.clear_away()
