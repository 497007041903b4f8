"""A domain in which every ReLU's sign is fixed. The network is linear there, so a linear programme settles it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medrobust.bounds.crown.backward import BackwardBounds


class Solution(NamedTuple):
    bound: float
    """Sound: the solver only suggests multipliers, which go through the same float64 check as any others."""
    point: Tensor


def solve_leaf(relaxed: BackwardBounds, clause: Tensor) -> Solution | None:
    """Minimise t, the largest of the clause's outputs and of the amounts by which the assumed signs fail."""
    from scipy.optimize import linprog

    outputs, multipliers = int(clause.sum()), relaxed.joined("start").shape[-1]
    # Each constraint is itself a walk: one output, or one multiplier, set to 1.
    choices = torch.eye(outputs + multipliers, dtype=torch.float64, device=clause.device)[None]
    rows = choices.new_zeros(1, outputs + multipliers, len(clause))
    rows[..., clause] = choices[..., :outputs]
    walk = relaxed.finish(relaxed.begin(rows), choices[..., outputs:])
    slopes, offsets = walk.pending[0][0].cpu().numpy(), walk.offset[0].cpu().numpy()
    if not (np.isfinite(slopes).all() and np.isfinite(offsets).all()):
        return None

    ends = zip(relaxed.region.lower[0].tolist(), relaxed.region.upper[0].tolist(), strict=True)
    objective, constraints = np.eye(1, slopes.shape[1] + 1)[0], np.hstack([-np.ones((len(slopes), 1)), slopes])
    result = linprog(objective, constraints, -offsets, bounds=[(None, None), *ends])
    if result.x is None:
        return None
    weights = choices.new_tensor(-result.ineqlin.marginals).clamp(min=0)
    # Any positive bound closes the domain. Dividing by at least the outputs' weight keeps it a bound on the largest.
    bound = relaxed.bound(weights[None, None] @ rows, weights[None, None, outputs:]) / weights[:outputs].sum().clamp(
        min=1
    )
    return Solution(float(bound), choices.new_tensor(result.x[1:]))
