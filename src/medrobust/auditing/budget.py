"""How much work an audit's proofs may take."""

from typing import NamedTuple

import torch

from medrobust.deadline import ITERATIONS_PER_SECOND, Clock, Deadline, IterationClock
from medrobust.progress import duration


class Budget(NamedTuple):
    seconds: float
    is_counted: bool = False
    """Whether those are the seconds of a clock that counts iterations."""

    @property
    def threads(self) -> int:
        """To plan with. A counted budget plans alike on every machine."""
        return 2 if self.is_counted else torch.get_num_threads()

    def deadline(self, seconds: float) -> Deadline:
        clock = IterationClock() if self.is_counted else Clock()
        return Deadline(seconds * clock.units_per_second, clock)

    def ran_out(self, left_open: int) -> str:
        size, option = duration(self.seconds), "--budget"
        if self.is_counted:
            size, option = f"{self.seconds * ITERATIONS_PER_SECOND:,.0f} iterations", "--iterations"
        return f"The budget of {size} ran out with {left_open} images open; {option} sets it."
