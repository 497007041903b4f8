"""Training on the linear bound of Wong and Kolter (2018)."""

from torch import Tensor

from medrobust.bounds.crown.intermediate import CrownConfig, linear_boxes, output_bounds
from medrobust.bounds.graph.graph import Graph
from medrobust.bounds.region import Region
from medrobust.engine import Traits
from medrobust.objectives.base import TrainingDefaults
from medrobust.objectives.certified.base import CertifiedLoss


class WongKolter(CertifiedLoss):
    """Back-substitution with parallel lines, for the output and for every unit whose sign intervals leave open."""

    traits = Traits(300, own_passes=True, is_static=False)
    pace = TrainingDefaults(rate=5e-3)
    architecture_for_many = None
    default_weight = 1.0

    def bound(self, graph: Graph, region: Region, rows: Tensor) -> Tensor:
        effort = CrownConfig(parallel=True)
        return output_bounds(graph, linear_boxes(graph, region, effort), rows, effort)
