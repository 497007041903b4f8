"""Proving the images that no attack broke: from cheap to dear, within a time budget."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from medrobust.bounds.margins import Prover
from medrobust.bounds.reading import UnboundableError
from medrobust.bounds.rub import Corners
from medrobust.deadline import Deadline
from medrobust.engine import Exact
from medrobust.evaluation.cases import Cases
from medrobust.models.margin import margin
from medrobust.progress import Progress, duration
from medrobust.threat import Threat

_PILOT_IMAGES = 2
_HOPELESS = 10  # a bound this many clean margins below zero
_SECONDS_OF_FIRST_SEARCH = 1.0
_SECONDS_PER_BATCH = 0.5
_SECONDS_PER_CORNER_UNIT = 3e-8

Stage = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]
"""(rows, each row's place in the list of ε) -> bounds."""


class SoundnessError(RuntimeError):
    """A bound contradicts a perturbation that is in hand. That is a bug in medrobust, never a result."""


class _Method(NamedTuple):
    bound: Callable[..., Tensor]
    """(x, y, threat) -> bounds."""
    seconds: float
    """Roughly, for each image."""


class Witness(NamedTuple):
    row: int
    eps: float
    attacked: Tensor


@dataclass
class Proofs:
    by: NDArray[Any]
    """(images, ε): the method that proved each, or ""."""
    breaks: NDArray[Any]
    """The place of each image's smallest breaking ε, with what branching found counted in."""
    notes: list[str] = field(default_factory=list)
    """Why images stay open that more work might have settled."""

    @property
    def count(self) -> NDArray[Any]:
        """At how many of the ε each image is proved: always the smallest ones."""
        return np.asarray((self.by != "").sum(1))


class Cascade:
    def __init__(
        self, model: nn.Module, cases: Cases, grid: NDArray[Any], norm: str, breaks: NDArray[Any], like: Tensor
    ) -> None:
        """`like` is a batch of images, of the model's device and type."""
        self._model, self._cases, self._grid, self._norm, self._like = model, cases, grid, norm, like
        self.proofs = Proofs(np.full((len(cases), len(grid)), "", "U9"), breaks.copy())

    def run(self, margins: NDArray[Any], witnesses: list[Witness], budget: float, progress: Progress) -> Proofs:
        try:
            self._prover = prover = Prover(self._model, self._like)
        except UnboundableError as error:
            self.proofs.notes.append(str(error))
            return self.proofs
        self._deadline, seconds = Deadline(budget), prover.linear_seconds(self._like.device)
        methods = self._methods(seconds, budget)
        self._cross_check(witnesses[: max(1, int(budget / 50 / seconds))], methods)
        stages = {name: partial(self._bound, method.bound) for name, method in methods.items()}
        reasons = {name: self._why_hopeless(stages[name], margins) for name in stages if name != "optimised"}
        if all(reasons.values()):
            self.proofs.notes.insert(0, list(reasons.values())[-1])
            return self.proofs

        batch = prover.batch_size(self._like.device)
        for name, stage in stages.items():
            if name in ("linear", "optimised") or not reasons[name]:
                size = np.clip(_SECONDS_PER_BATCH / (methods[name].seconds + 1e-9), 1, batch)
                self._sweep(name, stage, int(size), progress)
        limit, self._was_cut_short = _SECONDS_OF_FIRST_SEARCH, "linear" in stages
        while self._was_cut_short and len(self._open_rows()) and not self._deadline.has_passed:
            self._was_cut_short = False
            self._sweep("branching", partial(self._branch, limit), 1, progress)
            limit *= 4
        if self._deadline.has_passed and len(self._open_rows()):
            self.proofs.notes.append(
                f"The budget of {duration(budget)} ran out with {len(self._open_rows())} images open; --budget sets it."
            )
        return self.proofs

    def _methods(self, seconds: float, budget: float) -> dict[str, _Method]:
        """Those that apply, cheapest first. `seconds` is the price of one linear bound."""
        prover = self._prover
        methods = {"interval": _Method(prover.interval, 0)}
        if prover.verifier is not None:
            methods["learned"] = _Method(prover.learned, 0)
        linear = partial(prover.linear, deadline=self._deadline)
        if seconds < budget / 4:
            methods["linear"] = _Method(partial(linear, slopes="crown"), seconds)
        elif len(self._open_rows()):
            self.proofs.notes.append(f"A linear bound would take about {duration(seconds)} for each image.")
        if self._norm == "l1":
            with suppress(UnboundableError):
                methods["rub"] = _Method(prover.rub, Corners(prover.graph).work * _SECONDS_PER_CORNER_UNIT)
        if "linear" in methods:
            methods["optimised"] = _Method(partial(linear, slopes="optimised"), 5 * seconds)
        return methods

    def _open_rows(self) -> NDArray[Any]:
        return np.flatnonzero(self.proofs.count < self.proofs.breaks)

    def _sweep(self, name: str, stage: Stage, batch: int, progress: Progress) -> None:
        """A proof at one ε holds at all smaller ones, so try each image's largest open ε, then bisect."""
        # In random order, so that a budget that runs out does not favour one class.
        everyone, count = np.random.default_rng(0).permutation(self._open_rows()), self.proofs.count
        with progress.task(f"Proving: {name}", len(everyone)) as task:
            for start in range(0, len(everyone), batch):
                rows = everyone[start : start + batch]
                failed = self.proofs.breaks[rows]
                place, left = failed - 1, np.ones(len(rows), bool)
                while left.any():
                    if self._deadline.has_passed:
                        return
                    holds = np.zeros(len(rows), bool)
                    holds[left] = stage(rows[left], place[left]) > 0
                    for row, largest in zip(rows[holds], place[holds], strict=True):
                        self.proofs.by[row, count[row] : largest + 1], count[row] = name, largest + 1
                    failed = np.where(left & ~holds, place, failed)
                    place, left = (count[rows] + failed - 1) // 2, count[rows] < failed
                task.advance(len(rows))

    def _batch(self, rows: NDArray[Any], eps: NDArray[Any]) -> tuple[Tensor, Tensor, Threat]:
        device = self._like.device
        y = torch.tensor(self._cases.rows.number.to_numpy()[rows], device=device)
        return (
            self._cases.images(rows, device).to(self._like.dtype),
            y,
            Threat(torch.tensor(eps, device=device), self._norm),
        )

    def _bound(self, method: Callable[..., Tensor], rows: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
        return method(*self._batch(rows, self._grid[places])).cpu().numpy()

    def _branch(self, seconds: float, rows: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
        deadline = self._deadline.within(seconds)
        answer = self._prover.complete(*self._batch(rows, self._grid[places]), deadline)
        self._was_cut_short |= deadline.has_passed
        if answer.counterexample is not None:
            self.proofs.breaks[rows] = places
        return np.array([answer.bound])

    def _why_hopeless(self, stage: Stage, margins: NDArray[Any]) -> str:
        """Empty if it is not. Judged on the easiest cases: the images with the widest margins, at the smallest ε."""
        rows = self._open_rows()
        rows = rows[np.argsort(-margins[rows])[:_PILOT_IMAGES]]
        if not len(rows):
            return ""
        bounds = stage(rows, np.zeros(len(rows), int))
        if (bounds > -_HOPELESS * margins[rows]).any() or self._deadline.has_passed:
            return ""
        return (
            f"Bounds are hopeless for this network: at the smallest ε, a clean margin of {margins[rows[0]]:.3g} "
            f"is bounded by {bounds[0]:.1e}. Proofs need a small network, or one trained for them."
        )

    def _cross_check(self, witnesses: list[Witness], methods: dict[str, _Method]) -> None:
        """Bound some broken images. No bound may exceed the margin of the perturbation that broke the image."""
        if not witnesses:
            return
        rows, eps, points = zip(*witnesses, strict=True)
        x, y, threat = self._batch(np.array(rows), np.array(eps))
        prover, attacked, deadline = self._prover, torch.stack(points), self._deadline.within(self._deadline.left / 10)
        found = [method.bound(x, y, threat) for name, method in methods.items() if name not in ("linear", "optimised")]
        if "linear" in methods:
            found.append(prover.linear(x, y, threat, "optimised", deadline))
        bounds = torch.stack(found).amax(0)
        if (bounds > margin(Exact(self._model)(attacked), y)).any():
            # The model's own float32 rounding can do that much. In float64 it cannot.
            exact = margin(Exact(copy.deepcopy(self._model).double())(attacked.double()), y)
            if (bounds > exact + 1e-9).any():
                raise SoundnessError(
                    f"Bounds {bounds.tolist()} exceed attacked margins {exact.tolist()}. Please report this."
                )
