"""Training under Gaussian noise, for randomised smoothing (Cohen, Rosenfeld and Kolter, 2019)."""

import torch
from torch import Tensor, nn

from medrobust.engine import Exact
from medrobust.models.margin import margin
from medrobust.objectives.base import Objective


class Smooth(Objective):
    """Gaussian noise training, for randomised smoothing (Cohen, Rosenfeld and Kolter, 2019, arXiv:1902.02918).

    Args:
        threat: Its ε is the standard deviation of the noise on every pixel. As in the audit, the noise is not clipped.
        fast: False turns the engine off.
    """

    norm = "l2"
    val_metric = "noisy"

    @property
    def noise(self) -> float:
        return float(self.threat.eps)

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return torch.addcmul(x, self.threat.eps_like(x), torch.randn_like(x))

    def survives(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return margin(Exact(model)(self.perturb(model, x, y)), y) > 0
