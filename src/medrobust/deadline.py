"""A limit that searches check between steps: in seconds, or in iterations so that every run stops at the same place."""

import math
import time

ITERATIONS_PER_SECOND = 256  # roughly, for planning; a power of two, so that converting is exact


class Clock:
    """Measures seconds. Deadlines that share a clock share its count of iterations."""

    iterations = 0
    units_per_second = 1

    def now(self) -> float:
        return time.monotonic()


class IterationClock(Clock):
    """Measures iterations."""

    units_per_second = ITERATIONS_PER_SECOND

    def now(self) -> float:
        return self.iterations


class Deadline:
    """`limit`, `spent` and `left` are in the clock's unit. A limit of None never passes."""

    def __init__(self, limit: float | None = None, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self._start = self.clock.now()
        self._end = math.inf if limit is None else self._start + limit

    @property
    def spent(self) -> float:
        return self.clock.now() - self._start

    @property
    def left(self) -> float:
        return max(0.0, self._end - self.clock.now())

    def tick(self) -> bool:
        """Count one iteration, and say whether the deadline has now passed."""
        self.clock.iterations += 1
        return self.left == 0

    def within(self, limit: float) -> "Deadline":
        return Deadline(min(self.left, limit), self.clock)
