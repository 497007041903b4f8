"""Telling a bound that is wrong from a model whose float32 rounding crosses a bound that is right."""

import copy

import torch
from torch import Tensor, nn

from medrobust.engine import Exact
from medrobust.models.margin import class_scores, margin

_ROUNDING = 1e-4  # of the largest score


def unrounded_margin(model: nn.Module, points: Tensor, y: Tensor) -> Tensor:
    """The margins in float64. For a model that only runs in float32, the most that rounding can have hidden."""
    try:
        output = Exact(copy.deepcopy(model).double())(points.double())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):  # it casts to float32 inside, or cannot be copied
        output = Exact(model)(points)
    if output.dtype == torch.float64:
        return margin(output, y)
    return margin(output, y).double() + _ROUNDING * class_scores(output).abs().amax(1).clamp(min=1)
