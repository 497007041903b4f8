"""What an audit has found out about one model, image by image."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from medrobust.evaluation.cases import Cases


class Witness(NamedTuple):
    row: int
    eps: float
    attacked: Tensor
    by: str


@dataclass
class Proofs:
    by: NDArray[Any]
    """(images, ε): the method that proved each, or ""."""
    notes: list[str] = field(default_factory=list)
    """Why images stay open that more work might have settled."""

    @property
    def count(self) -> NDArray[Any]:
        return np.asarray((self.by != "").sum(1))


class Example(NamedTuple):
    """A broken image, for the report. Classes are by number."""

    clean: NDArray[Any]
    attacked: NDArray[Any]
    eps: float
    attack: str
    label: int
    answer: int


class Exported(NamedTuple):
    """A broken image as a file would hold it."""

    eps: float
    pixels: NDArray[Any]
    answer: int


@dataclass
class Findings:
    """Arrays have a row for each image. A *place* is an index into the list of ε, or its length for none."""

    cases: Cases
    grid: NDArray[Any]
    predictions: NDArray[Any]
    margins: NDArray[Any]
    odds: NDArray[Any] | None
    """The positive class's log odds on the clean images."""
    breaks: dict[str, NDArray[Any]] = field(default_factory=dict)
    """For each attack, the place of each image's smallest breaking ε."""
    stalls: dict[str, NDArray[Any]] = field(default_factory=dict)
    """For each attack, where it had no gradient to follow."""
    attacked_odds: NDArray[Any] | None = None
    """(images, ε): those odds, moved as far the wrong way as the attack could."""
    levels: NDArray[Any] | None = None
    """(images, ε): 1 if the image survived the attack by whole grey levels, 0 if not, NaN where none applies."""
    examples: dict[int, tuple[int, Example]] = field(default_factory=dict)
    """For each class, the first of its images to be broken, by row."""
    exported: dict[int, Exported] = field(default_factory=dict)
    witnesses: list[Witness] = field(default_factory=list)
    """A few perturbations, to check the bounds against."""
    doubts: list[str] = field(default_factory=list)
    """Why the audit is inconclusive."""
    notes: list[str] = field(default_factory=list)
    """What the audit noticed, and did about it."""
    proofs: Proofs | None = None
    smoothing: pd.DataFrame | None = None
    seconds: float = 0

    def __post_init__(self) -> None:
        count = len(self.margins)
        self.first_break: NDArray[Any] = np.where(self.margins > 0, len(self.grid), 0)
        self.breaker: NDArray[Any] = np.full(count, "", object)
        """The attack behind `first_break`."""
        self.distance: NDArray[Any] = np.where(self.margins > 0, np.inf, 0.0)
        """The size of the smallest perturbation in hand."""
        self.unsure: NDArray[Any] = np.full(count, "", object)
        """Why an image's survival is not believed, or ""."""

    @property
    def proved(self) -> NDArray[Any]:
        """At how many of the ε each image is proved: always the smallest ones."""
        return self.proofs.count if self.proofs else np.zeros(len(self.margins), int)

    @property
    def open_rows(self) -> NDArray[Any]:
        return np.flatnonzero(self.proved < self.first_break)

    def note_breaks(self, by: str, rows: NDArray[Any] | slice, places: NDArray[Any]) -> None:
        earlier = np.arange(len(self.margins))[rows][places < self.first_break[rows]]
        self.first_break[rows] = np.minimum(self.first_break[rows], places)
        self.breaker[earlier] = by
