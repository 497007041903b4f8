"""Adversarial training whose attack changes from batch to batch."""

import torch
from torch import Tensor, nn

from medrobust.attacks.pgd import PGD as PGDAttack
from medrobust.engine import Exact
from medrobust.models.margin import margin
from medrobust.objectives.adversarial import PGD
from medrobust.objectives.base import unwrapped
from medrobust.threats import Threat

_SEVERAL = PGDAttack(5, random_start=True)
_STEPS_BETWEEN_CHECKS = 20
_WIDEST_GAP = 0.1


class MPAdvT(PGD):
    """Multi-perturbation training (Li et al., 2020): half of the batches are clean.

    Each of the others gets PGD with 1 to 5 steps, in a ball of a quarter of ε up to ε.
    """

    def __init__(self, threat: Threat, *, fast: bool = True) -> None:
        super().__init__(threat, 2, fast=fast)  # the mean cost

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        is_clean, share, steps = torch.rand(3).tolist()
        if is_clean < 0.5:
            return x
        threat = self.threat.with_eps(self.threat.eps * (0.25 + 0.75 * share))
        return self.attacked(PGDAttack(1 + int(5 * steps)), model, x, y, threat)


class Fast(PGD):
    """One step of 1.25ε from a random start (Wong, Rice and Kolter, 2020).

    A network can learn to resist that one step and nothing else. So every 20th batch gets five steps too. If they
    break a tenth of the batch more, five steps are used until a later check passes.
    """

    def __init__(self, threat: Threat, *, fast: bool = True) -> None:
        super().__init__(threat, 1, rel_step_size=1.25, random_start=True, fast=fast)
        self._steps, self.is_overfitting = 0, False

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS:
            return self.attacked(_SEVERAL if self.is_overfitting else self.attack, model, x, y, self.threat)
        weak, strong = (self.attacked(attack, model, x, y, self.threat) for attack in (self.attack, _SEVERAL))
        held = [(margin(Exact(unwrapped(model))(points), y) > 0).float().mean() for points in (weak, strong)]
        self.is_overfitting = bool(held[0] - held[1] > _WIDEST_GAP)
        return strong

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._steps, self.is_overfitting])

    def set_extra_state(self, state: Tensor) -> None:
        self._steps, self.is_overfitting = int(state[0]), bool(state[1])
