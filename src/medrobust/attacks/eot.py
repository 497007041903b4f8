"""Expectation over transformation (EOT), against random models and noisy gradients. It never gives a verdict."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medrobust.engine import Frozen, Score


@dataclass(frozen=True)
class EOT:
    """EOT (Athalye et al., 2018, arXiv:1707.07397): the mean gradient of `draws` runs, with noise of size `spread`."""

    net: Frozen
    draws: int
    spread: float = 0.0
    is_exact: bool = True

    def __call__(self, x: Tensor) -> Tensor:
        return self.net(x)

    def gradient(self, score: Score, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        scores, total = torch.zeros(len(x), dtype=x.dtype, device=x.device), torch.zeros_like(x)
        for _ in range(self.draws):
            value, gradient = self.net.gradient(score, (x + self.spread * torch.randn_like(x)).clamp_(0, 1), y)
            scores, total = scores + value / self.draws, total.add_(gradient.nan_to_num_(0, 0, 0))
        return score(self.net(x), y) if self.spread else scores, total / self.draws
