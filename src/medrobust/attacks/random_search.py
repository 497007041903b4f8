"""Attacks that need no gradient: Square (Andriushchenko et al., 2020), and plain noise."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from medrobust.attacks.goals import Goal
from medrobust.attacks.searching import Attempt, Hunt, room_for
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.threat import Threat

# The square's share of the image starts at 0.8, and halves after each of these queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
# By query: how many times the fall so far the rest of the margin may be, to be worth going on.
_REACH = {100: 8.0, 250: 3.0, 500: 1.0, 1000: 0.4, 2000: 0.15}
_MOST_AT_ONCE = 8


@dataclass(frozen=True)
class Square:
    """Redraws one square of the perturbation at a time, and keeps it if the margin falls.

    `patience` multiplies how far off an image may be and still be worth more queries. None never gives up.
    """

    queries: int = 5000
    patience: float | None = 1

    def __post_init__(self) -> None:
        require_positive(number_of_queries=self.queries)

    @property
    def passes(self) -> int:
        return self.queries if self.patience is None else min(self.queries, 300)

    def start(self, x: Tensor, threat: Threat) -> Tensor:
        """Vertical stripes."""
        stripes = _signs(_as_images(x)[:, :, :1]).expand_as(_as_images(x)).reshape(x.shape)
        return threat.fill(x, x, stripes)

    def search(self, net: Frozen, start: Tensor, x: Tensor, goal: Goal, threat: Threat, *, stop_early: bool) -> Attempt:
        hunt = _hunt(net, x, goal, threat)
        hunt.note(start, goal.margin(net(start)))
        for sign in (-1, 1):  # a rule on exposure is a cliff, which no search would climb towards
            uniform = threat.fill(x, x, torch.full_like(x, sign))
            margin = goal.margin(net(uniform))
            hunt.note(uniform, margin.where(margin <= 0, torch.inf))
        query, reach, room = 1, dict(_REACH if self.patience else {}), room_for(x)
        while query < self.queries:
            if stop_early:
                is_due = query >= min(reach, default=math.inf)
                hunt.keep(hunt.is_open((self.patience or 1) * reach.pop(min(reach)) if is_due else None))
                if not len(hunt):
                    break
            # Late on, few squares are kept, so trying several at once wastes next to nothing.
            width = max(1, min(query // 64, _MOST_AT_ONCE, room // len(hunt), self.queries - query))
            tries = [_redrawn(hunt, 0.8 / 2 ** bisect_left(_HALVINGS, query)) for _ in range(width)]
            outputs = net(tries[0] if width == 1 else torch.cat(tries))
            for points, output in zip(tries, outputs.chunk(width), strict=True):
                hunt.note(points, hunt.goal.margin(output))
            query += width
        return hunt.attempt()


@dataclass(frozen=True)
class Noise:
    """The worst of some random points on the ball's surface. A gradient attack that does worse is being misled."""

    passes: int = 10

    def start(self, x: Tensor, threat: Threat) -> Tensor:
        return threat.fill(x, x, _signs(x))

    def search(self, net: Frozen, start: Tensor, x: Tensor, goal: Goal, threat: Threat, *, stop_early: bool) -> Attempt:
        hunt = _hunt(net, x, goal, threat)
        for draw in range(self.passes):
            points = self.start(x, threat) if draw else start
            hunt.note(points, goal.margin(net(points)))
        return hunt.attempt()


def _hunt(net: Frozen, x: Tensor, goal: Goal, threat: Threat) -> Hunt:
    hunt = Hunt(x, goal, threat, goal.margin(net(x)))
    hunt.stalled.fill_(False)
    return hunt


def _redrawn(hunt: Hunt, share: float) -> Tensor:
    points = hunt.best.clone()
    images, x = _as_images(points), _as_images(hunt.x)
    window = _window(x, share)
    signs = _signs(x[:, :, :1, :1])
    if hunt.threat.is_box:
        redrawn = hunt.threat.fill(x[window], x[window], signs)
        is_same = (redrawn == images[window]).flatten(1).all(1)  # would waste the query
        images[window] = hunt.threat.fill(x[window], x[window], torch.where(is_same.view(-1, 1, 1, 1), -signs, signs))
        return points
    # A round ball has one budget for all pixels, so a second square gives up some or all of its part to the first.
    pattern, donor = torch.zeros_like(x), _window(x, share)
    images[donor] = x[donor].lerp(images[donor], max(0.0, 2 * float(torch.rand(())) - 1))
    pattern[window], images[window] = signs, x[window]
    return hunt.threat.fill(images, x, pattern).view(points.shape)


def _window(x: Tensor, share: float) -> tuple[slice, ...]:
    height, width = x.shape[2:]
    area = share * height * width
    tall = max(1, min(height - 1, round(math.sqrt(area))))
    wide = max(1, min(width - 1, tall if height > 1 else round(area)))
    top, left = (int(torch.randint(room + 1, ())) for room in (height - tall, width - wide))
    return slice(None), slice(None), slice(top, top + tall), slice(left, left + wide)


def _as_images(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x.view(len(x), 1, -1, x.shape[-1])


def _signs(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=like.device).bernoulli_().mul_(2).sub_(1)
