"""A limit that searches check between steps: in time, or in iterations so that every run stops at the same place."""

import math
import time

SECONDS_PER_ITERATION = 2**-8  # about what one takes; a power of two, so that sums are exact


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def tick(self) -> None:
        """An iteration has been made."""


class CountingClock(Clock):
    """It moves only with the iterations."""

    _now = 0.0

    def now(self) -> float:
        return self._now

    def tick(self) -> None:
        self._now += SECONDS_PER_ITERATION


class Deadline:
    def __init__(self, seconds: float | None = None, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        self._start = self._clock.now()
        self._end = math.inf if seconds is None else self._start + seconds

    @property
    def spent(self) -> float:
        return self._clock.now() - self._start

    @property
    def left(self) -> float:
        return max(0.0, self._end - self._clock.now())

    @property
    def has_passed(self) -> bool:
        """Searches ask once in each iteration, which is how those are counted."""
        self._clock.tick()
        return self.left == 0

    def within(self, seconds: float) -> "Deadline":
        return Deadline(min(self.left, seconds), self._clock)
