"""Attacking one model on its test images."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from medrobust.attacks import ATTACKS, Descent
from medrobust.attacks.judging import Outcome, run_attack
from medrobust.devices import seeded
from medrobust.engine import Exact, Freezer, Frozen
from medrobust.errors import InputError, require_choice, require_positive
from medrobust.evaluation.cases import Cases
from medrobust.evaluation.curve import find_breaks
from medrobust.evaluation.proving import Cascade, Proofs, Witness
from medrobust.evaluation.smoothing import smooth_cases
from medrobust.models.margin import class_scores, margin
from medrobust.progress import Progress, Task
from medrobust.threat import Threat, parse_eps

_BATCH_PIXELS = {"cpu": 16 * 224**2, "cuda": 128 * 224**2}
_BATCHES_IN_MEMORY = 16
_WITNESSES = 8


@dataclass(frozen=True)
class AuditSettings:
    eps: Sequence[float]
    norm: str = "linf"
    attacks: Sequence[str] = ("fgsm", "pgd")
    steps: int = 10
    random_start: bool = True
    batch_size: int | None = None
    seed: int = 0
    fast: bool = True
    budget: float | None = None
    """Seconds for proofs. None goes by the number of images."""
    smooth: float | None = None
    smooth_samples: int = 1000

    def __post_init__(self) -> None:
        # ε = 0 is the clean test, which every audit has.
        object.__setattr__(self, "eps", tuple(sorted({parse_eps(eps) for eps in self.eps} - {0.0})))
        object.__setattr__(self, "attacks", tuple(dict.fromkeys(self.attacks)))
        if not self.eps or not self.attacks:
            raise InputError("An audit needs at least one attack, and one ε above zero.")
        Threat(self.eps[-1], self.norm).require_plausible()
        require_positive(number_of_steps=self.steps, batch_size=self.batch_size)
        require_positive(budget=self.budget or None, noise_size=self.smooth, number_of_samples=self.smooth_samples)
        for name in self.attacks:
            require_choice("attack", name, ATTACKS)

    def seconds_for_proofs(self, images: int) -> float:
        return max(30.0, 0.1 * images) if self.budget is None else self.budget

    def attack(self, name: str) -> Descent:
        return ATTACKS["bim" if name == "pgd" and not self.random_start else name](self.steps)


class Example(NamedTuple):
    """A broken image, for the report. Classes are by number."""

    clean: NDArray[Any]
    attacked: NDArray[Any]
    eps: float
    attack: str
    label: int
    answer: int


@dataclass
class Findings:
    cases: Cases
    predictions: NDArray[Any]
    margins: NDArray[Any]
    breaks: dict[str, NDArray[Any]]
    """For each attack, the index of each image's smallest breaking ε, or the number of ε."""
    stalled: NDArray[Any]
    examples: dict[int, tuple[int, Example]] = field(default_factory=dict)
    """For each class, the first of its images to be broken, by row."""
    witnesses: list[Witness] = field(default_factory=list)
    """A few perturbations, to check the bounds against."""
    proofs: Proofs | None = None
    smoothing: pd.DataFrame | None = None
    seconds: float = 0

    @property
    def first_break(self) -> NDArray[Any]:
        return self.proofs.breaks if self.proofs else np.stack(list(self.breaks.values())).min(0)


def audit_model(
    model: nn.Module, cases: Cases, settings: AuditSettings, device: torch.device, progress: Progress, title: str
) -> Findings:
    started = time.perf_counter()
    if any(tensor.device != device for tensor in [*model.parameters(), *model.buffers()]):
        model = copy.deepcopy(model).to(device)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    if dtype not in (torch.float32, torch.float64):
        raise InputError(f"The model is in {dtype}, which rounds a small perturbation away. Audit model.float().")

    sample = cases.images(slice(2), device).to(dtype)
    try:
        outputs = class_scores(Exact(model)(sample)).shape[1]
    except RuntimeError as error:
        raise InputError(f"The model fails on images of shape {tuple(sample.shape[1:])}: {error}") from error
    cases = cases.named(outputs)
    count = len(cases)
    batch_size = settings.batch_size or int(np.clip(_BATCH_PIXELS[device.type] // sample[0, 0].numel(), 1, 256))
    passes = sum(settings.attack(name).passes for name in settings.attacks) * count / batch_size
    breaks = {name: np.zeros(count, int) for name in settings.attacks}
    findings = Findings(cases, np.zeros(count, int), np.zeros(count), breaks, np.zeros(count, bool))

    freezer = Freezer(fast=settings.fast, planned_passes=passes)
    with (
        seeded(settings.seed, device),
        torch.inference_mode(False),
        torch.no_grad(),
        freezer.freeze(model, cases.images(slice(batch_size), device).to(dtype)) as fast,
        progress.task(title, count) as task,
    ):
        auditor = _Auditor(Exact(model), fast, settings, batch_size, findings, task)
        for start in range(0, count, batch_size * _BATCHES_IN_MEMORY):
            block = slice(start, start + batch_size * _BATCHES_IN_MEMORY)
            auditor.audit(block, cases.images(block, device).to(dtype))

    with seeded(settings.seed, device), torch.inference_mode(False), torch.no_grad():
        if budget := settings.seconds_for_proofs(count):
            cascade = Cascade(model, cases, np.array(settings.eps), settings.norm, findings.first_break, sample)
            findings.proofs = cascade.run(findings.margins, findings.witnesses, budget, progress)
        if sigma := settings.smooth:
            findings.smoothing = smooth_cases(
                model, cases, sample, sigma, settings.smooth_samples, settings.seed, progress
            )
    findings.seconds = time.perf_counter() - started
    return findings


@dataclass
class _Auditor:
    exact: Exact
    fast: Frozen
    settings: AuditSettings
    batch_size: int
    findings: Findings
    task: Task

    def audit(self, block: slice, x: Tensor) -> None:
        findings, threat = self.findings, Threat(1.0, self.settings.norm)
        y = torch.tensor(findings.cases.rows.number.to_numpy()[block], device=x.device)
        scores = torch.cat([class_scores(self.exact(batch)) for batch in x.split(self.batch_size)])
        margins = margin(scores, y).cpu()
        findings.predictions[block] = scores.argmax(1).cpu().numpy()
        findings.margins[block] = margins.numpy()

        slopes = torch.zeros_like(margins)
        grid = torch.tensor(self.settings.eps, dtype=torch.float64)
        if len(grid) > 1 and (margins > 0).any():
            for rows in (margins > 0).nonzero().squeeze(1).split(self.batch_size):
                slopes[rows] = threat.dual_norm(self.fast.gradient(margin, x[rows], y[rows])[1]).cpu()

        total = sum(self.settings.attack(name).passes for name in self.settings.attacks)
        for name in self.settings.attacks:
            weight = self.settings.attack(name).passes / total
            pending = torch.ones(len(x))
            probe = partial(self._probe, name, block.start, x, y, pending, weight)
            first, stalled = find_breaks(probe, grid, margins, slopes, self.batch_size)
            findings.breaks[name][block] = first.numpy()
            findings.stalled[block] |= stalled.numpy()
            self.task.advance(weight * float(pending.sum()))

    def _probe(
        self, name: str, offset: int, x: Tensor, y: Tensor, pending: Tensor, weight: float, rows: Tensor, eps: Tensor
    ) -> Outcome:
        x, y, threat = x[rows], y[rows], Threat(eps.to(x.device), self.settings.norm)
        outcome = run_attack(self.settings.attack(name), self.exact, self.fast, x, y, threat, stop_early=True)
        for place in outcome.broken.nonzero().squeeze(1).tolist():
            witness = Witness(offset + int(rows[place]), float(eps[place]), outcome.points[place].clone())
            self._keep_example(name, witness.row, x[place], witness.attacked, witness.eps)
            if len(self.findings.witnesses) < _WITNESSES:
                self.findings.witnesses.append(witness)
        # How many attacks an image will need is not known, so each one counts for most of what is left of it.
        self.task.advance(weight * 0.6 * float(pending[rows].sum()))
        pending[rows] *= 0.4
        return outcome

    def _keep_example(self, attack: str, row: int, clean: Tensor, attacked: Tensor, eps: float) -> None:
        """One image a class, at the smallest ε that broke it."""
        examples, label = self.findings.examples, int(self.findings.cases.rows.number[row])
        kept = examples.get(label)
        if clean.dim() == 3 and len(clean) in (1, 3) and (kept is None or (kept[0] == row and eps < kept[1].eps)):
            ranking = class_scores(self.exact(attacked[None]))[0].argsort(descending=True).tolist()
            answer = next(number for number in ranking if number != label)
            before, after = (image.cpu().numpy().copy() for image in (clean, attacked))
            examples[label] = row, Example(before, after, eps, attack, label, answer)
