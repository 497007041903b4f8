"""Proving the images that no attack broke: from cheap to dear, within a budget."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from medrobust.auditing.stages.attack import Attacker
from medrobust.auditing.stages.rounding import unrounded_margin
from medrobust.auditing.stages.sweeps import Sweeps
from medrobust.auditing.state import SoundnessError, Witness
from medrobust.bounds.bounded_model import BoundedModel
from medrobust.bounds.certifiers import CompleteCertifier, audit_certifiers
from medrobust.bounds.graph.trace import UnboundableError
from medrobust.engine import Exact
from medrobust.models.margin import margin
from medrobust.progress import Progress, duration
from medrobust.threats import Threat

__all__ = ["Cascade", "SoundnessError"]

_PILOT_IMAGES = 2
_MOST_CHECKED = 8
_HOPELESS = 10  # a bound this many clean margins below zero
# A block cannot pass what it leaves of its share on to another, so none is small.
_LEAST_SECONDS_PER_BLOCK = 30
_LEAST_IMAGES_PER_BLOCK = 16


class Cascade:
    def __init__(self, model: nn.Module, attacker: Attacker, progress: Progress) -> None:
        """`attacker` judges and keeps the counterexamples that branching finds."""
        pieces, settings, like = attacker.pieces, attacker.settings, attacker.like
        self._model, self._pieces, self._findings = model, pieces, (findings := pieces.findings)
        self._budget = budget = settings.budget_for(len(findings.cases))
        self._left, self._finished, self._checked = budget.seconds, set[str](), 0
        self._has_given_up = not budget.seconds
        if self._has_given_up:
            return
        prover, self._linear_seconds = BoundedModel(model, like), 1.0
        certifiers = audit_certifiers(prover, Threat(settings.eps[-1], settings.norm))
        findings.provers = np.full((len(findings.cases), len(findings.grid)), "", f"U{max([9, *map(len, certifiers)])}")
        try:
            _ = prover.graph
        except UnboundableError as error:
            findings.proof_notes.append(str(error))
            self._has_given_up, self._can_branch = not certifiers, True
        else:
            self._linear_seconds = pieces.once(lambda: prover.crown_seconds(budget.threads))
            self._can_branch = self._linear_seconds < budget.seconds / 4
        self._certifiers = {name: c for name, c in certifiers.items() if self._can_branch or not c.needs_crown}
        self._sweeps = partial(Sweeps, prover, attacker, self._certifiers, budget.threads, progress=progress)

    def run(self, *, cheap_only: bool) -> None:
        """Goes on from the last call. The cheap stages alone get at most half of the budget."""
        if self._has_given_up:
            return
        findings, allowed = self._findings, max(1e-3, self._left / 2 if cheap_only else self._left)
        fresh, self._checked = findings.witnesses[self._checked :], len(findings.witnesses)
        reasons, spent = self._pieces.once(partial(self._pilot, fresh, allowed))
        certifiers = self._certifiers
        hopeless, dear = (
            [reasons[n] for n in reasons if certifiers[n].is_piloted],
            {n for n in reasons if not certifiers[n].is_cheap},
        )
        if not self._finished and hopeless and all(hopeless):
            self._give_up(hopeless[-1])
            return
        names = [
            n for n in reasons if (certifiers[n].runs_if_hopeless or not reasons[n]) and not (cheap_only and n in dear)
        ]

        # In random order, so that a budget that runs out does not favour one class.
        rows, allowed = np.random.default_rng(0).permutation(findings.open_rows), max(0, allowed - spent)
        least = max(_LEAST_SECONDS_PER_BLOCK, 4 * self._linear_seconds * self._can_branch)
        blocks = np.array_split(rows, max(1, min(len(rows) // _LEAST_IMAGES_PER_BLOCK, int(allowed / least))))
        share, branches = allowed / len(blocks), not cheap_only
        finished, spends = zip(*self._pieces.each(partial(self._prove, names, branches, share), blocks), strict=True)
        self._finished |= set(reasons).difference(names, dear) | set(names).intersection(*finished)
        self._left -= spent + sum(min(share, spend) for spend in spends)

        if not cheap_only and (left_open := len(findings.open_rows)):
            if not self._can_branch:
                price = duration(self._linear_seconds)
                findings.proof_notes.append(f"A linear bound would take about {price} for each image.")
            if max(spends) >= share:
                findings.proof_notes.append(self._budget.ran_out(left_open))

    def _give_up(self, reason: str) -> None:
        self._findings.proof_notes.append(reason)
        self._has_given_up = True

    def _prove(self, names: list[str], branches: bool, seconds: float, rows: NDArray[Any]) -> tuple[list[str], float]:
        """Returns the methods that got through all the images, and what it spent."""
        sweeps, finished = self._sweeps(deadline := self._budget.deadline(seconds)), []
        for name in names:
            sweeps.sweep(name, rows)
            if deadline.left:
                finished.append(name)
        for name, certifier in self._certifiers.items():
            if branches and isinstance(certifier, CompleteCertifier):
                sweeps.branch(name, certifier, rows)
        return finished, deadline.spent / deadline.clock.units_per_second

    def _pilot(self, witnesses: list[Witness], seconds: float) -> tuple[dict[str, str], float]:
        """For each method that is still to run, why it is hopeless, or "". Also what finding that out has cost."""
        sweeps = self._sweeps(self._budget.deadline(seconds))
        witnesses = witnesses[::-1]  # the latest attacks are the strongest
        if witnesses := witnesses[: int(np.clip(self._budget.seconds / 50 / self._linear_seconds, 1, _MOST_CHECKED))]:
            self._cross_check(sweeps, witnesses)
        names = [
            n for n, c in self._certifiers.items() if n not in self._finished and not isinstance(c, CompleteCertifier)
        ]
        reasons = {
            name: self._why_hopeless(sweeps, name) if self._certifiers[name].is_piloted else "" for name in names
        }
        return reasons, sweeps.deadline.spent / sweeps.deadline.clock.units_per_second

    def _why_hopeless(self, sweeps: Sweeps, name: str) -> str:
        """Judged on the easiest cases: the images with the widest margins, at the smallest ε."""
        rows, margins = self._findings.open_rows, self._findings.margins
        rows = rows[np.argsort(-margins[rows])[:_PILOT_IMAGES]]
        if not len(rows):
            return ""
        bounds = sweeps.bound(name, rows, np.zeros(len(rows), int))
        if (bounds > -_HOPELESS * margins[rows]).any() or not sweeps.deadline.left:
            return ""
        return (
            f"Bounds are hopeless for this network: at the smallest ε, a clean margin of {margins[rows[0]]:.3g} "
            f"is bounded by {bounds[0]:.1e}. Proofs need a small network, or one trained for them."
        )

    def _cross_check(self, sweeps: Sweeps, witnesses: list[Witness]) -> None:
        """Bound some broken images. No bound may exceed the margin of the perturbation that broke the image."""
        rows, eps, points, _ = zip(*witnesses, strict=True)
        x, y, threat = sweeps.batch(np.array(rows), np.array(eps))
        attacked, deadline = torch.from_numpy(np.stack(points)).to(x.device), sweeps.deadline
        checked = [certifier for certifier in self._certifiers.values() if certifier.is_cross_checked]
        found = [c.bound(sweeps.prover, x, y, threat, deadline.within(deadline.left / 10)) for c in checked]
        if not found:
            return
        bounds = torch.stack(found).amax(0)
        if (bounds > margin(Exact(self._model)(attacked), y)).any():
            # The model's own float32 rounding can do that much. In float64 it cannot.
            exact = unrounded_margin(self._model, attacked, y)
            if (bounds > exact + 1e-9).any():
                raise SoundnessError(
                    f"Bounds {bounds.tolist()} exceed attacked margins {exact.tolist()}. Please report this."
                )
