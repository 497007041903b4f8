"""95% intervals for shares of images, widened where several images come from one patient."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@cache
def critical_value(patients: float) -> float:
    """Student's t, since a spread that is estimated from few patients is itself unsure."""
    return float(stdtrit(max(1, patients - 1), 0.975))


def wilson(value: float, count: float, z: float) -> Estimate:
    centre = (value + z**2 / (2 * count)) / (1 + z**2 / count)
    reach = z * (value * (1 - value) / count + z**2 / (4 * count**2)) ** 0.5 / (1 + z**2 / count)
    return Estimate(value, min(value, max(0.0, centre - reach)), max(value, min(1.0, centre + reach)))


def share(hits: NDArray[Any], cluster_ids: NDArray[Any]) -> Estimate:
    """Wilson's interval at the effective sample size: the images that would tell as much if all were independent."""
    if not len(hits):
        return Estimate(np.nan, np.nan, np.nan)
    value = float(hits.mean())
    _, cluster, sizes = np.unique(cluster_ids, return_inverse=True, return_counts=True)
    if len(sizes) == len(hits):
        return wilson(value, len(hits), critical_value(np.inf))
    # With every image alike there is no spread to go by, so a patient's images count as one.
    count = patients = len(hits) ** 2 / float((sizes**2).sum())
    variance = float((np.bincount(cluster, hits - value) ** 2).sum()) / len(hits) ** 2
    if variance > 0:
        count = min(len(hits), value * (1 - value) / variance)
    return wilson(value, count, critical_value(round(patients)))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of independent shares. Each side's distances add in quadrature, as in Newcombe's method."""
    values, lows, highs = np.array(estimates).T
    value = float(values.mean())
    below, above = (float(np.linalg.norm(values - ends)) / len(values) for ends in (lows, highs))
    return Estimate(value, value - below, value + above)


class Paired(NamedTuple):
    """Which of the same images count for each of two models. Each model's share is a mean over the strata."""

    first: NDArray[Any]
    second: NDArray[Any]
    strata: NDArray[Any]
    cluster_ids: NDArray[Any]


def paired_difference(repeats: Sequence[Paired]) -> Estimate:
    """The first share less the second, as a mean over the repeats, whose images may be the same, overlap or differ.

    As Bonett and Price do, each stratum gets one more image that favours either side, so agreement is not certainty.
    A patient is one observation, in however many repeats. The spread between repeats, which is the luck of training,
    adds in quadrature with its own degrees of freedom.
    """
    if not (repeats := [pair for pair in repeats if len(pair.first)]):
        return Estimate(np.nan, np.nan, np.nan)
    values, centres, influences, paddings = [], [], [], []
    for first, second, strata, _ in repeats:
        change = first.astype(float) - second
        _, stratum, counts = np.unique(strata, return_inverse=True, return_counts=True)
        sums = np.bincount(stratum, change)
        shrunk, padded = sums / (counts + 2), len(counts) * (counts + 2)
        values.append((sums / counts).mean())
        centres.append(shrunk.mean())
        influences.append((change - shrunk[stratum]) / padded[stratum])
        paddings.append(((2 + 2 * shrunk**2) / padded**2).sum())
    cluster = np.unique(np.concatenate([pair.cluster_ids for pair in repeats]), return_inverse=True)[1]
    influence = np.bincount(cluster, np.concatenate(influences)) / len(repeats)
    reach = critical_value(len(influence)) * float((influence**2).sum() + np.mean(paddings)) ** 0.5
    if len(repeats) > 1:
        between = critical_value(len(repeats)) * np.std(values, ddof=1) / len(repeats) ** 0.5
        reach = float(np.hypot(reach, between))
    value, centre = float(np.mean(values)), float(np.mean(centres))
    return Estimate(value, max(-1.0, min(value, centre - reach)), min(1.0, max(value, centre + reach)))
