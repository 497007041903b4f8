"""The fast minimum-norm attack, which gives each image's distance to the decision boundary."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from medrobust.attacks.base import MinimumNormAttack, SmallestFound, register_attack
from medrobust.attacks.criteria import Criterion, pairwise_margin
from medrobust.attacks.running import Target, attack_images
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.models.margin import class_scores, nearest_rivals
from medrobust.threats import Threat, per_image

_RIVALS = 4


@register_attack("minimum-norm")
@dataclass(frozen=True)
class FMN(MinimumNormAttack):
    """PGD in a ball whose radius follows the decision boundary, after FMN (Pintor et al., 2021, arXiv:2102.12827).

    At the best point of a ball, the margin falls by the gradient's dual norm for each unit of radius. So each step
    moves the radius by Newton's rule, where FMN multiplies it by a fixed factor.
    """

    steps: int = 30

    def __post_init__(self) -> None:
        require_positive(number_of_steps=self.steps)

    @property
    def passes(self) -> int:
        return 2 * self.steps + 10

    def minimise(self, net: Frozen, x: Tensor, criterion: Criterion, unit: Threat) -> Tensor:
        smallest, nearest = SmallestFound(x, unit), _towards_nearest_rival(net, x, criterion, unit)
        # A sparse perturbation has many local optima. Spread steps and then long, greedy ones find different ones.
        runs = [(_SPREAD, criterion), (_GREEDY, nearest)] if unit.is_sparse else [(_DENSE, nearest)]
        for rule, first in runs:
            last = _descend(net, x, (first, criterion), unit, smallest, rule, max(1, self.steps // len(runs)))
        # Where nothing has crossed, the last point may be only just short.
        return torch.where(per_image(smallest.size.isfinite(), x), smallest.points, last)


class _StepRule(NamedTuple):
    step_size: float
    momentum: float
    is_spread: bool = False
    """Along the gradient itself, and not the ball's own steepest direction."""


_DENSE, _SPREAD, _GREEDY = _StepRule(0.6, 0.5), _StepRule(1.0, 0.0, is_spread=True), _StepRule(2.0, 0.0)


def _descend(
    net: Frozen,
    x: Tensor,
    criteria: tuple[Criterion, Criterion],
    unit: Threat,
    smallest: SmallestFound,
    rule: _StepRule,
    steps: int,
) -> Tensor:
    """From the clean image, after the first criterion for a third of the steps. Returns the last point."""
    point, widest = x, unit.size(torch.ones_like(x))
    radius, momentum = torch.zeros_like(widest), torch.zeros_like(x)
    for step in range(steps):
        margin, gradient = criteria[step >= steps / 3].gradient(net, point)
        smallest.record(point, margin)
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
        stepper = Threat(0, "l2").with_eps(radius.minimum(radius.sqrt())) if rule.is_spread else ball
        momentum = momentum.mul_(rule.momentum).add_(gradient / per_image(slope.clamp_min(1e-30), x))
        point = ball.project(stepper.step(point, momentum, 1.0 if step == 0 else 0.02 + rule.step_size * ease), x)
    return point


def _towards_nearest_rival(net: Frozen, x: Tensor, criterion: Criterion, unit: Threat) -> Criterion:
    """The runner-up is not always the class that is nearest, to first order."""
    scores, y = class_scores(net(x)), criterion.classes
    if not criterion.is_untargeted or scores.shape[1] == 2:
        return criterion
    rivals, distances = nearest_rivals(scores, y, _RIVALS), []
    for rival in rivals.T:
        margin, gradient = pairwise_margin(y, rival).gradient(net, x)
        distances.append((margin / unit.dual_norm(gradient)).nan_to_num(torch.inf))
    return pairwise_margin(y, rivals.gather(1, torch.stack(distances, 1).argmin(1, keepdim=True)).squeeze(1))


def minimum_norm(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: str = "linf",
    steps: int = 100,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """The fast minimum-norm attack, after FMN (Pintor et al., 2021, arXiv:2102.12827).

    Args:
        model: Maps images in [0, 1] to logits or probabilities. It runs in evaluation mode and is left as it was.
        x: The images, (N, C, H, W) in [0, 1].
        y: Their class numbers, (N,).
        norm: "linf", "l2" or "l1".
        steps: The number of steps.
        target: The class to aim for, or one for each image. None is untargeted: any mistake will do.
        outputs: What the model returns: "logits", "probabilities", or "auto" to work it out.
        fast: False turns the engine off.

    Returns:
        The nearest misclassified image that was found, or else the clean one.

    Raises:
        InputError: If the images, labels or settings cannot be used.
    """
    return attack_images(FMN(steps), model, x, y, Threat(0, norm), target=target, outputs=outputs, fast=fast)
