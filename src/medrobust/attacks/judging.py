"""The one place where an attack's result is confined to the ball and judged on the user's own model."""

from typing import NamedTuple

from torch import Tensor

from medrobust.attacks.descent import Descent
from medrobust.engine import Exact, Frozen
from medrobust.models.margin import margin
from medrobust.threat import Threat

# A survivor is a close call if this much more of the fall that the attack achieved would have broken it.
_CLOSE_CALL = 0.05


class Outcome(NamedTuple):
    points: Tensor
    margin: Tensor
    """On the unmodified model, in full precision."""
    stalled: Tensor
    """Unbroken, but only because the attack had no gradient to follow."""

    @property
    def broken(self) -> Tensor:
        return ~(self.margin > 0)  # so NaN is not survival


def run_attack(
    attack: Descent, exact: Exact, fast: Frozen, x: Tensor, y: Tensor, threat: Threat, *, stop_early: bool
) -> Outcome:
    """Search on the fast view. Survivors that rounding might have saved are attacked again in full precision."""

    def judged(net: Frozen, start: Tensor, x: Tensor, y: Tensor, threat: Threat) -> tuple[Outcome, Tensor]:
        attempt = attack.search(net, start, x, y, threat, stop_early=stop_early)
        points = threat.confine(attempt.points, x)
        final = margin(exact(points), y)
        fall = attempt.first_margin - final.minimum(attempt.least_margin)
        safe = (final > _CLOSE_CALL * fall) & (attempt.least_margin > _CLOSE_CALL * fall) & ~attempt.stalled
        return Outcome(points, final, attempt.stalled & (final > 0)), (final > 0) & ~safe

    start = attack.start(x, threat)
    outcome, doubtful = judged(fast, start, x, y, threat)
    if not fast.is_exact and doubtful.any():
        rows = doubtful.nonzero().squeeze(1)
        second, _ = judged(exact, start[rows], x[rows], y[rows], threat.select(rows))
        better = ~(second.margin > outcome.margin[rows])
        outcome.points[rows[better]] = second.points[better]
        outcome.margin[rows[better]] = second.margin[better]
        outcome.stalled[rows] = second.stalled
    return outcome
