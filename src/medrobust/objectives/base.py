"""What every training method has in common."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medrobust.engine import FastLoss, Network
from medrobust.models.margin import class_scores
from medrobust.threat import Threat


class Objective(nn.Module):
    """`(model, x, y) -> loss`, for any nn.Module. Assign to `threat` to ramp ε.

    A method overrides `perturb`, `loss` or both, in plain PyTorch. The engine speeds them up.
    """

    is_robust: ClassVar[bool] = True
    second_order: ClassVar[bool] = False
    """Whether `loss` differentiates the network."""
    loss_passes: ClassVar[float] = 3

    def __init__(self, threat: Threat, *, fast: bool = True) -> None:
        super().__init__()
        self.threat = threat
        self._engine = FastLoss(passes=self.loss_passes, second_order=self.second_order) if fast else None

    @property
    def passes(self) -> float:
        """The cost of a step, in forward passes."""
        return self.loss_passes

    def prepare(self, steps: int) -> None:
        """Say how long the run will be, so that the engine can compile at once or not at all."""
        if self._engine:
            self._engine.planned_steps = steps

    def forward(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        y = y.reshape(-1).long()
        x = self.perturb(model, x, y)
        eps = torch.as_tensor(self.threat.eps, dtype=x.dtype).to(x.device, non_blocking=True)
        return self._engine(self.loss, model, x, y, eps) if self._engine else self.loss(model, x, y, eps)

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """The images to learn from."""
        return x

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor) -> Tensor:
        return F.cross_entropy(class_scores(network(x)), y)
