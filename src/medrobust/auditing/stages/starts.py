"""Random starts that depend on the image alone: not on its batch, and not on which other ε are listed."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust.attacks.base import FixedEpsilonAttack
from medrobust.devices import seeded
from medrobust.threats import Threat, per_image

_DRAWS = 32  # images take them in turn, since seeding a draw for each would be slow on a GPU
_MOST_VALUES = 2**22


class Starts:
    """An attack's own starts, drawn once in the unit ball and scaled to each ε."""

    def __init__(self, attack: FixedEpsilonAttack, like: Tensor, norm: str, seed: int) -> None:
        draws = min(_DRAWS, max(1, _MOST_VALUES // like[0].numel()))
        grey = like.new_full((draws, *like.shape[1:]), 0.5, dtype=torch.float64)  # nothing within 0.5 is clipped
        with seeded(seed, like.device):
            self._offsets = (2 * attack.start(grey, Threat(0.5, norm)) - 1).to(like.dtype)

    def __call__(self, rows: NDArray[Any], x: Tensor, threat: Threat) -> Tensor:
        radius = per_image(torch.as_tensor(threat.eps, dtype=x.dtype, device=x.device), x)
        return torch.addcmul(x, self._offsets[(rows % len(self._offsets)).tolist()], radius).clamp_(0, 1)
