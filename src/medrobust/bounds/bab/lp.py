"""A domain in which every ReLU's sign is fixed. The network is linear there, so a linear programme settles it."""

import numpy as np
import torch
from torch import Tensor

from medrobust.bounds.crown.backward import BackwardBounds


def solve_leaf(relaxed: BackwardBounds, clause: Tensor) -> tuple[float, Tensor | None]:
    """Minimise t, the largest of the clause's outputs and of the amounts by which the assumed signs fail.

    Returns a bound and the minimiser, if one was found. The bound is sound: the solver only suggests multipliers,
    which go through the same float64 check as any others.
    """
    from scipy.optimize import linprog

    outputs, multipliers = int(clause.sum()), relaxed.joined("start").shape[-1]
    # Each constraint is itself a backward pass: one output, or one multiplier, set to 1.
    choices = torch.eye(outputs + multipliers, dtype=torch.float64, device=clause.device)[None]
    spec = choices.new_zeros(1, outputs + multipliers, len(clause))
    spec[..., clause] = choices[..., :outputs]
    linear = relaxed.finish(relaxed.begin(spec), choices[..., outputs:])
    slopes, offsets = linear.weights[0][0].cpu().numpy(), linear.offset[0].cpu().numpy()
    if not (np.isfinite(slopes).all() and np.isfinite(offsets).all()):
        return -np.inf, None

    ends = zip(relaxed.region.lower[0].tolist(), relaxed.region.upper[0].tolist(), strict=True)
    objective, constraints = np.eye(1, slopes.shape[1] + 1)[0], np.hstack([-np.ones((len(slopes), 1)), slopes])
    result = linprog(objective, constraints, -offsets, bounds=[(None, None), *ends])
    if result.x is None:
        return -np.inf, None
    weights = choices.new_tensor(-result.ineqlin.marginals).clamp(min=0)
    # Any positive bound closes the domain. Dividing by at least the outputs' weight keeps it a bound on the largest.
    bound = relaxed.bound(weights[None, None] @ spec, weights[None, None, outputs:])
    return float(bound / weights[:outputs].sum().clamp(min=1)), choices.new_tensor(result.x[1:]).float()
