"""Adversarial training: cross-entropy on attacked images."""

from torch import Tensor, nn

from medrobust.attacks.criteria import Criterion, untargeted
from medrobust.attacks.pgd import PGD as PGDAttack
from medrobust.engine import Frozen, InferenceOptimiser
from medrobust.objectives.base import Objective, unwrapped
from medrobust.threats import Threat


class PGD(Objective):
    """By default the thesis's attack: 10 steps of ε/5 from the clean image, on the model in evaluation mode."""

    def __init__(
        self,
        threat: Threat,
        steps: int = 10,
        *,
        rel_step_size: float | None = None,
        random_start: bool = False,
        fast: bool = True,
    ) -> None:
        super().__init__(threat, fast=fast)
        self.attack = PGDAttack(steps, rel_step_size, random_start)
        self._freezer = InferenceOptimiser(fast=fast)

    @property
    def passes(self) -> float:
        return self.traits.passes + self.attack.passes

    def prepare(self, steps: int) -> None:
        super().prepare(steps)
        self._freezer.planned_passes = steps * self.attack.passes

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return self.attacked(self.attack, model, x, y, self.threat)

    def goal(self, frozen: Frozen, x: Tensor, y: Tensor) -> Criterion:
        return untargeted(y)

    def attacked(self, attack: PGDAttack, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        with self._freezer.freeze(unwrapped(model), x, attack.passes) as frozen:
            return attack.perturb(frozen, x.detach(), self.goal(frozen, x, y), threat)


class FGSM(PGD):
    """One step of length ε."""

    def __init__(self, threat: Threat, *, fast: bool = True) -> None:
        super().__init__(threat, steps=1, fast=fast)
