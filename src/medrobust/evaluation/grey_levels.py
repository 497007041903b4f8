"""The attack that is confined to a file's own grey levels. What it breaks stays broken when saved."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from medrobust.attacks.auto_pgd import AutoPGD
from medrobust.attacks.descent import Descent
from medrobust.attacks.goals import mistake
from medrobust.attacks.judging import Outcome
from medrobust.attacks.levels import levels_of, on_levels, whole_levels
from medrobust.attacks.searching import Search
from medrobust.evaluation.attacking import Attacker
from medrobust.evaluation.findings import Exported
from medrobust.threat import Threat

TITLE = "grey-levels"
# None stops at the threshold, since rounding would bring many an image back across it.
_ATTACKS: tuple[Search, ...] = (Descent(2, 1.0), Descent(10, random_start=True), AutoPGD(50))


def attack_on_levels(attacker: Attacker) -> None:
    """It does not apply where ε is under one level, or if no file could hold some image."""
    findings, norm = attacker.findings, attacker.settings.norm
    levels = torch.cat([levels_of(attacker.batch(rows)[0]).cpu() for rows in attacker.batches(findings.all_rows)])
    held, survival, tried = findings.margins > 0, [], np.zeros(len(levels))

    def survivors(attack: Search, place: int, block: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([_survive(attacker, attack, r, levels[r], place) for r in attacker.batches(block)])

    for place, eps in enumerate(findings.grid):
        radius = whole_levels(Threat(float(eps), norm), levels).numpy()
        if (radius < 1).any():
            survival.append(np.full(len(held), np.nan))
            continue
        # These perturbations are among those that the other attacks have sought, so only their breaks are tried.
        within = np.searchsorted(findings.grid, radius / levels.numpy() * (1 - 1e-8)).clip(max=place)
        rows = np.flatnonzero(held & (findings.first_break <= within) & (radius > tried))
        for attack in _ATTACKS:
            if len(rows := rows[held[rows]]):
                held[rows] = np.concatenate(attacker.pieces.over(rows, partial(survivors, attack, place)))
        survival.append(held & (findings.unsure == ""))
        tried = radius
    findings.levels = np.stack(survival, 1).astype(float)


def _survive(attacker: Attacker, attack: Search, rows: NDArray[Any], levels: torch.Tensor, place: int) -> NDArray[Any]:
    findings, (x, y) = attacker.findings, attacker.batch(rows)
    levels, eps, goal = levels.to(x.device), float(findings.grid[place]), mistake(y)
    ball = Threat(eps, attacker.settings.norm)
    whole = ball.with_eps(whole_levels(ball, levels) / levels)
    net = attacker.victim.careful if attack is _ATTACKS[-1] else attacker.victim.fast  # only close calls are left
    found = attack.search(net, attack.start(x, whole), x, goal, whole, stop_early=False)
    points = on_levels(found.points, x, ball, levels)
    outcome = Outcome(points, goal.margin(attacker.victim.exact(points)), found.stalled, found.unfinished)
    for number in outcome.broken.nonzero().squeeze(1).tolist() if attacker.settings.export else ():
        pixels = (points[number] * levels[number]).round().cpu().numpy()
        answer = attacker.answer(points[number], int(y[number]))
        depth = np.uint8 if levels[number] == 255 else np.uint16
        findings.exported[int(rows[number])] = Exported(eps, pixels.astype(depth), answer)
    return ~outcome.broken.cpu().numpy()
