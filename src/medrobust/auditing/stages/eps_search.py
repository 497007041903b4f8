"""Each image's smallest breaking ε on a grid, with few attacks.

A perturbation that breaks an image at one ε lies in every larger ball, so nothing above a break is attacked. The
converse is weaker: an attack can fail in a large ball and succeed in a smaller one. So a survival stands for a smaller
ε only where both the attack's own progress and the margin's slope put that ε out of reach.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.attacks.base import AttackResult

Probe = Callable[[Tensor, Tensor], AttackResult]
"""(rows, each row's ε) -> the outcome of attacking them."""

_HEADROOM = 1.1  # an attack in a smaller ball may lower the margin this much faster, for each unit of ε


class Breaks(NamedTuple):
    first: Tensor
    """The index of the smallest ε at which each image is broken, or the grid's length."""
    stalled: Tensor
    """Whether a survival that `first` rests on came from an attack with no gradient."""


def find_breaks(
    probe: Probe, grid: Tensor, margin: Tensor, slope: Tensor, batch_size: int, known: tuple[Tensor, Tensor]
) -> Breaks:
    """`margin` is each image's clean margin, and `slope` its first-order fall for each unit of ε. All on the CPU.

    An image whose slope is zero or not finite is attacked at every ε, from the smallest up to its break.
    `known` is the bracket to start from: an index up to which each image holds, or -1, and one at which it is broken.
    """
    places, broken = torch.arange(len(grid)), known[1].clone()
    holds = places <= known[0][:, None]
    stalled = torch.zeros(len(margin), dtype=torch.bool)
    by_slope = (margin / slope).double().nan_to_num(0, 0, 0)
    estimate = by_slope.clone()
    while (pending := ~holds & (places < broken[:, None])).any():
        for rows in pending.any(1).nonzero().squeeze(1).split(batch_size):
            index = _next_place(pending[rows], torch.searchsorted(grid, estimate[rows]))
            eps = grid[index]
            outcome = probe(rows, eps)
            fell, left = outcome.broken.cpu(), outcome.margin.cpu()
            broken[rows[fell]] = index[fell]
            holds[rows[~fell], index[~fell]] = True
            stalled[rows] |= outcome.stalled.cpu()

            secant = eps * (margin[rows] / (margin[rows] - left)).nan_to_num(0, 0, 0)
            is_evidence = ~(fell | outcome.stalled.cpu() | outcome.unfinished.cpu())
            out_of_reach = eps.minimum(secant / _HEADROOM).minimum(by_slope[rows])
            holds[rows] |= is_evidence[:, None] & (grid < out_of_reach[:, None])
            # Breaking tends to come sooner than the slope says, so after a break look a good way further down.
            guess = torch.where(fell, secant.minimum(0.7 * eps), secant)
            estimate[rows] = torch.where(by_slope[rows] > 0, guess, 0)
    return Breaks(broken, stalled)


def _next_place(pending: Tensor, wanted: Tensor) -> Tensor:
    """For each row of (images, ε), the first pending index from `wanted` on, or else the last pending one."""
    places = torch.arange(pending.shape[1])
    last = torch.where(pending, places, -1).amax(1)
    return torch.where(pending & (places >= wanted[:, None]), places, last[:, None]).amin(1)
