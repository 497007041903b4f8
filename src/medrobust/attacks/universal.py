"""Universal adversarial perturbations: one perturbation for many images."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from medrobust.attacks.base import FixedEpsilonAttack, register_attack
from medrobust.attacks.criteria import Criterion
from medrobust.attacks.running import Target, prepared
from medrobust.attacks.state import SearchResult
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.oom import Backoff, scaled_batch_size
from medrobust.threats import Threat, per_image


@register_attack("universal")
@dataclass(frozen=True)
class Universal(FixedEpsilonAttack):
    """Moosavi-Dezfooli et al., 2017, arXiv:1610.08401. `fit` finds the perturbation, and `run` tries it."""

    steps: int = 50
    delta: Tensor | None = None
    """With a batch of one."""
    passes: int = 20
    kind = "universal"
    needs_gradient = False
    needs_ball = True

    def fit(self, net: Frozen, x: Tensor, criterion: Criterion, threat: Threat, batch_size: int) -> Self:
        """Hiding a disease cancels faking it, so with two classes it is also fitted to each alone. The best is kept."""
        everyone, classes = torch.arange(len(x), device=x.device), criterion.classes.unique()
        parts = [everyone, *(everyone[criterion.classes == number] for number in classes if len(classes) == 2)]

        def fooled(delta: Tensor) -> int:
            margins = (
                criterion.select(rows).margin(net((x[rows] + delta).clamp_(0, 1)))
                for rows in everyone.split(batch_size)
            )
            return sum(int((margin <= 0).sum()) for margin in margins)

        found = (_fitted(net, x[rows], criterion.select(rows), threat, self.steps, batch_size) for rows in parts)
        return replace(self, delta=max(found, key=fooled))

    def start(self, x: Tensor, threat: Threat) -> Tensor:
        assert self.delta is not None
        return x + self.delta

    def search(
        self, net: Frozen, start: Tensor, x: Tensor, criterion: Criterion, threat: Threat, *, stop_early: bool
    ) -> SearchResult:
        return SearchResult.unscored(start, torch.zeros(len(x), dtype=torch.bool, device=x.device))


def _fitted(net: Frozen, x: Tensor, criterion: Criterion, threat: Threat, steps: int, batch_size: int) -> Tensor:
    """Each step follows the images of a batch that still resist, and most of all those that are nearly there."""
    middle = torch.full_like(x[:1], 0.5)  # the ball's own operations also keep to [0, 1]
    moved = threat.sample(middle)
    for step in range(steps):
        rows = torch.randperm(len(x), device=x.device)[:batch_size]
        margin, gradient = criterion.select(rows).gradient(net, (x[rows] + (moved - middle)).clamp_(0, 1))
        reach = (threat.eps * threat.dual_norm(gradient.nan_to_num_(0, 0, 0))).clamp_min(1e-30)
        weight = ((margin > 0) / reach / (1 + (margin / reach).square())).nan_to_num(0, 0, 0)
        pull = (per_image(weight, x) * gradient).sum(0, keepdim=True)
        moved = threat.project(threat.step(moved, pull, 0.5 * (1 - step / steps) + 0.02), middle)
    return threat.confine(moved, middle) - middle


def universal(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int = 50,
    *,
    batch_size: int = 64,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """A universal adversarial perturbation (Moosavi-Dezfooli et al., 2017, arXiv:1610.08401).

    Args:
        model: Maps images in [0, 1] to logits or probabilities. It runs in evaluation mode and is left as it was.
        x: The images, (N, C, H, W) in [0, 1].
        y: Their class numbers, (N,).
        threat: The changes that are allowed.
        steps: The number of steps.
        batch_size: The images that each step follows.
        target: The class to aim for, or one for each image. None is untargeted: any mistake will do.
        outputs: What the model returns: "logits", "probabilities", or "auto" to work it out.
        fast: False turns the engine off.

    Returns:
        One perturbation, with a batch of one. Score `(others + it).clamp(0, 1)` on other images than `x`.

    Raises:
        InputError: If the images, labels or settings cannot be used.
    """
    require_positive(number_of_steps=steps, batch_size=batch_size, number_of_images=len(x))
    passes = 2 * steps * batch_size / len(x)
    with prepared(model, x, y, target=target, outputs=outputs, fast=fast, passes=passes) as (views, x, criterion):
        threat.require_valid(x[:1])
        fit = Backoff()(lambda: Universal(steps).fit(views.fast, x, criterion, threat, scaled_batch_size(batch_size)))
    assert fit.delta is not None
    return fit.delta
