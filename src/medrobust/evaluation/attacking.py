"""Running attacks over an audit's images, and keeping what they find."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust import ranks
from medrobust.attacks import ATTACKS, Descent, goals
from medrobust.attacks.auto_pgd import AutoPGD
from medrobust.attacks.borrowed import UNIVERSAL_STEPS, Given, Transfer, fit_universal
from medrobust.attacks.judging import Outcome, Victim, run_attack, run_minimiser
from medrobust.attacks.minimal import Minimiser
from medrobust.attacks.searching import Search
from medrobust.engine import Frozen
from medrobust.errors import InputError
from medrobust.evaluation.curve import find_breaks
from medrobust.evaluation.findings import Example, Witness
from medrobust.evaluation.pieces import Pieces
from medrobust.evaluation.settings import FOLLOWING, AuditSettings
from medrobust.memory import fitting
from medrobust.models.margin import class_scores
from medrobust.progress import Task
from medrobust.threat import Threat

_BATCHES_FOR_UNIVERSAL = 8


@dataclass
class Attacker:
    victim: Victim
    surrogate: Frozen | None
    settings: AuditSettings
    pieces: Pieces
    like: Tensor
    """A batch of images, of the model's device and type."""
    task: Task

    def __post_init__(self) -> None:
        self.findings = self.pieces.findings
        self._share = 0.0

    @property
    def batch_size(self) -> int:
        return fitting(self.pieces.batch_size)

    def batch(self, rows: NDArray[Any]) -> tuple[Tensor, Tensor]:
        return self.findings.cases.batch(rows, self.like)

    def batches(self, rows: NDArray[Any]) -> Iterator[NDArray[Any]]:
        return (rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size))

    def threat(self, places: NDArray[Any]) -> Threat:
        return Threat(torch.tensor(self.findings.grid[places], device=self.like.device), self.settings.norm)

    def run(self, title: str) -> None:
        """One of the audit's attacks, by its name and any `:CLASS`."""
        findings, settings, (name, _, aim) = self.findings, self.settings, title.partition(":")
        classes, labels = findings.cases.classes or (), findings.cases.labels
        if aim and aim not in classes:
            raise InputError(f"The attack {title} aims at {aim!r}, which is not one of: {', '.join(classes)}.")
        target = classes.index(aim) if aim else None
        rows = np.flatnonzero((findings.margins > 0) & (labels != target))
        follows = settings.is_standard and title in FOLLOWING
        findings.breaks[title] = (
            findings.first_break.copy() if follows else np.where(findings.margins > 0, len(findings.grid), 0)
        )
        self._share, done = ranks.count() * settings.passes(title) / max(1, len(rows)), self.task.done
        if name == "universal":
            self.pieces.once(partial(self._apply_universal, title, rows, target), rows)
        elif isinstance(attack := self._named(name), Minimiser):
            findings.stalls[title] = np.zeros(len(labels), bool)
            self.pieces.over(rows, partial(self._minimise, title, attack, target))
        else:
            self.bracket(title, attack, findings.open_rows if follows else rows, target, follows=follows)
        self.task.advance(done + settings.passes(title) - self.task.done)
        self._share = 0.0

    def bracket(
        self,
        title: str,
        attack: Search,
        rows: NDArray[Any],
        target: int | None = None,
        *,
        follows: bool = True,
        view: Frozen | None = None,
    ) -> None:
        """Find where `attack` breaks these images. If it `follows` others, it starts just below their breaks."""
        findings = self.findings
        victim = self.victim if view is None else Victim(self.victim.exact, view, view)
        findings.breaks[title] = np.minimum(
            findings.breaks.get(title, findings.first_break), findings.first_break if follows else len(findings.grid)
        )
        findings.stalls.setdefault(title, np.zeros(len(findings.cases), bool))
        self.pieces.over(rows, partial(self._bracket, title, attack, victim, target, follows))

    def keep(
        self, title: str, rows: NDArray[Any], x: Tensor, outcome: Outcome, eps: NDArray[Any] | None = None
    ) -> None:
        """Note the broken images. Without `eps`, each counts from the smallest ε that holds its perturbation."""
        findings, broken = self.findings, outcome.broken.nonzero().squeeze(1)
        rows, x, points = rows[broken.cpu().numpy()], x[broken], outcome.points[broken]
        sizes = Threat(0, self.settings.norm).size(points.double() - x.double()).cpu().numpy()
        places = np.searchsorted(findings.grid, sizes if eps is None else eps[broken.cpu().numpy()])
        findings.distance[rows] = np.minimum(findings.distance[rows], sizes)
        findings.note_breaks(title, rows, places)
        if eps is None and title in findings.breaks:
            findings.breaks[title][rows] = np.minimum(findings.breaks[title][rows], places)
        for number in np.flatnonzero(places < len(findings.grid)):
            row, radius, point = int(rows[number]), float(findings.grid[places[number]]), points[number]
            if findings.wants_witness(row, radius, title):
                findings.witnesses.append(Witness(row, radius, _array(point), title))
            if point.dim() == 3 and len(point) in (1, 3) and findings.wants_example(row, radius):
                label = int(findings.cases.labels[row])
                example = Example(_array(x[number]), _array(point), radius, title, label, self.answer(point, label))
                findings.examples[label] = row, example

    def answer(self, attacked: Tensor, label: int) -> int:
        ranking = class_scores(self.victim.exact(attacked[None]))[0].argsort(descending=True).tolist()
        return next(int(number) for number in ranking if number != label)

    def _bracket(
        self, title: str, attack: Search, victim: Victim, target: int | None, follows: bool, rows: NDArray[Any]
    ) -> None:
        findings, breaks = self.findings, self.findings.breaks[title]
        margins = torch.tensor(findings.margins[rows])
        slopes = 1e-30 * margins if follows or len(findings.grid) == 1 else self._slopes(rows)
        survived = findings.proved[rows] - 1 if follows else np.full(len(rows), -1)
        unfinished, probed = np.zeros(len(rows), bool), np.zeros(len(rows), bool)

        def probe(picked: Tensor, eps: Tensor) -> Outcome:
            these = picked.numpy()
            x, y = self.batch(rows[these])
            threat = Threat(eps.to(x.device), self.settings.norm)
            outcome = run_attack(attack, victim, x, _goal(y, target), threat, stop_early=True)
            self.keep(title, rows[these], x, outcome, eps.numpy())
            unfinished[these] = np.where(outcome.broken.cpu(), unfinished[these], outcome.unfinished.cpu())
            self.task.advance(0.9 * self._share * int((~probed[these]).sum()))
            probed[these] = True
            return outcome

        known = torch.tensor(survived), torch.tensor(breaks[rows])
        first, stalled = find_breaks(probe, torch.tensor(findings.grid), margins, slopes, self.batch_size, known)
        breaks[rows], findings.stalls[title][rows] = first.numpy(), stalled.numpy()
        if isinstance(attack, AutoPGD):  # only it can tell
            findings.unfinished[rows] = unfinished

    def _named(self, name: str) -> Search | Minimiser:
        settings = self.settings
        if name != "transfer":
            return ATTACKS["bim" if name == "pgd" and not settings.random_start else name](settings.steps)
        assert self.surrogate
        return Transfer(self.surrogate, Descent(settings.steps, random_start=True))

    def _slopes(self, rows: NDArray[Any]) -> Tensor:
        """Each margin's first-order fall for each unit of ε."""
        ball, net = Threat(1.0, self.settings.norm), self.victim.fast
        batches = map(self.batch, self.batches(rows))
        return torch.cat([ball.dual_norm(goals.mistake(y).descent(net, x)[1]) for x, y in batches]).cpu()

    def _minimise(self, title: str, attack: Minimiser, target: int | None, rows: NDArray[Any]) -> None:
        for these in self.batches(rows):
            x, y = self.batch(these)
            outcome = run_minimiser(attack, self.victim, x, _goal(y, target), self.settings.norm)
            self.keep(title, these, x, outcome)
            self.findings.stalls[title][these] = outcome.stalled.cpu().numpy()
            self.task.advance(self._share * len(these))

    def _apply_universal(self, title: str, rows: NDArray[Any], target: int | None) -> None:
        """Each half of the patients is scored with the perturbation that was fitted on the other half."""
        findings = self.findings
        units, numbers = np.unique(findings.cases.rows.unit.to_numpy()[rows], return_inverse=True)
        if len(units) == 1:
            raise InputError("A universal perturbation needs two patients or images: one to fit on, one to score.")
        half = (torch.randperm(len(units)).numpy() % 2 == 0)[numbers]
        for fitted, scored in ((rows[half], rows[~half]), (rows[~half], rows[half])) if len(units) else ():
            x, y = self.batch(fitted[torch.randperm(len(fitted)).numpy()[: _BATCHES_FOR_UNIVERSAL * self.batch_size]])
            fit = partial(fit_universal, self.victim.fast, x, _goal(y, target))
            for place, eps in enumerate(findings.grid):
                threat = Threat(float(eps), self.settings.norm)
                given = Given(fit(threat, UNIVERSAL_STEPS, min(64, self.batch_size)))
                for these in self.batches(scored[findings.breaks[title][scored] > place]):
                    images, labels = self.batch(these)
                    outcome = run_attack(given, self.victim, images, _goal(labels, target), threat, stop_early=True)
                    self.keep(title, these, images, outcome, np.full(len(these), eps))
                    findings.breaks[title][these[outcome.broken.cpu().numpy()]] = place


def _goal(y: Tensor, target: int | None) -> goals.Goal:
    return goals.mistake(y) if target is None else goals.answer(torch.full_like(y, target))


def _array(image: Tensor) -> NDArray[Any]:
    return image.cpu().numpy().copy()
