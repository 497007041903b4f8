"""Bounding images by one method after another, until a deadline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust.auditing.stages.attack import Attacker
from medrobust.bounds.bounded_model import BoundedModel
from medrobust.bounds.certifiers import Certifier, CompleteCertifier
from medrobust.deadline import Deadline
from medrobust.progress import Progress
from medrobust.threats import Threat

_SECONDS_OF_FIRST_SEARCH = 1.0
_SECONDS_PER_BATCH = 0.5

Stage = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]
"""(rows, each row's place in the list of ε) -> bounds."""


@dataclass
class Sweeps:
    prover: BoundedModel
    attacker: Attacker
    certifiers: dict[str, Certifier]
    """Those that apply, cheapest first."""
    threads: int
    deadline: Deadline
    progress: Progress

    def __post_init__(self) -> None:
        self.findings, self.like = self.attacker.findings, self.attacker.like
        self.norm = self.attacker.settings.norm

    def batch(self, rows: NDArray[Any], eps: NDArray[Any]) -> tuple[Tensor, Tensor, Threat]:
        threat = Threat(torch.tensor(eps, device=self.like.device), self.norm)
        return *self.findings.cases.batch(rows, self.like), threat

    def bound(self, name: str, rows: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
        x, y, threat = self.batch(rows, self.findings.grid[places])
        return self.certifiers[name].bound(self.prover, x, y, threat, self.deadline).cpu().numpy()

    def sweep(self, name: str, rows: NDArray[Any]) -> None:
        affordable = _SECONDS_PER_BATCH / (self.certifiers[name].seconds(self.prover, self.threads) + 1e-9)
        batch = int(np.clip(affordable, 1, self.certifiers[name].batch_size(self.prover)))
        self._sweep(name, partial(self.bound, name), rows, batch)

    def branch(self, name: str, certifier: CompleteCertifier, rows: NDArray[Any]) -> None:
        """A short search on each image, and then longer and longer ones on those that are left."""
        limit, self._was_cut_short = _SECONDS_OF_FIRST_SEARCH, True
        while self._was_cut_short and not self.deadline.tick():
            self._was_cut_short = False
            self._sweep(name, partial(self._search, name, certifier, limit), rows, 1)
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
                    if self.deadline.tick():
                        return
                    holds = np.zeros(len(rows), bool)
                    holds[left] = stage(rows[left], place[left]) > 0
                    for row, largest in zip(rows[holds], place[holds], strict=True):
                        findings.provers[row, count[row] : largest + 1], count[row] = name, largest + 1
                    failed = np.where(left & ~holds, place, failed)
                    failed = np.minimum(failed, findings.first_break[rows])  # a counterexample may fit a smaller ball
                    place, left = (count[rows] + failed - 1) // 2, count[rows] < failed
                task.advance(len(rows))

    def _search(
        self, name: str, certifier: CompleteCertifier, seconds: float, rows: NDArray[Any], places: NDArray[Any]
    ) -> NDArray[Any]:
        deadline = self.deadline.within(seconds * self.deadline.clock.units_per_second)
        x, y, threat = self.batch(rows, self.findings.grid[places])
        answer = certifier.search(self.prover, x, y, threat, deadline)
        self._was_cut_short |= not deadline.left
        if answer.counterexample is not None:
            self.attacker.judge(name, rows, x, y, answer.counterexample)
        return np.array([answer.bound])
