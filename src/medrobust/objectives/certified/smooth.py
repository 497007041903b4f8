"""Training under Gaussian noise, for randomised smoothing (Cohen, Rosenfeld and Kolter, 2019)."""

import torch
from torch import Tensor, nn

from medrobust.engine import Exact
from medrobust.models.margin import margin
from medrobust.objectives.base import Objective, as_argument


class Smooth(Objective):
    """Cross-entropy with noise of standard deviation ε on every pixel. As in the audit, the noise is not clipped."""

    norm = "l2"
    trial = "noisy"

    @property
    def noise(self) -> float:
        return float(self.threat.eps)

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        sigma = as_argument(self.threat.eps, x).reshape(-1, *[1] * (x.dim() - 1))
        return torch.addcmul(x, sigma, torch.randn_like(x))

    def survives(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return margin(Exact(model)(self.perturb(model, x, y)), y) > 0
