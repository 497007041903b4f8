"""The transfer attack: PGD on a surrogate, which never sees the model under attack."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from medrobust.attacks.base import AttackOptions, register_attack
from medrobust.attacks.criteria import Criterion
from medrobust.attacks.pgd import PGD, pgd
from medrobust.attacks.running import Target
from medrobust.attacks.state import SearchResult
from medrobust.engine import Frozen
from medrobust.threats import ThreatModel


@register_attack("transfer")
@dataclass(frozen=True)
class Transfer(PGD):
    """A black-box attack by transfer (Papernot et al., 2016, arXiv:1605.07277)."""

    surrogate: Frozen | None = None
    needs_gradient = False
    needs_surrogate = True

    @classmethod
    def for_audit(cls, options: AttackOptions) -> Self:
        return cls(options.steps, random_start=True, surrogate=options.surrogate)

    def search(
        self, net: Frozen, start: Tensor, x: Tensor, criterion: Criterion, threat: ThreatModel, *, stop_early: bool
    ) -> SearchResult:
        assert self.surrogate
        # Far past the surrogate's boundary is likelier to be past the model's too.
        found = super().search(self.surrogate, start, x, criterion, threat, stop_early=False)
        return SearchResult.unscored(found.points, found.stalled)


def transfer(
    surrogate: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: ThreatModel,
    steps: int = 10,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """A transfer attack (Papernot et al., 2016, arXiv:1605.07277): PGD on a surrogate.

    Args:
        surrogate: The model that the attack works on, in place of the one to be fooled.
        x: The images, (N, C, H, W) in [0, 1].
        y: Their class numbers, (N,).
        threat: The changes that are allowed.
        steps: The number of steps.
        target: The class to aim for, or one for each image. None is untargeted: any mistake will do.
        outputs: What the model returns: "logits", "probabilities", or "auto" to work it out.
        fast: False turns the engine off.

    Returns:
        Images to try on another model.

    Raises:
        InputError: If the images, labels or settings cannot be used.
    """
    return pgd(surrogate, x, y, threat, steps, target=target, outputs=outputs, fast=fast)
