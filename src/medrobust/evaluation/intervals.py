"""95% intervals for shares of images, widened where several images come from one patient."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: NDArray[Any], units: NDArray[Any]) -> Estimate:
    """Wilson's interval at the effective sample size: the images that would tell as much if all were independent."""
    if not len(hits):
        return Estimate(np.nan, np.nan, np.nan)
    value = float(hits.mean())
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    # With every image alike there is no spread to go by, so a patient's images count as one.
    count = len(hits) ** 2 / float((sizes**2).sum())
    variance = float((np.bincount(unit, hits - value) ** 2).sum()) / len(hits) ** 2
    if variance > 0:
        count = min(len(hits), value * (1 - value) / variance)
    centre = (value + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * (value * (1 - value) / count + _Z**2 / (4 * count**2)) ** 0.5 / (1 + _Z**2 / count)
    return Estimate(value, min(value, max(0.0, centre - reach)), max(value, min(1.0, centre + reach)))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of independent shares. Each side's distances add in quadrature, as in Newcombe's method."""
    values, lows, highs = np.array(estimates).T
    value = float(values.mean())
    below, above = (float(np.linalg.norm(values - ends)) / len(values) for ends in (lows, highs))
    return Estimate(value, value - below, value + above)
