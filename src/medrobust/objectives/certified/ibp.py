"""Training on interval bounds: IBP (Gowal et al., 2018) and MTL-IBP (De Palma et al., 2024)."""

from torch import Tensor, nn

from medrobust.bounds.graph.graph import Graph
from medrobust.bounds.lagrangian import interval_bounds
from medrobust.bounds.region import Region
from medrobust.models.margin import cross_entropy
from medrobust.objectives.adversarial import PGD
from medrobust.objectives.certified.base import CertifiedLoss
from medrobust.threats import Threat


class IBP(CertifiedLoss):
    """Interval bounds, with the last layer folded in."""

    def bound(self, graph: Graph, region: Region, rows: Tensor) -> Tensor:
        return interval_bounds(graph, region, rows)


class MTLIBP(IBP):
    """Cross-entropy of `(1 − weight)·attacked + weight·bounded` leads.

    The attack is one step from a random start, long enough to cross the ball. Batch norm sees the attacked images.
    """

    default_weight = 0.25

    def __init__(self, threat: Threat, weight: float | None = None, *, temper: float = 0, fast: bool = True) -> None:
        super().__init__(threat, weight, temper=temper, fast=fast)
        self._attacker = PGD(threat, 1, rel_step_size=2, random_start=True, fast=fast)

    @property
    def passes(self) -> float:
        return self.traits.passes + self._attacker.attack.passes

    def prepare(self, steps: int) -> None:
        super().prepare(steps)
        self._attacker.prepare(steps)

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        self._attacker.threat = self.threat
        return self._attacker.perturb(model, x, y)

    def blend(self, seen: Tensor, bounded: Tensor, weight: Tensor) -> Tensor:
        return cross_entropy(seen.lerp(bounded, weight))
