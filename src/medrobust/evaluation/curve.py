"""Each image's smallest breaking ε on a grid, with few attacks.

A perturbation that breaks an image at one ε lies in every larger ball. So each image needs only a bracket: one ε
at which it is broken, and a failed attack at the ε just below. The margin's slope says where to look first.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.attacks.judging import Outcome

Probe = Callable[[Tensor, Tensor], Outcome]
"""(rows, each row's ε) -> the outcome of attacking them."""


class Breaks(NamedTuple):
    first: Tensor
    """The index of the smallest ε at which each image is broken, or the grid's length."""
    stalled: Tensor
    """Whether a survival that `first` rests on came from an attack with no gradient."""


def find_breaks(
    probe: Probe, grid: Tensor, margin: Tensor, slope: Tensor, batch_size: int, known: tuple[Tensor, Tensor]
) -> Breaks:
    """`margin` is each image's clean margin, and `slope` its first-order fall for each unit of ε. All on the CPU.

    `known` is the bracket to start from: an index at which each image holds, or -1, and one at which it is broken.
    """
    survived, broken = (end.clone() for end in known)
    stalled = torch.zeros(len(margin), dtype=torch.bool)
    # With no usable slope there is no telling, so go up from the smallest ε.
    estimate = (margin / slope).double().nan_to_num(0, 0, 0)
    while len(unsettled := (survived + 1 < broken).nonzero().squeeze(1)):
        for rows in unsettled.split(batch_size):
            index = torch.searchsorted(grid, estimate[rows]).clamp(survived[rows] + 1, broken[rows] - 1)
            eps = grid[index]
            outcome = probe(rows, eps)
            fell, left = outcome.broken.cpu(), outcome.margin.cpu()
            broken[rows[fell]] = index[fell]
            survived[rows[~fell]] = index[~fell]
            stalled[rows] |= outcome.stalled.cpu()
            secant = eps * (margin[rows] / (margin[rows] - left)).nan_to_num(0, 0, 0)
            # Breaking tends to come sooner than the slope says, so after a break look a good way further down.
            estimate[rows] = torch.where(fell, secant.minimum(0.7 * eps), secant)
    return Breaks(broken, stalled)
