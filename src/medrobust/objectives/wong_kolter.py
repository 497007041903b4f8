"""Training on the linear bound of Wong and Kolter (2018)."""

from torch import Tensor

from medrobust.bounds.graph import Graph
from medrobust.bounds.linear import Effort, linear_boxes, output_bounds
from medrobust.bounds.region import Region
from medrobust.engine import Traits
from medrobust.objectives.base import Pace
from medrobust.objectives.bounded import Bounded


class WongKolter(Bounded):
    """Back-substitution with parallel lines, for the output and for every unit whose sign intervals leave open."""

    traits = Traits(300, own_passes=True, is_static=False)
    pace = Pace(rate=5e-3)
    architecture_for_many = None
    default_weight = 1.0

    def bound(self, graph: Graph, region: Region, rows: Tensor) -> Tensor:
        effort = Effort(parallel=True)
        return output_bounds(graph, linear_boxes(graph, region, effort), rows, effort)
