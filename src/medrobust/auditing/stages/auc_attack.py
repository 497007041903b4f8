"""Moving every image's score as far the wrong way as it will go, for the AUC under attack."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from medrobust.attacks.base import AttackResult
from medrobust.attacks.criteria import class_odds, untargeted
from medrobust.attacks.pgd import PGD
from medrobust.auditing.stages.attack import Attacker
from medrobust.auditing.stages.starts import Starts
from medrobust.auditing.state import AuditState
from medrobust.threats import Threat

TITLE = "pgd"
_ATTACK = PGD(20, random_start=True)


def push_odds(attacker: Attacker, positive: int) -> None:
    """The other attacks stop at the threshold, which would leave the ranking nearly as it was.

    Each ε gets the same search, whichever others are listed. A score reached in a smaller ball counts too.
    """
    findings, starts = attacker.findings, attacker.starts("auc", _ATTACK)
    assert findings.odds is not None
    diseased = findings.cases.labels == positive
    sign = np.where(diseased, 1.0, -1.0)
    leads, columns = sign * findings.odds, []
    for place in range(len(findings.grid)):
        rows = np.flatnonzero(_outranks_some(leads, diseased) | (findings.first_break > place))
        if len(rows):
            pushed = attacker.pieces.over(rows, partial(_least_leads, attacker, starts, positive, place))
            leads[rows] = np.minimum(leads[rows], np.concatenate(pushed))
        columns.append(sign * leads)
    findings.attacked_odds = np.stack(columns, 1)


def count_breaks_in_odds(findings: AuditState) -> None:
    """With two classes, an image that any attack broke has at least reached the threshold."""
    if findings.attacked_odds is not None and len(findings.cases.classes or ()) == 2:
        sign = np.where(findings.cases.labels == findings.cases.positive_number, 1.0, -1.0)[:, None]
        broken = np.arange(len(findings.grid)) >= findings.first_break[:, None]
        findings.attacked_odds[broken & (sign * findings.attacked_odds > 0)] = 0


def _outranks_some(leads: NDArray[Any], diseased: NDArray[Any]) -> NDArray[Any]:
    """Which images are still ranked rightly against one of the other side. Pushing the rest cannot lower the AUC."""
    leads = np.where(np.isnan(leads), -np.inf, leads)
    best_ill, best_well = (leads[side].max(initial=-np.inf) for side in (diseased, ~diseased))
    return np.asarray(leads >= -np.where(diseased, best_well, best_ill))


def _least_leads(attacker: Attacker, starts: Starts, positive: int, place: int, block: NDArray[Any]) -> NDArray[Any]:
    """The log odds of the right side of the positive class."""
    findings, victim, leads = attacker.findings, attacker.victim, []
    threat = Threat(float(findings.grid[place]), attacker.settings.norm)
    for rows in attacker.batches(block):
        x, y = attacker.batch(rows)
        goal = class_odds(torch.full_like(y, positive), y != positive)
        attempt = _ATTACK.search(victim.fast, starts(rows, x, threat), x, goal, threat, stop_early=False)
        points = threat.confine(attempt.points, x)
        scores = victim.reference(points)
        leads.append(goal.margin(scores).cpu().numpy())
        # A perturbation in hand counts, whatever it was sought for.
        is_new = torch.tensor(findings.first_break[rows] > place, device=x.device)
        left = torch.where(is_new, untargeted(y).margin(scores), 1)
        attacker.keep(TITLE, rows, x, AttackResult(points, left, attempt.stalled, attempt.unfinished))
    return np.concatenate(leads)
