"""The quantised attack, which is confined to a file's own grey levels. What it breaks stays broken when saved."""

from functools import partial

import numpy as np
import torch

from medrobust.attacks.apgd import APGD
from medrobust.attacks.base import FixedEpsilonAttack
from medrobust.attacks.criteria import untargeted
from medrobust.attacks.pgd import PGD
from medrobust.auditing.context import AuditContext, Starts
from medrobust.auditing.state import Array, Exported, Record, Records
from medrobust.threats import Threat
from medrobust.threats.grey_levels import levels_of, on_levels, whole_levels

TITLE = "grey-levels"
# None stops at the threshold, since rounding would bring many an image back across it.
_ATTACKS: tuple[FixedEpsilonAttack, ...] = (PGD(2, 1.0), PGD(10, random_start=True), APGD(50))


def attack_grey_levels(audit: AuditContext) -> Records:
    """It does not apply where ε is under one level, or if no file could hold some image."""
    state, executor, ball = audit.state, audit.executor, audit.config.ball
    if not ball or not (audit.config.is_standard or audit.config.export):
        return
    levels = torch.cat([levels_of(audit.model.batch(rows)[0]).cpu() for rows in audit.batches(state.all_rows)])
    holds, survival, tried = state.margins > 0, [], np.zeros(len(levels))
    balls = [ball.with_eps(eps) for eps in state.radii]
    radii = np.stack([whole_levels(each, levels).numpy() for each in balls])
    attacks = [(attack, audit.starts(TITLE, attack)) for attack in _ATTACKS]
    for eps_index, radius in enumerate(radii):
        if (radius < 1).any():
            survival.append(np.full(len(holds), np.nan))
            continue
        # These perturbations are among those that the other attacks have sought, so only their breaks are tried:
        # those at any ε that holds the same whole levels.
        last = (radii <= radius).sum(0) - 1
        rows = np.flatnonzero(holds & (state.first_break <= last) & (radius > tried))
        for attack, starts in attacks:
            if len(rows := rows[holds[rows]]):
                work = partial(_attack_block, audit, attack, starts, balls[eps_index], levels)
                holds[rows] = ~np.concatenate((yield from executor.map(work, executor.blocks(rows))))
        survival.append(holds & (state.distrust_by_eps[:, eps_index] == ""))
        tried = radius
    yield Record(levels=np.stack(survival, 1).astype(float))


def _attack_block(
    audit: AuditContext, attack: FixedEpsilonAttack, starts: Starts, ball: Threat, depths: torch.Tensor, block: Array
) -> Record:
    """The record's value says which images are broken. `depths` is every image's number of grey levels."""
    record = Record(value=[])
    net = audit.views.fp32 if attack is _ATTACKS[-1] else audit.views.fast  # only close calls are left for the last
    for rows in audit.batches(block):
        x, y = audit.model.batch(rows)
        levels = depths[rows].to(x.device)
        whole = ball.with_eps(whole_levels(ball, levels) / levels)
        found = attack.search(net, starts(rows, x, whole), x, untargeted(y), whole, stop_early=False)
        points = on_levels(found.points, x, ball, levels)
        broken = audit.is_wrong(points, y)
        record.value += broken.tolist()
        if broken.any():
            inside = ball.confine(points[broken], x[broken])  # in float32, a whole level can be a hair more than 1/255
            still_broken = audit.is_wrong(inside, y[broken])
            audit.record_breaks(record, TITLE, rows[broken.cpu().numpy()], x[broken], inside, still_broken)
        for number in broken.nonzero().squeeze(1).tolist() if audit.config.export else ():
            pixels = (points[number] * levels[number]).round().cpu().numpy()
            answer = audit.wrong_answer(points[number], int(y[number]))
            depth = np.uint8 if levels[number] == 255 else np.uint16
            record.exported[int(rows[number])] = Exported(float(ball.eps), pixels.astype(depth), answer)
    return record
