"""Tell how long the rest of a slow step will take."""

from __future__ import annotations

import time

from dsenv.util.progress import SECONDS


def rough_time(minutes: float) -> str:
    if minutes < 1:
        return "under a minute"
    if minutes < 90:
        return f"about {round(minutes) if minutes < 20 else 5 * round(minutes / 5)} min"
    return f"about {round(minutes / 30) / 2:g} hours"


class Estimate:
    def __init__(self, total: int, unit: str) -> None:
        self.total = total
        self.unit = unit
        self.done = 0
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def advance(self, amount: int) -> None:
        self.done += amount

    def so_far(self) -> str:
        if not self.total or self.unit == SECONDS:
            return f"{self.seconds:.0f} s so far" if self.seconds < 120 else f"{self.seconds / 60:.0f} min so far"
        if self.unit == "bytes":
            return f"{self.done / 1e6:.0f} of {self.total / 1e6:.0f} MB"
        return f"{self.done} of {self.total} {self.unit}".rstrip()

    def rest(self) -> str:
        """Return the time that is left, or "". The first file says too little, as it is often of another kind."""
        if self.unit == SECONDS:
            left = self.total - self.seconds
        else:
            left = self.seconds / self.done * (self.total - self.done) if self.done > 1 else 0
        return f"{rough_time(left / 60)} left" if left > 0 else ""
