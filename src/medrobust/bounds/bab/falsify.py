"""Looking for a counterexample to a query: PGD with momentum, from many starts."""

import torch
from torch import Tensor

from medrobust.bounds.bab.query import Query
from medrobust.bounds.crown.patches import whole_field
from medrobust.deadline import Deadline

_STEPS = 60
_WORK = 5e7  # multiplications in one forward pass over all the starts


def falsify(query: Query, deadline: Deadline, hints: tuple[Tensor, Tensor] | None = None) -> Tensor | None:
    """Start from random points, spread over the clauses, and from any `hints`: points, and the clause of each.

    Steps shrink from half the region to a thousandth of it. `attacks.PGD` does not serve here: it has no momentum,
    and needs images in [0, 1], class labels and a threat, where a VNN-LIB query has any box and any linear clauses.
    """
    count = max(len(query.clauses), min(int(_WORK / whole_field(query.graph, query.graph.output).work), 2048))
    region, points = query.region.mapped(Tensor.float, slice(None)), query.region.sample(count).float()
    clauses = query.clauses[torch.arange(count, device=points.device) % len(query.clauses)]
    if hints:
        points, clauses = torch.cat([hints[0], points]).float(), torch.cat([hints[1], clauses])
    momentum = torch.zeros_like(points)
    for step in range(_STEPS):
        with torch.enable_grad():
            margin = query.margin(query.graph.fp32(points.requires_grad_()), clauses)
            (gradient,) = torch.autograd.grad(margin.sum(), points)
        points = points.detach()
        if (found := query.counterexample(points, margin.detach())) is not None or deadline.tick():
            return found
        momentum.lerp_(gradient.nan_to_num_(), 0.3)
        points = region.step(points, -momentum, 0.5 * 0.004 ** (step / _STEPS))
    return None
