"""The AUC under attack: PGD moves every image's score as far the wrong way as it will go."""

from functools import partial

import numpy as np
import torch

from medrobust.attacks.criteria import class_odds, untargeted
from medrobust.attacks.pgd import PGD
from medrobust.auditing.context import AuditContext, Starts
from medrobust.auditing.state import Array, Record, Records

TITLE = "pgd"
_ATTACK = PGD(20, random_start=True)


def attack_auc(audit: AuditContext) -> Records:
    """The other attacks stop at the threshold, which would leave the ranking nearly as it was.

    Each ε gets the same search, whichever others are listed. A score reached at a smaller ε counts too.
    """
    state, executor, positive = audit.state, audit.executor, audit.state.eval_set.positive_number
    if not audit.config.is_standard or positive is None or state.odds is None:
        return
    starts, diseased = audit.starts("auc", _ATTACK), state.eval_set.labels == positive
    sign = np.where(diseased, 1.0, -1.0)
    margins, columns = sign * state.odds, []
    for eps_index in range(len(state.radii)):
        if len(rows := np.flatnonzero(_outranks_some(margins, diseased) | (state.first_break > eps_index))):
            attack = partial(_attack_block, audit, starts, positive, eps_index)
            attacked = yield from executor.map(attack, executor.blocks(rows))
            margins[rows] = np.minimum(margins[rows], np.concatenate(attacked))
        columns.append(sign * margins)
    yield Record(attacked_odds=np.stack(columns, 1))


def _outranks_some(margins: Array, diseased: Array) -> Array:
    """Which images are still ranked rightly against one of the other side. Attacking the rest cannot lower the AUC."""
    margins = np.where(np.isnan(margins), -np.inf, margins)
    best_ill, best_well = (margins[side].max(initial=-np.inf) for side in (diseased, ~diseased))
    return np.asarray(margins >= -np.where(diseased, best_well, best_ill))


def _attack_block(audit: AuditContext, starts: Starts, positive: int, eps_index: int, block: Array) -> Record:
    """The record's value is each image's log odds of being on its own side, positive or not."""
    record, margins, threat = Record(), [], audit.threat(audit.state.radii[eps_index])
    for rows in audit.batches(block):
        x, y = audit.model.batch(rows)
        criterion = class_odds(torch.full_like(y, positive), y != positive)
        found = _ATTACK.search(audit.views.fast, starts(rows, x, threat), x, criterion, threat, stop_early=False)
        points = threat.confine(found.points, x)
        scores = audit.views.reference(threat.apply(points, x))
        margins.append(criterion.margin(scores).cpu().numpy())
        # An adversarial example counts, whatever it was sought for.
        is_new = torch.tensor(audit.state.first_break[rows] > eps_index, device=x.device)
        audit.record_breaks(record, TITLE, rows, x, points, is_new & ~(untargeted(y).margin(scores) > 0))
    record.value = np.concatenate(margins)
    return record
