"""The one place where an attack's result is confined to the ball and judged on the user's own model."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.attacks.auto_pgd import AutoPGD
from medrobust.attacks.goals import Goal
from medrobust.attacks.minimal import JSMA, Minimiser
from medrobust.attacks.random_search import Noise, Square
from medrobust.attacks.searching import Search, is_usable
from medrobust.engine import Frozen
from medrobust.models.margin import class_scores
from medrobust.threat import Threat, per_image

# A survivor is a close call if this much more of the fall that the attack achieved would have broken it.
_CLOSE_CALL = 0.05
_STRETCHES = (1.0, 1.03, 1.15, 1.6)
_BISECTIONS = 7
_PAST_ROUNDING = 2e-5


class Victim(NamedTuple):
    exact: Frozen
    """The user's model, unmodified and in full precision. Every verdict comes from here."""
    fast: Frozen
    """What gradients are followed on."""
    careful: Frozen
    """The same in full precision."""


class Outcome(NamedTuple):
    points: Tensor
    margin: Tensor
    """On the unmodified model, in full precision."""
    stalled: Tensor
    """Unbroken, but only because the attack had no gradient to follow."""
    unfinished: Tensor
    """Unbroken, but the attack had not converged."""

    @property
    def broken(self) -> Tensor:
        return ~(self.margin > 0)  # so NaN is not survival


def run_attack(
    attack: Search,
    victim: Victim,
    x: Tensor,
    goal: Goal,
    threat: Threat,
    *,
    stop_early: bool,
    start: Tensor | None = None,
) -> Outcome:
    """Search on the fast view. Survivors that rounding might have saved are attacked again in full precision."""

    def judged(net: Frozen, start: Tensor, x: Tensor, goal: Goal, threat: Threat) -> tuple[Outcome, Tensor]:
        attempt = attack.search(net, start, x, goal, threat, stop_early=stop_early)
        points = threat.confine(attempt.points, x)
        final = goal.margin(victim.exact(points))
        fall, held = attempt.first_margin - final.minimum(attempt.least_margin), final > 0
        safe = (final > _CLOSE_CALL * fall) & (attempt.least_margin > _CLOSE_CALL * fall) & ~attempt.stalled
        return Outcome(points, final, attempt.stalled & held, attempt.unfinished & held), held & ~safe

    # Without a gradient, all there is to go by is small differences in the margin, which 16 bits would blur.
    net = victim.exact if isinstance(attack, Square | Noise) else victim.fast
    start = attack.start(x, threat) if start is None else start
    outcome, doubtful = judged(net, start, x, goal, threat)
    if not net.is_exact and doubtful.any():
        rows = doubtful.nonzero().squeeze(1)
        if isinstance(attack, AutoPGD) and not outcome.stalled[rows].any():  # it has already chosen among its runs
            attack, start = replace(attack, is_one_run=True), outcome.points
        second, _ = judged(victim.careful, start[rows], x[rows], goal.select(rows), threat.select(rows))
        better = ~(second.margin > outcome.margin[rows])
        outcome.points[rows[better]] = second.points[better]
        outcome.margin[rows[better]] = second.margin[better]
        outcome.stalled[rows], outcome.unfinished[rows] = second.stalled, second.unfinished
    return outcome


def run_minimiser(attack: Minimiser, victim: Victim, x: Tensor, goal: Goal, norm: str) -> Outcome:
    """The attack's direction is kept, and its length settled on the model itself. With no find, the clean image."""
    scores = victim.exact(x)
    clean = goal.margin(scores)
    # A point right on the boundary would fall on either side of it, by the batch that it is run in.
    slack = _PAST_ROUNDING * class_scores(scores).nan_to_num(0, 0, 0).abs().amax(1).clamp_min(clean.abs().median())
    is_sparse = isinstance(attack, JSMA)  # scaling would undo its saturated values, so it must be right as it is
    found = attack.minimise(victim.careful if is_sparse else victim.fast, x, goal, norm).clamp(0, 1)
    points, margin = x.clone(), clean.clone()
    low, high = torch.zeros_like(clean), torch.full_like(clean, torch.inf)

    def probe(rows: Tensor, scale: Tensor) -> None:
        tried = found[rows] if is_sparse else x[rows].lerp(found[rows], per_image(scale, x)).clamp_(0, 1)
        result = goal.select(rows).margin(victim.exact(tried))
        met = result <= -slack[rows]
        low[rows[~met]], high[rows[met]] = scale[~met], scale[met]
        points[rows[met]], margin[rows[met]] = tried[met], result[met]

    for stretch in _STRETCHES[: 1 if is_sparse else None]:
        if len(rows := (margin > 0).nonzero().squeeze(1)):
            probe(rows, torch.full_like(clean[rows], stretch))
    if not is_sparse and len(rows := high.isfinite().nonzero().squeeze(1)):
        for step in range(_BISECTIONS):
            # The boundary is usually just inside, so look there first.
            probe(rows, low[rows].lerp(high[rows], 0.9 if step == 0 else 0.5))
    stalled = margin > 0
    if stalled.any():
        stalled[stalled.clone()] = ~is_usable(goal.select(stalled).descent(victim.careful, x[stalled])[1])
    return Outcome(points, margin, stalled, torch.zeros_like(stalled))


def run_in_batches(
    attack: Search | Minimiser,
    victim: Victim,
    x: Tensor,
    goal: Goal,
    threat: Threat,
    batch_size: int,
    *,
    stop_early: bool = True,
) -> Outcome:
    def run(x: Tensor, goal: Goal, threat: Threat) -> Outcome:
        if isinstance(attack, Minimiser):
            return run_minimiser(attack, victim, x, goal, threat.norm)
        return run_attack(attack, victim, x, goal, threat, stop_early=stop_early)

    if len(x) <= batch_size:
        return run(x, goal, threat)
    batches = torch.arange(len(x), device=x.device).split(batch_size)
    parts = [run(x[rows], goal.select(rows), threat.select(rows)) for rows in batches]
    return Outcome(*map(torch.cat, zip(*parts, strict=True)))
