"""APGD (Croce and Hein, 2020) on the margin: descent with momentum, whose stride halves when it stops gaining."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medrobust.attacks.goals import Goal, overtaking
from medrobust.attacks.searching import Attempt, Hunt, copy_rows, room_for
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.models.margin import class_scores, nearest_rivals
from medrobust.threat import Threat

_RIVALS = 9
_RESTARTS = 4
_CLOSE = 0.05  # of the fall so far
# By the share of the steps taken: how many times the fall so far the rest of the margin may be, to be worth going on.
_REACH = {0.08: 4.0, 0.22: 1.2, 0.41: 0.5, 0.57: 0.25, 0.7: 0.1}
_CHECKPOINTS = (0.22, 0.41, 0.57, 0.7, 0.8, 0.87, 0.93)


@dataclass(frozen=True)
class AutoPGD:
    """With more than two classes, images that resist are attacked again towards each of their nine nearest rivals.
    Those that only just resist get four more starts.

    `is_thorough` gives every image all of the steps, however far off it seems.
    """

    steps: int = 100
    is_thorough: bool = False
    is_one_run: bool = False

    def __post_init__(self) -> None:
        require_positive(number_of_steps=self.steps)

    @property
    def passes(self) -> int:
        return self.steps

    def start(self, x: Tensor, threat: Threat) -> Tensor:
        return threat.sample(x)

    def search(self, net: Frozen, start: Tensor, x: Tensor, goal: Goal, threat: Threat, *, stop_early: bool) -> Attempt:
        scores = class_scores(net(x))
        attempt = self._climb(net, start, Hunt(x, goal, threat, goal.margin(scores)), stop_early)
        if self.is_one_run or not goal.is_any_mistake:
            return attempt
        y = goal.classes

        def again(rows: Tensor, rivals: Tensor) -> None:
            """Towards each of the (rows, n) rivals, as many at once as there is room for."""
            while len(rows) and rivals.shape[1]:
                width = min(rivals.shape[1], max(1, room_for(x) // len(rows)))
                each, aims = rows.repeat_interleave(width), rivals[:, :width].flatten()
                aim, ball = overtaking(y[each], aims), threat.select(each)
                hunt = Hunt(x[each], aim, ball, aim.margin(scores[each]))
                found = self._climb(net, self.start(x[each], ball), hunt, stop_early)
                least, best = found.least_margin.view(-1, width).min(1)
                better = least < attempt.least_margin[rows]
                attempt.points[rows[better]] = found.points.unflatten(0, (-1, width))[better, best[better]]
                attempt.least_margin[rows[better]] = least[better]
                attempt.stalled[rows] &= found.stalled.view(-1, width).all(1)
                attempt.unfinished[rows] |= found.unfinished.view(-1, width).any(1)
                rows, rivals = rows[least > 0], rivals[least > 0, width:]

        if scores.shape[1] > 2:
            rows = (attempt.least_margin > 0).nonzero().squeeze(1)
            again(rows, nearest_rivals(scores[rows], y[rows], _RIVALS))
        left = attempt.least_margin
        if len(rows := ((left > 0) & (left < _CLOSE * (attempt.first_margin - left))).nonzero().squeeze(1)):
            again(rows, nearest_rivals(class_scores(net(attempt.points[rows])), y[rows], 1).expand(-1, _RESTARTS))
        return attempt

    def _climb(self, net: Frozen, point: Tensor, hunt: Hunt, stop_early: bool) -> Attempt:
        checkpoints = {round(share * self.steps) for share in _CHECKPOINTS} - {0}
        reach = (
            {} if self.is_thorough else {max(8, round(share * self.steps)): r for share, r in reversed(_REACH.items())}
        )
        margin, gradient = hunt.descent(net, point)
        hunt.note(point, margin)
        stride, gains, since = torch.full_like(margin, 2.0), torch.zeros_like(margin), 0
        before, best_gradient, checked, late, was_halved = point, gradient.clone(), margin, margin, gains == 0
        for step in range(1, self.steps + 1):
            if stop_early:
                state = point, before, gradient, best_gradient, margin, stride, gains, checked, late, was_halved
                state = tuple(hunt.keep(hunt.is_open(reach.get(step - 1)), *state))  # type: ignore[assignment]
                point, before, gradient, best_gradient, margin, stride, gains, checked, late, was_halved = state
                if not len(hunt):
                    break
            ahead = hunt.threat.project(hunt.threat.step(point, gradient, stride), hunt.x)
            if step > 1:
                ahead = hunt.threat.project(ahead.mul_(0.75).add_(point, alpha=0.5).sub_(before, alpha=0.25), hunt.x)
            before, point, previous = point, ahead, margin
            margin, gradient = hunt.descent(net, point)
            better = hunt.note(point, margin)
            copy_rows(better, gradient, best_gradient)
            gains = gains + (margin < previous)
            if step in checkpoints:
                was_halved = (gains < 0.75 * (step - since)) | (~was_halved & (hunt.least >= checked))
                stride = torch.where(was_halved, stride / 2, stride)
                copy_rows(was_halved, hunt.best, point)
                copy_rows(was_halved, best_gradient, gradient)
                checked, gains, since = hunt.least.clone(), torch.zeros_like(gains), step
            if step == round(0.8 * self.steps):
                late = hunt.least.clone()
        hunt.unfinished = hunt.is_open() & (hunt.least < late - hunt.least)
        return hunt.attempt()
