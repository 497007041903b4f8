"""The audit's checks on its own attacks, and the harder attacks that follow when one fails."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from medrobust.attacks.apgd import APGD
from medrobust.attacks.base import FixedEpsilonAttack, ModelViews
from medrobust.attacks.bpda import BPDA
from medrobust.attacks.criteria import Criterion, untargeted
from medrobust.attacks.eot import EOT
from medrobust.attacks.fmn import FMN
from medrobust.attacks.pgd import PGD
from medrobust.attacks.square import RandomNoise, Square
from medrobust.attacks.state import SearchResult
from medrobust.auditing.stages.attack import Attacker
from medrobust.engine import Frozen
from medrobust.metrics.classification import has_collapsed
from medrobust.threats import Threat, ThreatModel

TITLE = "escalated"
CHECK = "self-check"
_SAMPLE = (6, 16)  # a tenth of the images, within these
_BLIND = ("square", "universal", "transfer")
# A working gradient attack loses to a blind one on hardly any image, and by little.
_MOST_LOSSES = 0.25
_CLEAR_LOSS = 0.1
# Images on which APGD does not converge are lost, which errs against the model. More than these, both in number and
# as a share of all, cast doubt on the other images too.
_FEW_UNFINISHED = 5
_MOST_UNFINISHED = 0.1
_LONG_STEPS = 400
_CONTINUATIONS = 3
_STARTS_WHEN_MASKED = 5


class _ContinuedAutoPGD(APGD):
    """Where it is still gaining at its end, it goes on from its best point. A fresh start would lose that progress."""

    def search(
        self, net: Frozen, start: Tensor, x: Tensor, goal: Criterion, threat: ThreatModel, *, stop_early: bool
    ) -> SearchResult:
        attempt, onward = super().search(net, start, x, goal, threat, stop_early=stop_early), APGD(is_one_run=True)
        for _ in range(_CONTINUATIONS):
            if not len(rows := (attempt.unfinished & (attempt.least_margin > 0)).nonzero().squeeze(1)):
                break
            more = onward.search(
                net, attempt.points[rows], x[rows], goal.select(rows), threat.select(rows), stop_early=stop_early
            )
            attempt.points[rows], attempt.least_margin[rows] = more.points, more.least_margin
            attempt.unfinished[rows] = more.unfinished
        return attempt


@dataclass
class Escalation:
    attacker: Attacker
    logits: nn.Module

    def run(self, *, is_masked: bool) -> None:
        attacker, findings = self.attacker, self.attacker.findings
        if is_masked and "apgd" not in findings.breaks:  # a few steps are not enough on a gradient that is made up
            attacker.bracket(TITLE, APGD(), findings.open_rows)
        for _ in range(_STARTS_WHEN_MASKED * (is_masked and attacker.settings.is_standard)):
            # APGD goes by the margin, which a saturated output holds flat. These steps shrink whatever it does.
            attacker.bracket(TITLE, PGD(100, random_start=True), findings.open_rows)
        own = [stalls for title, stalls in findings.stalls.items() if title not in _BLIND and ":" not in title]
        stalled = np.all(own, 0) if own else findings.stalls.get("transfer", np.zeros(len(findings.cases), bool))
        if "apgd" in findings.stalls:
            stalled = findings.stalls["apgd"]
        unfinished, open_rows = findings.unfinished.copy(), findings.open_rows
        if not len(open_rows):
            return
        symptom = (self._square_won() or self._first_symptom()) if own else ""
        if symptom:
            findings.notes.append(f"{symptom} So every survivor was attacked harder.")
        elif stalled[open_rows].any():
            findings.notes.append(f"{stalled[open_rows].sum()} images gave no gradient, and were attacked harder.")
        suspects = findings.all_rows if symptom else np.flatnonzero(stalled)
        for place in range(len(findings.grid)):
            views = self._attack_harder(suspects, place)
            if symptom and self._symptom(views, place):
                findings.distrust("inconclusive", findings.all_rows, place)
                findings.doubts.append(f"{symptom} That still holds for the harder attacks, so the gradients mislead.")
                symptom = ""
        self._converge(unfinished)

    def _attack_harder(self, suspects: NDArray[Any], place: int) -> list[Frozen]:
        """At one ε. Returns the views that it followed."""
        attacker, findings = self.attacker, self.attacker.findings
        ball, unmasked = Threat(1.0, attacker.settings.norm), BPDA(self.logits)
        per_pixel = float(findings.grid[place] / ball.size(torch.ones_like(attacker.like[:1])))
        views: list[Frozen] = [unmasked, EOT(unmasked, 4, per_pixel / 2)]

        def rows() -> NDArray[Any]:
            return np.intersect1d(findings.open_at(place), suspects)

        if not len(stalled := rows()):
            return views
        for view in views:
            attacker.bracket(TITLE, APGD(is_thorough=view is unmasked), rows(), place=place, view=view)
            stalled = stalled[findings.stalls[TITLE][stalled]]
        attacker.bracket(TITLE, Square(patience=4 if attacker.settings.is_standard else 1), rows(), place=place)
        findings.distrust("no gradient", stalled, place)
        return views

    def _converge(self, unfinished: NDArray[Any]) -> None:
        """Attack on where APGD was still gaining. Where it still is after that, the image is lost at that ε."""
        attacker, findings = self.attacker, self.attacker.findings
        if not len(rows := np.flatnonzero(np.maximum(unfinished, findings.proved) < findings.first_break)):
            return
        attacker.bracket(TITLE, _ContinuedAutoPGD(_LONG_STEPS), rows, every_eps=True, view=attacker.victim.fp32)
        most = 0
        for place in range(len(findings.grid)):
            lost = np.intersect1d(rows[findings.unfinished[rows] <= place], findings.open_at(place))
            findings.distrust("no convergence", lost, place)
            most = max(most, len(lost))
        images = "1 image" if most == 1 else f"{most} images"
        finding = f"On {images} the attack was still gaining after more than {_LONG_STEPS} steps."
        if most > max(_FEW_UNFINISHED, _MOST_UNFINISHED * len(findings.cases)):
            findings.doubts.append(finding)
        elif most:
            findings.notes.append(f"{finding} Such an image counts as lost at that ε, unless it is proved.")

    def _square_won(self) -> str:
        breaks = self.attacker.findings.breaks
        if not self.attacker.settings.is_standard:
            return ""
        won, tried = int((breaks["square"] < breaks["apgd"]).sum()), int((breaks["apgd"] > 0).sum())
        if won > max(1, 0.005 * tried):
            return f"Square, which uses no gradient, broke {won} images that APGD did not."
        return ""

    def _first_symptom(self) -> str:
        """The standard audit checks each ε. A lighter one checks once, or the checks would outweigh its attacks."""
        attacker = self.attacker
        for place in range(len(attacker.findings.grid)) if attacker.settings.is_standard else [None]:
            if symptom := self._symptom([attacker.victim.fast], place):
                return symptom
        return ""

    def _symptom(self, views: list[Frozen], place: int | None) -> str:
        """What shows that no view has a gradient worth following: at one ε, or at each survivor's largest."""
        findings = self.attacker.findings
        if not len(rows := findings.open_rows if place is None else findings.open_at(place)):
            return ""
        return self.attacker.pieces.once(lambda: self._examine(views, rows, place), rows)

    def _examine(self, views: list[Frozen], open_rows: NDArray[Any], place: int | None) -> str:
        attacker = self.attacker
        count = int(np.clip(len(attacker.findings.cases) // 10, *_SAMPLE))
        rows = open_rows[torch.randperm(len(open_rows)).numpy()[:count]]
        places = (attacker.findings.first_break[rows] - 1).clip(0) if place is None else np.full(len(rows), place)
        (x, y), threat = attacker.batch(rows), attacker.threat(places)
        # The last survivor of many may lose to a blind attack by chance.
        sample_size = max(len(rows), min(len(attacker.findings.cases), _SAMPLE[0]))
        exact, goal = attacker.victim.reference, untargeted(y)

        def reached(attack: FixedEpsilonAttack, views: list[Frozen], threat: Threat) -> Tensor:
            victims = (ModelViews(exact, view, attacker.victim.fp32) for view in views)
            outcomes = [attack.run_in_batches(victim, x, goal, threat, attacker.batch_size) for victim in victims]
            for outcome in outcomes:  # a perturbation in hand counts, whatever it was sought for
                attacker.keep(CHECK, rows, x, outcome)
            return torch.stack([outcome.margin.nan_to_num(0).clamp(min=0) for outcome in outcomes]).amin(0)

        clean, descent = goal.margin(exact(x)), reached(PGD(10, random_start=True), views, threat)
        blind: dict[str, FixedEpsilonAttack] = {
            "Plain noise": RandomNoise(),
            "Square, which uses no gradient,": Square(30),
        }
        for name, attack in blind.items():
            margin = reached(attack, [exact], threat)
            # Falls too small to matter are only rounding.
            is_loss = descent - margin > (_CLEAR_LOSS * (clean - margin)).maximum(1e-3 * clean)
            if is_loss.sum() > _MOST_LOSSES * sample_size:
                return (
                    f"{name} did better than the gradient attack on {int(is_loss.sum())} of {len(rows)} images tried."
                )
        predictions = attacker.findings.predictions
        if len(set(predictions)) == 1 or has_collapsed(predictions, attacker.findings.cases.labels):
            return ""  # there may be no other answer to find
        unbroken = torch.tensor(np.isinf(attacker.findings.distance[rows]), device=x.device)
        for view in views:
            if unbroken.sum() > len(rows) / 2:  # this attack widens its ball until it holds every image there is
                victim = ModelViews(exact, view, view)
                unbroken &= ~FMN(20).run_in_batches(victim, x, goal, threat, attacker.batch_size).broken
        if unbroken.sum() > len(rows) / 2:
            unbroken &= reached(APGD(30, True), views, threat.with_eps(threat.size(torch.ones_like(x)) / 2)) > 0
        if (held := int(unbroken.sum())) > len(rows) / 2:
            return f"{held} of {len(rows)} images survived an ε large enough to turn any image grey."
        return ""
