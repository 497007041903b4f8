"""Perturbations by whole grey levels, which survive being saved."""

import torch
from torch import Tensor

from medrobust.threats.base import per_image
from medrobust.threats.lp import Threat

_BISECTIONS = 12


def levels_of(x: Tensor) -> Tensor:
    """For each image: 255 if an 8-bit file holds it exactly, 65535 if a 16-bit grey one does, and else 0."""

    def fits(levels: int) -> Tensor:
        scaled = levels * x.flatten(1).double()
        return (scaled - scaled.round()).abs().amax(1) < levels * 1e-7

    if x.dim() != 4 or x.shape[1] not in (1, 3):
        return torch.zeros(len(x), dtype=torch.long, device=x.device)
    return torch.where(fits(255), 255, 65535 * (fits(65535) & (x.shape[1] == 1)))


def whole_levels(threat: Threat, levels: Tensor) -> Tensor:
    """The radius in grey levels. In the L∞ ball only its whole part is of use."""
    radius = torch.as_tensor(threat.eps, dtype=torch.float64, device=levels.device) * levels * (1 + 1e-9)
    return radius.floor() if threat.norm == "linf" else radius


def on_levels(points: Tensor, x: Tensor, threat: Threat, levels: Tensor) -> Tensor:
    """The nearest thing to `points` that a file can hold and that lies in the ball."""
    top, radius = per_image(levels.double(), x), whole_levels(threat, levels)
    clean, change = (top * x).round(), top * (points - x)

    def rounded(scale: Tensor) -> Tensor:
        return (clean + (per_image(scale, x) * change).round()).clamp_(min=0).minimum(top)

    # A perturbation spread thinly over a round ball rounds to nothing, so find the largest multiple that fits.
    low = torch.zeros_like(radius)
    high = (
        torch.ones_like(low) if threat.norm == "linf" else 2 + 1 / change.flatten(1).abs().amax(1).clamp_min(1e-9) * 8
    )
    for step in range(_BISECTIONS):
        middle = high if step == 0 else (low + high) / 2
        fits = threat.size(rounded(middle) - clean) <= radius
        low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
        if (low == high).all():
            break
    return rounded(low).to(x.dtype) / top.to(x.dtype)
