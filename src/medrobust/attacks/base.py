"""The kinds of attack, their registry, and the one place where what they find is judged on the user's own model."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from medrobust.attacks.criteria import Criterion
from medrobust.attacks.state import SearchResult, copy_rows, is_usable
from medrobust.engine import Frozen
from medrobust.errors import InputError
from medrobust.models.margin import class_scores
from medrobust.threats import Threat, ThreatModel, per_image

_CLOSE_CALL = 0.05  # a survivor's margin, as a share of what the attack removed, that rounding might account for
_STRETCHES = (1.0, 1.03, 1.15, 1.6)
_BISECTIONS = 7
_PAST_ROUNDING = 2e-5

Kind = Literal["fixed-epsilon", "minimum-norm", "universal"]


class ModelViews(NamedTuple):
    """One model, in the three forms that an attack uses."""

    reference: Frozen
    """The user's model, unmodified and in full precision. Every verdict comes from here."""
    fast: Frozen
    """What gradients are followed on. It may compute in 16 bits."""
    fp32: Frozen
    """The same in full precision."""


class AttackResult(NamedTuple):
    points: Tensor
    margin: Tensor
    """On the reference model."""
    stalled: Tensor
    """Unbroken, but only because the attack had no gradient to follow."""
    unfinished: Tensor
    """Unbroken, but the attack had not converged."""

    @property
    def broken(self) -> Tensor:
        return ~(self.margin > 0)  # so NaN is not survival


class AttackOptions(NamedTuple):
    """What an audit lets the user say about its attacks."""

    steps: int = 10
    random_start: bool = True
    surrogate: Frozen | None = None


class Attack:
    """Subclass `FixedEpsilonAttack` or `MinimumNormAttack`, and declare what differs from these defaults."""

    kind: ClassVar[Kind]
    """How an audit runs it: at each ε that needs it, once for each image, or fitted on other patients."""
    needs_gradient: ClassVar[bool] = True
    """Whether it follows each image's gradient on the model under attack."""
    needs_surrogate: ClassVar[bool] = False
    needs_ball: ClassVar[bool] = False
    """Whether it works only in an Lp ball, and not in any threat model."""
    needs_norm: ClassVar[str | None] = None
    """The one ball in which its result means something, if there is one."""
    overshoots: ClassVar[bool] = False
    """Whether it often fails at a large ε where a smaller one succeeds, so that every ε has to be tried."""
    reports_convergence: ClassVar[bool] = False
    """Whether its results say which images are `unfinished`."""

    @classmethod
    def for_audit(cls, options: AttackOptions) -> Self:
        """The attack as an audit runs it.

        Args:
            options: What the user said about the audit's attacks.
        """
        return cls()

    @property
    def passes(self) -> int:
        """The usual cost for one image, in forward passes."""
        return 100

    @classmethod
    def require_applies(cls, name: str, threat: ThreatModel) -> None:
        """Refuse a threat in which this attack does not work, or means little.

        Args:
            name: What the error calls the attack.
            threat: The changes allowed.

        Raises:
            InputError: If the threat does not meet `needs_ball` or `needs_norm`.
        """
        if not isinstance(threat, Threat):
            if cls.needs_ball:
                raise InputError(f"The attack {name} needs an Lp ball. Use pgd or apgd for this threat.")
        elif not threat.is_in(cls.needs_norm):
            raise InputError(f"The attack {name} says little about this ball. Use it with --norm {cls.needs_norm}.")

    def run(
        self, views: ModelViews, x: Tensor, criterion: Criterion, threat: Any, *, stop_early: bool = True
    ) -> AttackResult:
        """Attack one batch, and judge the result on the user's own model.

        Args:
            views: The model.
            x: The clean images, in [0, 1].
            criterion: What counts as success: its margin is zero or less.
            threat: The changes allowed.
            stop_early: Leave an image once the criterion is met, or is clearly out of reach.
        """
        raise NotImplementedError

    def run_in_batches(
        self,
        views: ModelViews,
        x: Tensor,
        criterion: Criterion,
        threat: ThreatModel,
        size: int,
        *,
        stop_early: bool = True,
    ) -> AttackResult:
        """Like `run`, for any number of images.

        Args:
            views: The model.
            x: The clean images, in [0, 1].
            criterion: What counts as success: its margin is zero or less.
            threat: The changes allowed.
            size: Images in a batch.
            stop_early: Leave an image once the criterion is met, or is clearly out of reach.
        """
        if len(x) <= size:
            return self.run(views, x, criterion, threat, stop_early=stop_early)
        parts = [
            self.run(views, x[rows], criterion.select(rows), threat.select(rows), stop_early=stop_early)
            for rows in torch.arange(len(x), device=x.device).split(size)
        ]
        return AttackResult(*map(torch.cat, zip(*parts, strict=True)))


ATTACKS: dict[str, type[Attack]] = {}
"""Every attack that an audit can run, by name."""

A = TypeVar("A", bound=type[Attack])


def register_attack(name: str) -> Callable[[A], A]:
    """Make an attack available to audits.

    Args:
        name: What `attacks=` and `--attacks` call it.

    Returns:
        A decorator for the attack's class.
    """

    def register(attack: A) -> A:
        ATTACKS[name] = attack
        return attack

    return register


class FixedEpsilonAttack(Attack):
    """An attack that searches within the threat. A subclass writes `search`, and `run` judges what it finds."""

    kind: ClassVar[Kind] = "fixed-epsilon"

    def start(self, x: Tensor, threat: Any) -> Tensor:
        """The points to search from. By default, random ones.

        Args:
            x: The clean images.
            threat: The changes allowed.
        """
        return threat.sample(x)  # type: ignore[no-any-return]

    def search(
        self, net: Frozen, start: Tensor, x: Tensor, criterion: Criterion, threat: Any, *, stop_early: bool
    ) -> SearchResult:
        """Lower the criterion's margin within the threat, and return each image's best point.

        Args:
            net: The model. Call it for scores, or give it to `criterion.gradient`.
            start: The points to search from.
            x: The clean images, in [0, 1].
            criterion: What counts as success: its margin is zero or less.
            threat: The changes allowed.
            stop_early: Leave an image once the criterion is met, or is clearly out of reach.
        """
        raise NotImplementedError

    def retry(self, start: Tensor, found: AttackResult) -> tuple["FixedEpsilonAttack", Tensor]:
        """The attack to run again on close calls, in full precision, and the points to start it from.

        Args:
            start: Where the first search started, for those images.
            found: What it found for them.
        """
        return self, start

    def run(
        self,
        views: ModelViews,
        x: Tensor,
        criterion: Criterion,
        threat: ThreatModel,
        *,
        stop_early: bool = True,
        start: Tensor | None = None,
    ) -> AttackResult:
        """Search on the fast view. Survivors that rounding might have saved are attacked again in full precision.

        Args:
            views: The model.
            x: The clean images, in [0, 1].
            criterion: What counts as success: its margin is zero or less.
            threat: The changes allowed.
            stop_early: Leave an image once the criterion is met, or is clearly out of reach.
            start: The points to search from. Default: those of `start`.
        """
        # Without a gradient, all there is to go by is small differences in the margin, which 16 bits would blur.
        net = views.fast if self.needs_gradient else views.reference
        start = self.start(x, threat) if start is None else start
        searched = self.search(net, start, x, criterion, threat, stop_early=stop_early)
        result = _judged(searched, views, x, criterion, threat)
        if net.is_exact or not len(rows := _close_calls(searched, result)):
            return result

        attack, start = self.retry(start[rows], AttackResult(*(field[rows] for field in result)))
        x, criterion, threat = x[rows], criterion.select(rows), threat.select(rows)
        searched = attack.search(views.fp32, start, x, criterion, threat, stop_early=stop_early)
        second = _judged(searched, views, x, criterion, threat)
        better = ~(second.margin > result.margin[rows])
        result.points[rows[better]], result.margin[rows[better]] = second.points[better], second.margin[better]
        result.stalled[rows], result.unfinished[rows] = second.stalled, second.unfinished
        return result


def _judged(
    found: SearchResult, views: ModelViews, x: Tensor, criterion: Criterion, threat: ThreatModel
) -> AttackResult:
    points = threat.confine(found.points, x)
    margin = criterion.margin(views.reference(threat.apply(points, x)))
    return AttackResult(points, margin, found.stalled & (margin > 0), found.unfinished & (margin > 0))


def _close_calls(found: SearchResult, result: AttackResult) -> Tensor:
    least = result.margin.minimum(found.least_margin)
    is_clear = (least > _CLOSE_CALL * (found.first_margin - least)) & ~found.stalled
    return (~result.broken & ~is_clear).nonzero().squeeze(1)


class MinimumNormAttack(Attack):
    """An attack that looks for the smallest perturbation, in the threat's norm and whatever its ε.

    A subclass writes `minimise`, and `run` settles the perturbation's length on the reference model.
    """

    kind = "minimum-norm"
    needs_ball = True
    can_rescale: ClassVar[bool] = True
    """If not, what it finds must be right as it is, so it searches in full precision."""

    def minimise(self, net: Frozen, x: Tensor, criterion: Criterion, unit: Threat) -> Tensor:
        """The nearest images found that meet the criterion.

        Args:
            net: The model. Call it for scores, or give it to `criterion.gradient`.
            x: The clean images, in [0, 1].
            criterion: What counts as success: its margin is zero or less.
            unit: The ball of radius 1, in the norm to minimise.
        """
        raise NotImplementedError

    def run(
        self, views: ModelViews, x: Tensor, criterion: Criterion, threat: Threat, *, stop_early: bool = True
    ) -> AttackResult:
        """Where nothing is found, the result is the clean image."""
        scores = views.reference(x)
        clean = criterion.margin(scores)
        # A point right on the boundary would fall on either side of it, by the batch that it is run in.
        slack = _PAST_ROUNDING * class_scores(scores).nan_to_num(0, 0, 0).abs().amax(1).clamp_min(clean.abs().median())
        net = views.fast if self.can_rescale else views.fp32
        found = self.minimise(net, x, criterion, threat.with_eps(1.0)).clamp(0, 1)
        points, margin = x.clone(), clean.clone()
        low, high = torch.zeros_like(clean), torch.full_like(clean, torch.inf)

        def probe(rows: Tensor, scale: Tensor) -> None:
            tried = x[rows].lerp(found[rows], per_image(scale, x)).clamp_(0, 1) if self.can_rescale else found[rows]
            result = criterion.select(rows).margin(views.reference(tried))
            met = result <= -slack[rows]
            low[rows[~met]], high[rows[met]] = scale[~met], scale[met]
            points[rows[met]], margin[rows[met]] = tried[met], result[met]

        for stretch in _STRETCHES if self.can_rescale else (1.0,):
            if len(rows := (margin > 0).nonzero().squeeze(1)):
                probe(rows, torch.full_like(clean[rows], stretch))
        if self.can_rescale and len(rows := high.isfinite().nonzero().squeeze(1)):
            for step in range(_BISECTIONS):
                # The boundary is usually just inside, so look there first.
                probe(rows, low[rows].lerp(high[rows], 0.9 if step == 0 else 0.5))
        stalled = margin > 0
        if stalled.any():
            stalled[stalled.clone()] = ~is_usable(criterion.select(stalled).gradient(views.fp32, x[stalled])[1])
        return AttackResult(points, margin, stalled, torch.zeros_like(stalled))


class SmallestFound:
    """Each image's smallest perturbation so far that meets the criterion."""

    def __init__(self, x: Tensor, ball: Threat) -> None:
        self._x, self._ball = x, ball
        self.points, self.size = x.clone(), x.new_full((len(x),), torch.inf)

    def record(self, points: Tensor, margin: Tensor) -> None:
        size = self._ball.size(points - self._x)
        better = (margin <= 0) & (size < self.size)
        copy_rows(better, points, self.points)
        self.size = torch.where(better, size, self.size)
