"""Projected steepest descent on the margin: the one loop behind FGSM, BIM and PGD."""

from dataclasses import dataclass

from torch import Tensor

from medrobust.attacks.goals import Goal
from medrobust.attacks.searching import Attempt, Hunt, copy_rows
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.threat import Threat


@dataclass(frozen=True)
class Descent:
    """`steps` steps, each `stride` times ε long.

    By default, steps from the clean image are the thesis's: equal, and twice ε in all. A random start may lie on the
    far side of the ball, so from there they begin at ε and shrink to a tenth of it.
    """

    steps: int = 10
    stride: float | None = None
    random_start: bool = False

    def __post_init__(self) -> None:
        require_positive(number_of_steps=self.steps, stride=self.stride)

    @property
    def passes(self) -> int:
        return 2 * self.steps

    def start(self, x: Tensor, threat: Threat) -> Tensor:
        return threat.sample(x) if self.random_start else x

    def perturb(self, net: Frozen, x: Tensor, goal: Goal, threat: Threat) -> Tensor:
        """The last point, for training. Nothing here waits for the device."""
        point = self.start(x, threat)
        for step in range(self.steps):
            point = self._advance(step, point, goal.descent(net, point)[1].nan_to_num_(0, 0, 0), x, threat)
        return point

    def search(self, net: Frozen, start: Tensor, x: Tensor, goal: Goal, threat: Threat, *, stop_early: bool) -> Attempt:
        """The best point that meets the goal, or else the last."""
        hunt, point = Hunt(x, goal, threat, x.new_zeros(len(x))), start
        for step in range(self.steps):
            margin, gradient = hunt.descent(net, point)
            if step == 0:
                hunt.clean.copy_(margin)
            hunt.note(point, margin)
            if stop_early:
                point, gradient = hunt.keep(hunt.is_open(), point, gradient)
                if not len(hunt):
                    return hunt.attempt()
            point = self._advance(step, point, gradient, hunt.x, hunt.threat)

        # The last point has not been scored. Only where an earlier one meets the goal is that worth a pass.
        keep_last = hunt.is_open()
        if not keep_last.all():
            met = (~keep_last).nonzero().squeeze(1)
            keep_last[met] = hunt.goal.select(met).margin(net(point[met])) < hunt.least[met]
        copy_rows(keep_last, point, hunt.best)
        return hunt.attempt()

    def _advance(self, step: int, point: Tensor, gradient: Tensor, x: Tensor, threat: Threat) -> Tensor:
        stride = self.stride or (
            1 - 0.9 * step / max(1, self.steps - 1) if self.random_start else min(1, 2 / self.steps)
        )
        return threat.project(threat.step(point, gradient, stride), x)
