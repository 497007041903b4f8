"""Clinical metrics from which images are classified correctly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medrobust.metrics.confidence_intervals import Estimate, mean_of, share

_COLLAPSE_SHARE = 0.95


def metrics(
    correct: NDArray[Any],
    labels: NDArray[Any],
    cluster_ids: NDArray[Any],
    classes: Sequence[str],
    positive: str | None,
    negative: NDArray[Any] | None = None,
) -> dict[str, Estimate]:
    """Specificity is of the positive class against the rest.

    `negative` marks the images known to get some answer other than the positive class. Without it, that is known
    only of those that keep their own class.
    """

    def among(rows: NDArray[Any]) -> Estimate:
        return share(correct[rows], cluster_ids[rows])

    recalls = {name: among(labels == number) for number, name in enumerate(classes) if (labels == number).any()}
    results = {"accuracy": share(correct, cluster_ids), "balanced_accuracy": mean_of(list(recalls.values()))}
    if positive is not None:
        diseased = labels == classes.index(positive)
        cleared = correct if negative is None else negative
        results |= {"sensitivity": among(diseased), "specificity": share(cleared[~diseased], cluster_ids[~diseased])}
    if len(classes) > 2:
        results |= {f"recall:{name}": recall for name, recall in recalls.items()}
    return results


def harms(
    correct: NDArray[Any], holds: NDArray[Any], diseased: NDArray[Any], cluster_ids: NDArray[Any], classes: int
) -> dict[str, Estimate]:
    """Shares of the patients with the disease, and of those without it.

    `hidden` and `faked` count those with a correct image that the attack flipped. `missed` and `false_alarm` add those
    with an image that is wrong anyway.
    """

    def among(rows: NDArray[Any], harmed: NDArray[Any]) -> Estimate:
        patients, patient = np.unique(cluster_ids[rows], return_inverse=True)
        return share(np.bincount(patient, harmed[rows], len(patients)) > 0, patients)

    results = {"hidden": among(diseased, correct & ~holds), "missed": among(diseased, ~holds)}
    if classes == 2:  # with more, a flipped image without the disease need not have been given it
        results |= {"faked": among(~diseased, correct & ~holds), "false_alarm": among(~diseased, ~holds)}
    return results


def metric_names(classes: Sequence[str], positive: str | None) -> set[str]:
    """Those that a standard audit gives."""
    labels = np.arange(len(classes))
    correct = np.ones(len(classes), bool)
    names = set(metrics(correct, labels, labels, classes, positive))
    return names if positive is None else {*names, "auc", *harms(correct, correct, labels == 0, labels, len(classes))}


def balanced_accuracy(correct: NDArray[Any], labels: NDArray[Any]) -> float:
    return float(np.mean([correct[labels == label].mean() for label in np.unique(labels)]))


def has_collapsed(predictions: NDArray[Any], labels: NDArray[Any]) -> bool:
    """Whether the model gives nearly every image one answer, whatever its class. Such a model is hard to attack."""
    if len(np.unique(labels)) < 2:
        return False
    return any(balanced_accuracy(predictions == answer, labels) >= _COLLAPSE_SHARE for answer in np.unique(predictions))
