"""A time limit that searches check between steps."""

import math
import time


class Deadline:
    def __init__(self, seconds: float | None = None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    @property
    def has_passed(self) -> bool:
        return self.left == 0

    def within(self, seconds: float) -> "Deadline":
        return Deadline(min(self.left, seconds))
