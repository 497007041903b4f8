"""Attacks that look for the smallest perturbation, in no ball. Each returns the clean image where it finds none."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from medrobust.attacks.goals import Goal, odds, overtaking
from medrobust.attacks.searching import copy_rows
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.models.margin import class_scores, nearest_rivals
from medrobust.threat import Threat, per_image

_RIVALS = 4


@runtime_checkable
class Minimiser(Protocol):
    norm: ClassVar[str | None]
    """The one norm in which its result means something, if there is one."""

    @property
    def passes(self) -> int: ...

    def minimise(self, net: Frozen, x: Tensor, goal: Goal, norm: str) -> Tensor: ...


class _Smallest:
    """Each image's smallest perturbation so far that meets the goal."""

    def __init__(self, x: Tensor, ball: Threat) -> None:
        self._x, self._ball = x, ball
        self.points, self.size = x.clone(), x.new_full((len(x),), torch.inf)

    def note(self, points: Tensor, margin: Tensor) -> None:
        size = self._ball.size(points - self._x)
        better = (margin <= 0) & (size < self.size)
        copy_rows(better, points, self.points)
        self.size = torch.where(better, size, self.size)


@dataclass(frozen=True)
class MinimumNorm:
    """Descent in a ball whose radius follows the decision boundary, after FMN (Pintor et al., 2021).

    At the best point of a ball, the margin falls by the gradient's dual norm for each unit of radius. So each step
    moves the radius by Newton's rule, where FMN multiplies it by a fixed factor.
    """

    steps: int = 30
    norm: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        require_positive(number_of_steps=self.steps)

    @property
    def passes(self) -> int:
        return 2 * self.steps + 10

    def minimise(self, net: Frozen, x: Tensor, goal: Goal, norm: str) -> Tensor:
        unit = Threat(1.0, norm)
        smallest, nearest = _Smallest(x, unit), _towards_nearest_rival(net, x, goal, unit)
        # A sparse perturbation has many local optima. Spread steps and then long, greedy ones find different ones.
        walks = [(_SPREAD, goal), (_GREEDY, nearest)] if norm == "l1" else [(_STEADY, nearest)]
        for gait, first in walks:
            last = _walk(net, x, (first, goal), unit, smallest, gait, max(1, self.steps // len(walks)))
        # Where nothing has crossed, the last point may be only just short.
        return torch.where(per_image(smallest.size.isfinite(), x), smallest.points, last)


class _Gait(NamedTuple):
    stride: float
    inertia: float
    is_spread: bool = False
    """Along the gradient itself, and not the ball's own steepest direction."""


_STEADY, _SPREAD, _GREEDY = _Gait(0.6, 0.5), _Gait(1.0, 0.0, is_spread=True), _Gait(2.0, 0.0)


def _walk(
    net: Frozen, x: Tensor, goals: tuple[Goal, Goal], unit: Threat, smallest: _Smallest, gait: _Gait, steps: int
) -> Tensor:
    """From the clean image, after the first goal for a third of the steps. Returns the last point."""
    point, widest = x, unit.size(torch.ones_like(x))
    radius, momentum = torch.zeros_like(widest), torch.zeros_like(x)
    for step in range(steps):
        margin, gradient = goals[step >= steps / 3].descent(net, point)
        smallest.note(point, margin)
        gradient = gradient.nan_to_num_(0, 0, 0)
        slope = unit.dual_norm(gradient * (torch.where(gradient > 0, 1 - point, point) > 0))
        # Overshooting a little keeps the iterates crossing the boundary.
        ease = (1 + math.cos(math.pi * step / steps)) / 2
        change = (margin / slope).nan_to_num(0, torch.inf, 0) + (0.02 * ease + 0.001) * radius
        if step == 0:
            radius = change.clamp(1e-6 * widest, 0.05 * widest)
        else:
            radius = (radius + change.clamp(-0.3 * radius, radius)).minimum(widest).minimum(1.02 * smallest.size)
        ball = unit.with_eps(radius)
        mover = Threat(0, "l2").with_eps(radius.minimum(radius.sqrt())) if gait.is_spread else ball
        momentum = momentum.mul_(gait.inertia).add_(gradient / per_image(slope.clamp_min(1e-30), x))
        point = ball.project(mover.step(point, momentum, 1.0 if step == 0 else 0.02 + gait.stride * ease), x)
    return point


def _towards_nearest_rival(net: Frozen, x: Tensor, goal: Goal, unit: Threat) -> Goal:
    """The runner-up is not always the class that is nearest, to first order."""
    scores, y = class_scores(net(x)), goal.classes
    if not goal.is_any_mistake or scores.shape[1] == 2:
        return goal
    rivals, distances = nearest_rivals(scores, y, _RIVALS), []
    for rival in rivals.T:
        margin, gradient = overtaking(y, rival).descent(net, x)
        distances.append((margin / unit.dual_norm(gradient)).nan_to_num(torch.inf))
    return overtaking(y, rivals.gather(1, torch.stack(distances, 1).argmin(1, keepdim=True)).squeeze(1))


@dataclass(frozen=True)
class CarliniWagner:
    """Adam on `‖δ‖² + c·max(margin, 0)` through a tanh, with a search for each image's c (Carlini and Wagner, 2017).

    The first c and the rate come from the margin's slope, so the scale of the logits does not matter.
    """

    steps: int = 100
    searches: int = 5
    norm: ClassVar[str | None] = "l2"

    def __post_init__(self) -> None:
        require_positive(number_of_steps=self.steps, number_of_searches=self.searches)

    @property
    def passes(self) -> int:
        return 2 * self.steps * self.searches

    def minimise(self, net: Frozen, x: Tensor, goal: Goal, norm: str) -> Tensor:
        ball = Threat(1.0, "l2")
        margin, gradient = goal.descent(net, x)
        slope = ball.dual_norm(gradient.nan_to_num(0, 0, 0)).clamp_min(1e-12)
        distance = (margin.clamp_min(0) / slope).clamp(1e-6, 0.2 * x[0].numel() ** 0.5)
        weight, low, high = 4 * distance / slope, torch.zeros_like(slope), torch.full_like(slope, torch.inf)
        smallest, free = _Smallest(x, ball), (2 * x - 1).mul_(0.999).atanh_()
        for _ in range(self.searches):
            rate = per_image(torch.where(smallest.size.isfinite(), smallest.size, distance), x) / x[0].numel() ** 0.5
            mean, square, has_met = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(low, dtype=torch.bool)
            for step in range(1, self.steps + 1):
                tanh = free.tanh()
                point = (tanh / 0.999 + 1).div_(2).clamp_(0, 1)
                margin, gradient = goal.descent(net, point)
                smallest.note(point, margin)
                has_met |= margin <= 0
                pull = per_image(weight * (margin > 0), x) * gradient.nan_to_num_(0, 0, 0) - 2 * (point - x)
                pull *= 1 - tanh.square()
                mean.lerp_(pull, 0.1), square.lerp_(pull.square(), 0.001)
                unbiased = (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * (1.01 - step / self.steps)
                # The tanh is flat near 0 and 1, where a step must be longer to move a pixel as far.
                stretch = (1 - tanh.square()).clamp_min(0.02)
                free = (free + unbiased * rate / stretch * mean / (square.sqrt() + 1e-20)).clamp_(-3.9, 3.9)
            low, high = torch.where(has_met, low, weight), torch.where(has_met, weight, high)
            weight = torch.where(high.isfinite(), (low + high) / 2, 10 * weight)
            distance = torch.where(smallest.size.isfinite(), distance, 3 * distance)
        return smallest.points


@dataclass(frozen=True)
class JSMA:
    """Sets the two most salient values to 0 or 1 at a time, up to `share` of them all (Papernot et al., 2016).

    The saliency is that of the class probabilities. Those of the other classes sum to minus the target's, so the
    best pair is the best two, and one gradient stands for the Jacobian. It counts how far each value can still move.
    """

    share: float = 0.1
    norm: ClassVar[str | None] = "l1"
    passes: ClassVar[int] = 100

    def __post_init__(self) -> None:
        require_positive(share=self.share)

    def minimise(self, net: Frozen, x: Tensor, goal: Goal, norm: str) -> Tensor:
        points, rows = x.clone(), torch.arange(len(x), device=x.device)
        flat, aim = points.view(len(x), -1), odds(goal.classes, torch.full_like(goal.classes, not goal.is_any_mistake))
        for _ in range(math.ceil(min(1, self.share) * flat.shape[1] / 2)):
            rows = rows[goal.select(rows).margin(class_scores(net(points[rows]))) > 0]
            if not len(rows):
                break
            gradient = aim.select(rows).descent(net, points[rows])[1].flatten(1).nan_to_num_(0, 0, 0)
            ends, now = (gradient > 0).to(x.dtype), flat[rows]
            saliency = gradient * (ends - now) * (now == x.flatten(1)[rows])
            gains, chosen = saliency.topk(min(2, flat.shape[1]))
            flat[rows[:, None], chosen] = torch.where(gains > 0, ends.gather(1, chosen), now.gather(1, chosen))
        return points
