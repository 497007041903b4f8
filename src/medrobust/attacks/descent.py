"""Projected steepest descent on the margin: the one loop behind FGSM, BIM and PGD."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.models.margin import margin
from medrobust.threat import Threat


class Attempt(NamedTuple):
    """Where a search ended, before anyone has judged it."""

    points: Tensor
    first_margin: Tensor
    least_margin: Tensor
    stalled: Tensor
    """No gradient was usable, so the search says nothing about this image."""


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

    def perturb(self, net: Frozen, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        """The last point, for training. Nothing here waits for the device."""
        point = self.start(x, threat)
        for step in range(self.steps):
            point = self._advance(step, point, net.gradient(_shortfall, point, y)[1], x, threat)
        return point

    def search(self, net: Frozen, start: Tensor, x: Tensor, y: Tensor, threat: Threat, *, stop_early: bool) -> Attempt:
        """The best misclassified point, or else the last. `stop_early` retires an image once it is misclassified."""
        points, point = torch.empty_like(x), start
        first, least = x.new_zeros(len(x)), x.new_full((len(x),), torch.inf)
        stalled = torch.ones(len(x), dtype=torch.bool, device=x.device)
        rows = torch.arange(len(x), device=x.device)
        for step in range(self.steps):
            shortfall, gradient = net.gradient(_shortfall, point, y)
            if step == 0:
                first = -shortfall
            if stalled[rows].any():
                slope = threat.dual_norm(gradient)
                stalled[rows] &= ~(slope.isfinite() & (slope > 0))
            found = (shortfall >= 0) & (-shortfall < least[rows])
            least[rows] = torch.fmin(least[rows], -shortfall)
            points[rows[found]] = point[found]
            if stop_early and found.any():
                left = (~found).nonzero().squeeze(1)
                rows, point, gradient, x, y = rows[left], point[left], gradient[left], x[left], y[left]
                threat = threat.select(left)
                if not len(left):
                    return Attempt(points, first, least, stalled)
            point = self._advance(step, point, gradient, x, threat)

        # The last point has not been scored. Where an earlier one is already misclassified, keep the better.
        keep_last = least[rows] > 0
        if not keep_last.all():
            rivalled = ~keep_last
            keep_last[rivalled] = margin(net(point[rivalled]), y[rivalled]) < least[rows[rivalled]]
        points[rows[keep_last]] = point[keep_last]
        return Attempt(points, first, least, stalled)

    def _advance(self, step: int, point: Tensor, gradient: Tensor, x: Tensor, threat: Threat) -> Tensor:
        stride = self.stride or (
            1 - 0.9 * step / max(1, self.steps - 1) if self.random_start else min(1, 2 / self.steps)
        )
        return threat.project(threat.step(point, gradient.nan_to_num_(0, 0, 0), stride), x)


def _shortfall(output: Tensor, y: Tensor) -> Tensor:
    return -margin(output, y)
