"""Running attacks over an audit's images, and keeping what they find."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust.attacks import ATTACKS, Descent, goals
from medrobust.attacks.auto_pgd import AutoPGD
from medrobust.attacks.borrowed import UNIVERSAL_STEPS, Given, Transfer, fit_universal
from medrobust.attacks.judging import Outcome, Victim, run_attack, run_minimiser
from medrobust.attacks.minimal import Minimiser
from medrobust.attacks.searching import Search
from medrobust.engine import Frozen
from medrobust.errors import InputError
from medrobust.evaluation.curve import find_breaks
from medrobust.evaluation.findings import Example, Findings, Witness
from medrobust.evaluation.settings import FOLLOWING, AuditSettings
from medrobust.models.margin import class_scores
from medrobust.progress import Task
from medrobust.threat import Threat

_WITNESSES_PER_ATTACK = 4
_BATCHES_FOR_UNIVERSAL = 8


@dataclass
class Attacker:
    victim: Victim
    surrogate: Frozen | None
    settings: AuditSettings
    findings: Findings
    like: Tensor
    """A batch of images, of the model's device and type."""
    batch_size: int
    task: Task

    def __post_init__(self) -> None:
        self.unfinished = np.zeros(len(self.findings.cases), bool)
        """Where the last APGD had not converged."""
        self._share = 0.0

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
        self._share, done = settings.passes(title) / max(1, len(rows)), self.task.done
        if name == "universal":
            self._apply_universal(title, rows, target)
        elif isinstance(attack := self._named(name), Minimiser):
            self._minimise(title, attack, rows, target)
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
        breaks = findings.breaks[title] = np.minimum(
            findings.breaks.get(title, findings.first_break), findings.first_break if follows else len(findings.grid)
        )
        margins = torch.tensor(findings.margins[rows])
        slopes = 1e-30 * margins if follows or len(findings.grid) == 1 else self._slopes(rows)
        survived = findings.proved[rows] - 1 if follows else np.full(len(rows), -1)
        unfinished = self.unfinished if isinstance(attack, AutoPGD) else self.unfinished.copy()  # only it can tell
        unfinished[rows], probed = False, np.zeros(len(rows), bool)

        def probe(picked: Tensor, eps: Tensor) -> Outcome:
            these = rows[picked.numpy()]
            x, y = self.batch(these)
            threat = Threat(eps.to(x.device), self.settings.norm)
            outcome = run_attack(attack, victim, x, _goal(y, target), threat, stop_early=True)
            self.keep(title, these, x, outcome, eps.numpy())
            unfinished[these] = np.where(outcome.broken.cpu(), unfinished[these], outcome.unfinished.cpu())
            self.task.advance(0.9 * self._share * int((~probed[picked.numpy()]).sum()))
            probed[picked.numpy()] = True
            return outcome

        known = torch.tensor(survived), torch.tensor(breaks[rows])
        first, stalled = find_breaks(probe, torch.tensor(findings.grid), margins, slopes, self.batch_size, known)
        breaks[rows] = first.numpy()
        findings.stalls.setdefault(title, np.zeros(len(breaks), bool))[rows] = stalled.numpy()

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
            witness = Witness(int(rows[number]), float(findings.grid[places[number]]), points[number], title)
            self._keep_example(witness, x[number])
            was_proved = findings.proofs is not None and findings.proofs.by[witness.row, places[number]] != ""
            if was_proved or sum(kept.by == title for kept in findings.witnesses) < _WITNESSES_PER_ATTACK:
                findings.witnesses.append(witness._replace(attacked=witness.attacked.clone()))

    def _named(self, name: str) -> Search | Minimiser:
        settings = self.settings
        if name != "transfer":
            return ATTACKS["bim" if name == "pgd" and not settings.random_start else name](settings.steps)
        assert self.surrogate
        return Transfer(self.surrogate, Descent(settings.steps, random_start=True))

    def _slopes(self, rows: NDArray[Any]) -> Tensor:
        """Each margin's first-order fall for each unit of ε."""
        ball, slopes = Threat(1.0, self.settings.norm), [self.like.new_zeros(0)]
        for x, y in map(self.batch, self.batches(rows)):
            slopes.append(ball.dual_norm(goals.mistake(y).descent(self.victim.fast, x)[1]))
        return torch.cat(slopes).cpu()

    def _minimise(self, title: str, attack: Minimiser, rows: NDArray[Any], target: int | None) -> None:
        stalls = self.findings.stalls[title] = np.zeros(len(self.findings.cases), bool)
        for these in self.batches(rows):
            x, y = self.batch(these)
            outcome = run_minimiser(attack, self.victim, x, _goal(y, target), self.settings.norm)
            self.keep(title, these, x, outcome)
            stalls[these] = outcome.stalled.cpu().numpy()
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

    def _keep_example(self, witness: Witness, clean: Tensor) -> None:
        """One image a class, at the smallest ε that broke it."""
        (row, eps, attacked, attack), examples = witness, self.findings.examples
        kept = examples.get(label := int(self.findings.cases.labels[row]))
        if clean.dim() == 3 and len(clean) in (1, 3) and (kept is None or (kept[0] == row and eps < kept[1].eps)):
            before, after = (image.cpu().numpy().copy() for image in (clean, attacked))
            examples[label] = row, Example(before, after, eps, attack, label, self.answer(attacked, label))

    def answer(self, attacked: Tensor, label: int) -> int:
        ranking = class_scores(self.victim.exact(attacked[None]))[0].argsort(descending=True).tolist()
        return next(int(number) for number in ranking if number != label)


def _goal(y: Tensor, target: int | None) -> goals.Goal:
    return goals.mistake(y) if target is None else goals.answer(torch.full_like(y, target))
