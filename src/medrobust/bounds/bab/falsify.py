"""Looking for a counterexample by gradient descent from many starts."""

import torch
from torch import Tensor

from medrobust.bounds.bab.query import Query
from medrobust.deadline import Deadline


def falsify(query: Query, starts: Tensor, clauses: Tensor, steps: int, deadline: Deadline) -> Tensor | None:
    """Each start aims at its own clause. Steps shrink from half the region to a thousandth of it."""
    region, points = query.region.mapped(Tensor.float, slice(None)), starts.float()
    momentum = torch.zeros_like(points)
    for step in range(steps):
        with torch.enable_grad():
            points.requires_grad_()
            safety = query.safety(query.graph.single(points), clauses)
            (gradient,) = torch.autograd.grad(safety.sum(), points)
        points = points.detach()
        if (found := query.counterexample(points, safety.detach())) is not None or deadline.tick():
            return found
        momentum.lerp_(gradient.nan_to_num_(), 0.3)
        points = region.step(points, -momentum, 0.5 * 0.004 ** (step / steps))
    return None
