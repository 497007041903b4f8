"""The input region that a bound must hold for, and the intermediate bounds that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from medrobust.bounds.graph import dot
from medrobust.threats import Threat


@dataclass(frozen=True)
class Region:
    """A box, perhaps cut by an L2 or L1 ball. Each tensor is (B, n), in the order of the graph's input."""

    lower: Tensor
    upper: Tensor
    centre: Tensor
    ball: Threat | None = None
    """About `centre`, with one radius for each row."""

    @classmethod
    def box(cls, lower: Tensor, upper: Tensor) -> "Region":
        return cls(lower, upper, (lower + upper) / 2)

    @classmethod
    def around(cls, x: Tensor, threat: Threat, *, clip: bool) -> "Region":
        eps = torch.as_tensor(threat.eps, dtype=x.dtype, device=x.device).reshape(-1).expand(len(x))
        lower, upper = x - eps[:, None], x + eps[:, None]
        if clip:
            lower, upper = lower.clamp(min=0), upper.clamp(max=1)
        return cls(lower, upper, x, threat.with_eps(eps).within_box())

    def __len__(self) -> int:
        return len(self.lower)

    def mapped(self, change: Callable[[Tensor], Tensor], index: Tensor | slice) -> "Region":
        """`change` applied to each tensor. `index` says which radius each new row takes."""
        ball = self.ball and self.ball.with_eps(torch.as_tensor(self.ball.eps)[index])
        return Region(change(self.lower), change(self.upper), change(self.centre), ball)

    def __getitem__(self, index: Tensor | slice) -> "Region":
        return self.mapped(lambda values: values[index], index)

    @cached_property
    def _middle(self) -> Tensor:
        return ((self.lower + self.upper) / 2)[:, None]

    @cached_property
    def _radius(self) -> Tensor:
        return ((self.upper - self.lower) / 2)[:, None]

    @cached_property
    def _size(self) -> Tensor:
        return self._middle.abs() + self._radius + self.centre[:, None].abs()

    def minimum(self, coefficients: Tensor, roundoff: float = 0, *, overwrite: bool = False) -> Tensor:
        """A lower bound on each row's linear function, (B, S, n) -> (B, S). It is exact for a box."""
        at_middle = dot(coefficients, self._middle)
        at_centre = dot(coefficients, self.centre[:, None]) if self.ball else at_middle
        sizes = coefficients.abs_() if overwrite and not at_middle.requires_grad else coefficients.abs()
        rounding = roundoff * self._size
        in_box = at_middle - dot(sizes, self._radius + rounding if roundoff else self._radius)
        if self.ball is None:
            return in_box
        reach = self._eps(sizes) * self.ball.dual_norm(sizes.flatten(0, 1)).view(sizes.shape[:2])
        return in_box.maximum(at_centre - (1 + roundoff) * reach - dot(sizes, rounding))

    def minimiser(self, coefficients: Tensor) -> Tensor:
        """The point, of the box or of the ball, that gave `minimum`."""
        corner = torch.addcmul(self._middle, coefficients.sign(), self._radius, value=-1)
        if self.ball is None:
            return corner
        direction = self.ball.steepest(coefficients.flatten(0, 1)).view(coefficients.shape)
        on_ball = self.centre[:, None] - self._eps(coefficients)[..., None] * direction
        ball_is_tighter = ((on_ball - corner) * coefficients).sum(-1, keepdim=True) > 0
        return torch.where(ball_is_tighter, on_ball, corner)

    def project(self, points: Tensor) -> Tensor:
        points = points.clamp(self.lower, self.upper)
        return self.ball.project(points, self.centre) if self.ball else points

    def sample(self, count: int) -> Tensor:
        """Points of a region of one row."""
        if self.ball:
            return self.ball.sample(self.centre.expand(count, -1).contiguous())
        return self.lower.lerp(self.upper, torch.rand_like(self.lower.expand(count, -1)))

    def step(self, points: Tensor, gradient: Tensor, share: float) -> Tensor:
        """Up the gradient, by a share of the region's radius."""
        if self.ball:
            return self.project(self.ball.step(points, gradient, share))
        return self.project(torch.addcmul(points, gradient.sign(), self._radius[:, 0], value=share))

    def _eps(self, coefficients: Tensor) -> Tensor:
        assert self.ball
        return torch.as_tensor(self.ball.eps).to(coefficients.dtype)[:, None]


@dataclass
class IntermediateBounds:
    """For each node, a box that holds its value over the region: lists by node, of (B, size) tensors."""

    region: Region
    lower: list[Tensor] = field(default_factory=list)
    upper: list[Tensor] = field(default_factory=list)
    noise: list[Tensor] = field(default_factory=list)
    """Bounds the rounding error of carrying a unit coefficient from this node back to the nearest activations."""

    def __getitem__(self, index: Tensor | slice) -> "IntermediateBounds":
        lower, upper, noise = ([box[index] for box in boxes] for boxes in (self.lower, self.upper, self.noise))
        return IntermediateBounds(self.region[index], lower, upper, noise)

    def magnitude(self, node: int) -> Tensor:
        return torch.maximum(-self.lower[node], self.upper[node])

    def narrow(self, node: int, lower: Tensor, upper: Tensor) -> None:
        """A bound that is NaN says nothing, and is passed over."""
        self.lower[node], self.upper[node] = self.lower[node].fmax(lower), self.upper[node].fmin(upper)
