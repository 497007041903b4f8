"""The attack that is confined to a file's own grey levels. What it breaks stays broken when saved."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from medrobust.attacks.apgd import APGD
from medrobust.attacks.base import AttackResult, FixedEpsilonAttack
from medrobust.attacks.criteria import untargeted
from medrobust.attacks.pgd import PGD
from medrobust.auditing.stages.attack import Attacker
from medrobust.auditing.stages.starts import Starts
from medrobust.auditing.state import Exported
from medrobust.threats import Threat
from medrobust.threats.grey_levels import levels_of, on_levels, whole_levels

TITLE = "grey-levels"
# None stops at the threshold, since rounding would bring many an image back across it.
_ATTACKS: tuple[FixedEpsilonAttack, ...] = (PGD(2, 1.0), PGD(10, random_start=True), APGD(50))


def attack_on_levels(attacker: Attacker) -> None:
    """It does not apply where ε is under one level, or if no file could hold some image."""
    findings, norm = attacker.findings, attacker.settings.norm
    levels = torch.cat([levels_of(attacker.batch(rows)[0]).cpu() for rows in attacker.batches(findings.all_rows)])
    held, survival, tried = findings.margins > 0, [], np.zeros(len(levels))
    radii = np.stack([whole_levels(Threat(float(eps), norm), levels).numpy() for eps in findings.grid])
    attacks = [(attack, attacker.starts(TITLE, attack)) for attack in _ATTACKS]

    def survivors(attack: FixedEpsilonAttack, starts: Starts, place: int, block: NDArray[Any]) -> NDArray[Any]:
        batches = attacker.batches(block)
        return np.concatenate([_survive(attacker, attack, starts, rows, levels[rows], place) for rows in batches])

    for place, radius in enumerate(radii):
        if (radius < 1).any():
            survival.append(np.full(len(held), np.nan))
            continue
        # These perturbations are among those that the other attacks have sought, so only their breaks are tried:
        # those at any ε that holds the same whole levels.
        last = (radii <= radius).sum(0) - 1
        rows = np.flatnonzero(held & (findings.first_break <= last) & (radius > tried))
        for attack, starts in attacks:
            if len(rows := rows[held[rows]]):
                held[rows] = np.concatenate(attacker.pieces.over(rows, partial(survivors, attack, starts, place)))
        survival.append(held & (findings.unsure_at[:, place] == ""))
        tried = radius
    findings.levels = np.stack(survival, 1).astype(float)


def _survive(
    attacker: Attacker, attack: FixedEpsilonAttack, starts: Starts, rows: NDArray[Any], levels: torch.Tensor, place: int
) -> NDArray[Any]:
    findings, (x, y) = attacker.findings, attacker.batch(rows)
    levels, eps, goal = levels.to(x.device), float(findings.grid[place]), untargeted(y)
    ball = Threat(eps, attacker.settings.norm)
    whole = ball.with_eps(whole_levels(ball, levels) / levels)
    net = attacker.victim.fp32 if attack is _ATTACKS[-1] else attacker.victim.fast  # only close calls are left
    found = attack.search(net, starts(rows, x, whole), x, goal, whole, stop_early=False)
    points = on_levels(found.points, x, ball, levels)
    outcome = AttackResult(points, goal.margin(attacker.victim.reference(points)), found.stalled, found.unfinished)
    if (broken := outcome.broken).any():
        inside = ball.confine(points[broken], x[broken])  # in float32, a whole level can be a hair more than 1/255
        attacker.judge(TITLE, rows[broken.cpu().numpy()], x[broken], y[broken], inside)
    for number in outcome.broken.nonzero().squeeze(1).tolist() if attacker.settings.export else ():
        pixels = (points[number] * levels[number]).round().cpu().numpy()
        answer = attacker.answer(points[number], int(y[number]))
        depth = np.uint8 if levels[number] == 255 else np.uint16
        findings.exported[int(rows[number])] = Exported(eps, pixels.astype(depth), answer)
    return ~outcome.broken.cpu().numpy()
