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


def balanced_accuracy(correct: NDArray[Any], labels: NDArray[Any]) -> float:
    return float(np.mean([correct[labels == label].mean() for label in np.unique(labels)]))


def has_collapsed(predictions: NDArray[Any], labels: NDArray[Any]) -> bool:
    """Whether the model gives nearly every image one answer, whatever its class. Such a model is hard to attack."""
    if len(np.unique(labels)) < 2:
        return False
    return any(balanced_accuracy(predictions == answer, labels) >= _COLLAPSE_SHARE for answer in np.unique(predictions))
