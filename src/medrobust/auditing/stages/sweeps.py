"""Bounding images by one method after another, until a deadline."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust.auditing.stages.attack import Attacker
from medrobust.bounds.certify import BoundedModel
from medrobust.bounds.graph.trace import UnboundableError
from medrobust.bounds.rub import Corners
from medrobust.deadline import Deadline
from medrobust.progress import Progress
from medrobust.threats import Threat

_SECONDS_OF_FIRST_SEARCH = 1.0
_SECONDS_PER_BATCH = 0.5
_SECONDS_PER_CORNER_UNIT = 3e-8

Stage = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]
"""(rows, each row's place in the list of ε) -> bounds."""


class Method(NamedTuple):
    bound: Callable[..., Tensor]
    """(x, y, threat) -> bounds."""
    seconds: float
    """Roughly, for each image."""


@dataclass
class Sweeps:
    prover: BoundedModel
    attacker: Attacker
    linear_seconds: float | None
    """The price of one linear bound. None if that is out of reach."""
    deadline: Deadline
    progress: Progress

    def __post_init__(self) -> None:
        prover, seconds = self.prover, self.linear_seconds
        self.findings, self.norm, self.like = self.attacker.findings, self.attacker.settings.norm, self.attacker.like
        self.methods = {"interval": Method(prover.interval, 0)}
        """Those that apply, cheapest first."""
        if prover.verifier is not None:
            self.methods["learned"] = Method(prover.learned, 0)
        linear = partial(prover.linear, deadline=self.deadline)
        if seconds is not None:
            self.methods["linear"] = Method(partial(linear, slopes="crown"), seconds)
        if self.norm == "l1":
            with suppress(UnboundableError):
                self.methods["rub"] = Method(prover.rub, Corners(prover.graph).work * _SECONDS_PER_CORNER_UNIT)
        if seconds is not None:
            self.methods["optimised"] = Method(partial(linear, slopes="optimised"), 5 * seconds)

    def batch(self, rows: NDArray[Any], eps: NDArray[Any]) -> tuple[Tensor, Tensor, Threat]:
        threat = Threat(torch.tensor(eps, device=self.like.device), self.norm)
        return *self.findings.cases.batch(rows, self.like), threat

    def bound(self, name: str, rows: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
        return self.methods[name].bound(*self.batch(rows, self.findings.grid[places])).cpu().numpy()

    def sweep(self, name: str, rows: NDArray[Any]) -> None:
        affordable = _SECONDS_PER_BATCH / (self.methods[name].seconds + 1e-9)
        batch = int(np.clip(affordable, 1, self.prover.batch_size(self.like.device)))
        self._sweep(name, partial(self.bound, name), rows, batch)

    def branch(self, rows: NDArray[Any]) -> None:
        """A short search on each image, and then longer and longer ones on those that are left."""
        limit, self._was_cut_short = _SECONDS_OF_FIRST_SEARCH, True
        while self._was_cut_short and not self.deadline.has_passed:
            self._was_cut_short = False
            self._sweep("branching", partial(self._search, limit), rows, 1)
            limit *= 4

    def _sweep(self, name: str, stage: Stage, everyone: NDArray[Any], batch: int) -> None:
        """A proof at one ε holds at all smaller ones, so try each image's largest open ε, then bisect."""
        findings, count = self.findings, self.findings.proved
        everyone = everyone[count[everyone] < findings.first_break[everyone]]
        assert findings.provers is not None
        with self.progress.task(f"Proving: {name}", len(everyone)) as task:
            for start in range(0, len(everyone), batch):
                rows = everyone[start : start + batch]
                failed = findings.first_break[rows]
                place, left = failed - 1, np.ones(len(rows), bool)
                while left.any():
                    if self.deadline.has_passed:
                        return
                    holds = np.zeros(len(rows), bool)
                    holds[left] = stage(rows[left], place[left]) > 0
                    for row, largest in zip(rows[holds], place[holds], strict=True):
                        findings.provers[row, count[row] : largest + 1], count[row] = name, largest + 1
                    failed = np.where(left & ~holds, place, failed)
                    failed = np.minimum(failed, findings.first_break[rows])  # a counterexample may fit a smaller ball
                    place, left = (count[rows] + failed - 1) // 2, count[rows] < failed
                task.advance(len(rows))

    def _search(self, seconds: float, rows: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
        deadline = self.deadline.within(seconds)
        x, y, threat = self.batch(rows, self.findings.grid[places])
        answer = self.prover.complete(x, y, threat, deadline)
        self._was_cut_short |= not deadline.left
        if answer.counterexample is not None:
            self.attacker.judge("branching", rows, x, y, answer.counterexample)
        return np.array([answer.bound])
