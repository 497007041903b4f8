"""Training on the linear bound of Wong and Kolter (2018)."""

from torch import Tensor

from medrobust.bounds.crown.intermediate import crown_boxes
from medrobust.bounds.crown.tighten import CrownConfig, output_bounds
from medrobust.bounds.graph import Graph
from medrobust.bounds.region import Region
from medrobust.engine import Traits
from medrobust.objectives.base import TrainingDefaults
from medrobust.objectives.certified.base import CertifiedLoss


class WongKolter(CertifiedLoss):
    """The convex outer polytope (Wong and Kolter, 2018, arXiv:1711.00851).

    The bound is a backward pass with parallel lines, for the output and for every neuron that IBP leaves unstable.

    Args:
        threat: The ball to train against.
        weight: The bound's share of the loss, above 0 and at most 1. By default 1.
        temper: The q of generalised cross-entropy, from 0 to 1. Above 0, hopeless images count for less.
        fast: False turns the engine off.

    Raises:
        InputError: If `weight` or `temper` is out of range.
    """

    traits = Traits(300, own_passes=True, is_static=False)
    defaults = TrainingDefaults(lr=5e-3)
    large_architecture = None
    default_weight = 1.0

    def bound(self, graph: Graph, region: Region, spec: Tensor) -> Tensor:
        config = CrownConfig(parallel=True)
        return output_bounds(graph, crown_boxes(graph, region, config), spec, config)
