"""How much work an audit's proofs may take."""

from typing import NamedTuple

import torch

from medrobust.deadline import SECONDS_PER_ITERATION, Clock, CountingClock, Deadline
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
        return Deadline(seconds, CountingClock() if self.is_counted else Clock())

    def ran_out(self, left_open: int) -> str:
        size, option = duration(self.seconds), "--budget"
        if self.is_counted:
            size, option = f"{self.seconds / SECONDS_PER_ITERATION:,.0f} iterations", "--iterations"
        return f"The budget of {size} ran out with {left_open} images open; {option} sets it."
