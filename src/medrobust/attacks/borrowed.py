"""Perturbations that were found elsewhere: on other images, or on another model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medrobust.attacks.descent import Descent
from medrobust.attacks.goals import Goal
from medrobust.attacks.searching import Attempt
from medrobust.engine import Frozen
from medrobust.threat import Threat, per_image

UNIVERSAL_STEPS = 50


def fit_universal(net: Frozen, x: Tensor, goal: Goal, threat: Threat, steps: int, batch_size: int) -> Tensor:
    """One perturbation for all images, with a batch of one (Moosavi-Dezfooli et al., 2017).

    What hides a disease cancels what fakes it, so with two classes it is also fitted to each alone. The best is kept.
    """
    everyone, classes = torch.arange(len(x), device=x.device), goal.classes.unique()
    parts = [everyone, *(everyone[goal.classes == number] for number in classes if len(classes) == 2)]

    def fooled(delta: Tensor) -> int:
        margins = (goal.select(rows).margin(net((x[rows] + delta).clamp_(0, 1))) for rows in everyone.split(batch_size))
        return sum(int((margin <= 0).sum()) for margin in margins)

    return max((_fitted(net, x[rows], goal.select(rows), threat, steps, batch_size) for rows in parts), key=fooled)


def _fitted(net: Frozen, x: Tensor, goal: Goal, threat: Threat, steps: int, batch_size: int) -> Tensor:
    """Each step follows the images of a batch that still resist, and most of all those that are nearly there."""
    middle = torch.full_like(x[:1], 0.5)  # the ball's own operations also keep to [0, 1]
    moved = threat.sample(middle)
    for step in range(steps):
        rows = torch.randperm(len(x), device=x.device)[:batch_size]
        margin, gradient = goal.select(rows).descent(net, (x[rows] + (moved - middle)).clamp_(0, 1))
        reach = (threat.eps * threat.dual_norm(gradient.nan_to_num_(0, 0, 0))).clamp_min(1e-30)
        say = ((margin > 0) / reach / (1 + (margin / reach).square())).nan_to_num(0, 0, 0)
        pull = (per_image(say, x) * gradient).sum(0, keepdim=True)
        moved = threat.project(threat.step(moved, pull, 0.5 * (1 - step / steps) + 0.02), middle)
    return threat.confine(moved, middle) - middle


@dataclass(frozen=True)
class Given:
    """Applies a perturbation that is already known."""

    delta: Tensor
    passes: int = 1

    def start(self, x: Tensor, threat: Threat) -> Tensor:
        return x + self.delta

    def search(self, net: Frozen, start: Tensor, x: Tensor, goal: Goal, threat: Threat, *, stop_early: bool) -> Attempt:
        return _as_it_is(start, torch.zeros(len(x), dtype=torch.bool, device=x.device))


@dataclass(frozen=True)
class Transfer:
    """PGD on a surrogate, which never sees the model under attack."""

    surrogate: Frozen
    descent: Descent

    @property
    def passes(self) -> int:
        return self.descent.passes

    def start(self, x: Tensor, threat: Threat) -> Tensor:
        return self.descent.start(x, threat)

    def search(self, net: Frozen, start: Tensor, x: Tensor, goal: Goal, threat: Threat, *, stop_early: bool) -> Attempt:
        # Far past the surrogate's boundary is likelier to be past the model's too.
        attempt = self.descent.search(self.surrogate, start, x, goal, threat, stop_early=False)
        return _as_it_is(attempt.points, attempt.stalled)


def _as_it_is(points: Tensor, stalled: Tensor) -> Attempt:
    unknown = points.new_full((len(points),), torch.inf)
    return Attempt(points, -unknown, unknown, stalled, torch.zeros_like(stalled))
