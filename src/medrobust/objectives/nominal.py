"""Ordinary training, as the baseline."""

from medrobust.objectives.base import Objective
from medrobust.threats import Threat


class Nominal(Objective):
    """Cross-entropy on the clean images. It ignores the threat."""

    is_robust = False

    def __init__(self, threat: Threat | None = None, *, fast: bool = True) -> None:
        super().__init__(threat or Threat(0.0), fast=fast)
