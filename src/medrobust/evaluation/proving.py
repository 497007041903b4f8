"""Proving the images that no attack broke: from cheap to dear, within a time budget."""

import copy
from collections.abc import Callable
from contextlib import suppress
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
from medrobust.evaluation.findings import Findings, Proofs, Witness
from medrobust.models.margin import margin
from medrobust.progress import Progress, duration
from medrobust.threat import Threat

_PILOT_IMAGES = 2
_MOST_CHECKED = 8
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


class Cascade:
    def __init__(
        self, model: nn.Module, findings: Findings, norm: str, like: Tensor, budget: float, progress: Progress
    ) -> None:
        """`like` is a batch of images, of the model's device and type."""
        self._model, self._findings, self._grid, self._norm, self._like = model, findings, findings.grid, norm, like
        self._budget, self._left, self._progress = budget, budget, progress
        self._proofs = Proofs(np.full((len(findings.cases), len(self._grid)), "", "U9"))
        self._finished, self._checked, self._has_given_up = set[str](), 0, not budget
        if budget:
            findings.proofs = self._proofs
            try:
                self._prover = Prover(model, like)
            except UnboundableError as error:
                self._give_up(str(error))

    def run(self, *, cheap_only: bool) -> None:
        """Goes on from the last call. The cheap stages alone get at most half of the budget."""
        if self._has_given_up:
            return None
        self._deadline = Deadline(allowed := max(1e-3, self._left / 2 if cheap_only else self._left))
        seconds = self._prover.linear_seconds(self._like.device)
        methods = self._methods(seconds)
        fresh, self._checked = self._findings.witnesses[self._checked :][::-1], len(self._findings.witnesses)
        fresh.sort(key=lambda witness: self._proofs.by[witness.row, np.searchsorted(self._grid, witness.eps)] == "")
        self._cross_check(fresh[: min(_MOST_CHECKED, max(1, int(self._budget / 50 / seconds)))], methods)
        stages = {name: partial(self._bound, method.bound) for name, method in methods.items()}
        reasons = {
            name: self._why_hopeless(stages[name]) for name in stages if name not in {"optimised", *self._finished}
        }
        if not self._finished and all(reasons.values()):
            return self._give_up(list(reasons.values())[-1])

        batch = self._prover.batch_size(self._like.device)
        for name, stage in stages.items():
            if name not in self._finished and not (cheap_only and name in ("rub", "optimised")):
                if name == "linear" or not reasons.get(name):
                    self._sweep(
                        name, stage, int(np.clip(_SECONDS_PER_BATCH / (methods[name].seconds + 1e-9), 1, batch))
                    )
                self._finished |= set() if self._deadline.has_passed else {name}
        self._left -= allowed - max(0, self._deadline.left)
        if not cheap_only:
            self._finish(seconds, can_branch="linear" in stages)
        return None

    def _finish(self, seconds: float, *, can_branch: bool) -> None:
        limit, self._was_cut_short = _SECONDS_OF_FIRST_SEARCH, can_branch
        while self._was_cut_short and len(self._findings.open_rows) and not self._deadline.has_passed:
            self._was_cut_short = False
            self._sweep("branching", partial(self._branch, limit), 1)
            limit *= 4
        if left := len(self._findings.open_rows):
            if not can_branch:
                self._proofs.notes.append(f"A linear bound would take about {duration(seconds)} for each image.")
            if self._deadline.has_passed:
                note = f"The budget of {duration(self._budget)} ran out with {left} images open; --budget sets it."
                self._proofs.notes.append(note)

    def _give_up(self, reason: str) -> None:
        self._proofs.notes.append(reason)
        self._has_given_up = True

    def _methods(self, seconds: float) -> dict[str, _Method]:
        """Those that apply, cheapest first. `seconds` is the price of one linear bound."""
        prover = self._prover
        methods = {"interval": _Method(prover.interval, 0)}
        if prover.verifier is not None:
            methods["learned"] = _Method(prover.learned, 0)
        linear = partial(prover.linear, deadline=self._deadline)
        if seconds < self._budget / 4:
            methods["linear"] = _Method(partial(linear, slopes="crown"), seconds)
        if self._norm == "l1":
            with suppress(UnboundableError):
                methods["rub"] = _Method(prover.rub, Corners(prover.graph).work * _SECONDS_PER_CORNER_UNIT)
        if "linear" in methods:
            methods["optimised"] = _Method(partial(linear, slopes="optimised"), 5 * seconds)
        return methods

    def _sweep(self, name: str, stage: Stage, batch: int) -> None:
        """A proof at one ε holds at all smaller ones, so try each image's largest open ε, then bisect."""
        # In random order, so that a budget that runs out does not favour one class.
        everyone, count = np.random.default_rng(0).permutation(self._findings.open_rows), self._proofs.count
        with self._progress.task(f"Proving: {name}", len(everyone)) as task:
            for start in range(0, len(everyone), batch):
                rows = everyone[start : start + batch]
                failed = self._findings.first_break[rows]
                place, left = failed - 1, np.ones(len(rows), bool)
                while left.any():
                    if self._deadline.has_passed:
                        return
                    holds = np.zeros(len(rows), bool)
                    holds[left] = stage(rows[left], place[left]) > 0
                    for row, largest in zip(rows[holds], place[holds], strict=True):
                        self._proofs.by[row, count[row] : largest + 1], count[row] = name, largest + 1
                    failed = np.where(left & ~holds, place, failed)
                    place, left = (count[rows] + failed - 1) // 2, count[rows] < failed
                task.advance(len(rows))

    def _batch(self, rows: NDArray[Any], eps: NDArray[Any]) -> tuple[Tensor, Tensor, Threat]:
        threat = Threat(torch.tensor(eps, device=self._like.device), self._norm)
        return *self._findings.cases.batch(rows, self._like), threat

    def _bound(self, method: Callable[..., Tensor], rows: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
        return method(*self._batch(rows, self._grid[places])).cpu().numpy()

    def _branch(self, seconds: float, rows: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
        deadline = self._deadline.within(seconds)
        answer = self._prover.complete(*self._batch(rows, self._grid[places]), deadline)
        self._was_cut_short |= deadline.has_passed
        if answer.counterexample is not None:
            self._findings.note_breaks("branching", rows, places)
        return np.array([answer.bound])

    def _why_hopeless(self, stage: Stage) -> str:
        """Empty if it is not. Judged on the easiest cases: the images with the widest margins, at the smallest ε."""
        rows, margins = self._findings.open_rows, self._findings.margins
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
        rows, eps, points, _ = zip(*witnesses, strict=True)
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
