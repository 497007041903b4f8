"""What an audit has found out about one model, image by image."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from medrobust.auditing.inputs.eval_set import EvalSet

_WITNESSES_PER_ATTACK = 4
_BY_IMAGE = ("first_break", "breaker", "distance", "unsure", "unsure_from", "unfinished", "provers")
_BY_ATTACK = ("breaks", "stalls")
_OF_THE_WHOLE = (
    *("predictions", "margins", "odds", "attacked_odds", "levels", "smoothing"),
    *("doubts", "notes", "proof_notes", "seconds"),
)


class SoundnessError(RuntimeError):
    """A bound contradicts a perturbation that is in hand. That is a bug in medrobust, never a result."""


class Witness(NamedTuple):
    row: int
    eps: float
    attacked: NDArray[Any]
    by: str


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
class AuditState:
    """Arrays have a row for each image. A *place* is an index into the list of ε, or its length for none."""

    cases: EvalSet
    grid: NDArray[Any]
    predictions: NDArray[Any]
    margins: NDArray[Any]
    odds: NDArray[Any] | None
    """The positive class's log odds on the clean images."""
    breaks: dict[str, NDArray[Any]] = field(default_factory=dict)
    """For each attack, the place of each image's smallest breaking ε."""
    stalls: dict[str, NDArray[Any]] = field(default_factory=dict)
    """For each attack, where it had no gradient to follow."""
    provers: NDArray[Any] | None = None
    """(images, ε): the method that proved each, or ""."""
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
    proof_notes: list[str] = field(default_factory=list)
    """Why images stay open that more work might have settled."""
    smoothing: dict[str, Any] = field(default_factory=dict)
    """The columns of smoothing.csv."""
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
        self.unsure_from: NDArray[Any] = np.zeros(count, int)
        """The place from which `unsure` applies."""
        self.unfinished: NDArray[Any] = np.full(count, len(self.grid))
        """The first place at which the last APGD had not converged."""

    @property
    def all_rows(self) -> NDArray[Any]:
        return np.arange(len(self.margins))

    @property
    def proved(self) -> NDArray[Any]:
        """At how many of the ε each image is proved: always the smallest ones."""
        return np.zeros(len(self.margins), int) if self.provers is None else np.asarray((self.provers != "").sum(1))

    @property
    def open_rows(self) -> NDArray[Any]:
        return np.flatnonzero(self.proved < self.first_break)

    @property
    def unsure_at(self) -> NDArray[Any]:
        """(images, ε): why the survival at that ε is not believed, or ""."""
        return np.where(np.arange(len(self.grid)) >= self.unsure_from[:, None], self.unsure[:, None], "")

    def open_at(self, place: int) -> NDArray[Any]:
        """The rows that are neither proved nor broken at one ε."""
        return np.flatnonzero((self.proved <= place) & (place < self.first_break))

    def distrust(self, reason: str, rows: NDArray[Any], place: int = 0) -> None:
        """Count these images as lost from this place on, wherever they are not proved."""
        rows = rows[(self.unsure[rows] == "") | (place < self.unsure_from[rows])]
        self.unsure[rows], self.unsure_from[rows] = reason, place

    def note_breaks(self, by: str, rows: NDArray[Any], places: NDArray[Any]) -> None:
        self.breaker[rows[places < self.first_break[rows]]] = by
        self.first_break[rows] = np.minimum(self.first_break[rows], places)

    def withdraw_proofs(self, rows: NDArray[Any]) -> None:
        """From each image's first break on."""
        if self.provers is not None:
            for row in rows:
                self.provers[row, self.first_break[row] :] = ""

    def wants_witness(self, by: str) -> bool:
        return sum(kept.by == by for kept in self.witnesses) < _WITNESSES_PER_ATTACK

    def wants_example(self, row: int, eps: float) -> bool:
        """One image a class, at the smallest ε that broke it."""
        kept = self.examples.get(int(self.cases.labels[row]))
        return kept is None or (kept[0] == row and eps < kept[1].eps)

    @contextmanager
    def changes_to(self, rows: NDArray[Any]) -> Iterator[dict[str, Any]]:
        """Fills a dictionary with what the block found out about these images, to be given to `apply`."""
        changes: dict[str, Any] = {}
        witnesses, examples, exported = self.witnesses, self.examples, self.exported
        # These depend on the order of the blocks, so they only count once they are applied.
        self.witnesses, self.examples, self.exported = list(witnesses), dict(examples), {}
        yield changes
        changes |= self._about(rows)
        changes["witnesses"] = self.witnesses[len(witnesses) :]
        changes["examples"] = [kept for label, kept in self.examples.items() if kept is not examples.get(label)]
        self.witnesses, self.examples, self.exported = witnesses, examples, exported

    def apply(self, rows: NDArray[Any], changes: dict[str, Any]) -> None:
        """Merge what a stage found, just now or in a run that is resumed. Every finding comes through here."""
        known = self.first_break[rows]
        for name in set(_BY_IMAGE) & set(changes):
            getattr(self, name)[rows] = changes[name]
        self.first_break[rows] = np.minimum(known, self.first_break[rows])  # nothing takes a break back
        self._require_sound()
        for name in _BY_ATTACK:
            for title, values in changes[name].items():
                getattr(self, name)[title][rows] = values
        for witness in map(Witness._make, changes["witnesses"]):
            if self.wants_witness(witness.by):
                self.witnesses.append(witness)
        for row, fields in changes["examples"]:
            if self.wants_example(row, (example := Example(*fields)).eps):
                self.examples[example.label] = row, example
        self.exported |= {row: Exported(*fields) for row, fields in changes["exported"].items()}

    def state(self) -> dict[str, Any]:
        whole = {name: getattr(self, name) for name in _OF_THE_WHOLE}
        return whole | self._about(self.all_rows) | {"examples": list(self.examples.values()), "witnesses": []}

    @classmethod
    def restored(cls, cases: EvalSet, grid: NDArray[Any], state: dict[str, Any]) -> "AuditState":
        findings = cls(cases, grid, state["predictions"], state["margins"], state["odds"])
        vars(findings).update({name: state[name] for name in {*_OF_THE_WHOLE, *_BY_IMAGE, *_BY_ATTACK} & set(state)})
        findings.apply(findings.all_rows, state)
        return findings

    def _require_sound(self) -> None:
        if len(rows := np.flatnonzero(self.proved > self.first_break)):
            assert self.provers is not None
            row, place = rows[0], self.first_break[rows[0]]
            raise SoundnessError(
                f"Image {self.cases.rows.image.iloc[row]} is both proved ({self.provers[row, place]}) and broken "
                f"({self.breaker[row]}) at ε = {self.grid[place]:g}, so no proof for this model can be trusted. "
                "Please report this. With --budget 0 the audit runs without proofs."
            )

    def _about(self, rows: NDArray[Any]) -> dict[str, Any]:
        arrays = {name: values[rows] for name in _BY_IMAGE if (values := getattr(self, name)) is not None}
        tables = {name: {title: values[rows] for title, values in getattr(self, name).items()} for name in _BY_ATTACK}
        return arrays | tables | {"exported": self.exported}
