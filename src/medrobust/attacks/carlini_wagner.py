"""Carlini and Wagner's L2 attack."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from medrobust.attacks.base import MinimumNormAttack, SmallestFound, register_attack
from medrobust.attacks.criteria import Criterion
from medrobust.attacks.running import Target, attack_images
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.threats import Threat, per_image


@register_attack("cw")
@dataclass(frozen=True)
class CarliniWagner(MinimumNormAttack):
    """Adam on `‖δ‖² + c·max(margin, 0)` through a tanh, with a search for each image's c.

    Carlini and Wagner, 2017, arXiv:1608.04644. The first c and the rate come from the margin's slope,
    so the scale of the logits does not matter.
    """

    steps: int = 100
    searches: int = 5
    needs_norm = "l2"

    def __post_init__(self) -> None:
        require_positive(number_of_steps=self.steps, number_of_searches=self.searches)

    @property
    def passes(self) -> int:
        return 2 * self.steps * self.searches

    def minimise(self, net: Frozen, x: Tensor, criterion: Criterion, unit: Threat) -> Tensor:
        margin, gradient = criterion.gradient(net, x)
        slope = unit.dual_norm(gradient.nan_to_num(0, 0, 0)).clamp_min(1e-12)
        distance = (margin.clamp_min(0) / slope).clamp(1e-6, 0.2 * x[0].numel() ** 0.5)
        weight, low, high = 4 * distance / slope, torch.zeros_like(slope), torch.full_like(slope, torch.inf)
        smallest, free = SmallestFound(x, unit), (2 * x - 1).mul_(0.999).atanh_()
        for _ in range(self.searches):
            rate = per_image(torch.where(smallest.size.isfinite(), smallest.size, distance), x) / x[0].numel() ** 0.5
            mean, square, has_met = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(low, dtype=torch.bool)
            for step in range(1, self.steps + 1):
                tanh = free.tanh()
                point = (tanh / 0.999 + 1).div_(2).clamp_(0, 1)
                margin, gradient = criterion.gradient(net, point)
                smallest.record(point, margin)
                has_met |= margin <= 0
                pull = per_image(weight * (margin > 0), x) * gradient.nan_to_num_(0, 0, 0) - 2 * (point - x)
                pull *= 1 - tanh.square()
                # Adam, written out: the rate differs for each image and pixel, which torch.optim cannot express.
                mean.lerp_(pull, 0.1), square.lerp_(pull.square(), 0.001)
                unbiased = (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * (1.01 - step / self.steps)
                # The tanh is flat near 0 and 1, where a step must be longer to move a pixel as far.
                stretch = (1 - tanh.square()).clamp_min(0.02)
                free = (free + unbiased * rate / stretch * mean / (square.sqrt() + 1e-20)).clamp_(-3.9, 3.9)
            low, high = torch.where(has_met, low, weight), torch.where(has_met, weight, high)
            weight = torch.where(high.isfinite(), (low + high) / 2, 10 * weight)
            distance = torch.where(smallest.size.isfinite(), distance, 3 * distance)
        return smallest.points


def carlini_wagner(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    steps: int = 100,
    searches: int = 5,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """The L2 attack of Carlini and Wagner (2017, arXiv:1608.04644).

    Args:
        model: Maps images in [0, 1] to logits or probabilities. It runs in evaluation mode and is left as it was.
        x: The images, (N, C, H, W) in [0, 1].
        y: Their class numbers, (N,).
        steps: The number of steps in each search.
        searches: The rounds of binary search for the constant c.
        target: The class to aim for, or one for each image. None is untargeted: any mistake will do.
        outputs: What the model returns: "logits", "probabilities", or "auto" to work it out.
        fast: False turns the engine off.

    Returns:
        The nearest misclassified image that was found, or else the clean one.

    Raises:
        InputError: If the images, labels or settings cannot be used.
    """
    return attack_images(
        CarliniWagner(steps, searches), model, x, y, Threat(0, "l2"), target=target, outputs=outputs, fast=fast
    )
