"""Checks for gradient masking (Athalye et al., 2018, arXiv:1802.00420), and the adaptive attacks that follow one."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from medrobust.attacks.apgd import APGD
from medrobust.attacks.base import FixedEpsilonAttack, ModelViews
from medrobust.attacks.bpda import BPDA
from medrobust.attacks.criteria import Criterion, untargeted
from medrobust.attacks.eot import EOT
from medrobust.attacks.fmn import FMN
from medrobust.attacks.pgd import PGD
from medrobust.attacks.square import RandomNoise, Square
from medrobust.attacks.state import SearchResult
from medrobust.auditing.config import BLACK_BOX, WHITE_BOX
from medrobust.auditing.context import AuditContext, sample
from medrobust.auditing.stages.attack import AttackRun
from medrobust.auditing.state import Array, Distrust, Record, Records
from medrobust.engine import Frozen
from medrobust.metrics.classification import has_collapsed
from medrobust.threats import ThreatModel

TITLE = "escalated"
CHECK = "self-check"
_SAMPLE = (6, 16)  # a tenth of the images, within these
# A working gradient attack loses to a black-box one on hardly any image, and by little.
_MOST_LOSSES = 0.25
_CLEAR_LOSS = 0.1
# Images on which APGD does not converge are lost, which errs against the model. More than these, both in number and
# as a share of all, cast doubt on the other images too.
_FEW_UNCONVERGED = 5
_MOST_UNCONVERGED = 0.1
_LONG_STEPS = 400
_WARM_RESTARTS = 3
_RESTARTS_WHEN_MASKED = 5


class _WarmRestartAPGD(APGD):
    """Where it has not converged, it restarts from its best point. A random restart would lose that progress."""

    def search(
        self, net: Frozen, start: Tensor, x: Tensor, criterion: Criterion, threat: ThreatModel, *, stop_early: bool
    ) -> SearchResult:
        found = super().search(net, start, x, criterion, threat, stop_early=stop_early)
        for _ in range(_WARM_RESTARTS):
            if not len(rows := (found.unfinished & (found.least_margin > 0)).nonzero().squeeze(1)):
                break
            more = APGD(is_one_run=True).search(
                net, found.points[rows], x[rows], criterion.select(rows), threat.select(rows), stop_early=stop_early
            )
            found.points[rows], found.least_margin[rows] = more.points, more.least_margin
            found.unfinished[rows] = more.unfinished
        return found


def check_gradient_masking(audit: AuditContext, *, is_masked: bool) -> Records:
    """`is_masked` says that the attacks so far followed a BPDA gradient."""
    state, config, attacks = audit.state, audit.config, audit.config.untargeted_attacks
    converging = [title for title, attack in attacks.items() if attack.reports_convergence]
    if is_masked and not converging:  # a few steps are not enough on an approximate gradient
        yield from AttackRun(audit, TITLE, APGD()).over(state.open_rows)
    if is_masked and config.is_standard:
        for _ in range(_RESTARTS_WHEN_MASKED):
            # APGD goes by the margin, which a saturated output holds flat. These steps shrink whatever it does.
            yield from AttackRun(audit, TITLE, PGD(100, random_start=True)).over(state.open_rows)
    if not len(open_rows := state.open_rows):
        return

    white_box = [t for t in state.attack_stalls if t == TITLE or (t in attacks and attacks[t].needs_gradient)]
    # An image has no gradient if all of the strongest attacks that were run say so.
    strongest = converging or white_box or [title for title, attack in attacks.items() if attack.needs_surrogate]
    stalls = [state.attack_stalls[title] for title in strongest]
    stalled = np.flatnonzero(np.all(stalls, 0)) if stalls else np.arange(0)
    unconverged_from, symptom = state.unconverged_from.copy(), ""
    if white_box and config.ball:
        symptom = _black_box_won(audit)
        # The standard audit checks each ε. A lighter one checks once, or the checks would outweigh its attacks.
        for eps_index in range(len(state.radii)) if config.is_standard else [None]:
            if not symptom and len(rows := state.open_rows if eps_index is None else state.open_at(eps_index)):
                check = partial(_self_check, audit, [audit.views.fast], eps_index)
                [symptom] = yield from audit.executor.map(check, [rows])
    if symptom:
        yield Record(notes=[f"{symptom} So every survivor was attacked harder."])
    elif count := len(np.intersect1d(stalled, open_rows)):
        yield Record(notes=[f"{count} images gave no gradient, and were attacked harder."])

    suspects = state.all_rows if symptom else stalled
    for eps_index, eps in enumerate(state.radii):
        views: list[Frozen] = [BPDA(audit.model.adapter.logits)]
        if ball := config.ball:
            per_pixel = float(eps / ball.size(torch.ones_like(audit.model.example_batch[:1])))
            views.append(EOT(views[0], 4, per_pixel / 2))
        yield from _adaptive_attacks(audit, views, suspects, eps_index)
        if symptom and len(rows := state.open_at(eps_index)):
            [remains] = yield from audit.executor.map(partial(_self_check, audit, views, eps_index), [rows])
            if remains:
                doubt = f"{symptom} That still holds for the harder attacks, so the gradients mislead."
                yield Record(doubts=[doubt], distrust=Distrust("inconclusive", state.all_rows, eps_index))
                symptom = ""
    yield from _attack_unconverged(audit, unconverged_from)


def _adaptive_attacks(audit: AuditContext, views: list[Frozen], suspects: Array, eps_index: int) -> Records:
    """APGD on each view, and then Square. Images on which no view has a gradient are lost."""
    state, run = audit.state, partial(AttackRun, audit, TITLE, eps_index=eps_index)
    if not len(stalled := np.intersect1d(state.open_at(eps_index), suspects)):
        return
    for view in views:
        rows = np.intersect1d(state.open_at(eps_index), suspects)
        yield from run(APGD(is_thorough=view is views[0]), view=view).over(rows)
        stalled = stalled[state.attack_stalls[TITLE][stalled]]
    if audit.config.ball:
        rows = np.intersect1d(state.open_at(eps_index), suspects)
        yield from run(Square(patience=4 if audit.config.is_standard else 1)).over(rows)
    yield Record(distrust=Distrust("no gradient", stalled, eps_index))


def _attack_unconverged(audit: AuditContext, unconverged_from: Array) -> Records:
    """Attack for longer where APGD had not converged. Where it still has not, the image is lost at that ε."""
    state, most = audit.state, 0
    if not len(rows := np.flatnonzero(np.maximum(unconverged_from, state.proved) < state.first_break)):
        return
    yield from AttackRun(audit, TITLE, _WarmRestartAPGD(_LONG_STEPS), every_eps=True, view=audit.views.fp32).over(rows)
    for eps_index in range(len(state.radii)):
        lost = np.intersect1d(rows[state.unconverged_from[rows] <= eps_index], state.open_at(eps_index))
        yield Record(distrust=Distrust("no convergence", lost, eps_index))
        most = max(most, len(lost))
    images = "1 image" if most == 1 else f"{most} images"
    note = f"On {images} the attack was still gaining after more than {_LONG_STEPS} steps."
    if most > max(_FEW_UNCONVERGED, _MOST_UNCONVERGED * len(state.eval_set)):
        yield Record(doubts=[note])
    elif most:
        yield Record(notes=[f"{note} Such an image counts as lost at that ε, unless it is proved."])


def _black_box_won(audit: AuditContext) -> str:
    if audit.config.is_standard:
        black, white = audit.state.attack_breaks[BLACK_BOX], audit.state.attack_breaks[WHITE_BOX]
        if (won := (black < white).sum()) > max(1, 0.005 * (white > 0).sum()):
            return f"Square, which uses no gradient, broke {won} images that APGD did not."
    return ""


def _self_check(audit: AuditContext, views: list[Frozen], eps_index: int | None, open_rows: Array) -> Record:
    """The record's value says what shows that no view has a useful gradient, or is "".

    It tests a sample of the survivors at one ε, or else each at its largest.
    """
    state, record, reference, labels = audit.state, Record(value=""), audit.views.reference, audit.state.eval_set.labels
    rows = sample(open_rows, int(np.clip(len(labels) // 10, *_SAMPLE)))
    eps_indices = (state.first_break[rows] - 1).clip(0) if eps_index is None else np.full(len(rows), eps_index)
    (x, y), threat = audit.model.batch(rows), audit.threat(state.radii[eps_indices])
    criterion, unbroken = untargeted(y), torch.tensor(np.isinf(state.distance[rows]), device=x.device)

    def least_margin(attack: FixedEpsilonAttack, views: list[Frozen], threat: ThreatModel) -> Tensor:
        margins = []
        for view in views:
            result = attack.run_in_batches(audit.views._replace(fast=view), x, criterion, threat, audit.batch_size)
            # An adversarial example counts, whatever it was sought for.
            audit.record_breaks(record, CHECK, rows, x, result.points, result.broken)
            unbroken[result.broken] = False
            margins.append(result.margin.nan_to_num(0).clamp(min=0))
        return torch.stack(margins).amin(0)

    clean, by_gradient = criterion.margin(reference(x)), least_margin(PGD(10, random_start=True), views, threat)
    for name, attack in (("Plain noise", RandomNoise()), ("Square, which uses no gradient,", Square(30))):
        margin = least_margin(attack, [reference], threat)
        # Falls too small to matter are only rounding.
        losses = int((by_gradient - margin > (_CLEAR_LOSS * (clean - margin)).maximum(1e-3 * clean)).sum())
        # The last survivor of many may lose by chance, so a few count as a whole sample.
        if losses > _MOST_LOSSES * max(len(rows), min(len(labels), _SAMPLE[0])):
            record.value = f"{name} did better than the gradient attack on {losses} of {len(rows)} images tried."
            return record
    if len(set(state.predictions)) == 1 or has_collapsed(state.predictions, labels):
        return record  # there may be no other answer to find
    for view in views:
        if unbroken.sum() > len(rows) / 2:  # FMN is unbounded: it widens its ball until that holds every image there is
            result = FMN(20).run_in_batches(ModelViews(reference, view, view), x, criterion, threat, audit.batch_size)
            unbroken &= ~result.broken
    if unbroken.sum() > len(rows) / 2:
        to_grey = threat.distance(torch.ones_like(x), torch.zeros_like(x)) / 2
        least_margin(APGD(30, is_thorough=True), views, threat.with_eps(to_grey))
    if (survivors := int(unbroken.sum())) > len(rows) / 2:
        record.value = f"{survivors} of {len(rows)} images survived an ε large enough to turn any image grey."
    return record
