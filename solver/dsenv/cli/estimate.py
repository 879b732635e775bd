"""Tell how long the rest of a slow step will take."""

from __future__ import annotations

import time


def rough_time(minutes: float) -> str:
    if minutes < 1:
        return "under a minute"
    if minutes < 90:
        return f"about {round(minutes) if minutes < 20 else 5 * round(minutes / 5)} min"
    return f"about {round(minutes / 30) / 2:g} hours"


class Estimate:
    def __init__(self, total: int) -> None:
        self.total = total
        self.done = 0
        self._start = time.monotonic()

    def after(self, amount: int) -> str:
        """Count so many more files as done, and return how far the step is."""
        self.done += amount
        count = f"{self.done} of {self.total} files"
        return f"{count}, {rest}" if (rest := self.rest()) else count

    def rest(self) -> str:
        """Return the time that is left. The first file says too little, as it is often of another kind."""
        if not 1 < self.done < self.total:
            return ""
        minutes_each = (time.monotonic() - self._start) / 60 / self.done
        return f"{rough_time(minutes_each * (self.total - self.done))} left"
