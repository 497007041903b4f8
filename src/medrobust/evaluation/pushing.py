"""Moving every image's score as far the wrong way as it will go, for the AUC under attack."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from medrobust.attacks.descent import Descent
from medrobust.attacks.goals import mistake, odds
from medrobust.attacks.judging import Outcome
from medrobust.evaluation.attacking import Attacker
from medrobust.threat import Threat

_STEPS_IN_ALL = 20
_LEAST_STEPS = 3


def push_odds(attacker: Attacker, positive: int) -> None:
    """The other attacks stop at the threshold, which would leave the ranking nearly as it was."""
    findings = attacker.findings
    assert findings.odds is not None
    sign = np.where(findings.cases.labels == positive, 1.0, -1.0)[:, None]
    pushed = np.concatenate(attacker.pieces.over(findings.all_rows, partial(_least_leads, attacker, positive)))
    leads = np.minimum(sign * findings.odds[:, None], pushed)
    if len(findings.cases.classes or ()) == 2:
        broken = np.arange(len(findings.grid)) >= findings.first_break[:, None]
        leads = np.where(broken, np.minimum(leads, 0), leads)
    findings.attacked_odds = sign * np.minimum.accumulate(leads, 1)


def _least_leads(attacker: Attacker, positive: int, block: NDArray[Any]) -> NDArray[Any]:
    """(images, ε): the log odds of the right side of the positive class."""
    findings, victim, leads = attacker.findings, attacker.victim, []
    descent = Descent(max(_LEAST_STEPS, _STEPS_IN_ALL // len(findings.grid)), random_start=True)
    for rows in attacker.batches(block):
        leads.append(np.empty((len(rows), len(findings.grid))))
        x, y = attacker.batch(rows)
        goal, point, before = odds(torch.full_like(y, positive), y != positive), x, findings.grid[0]
        for place, eps in enumerate(findings.grid):
            # The worst direction changes little with ε, so each search starts from the last one's, lengthened.
            threat = Threat(float(eps), attacker.settings.norm)
            start = threat.project(x.lerp(point, float(eps / before)), x)
            attempt = descent.search(victim.fast, start, x, goal, threat, stop_early=False)
            point, before = threat.confine(attempt.points, x), eps
            scores = victim.exact(point)
            leads[-1][:, place] = goal.margin(scores).cpu().numpy()
            # A perturbation in hand counts, whatever it was sought for.
            is_new = torch.tensor(findings.first_break[rows] > place, device=x.device)
            left = torch.where(is_new, mistake(y).margin(scores), 1)
            attacker.keep(
                "pgd", rows, x, Outcome(point, left, attempt.stalled, attempt.unfinished), np.full(len(rows), eps)
            )
    return np.concatenate(leads)
