"""Clinical metrics from which images are classified correctly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medrobust.evaluation.intervals import Estimate, mean_of, share

_COLLAPSE_SHARE = 0.95


def metrics(
    correct: NDArray[Any], labels: NDArray[Any], units: NDArray[Any], classes: Sequence[str], positive: str | None
) -> dict[str, Estimate]:
    """With more than two classes, an image counts only if it keeps its own class."""

    def among(rows: NDArray[Any]) -> Estimate:
        return share(correct[rows], units[rows])

    recalls = {name: among(labels == number) for number, name in enumerate(classes) if (labels == number).any()}
    results = {"accuracy": share(correct, units), "balanced_accuracy": mean_of(list(recalls.values()))}
    if positive is not None:
        diseased = labels == classes.index(positive)
        results |= {"sensitivity": among(diseased), "specificity": among(~diseased)}
    if len(classes) > 2:
        results |= {f"recall:{name}": recall for name, recall in recalls.items()}
    return results


def harms(flipped: NDArray[Any], diseased: NDArray[Any], units: NDArray[Any], classes: int) -> dict[str, Estimate]:
    """Of the patients with the disease, and without it: the share with a correct image that the attack flipped."""

    def among(rows: NDArray[Any]) -> Estimate:
        patients, patient = np.unique(units[rows], return_inverse=True)
        return share(np.bincount(patient, flipped[rows], len(patients)) > 0, patients)

    # With more classes, a flipped image without the disease need not have been given it.
    return {"hidden": among(diseased)} | ({"faked": among(~diseased)} if classes == 2 else {})


def metric_names(classes: Sequence[str], positive: str | None) -> set[str]:
    """Those that a standard audit gives."""
    labels = np.arange(len(classes))
    names = set(metrics(labels >= 0, labels, labels, classes, positive))
    return names if positive is None else {*names, "auc", *harms(labels < 0, labels == 0, labels, len(classes))}


def balanced_accuracy(correct: NDArray[Any], labels: NDArray[Any]) -> float:
    return float(np.mean([correct[labels == label].mean() for label in np.unique(labels)]))


def has_collapsed(predictions: NDArray[Any], labels: NDArray[Any]) -> bool:
    """Whether the model gives nearly every image one answer, whatever its class. Such a model is hard to attack."""
    if len(np.unique(labels)) < 2:
        return False
    return any(balanced_accuracy(predictions == answer, labels) >= _COLLAPSE_SHARE for answer in np.unique(predictions))
