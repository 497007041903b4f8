"""Running attacks over an audit's images, and keeping what they find."""

import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from medrobust import parallel
from medrobust.attacks import ATTACKS, criteria
from medrobust.attacks.apgd import APGD
from medrobust.attacks.base import AttackOptions, AttackResult, FixedEpsilonAttack, MinimumNormAttack, ModelViews
from medrobust.attacks.universal import Universal
from medrobust.auditing.config import FIRST, FOLLOWING, AuditConfig
from medrobust.auditing.executor import BlockExecutor
from medrobust.auditing.stages.eps_search import find_breaks
from medrobust.auditing.stages.rounding import unrounded_margin
from medrobust.auditing.stages.starts import Starts
from medrobust.auditing.state import Example, Witness
from medrobust.devices import derived_seed, seeded
from medrobust.engine import Frozen
from medrobust.errors import InputError
from medrobust.models.margin import class_scores
from medrobust.oom import scaled_batch_size
from medrobust.progress import Task
from medrobust.threats import Threat

_BATCHES_FOR_UNIVERSAL = 8


class _Run(NamedTuple):
    """One attack over some of the ε. `Attacker.bracket` explains the fields."""

    title: str
    attack: FixedEpsilonAttack
    starts: Starts
    victim: ModelViews
    target: int | None
    places: range
    follows: bool
    every_eps: bool


@dataclass
class Attacker:
    model: nn.Module
    """The module behind `victim.reference`."""
    victim: ModelViews
    surrogate: Frozen | None
    settings: AuditConfig
    pieces: BlockExecutor
    like: Tensor
    """A batch of images, of the model's device and type."""
    task: Task

    def __post_init__(self) -> None:
        self.findings = self.pieces.findings
        self._share, self._runs = 0.0, Counter[str]()

    @property
    def batch_size(self) -> int:
        return scaled_batch_size(self.pieces.batch_size)

    def batch(self, rows: NDArray[Any]) -> tuple[Tensor, Tensor]:
        return self.findings.cases.batch(rows, self.like)

    def batches(self, rows: NDArray[Any]) -> Iterator[NDArray[Any]]:
        return (rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size))

    def threat(self, places: NDArray[Any]) -> Threat:
        return Threat(torch.tensor(self.findings.grid[places], device=self.like.device), self.settings.norm)

    def seed(self, title: str) -> int:
        """For the next run of an attack. Unlike the journal's seeds, it does not depend on the work before it."""
        self._runs[title] += 1
        return derived_seed(self.settings.seed, zlib.crc32(title.encode()), self._runs[title])

    def starts(self, title: str, attack: FixedEpsilonAttack) -> Starts:
        return Starts(attack, self.like, self.settings.norm, self.seed(title))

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
        self._share, done = parallel.world_size() * settings.passes(title) / max(1, len(rows)), self.task.done
        if name == "universal":
            self.pieces.once(partial(self._apply_universal, title, rows, target, self.seed(title)), rows)
        elif isinstance(attack := self._named(name), MinimumNormAttack):
            findings.stalls[title] = np.zeros(len(labels), bool)
            self.pieces.over(rows, partial(self._minimise, title, attack, target))
        else:
            # One step overshoots in a large ball, and costs little. So does PGD beside the rest of the ensemble.
            every_eps = name == "fgsm" or (settings.is_standard and title in FIRST)
            rows = findings.open_rows if follows else rows
            self.bracket(title, attack, rows, target, follows=follows, every_eps=every_eps)
        self.task.advance(done + settings.passes(title) - self.task.done)
        self._share = 0.0

    def bracket(
        self,
        title: str,
        attack: FixedEpsilonAttack,
        rows: NDArray[Any],
        target: int | None = None,
        *,
        follows: bool = True,
        every_eps: bool = False,
        place: int | None = None,
        view: Frozen | None = None,
    ) -> None:
        """Find where `attack` breaks these images. If it `follows` others, it starts just below their breaks.

        With `every_eps`, no survival stands for a smaller ε. With `place`, that ε alone is attacked.
        """
        findings = self.findings
        victim = self.victim if view is None else ModelViews(self.victim.reference, view, view)
        findings.breaks[title] = np.minimum(
            findings.breaks.get(title, findings.first_break), findings.first_break if follows else len(findings.grid)
        )
        findings.stalls.setdefault(title, np.zeros(len(findings.cases), bool))
        places = range(len(findings.grid)) if place is None else range(place, place + 1)
        run = _Run(title, attack, self.starts(title, attack), victim, target, places, follows, every_eps)
        self.pieces.over(rows, partial(self._bracket, run))

    def judge(self, title: str, rows: NDArray[Any], x: Tensor, y: Tensor, points: Tensor) -> None:
        """Keep those of the points that the model itself misclassifies."""
        margins, never = (
            criteria.untargeted(y).margin(self.victim.reference(points)),
            torch.zeros_like(y, dtype=torch.bool),
        )
        self.keep(title, rows, x, AttackResult(points, margins, never, never))

    def keep(self, title: str, rows: NDArray[Any], x: Tensor, outcome: AttackResult) -> NDArray[Any]:
        """Note the broken images. Returns the place of the smallest ε that holds each one's perturbation."""
        findings, broken = self.findings, outcome.broken.nonzero().squeeze(1)
        rows, x, points = rows[broken.cpu().numpy()], x[broken], outcome.points[broken]
        sizes = Threat(0, self.settings.norm).size(points.double() - x.double()).cpu().numpy()
        places = np.searchsorted(findings.grid, sizes)
        findings.distance[rows] = np.minimum(findings.distance[rows], sizes)
        findings.note_breaks(title, rows, places)
        self._excuse_rounding(rows, points, places)
        for number in np.flatnonzero(places < len(findings.grid)):
            row, radius, point = int(rows[number]), float(findings.grid[places[number]]), points[number]
            if findings.wants_witness(title):
                findings.witnesses.append(Witness(row, radius, _array(point), title))
            if point.dim() == 3 and len(point) in (1, 3) and findings.wants_example(row, radius):
                label = int(findings.cases.labels[row])
                example = Example(_array(x[number]), _array(point), radius, title, label, self.answer(point, label))
                findings.examples[label] = row, example
        return places

    def answer(self, attacked: Tensor, label: int) -> int:
        ranking = class_scores(self.victim.reference(attacked[None]))[0].argsort(descending=True).tolist()
        return next(int(number) for number in ranking if number != label)

    def _excuse_rounding(self, rows: NDArray[Any], points: Tensor, places: NDArray[Any]) -> None:
        """A proof is about exact arithmetic, so it yields to a break that only float32 makes. Others stop the run."""
        if len(clashes := np.flatnonzero(places < self.findings.proved[rows])):
            y = torch.tensor(self.findings.cases.labels[rows[clashes]], device=points.device)
            if (unrounded_margin(self.model, points[clashes.tolist()], y) > 0).all():
                self.findings.withdraw_proofs(rows[clashes])

    def _bracket(self, run: _Run, rows: NDArray[Any]) -> None:
        findings, breaks, places = self.findings, self.findings.breaks[run.title], run.places
        margins = torch.tensor(findings.margins[rows])
        if run.every_eps or len(places) == 1:
            slopes = torch.zeros_like(margins)
        elif run.follows:
            slopes = 1e-30 * margins
        else:
            slopes = self._slopes(rows)
        unfinished, probed = np.full(len(rows), len(findings.grid)), np.zeros(len(rows), bool)

        def probe(picked: Tensor, eps: Tensor) -> AttackResult:
            these = picked.numpy()
            x, y = self.batch(rows[these])
            threat = Threat(eps.to(x.device), self.settings.norm)
            start = run.starts(rows[these], x, threat)
            outcome = run.attack.run(run.victim, x, _goal(y, run.target), threat, stop_early=True, start=start)
            self.keep(run.title, rows[these], x, outcome)
            falling = np.where(
                outcome.unfinished.cpu(), np.searchsorted(findings.grid, eps.numpy()), len(findings.grid)
            )
            unfinished[these] = np.minimum(unfinished[these], falling)
            self.task.advance(0.9 * self._share * int((~probed[these]).sum()))
            probed[these] = True
            return outcome

        proved = findings.proved[rows] if run.follows else np.zeros(len(rows), int)
        known = torch.tensor(proved.clip(min=places.start) - 1), torch.tensor(breaks[rows].clip(max=places.stop))
        first, stalled = find_breaks(probe, torch.tensor(findings.grid), margins, slopes, self.batch_size, known)
        breaks[rows] = np.where(first.numpy() < places.stop, first.numpy(), breaks[rows])
        findings.stalls[run.title][rows] = stalled.numpy()
        if isinstance(run.attack, APGD):  # only it can tell
            findings.unfinished[rows] = unfinished

    def _named(self, name: str) -> Any:
        return ATTACKS[name].for_audit(AttackOptions(self.settings.steps, self.settings.random_start, self.surrogate))

    def _slopes(self, rows: NDArray[Any]) -> Tensor:
        """Each margin's first-order fall for each unit of ε."""
        ball, net = Threat(1.0, self.settings.norm), self.victim.fast
        batches = map(self.batch, self.batches(rows))
        return torch.cat([ball.dual_norm(criteria.untargeted(y).gradient(net, x)[1]) for x, y in batches]).cpu()

    def _minimise(self, title: str, attack: MinimumNormAttack, target: int | None, rows: NDArray[Any]) -> None:
        for these in self.batches(rows):
            x, y = self.batch(these)
            outcome = attack.run(self.victim, x, _goal(y, target), Threat(0, self.settings.norm))
            places, broken = self.keep(title, these, x, outcome), these[outcome.broken.cpu().numpy()]
            self.findings.breaks[title][broken] = places
            self.findings.stalls[title][these] = outcome.stalled.cpu().numpy()
            self.task.advance(self._share * len(these))

    def _apply_universal(self, title: str, rows: NDArray[Any], target: int | None, seed: int) -> None:
        """Each half of the patients is scored with the perturbation that was fitted on the other half."""
        findings = self.findings
        units, numbers = np.unique(findings.cases.rows.unit.to_numpy()[rows], return_inverse=True)
        if len(units) == 1:
            raise InputError("A universal perturbation needs two patients or images: one to fit on, one to score.")
        random = np.random.default_rng(seed)
        half = (random.permutation(len(units)) % 2 == 0)[numbers]
        for fitted, scored in ((rows[half], rows[~half]), (rows[~half], rows[half])) if len(units) else ():
            x, y = self.batch(random.permutation(fitted)[: _BATCHES_FOR_UNIVERSAL * self.batch_size])
            fit = partial(Universal().fit, self.victim.fast, x, _goal(y, target))
            for place, eps in enumerate(findings.grid):
                threat = Threat(float(eps), self.settings.norm)
                with seeded(seed, x.device):
                    given = fit(threat, min(64, self.batch_size))
                for these in self.batches(scored[findings.breaks[title][scored] > place]):
                    images, labels = self.batch(these)
                    outcome = given.run(self.victim, images, _goal(labels, target), threat, stop_early=True)
                    self.keep(title, these, images, outcome)
                    findings.breaks[title][these[outcome.broken.cpu().numpy()]] = place


def _goal(y: Tensor, target: int | None) -> criteria.Criterion:
    return criteria.untargeted(y) if target is None else criteria.targeted(torch.full_like(y, target))


def _array(image: Tensor) -> NDArray[Any]:
    return image.cpu().numpy().copy()
