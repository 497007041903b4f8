"""The L∞, L2 and L1 balls."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from medrobust.errors import InputError, require_choice
from medrobust.threats.base import ThreatModel, parse_eps, per_image

ORDERS = {"linf": math.inf, "l2": 2.0, "l1": 1.0}
_DUAL_ORDERS = {"linf": 1.0, "l2": 2.0, "l1": math.inf}
_SYMBOLS = {"linf": "L∞", "l2": "L2", "l1": "L1"}
_CLAUSES = {
    "linf": "every pixel may change by up to {} out of 255",
    "l2": "the root of the summed squares of all pixels' changes may reach {}",
    "l1": "the changes of all pixels may add up to {}",
}

Patch = tuple[slice, ...]


@dataclass(frozen=True)
class Threat(ThreatModel):
    """An Lp ball of radius `eps` around each image, cut to the box [0, 1].

    Args:
        eps: The radius, where pixels run from 0 to 1. A number, or a tensor with one value or one for each image.
        norm: "linf", "l2" or "l1".

    Raises:
        InputError: If the norm is unknown, or a radius is negative or not finite.
    """

    eps: float | Tensor = 0.0
    norm: str = "linf"

    def __post_init__(self) -> None:
        require_choice("norm", self.norm, ORDERS)
        if not isinstance(self.eps, Tensor):
            object.__setattr__(self, "eps", parse_eps(self.eps))
        self.require_valid()

    @property
    def symbol(self) -> str:
        return _SYMBOLS[self.norm]

    @property
    def is_sparse(self) -> bool:
        """Whether a steepest step moves only a few pixels."""
        return self.norm == "l1"

    def describe(self) -> str:
        return _CLAUSES[self.norm].format(in_grey_levels(float(self.eps)))

    def is_in(self, norm: str | None) -> bool:
        """Whether this is the ball that some method needs.

        Args:
            norm: "linf", "l2" or "l1". None stands for any ball.
        """
        return norm in (None, self.norm)

    def require_plausible(self) -> None:
        """Refuse a radius that was given in grey levels by mistake."""
        eps = float(self.eps)
        if self.norm == "linf" and eps >= 1:
            raise InputError(f"ε = {eps:g} allows any image, since pixels run from 0 to 1. Did you mean {eps:g}/255?")

    def origin(self, x: Tensor) -> Tensor:
        return x

    def apply(self, point: Tensor, x: Tensor) -> Tensor:
        return point

    def pull_back(self, gradient: Tensor, point: Tensor, x: Tensor) -> Tensor:
        return gradient

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return self.size(point - x)

    def within_box(self) -> "Threat | None":
        """What still constrains a point that lies within `eps` of the image in every pixel: this ball, or nothing."""
        return None if self.norm == "linf" else self

    def size(self, delta: Tensor) -> Tensor:
        """Each perturbation's norm, (N,).

        Args:
            delta: The perturbations, (N, ...).
        """
        return torch.linalg.vector_norm(delta.flatten(1), ORDERS[self.norm], dim=1)  # type: ignore[no-any-return]

    def dual_norm(self, gradient: Tensor) -> Tensor:
        """The most that a linear function can rise over the unit ball, (N,).

        Args:
            gradient: That function's gradient for each image, (N, ...).
        """
        flat = gradient.flatten(1)
        if self.norm == "linf":
            return flat.abs().sum(1)  # several times faster than vector_norm on the CPU
        return torch.linalg.vector_norm(flat, _DUAL_ORDERS[self.norm], dim=1)  # type: ignore[no-any-return]

    def steepest(self, gradient: Tensor) -> Tensor:
        """The point of the unit ball at which `dual_norm` is reached.

        Args:
            gradient: The linear function's gradient for each image, (N, ...).
        """
        if self.norm == "l2":
            return _unit(gradient)
        if self.norm == "linf":
            return gradient.sign()
        flat = gradient.flatten(1)
        return (flat.sign() * torch.zeros_like(flat).scatter_(1, flat.abs().argmax(1, True), 1)).view(gradient.shape)

    def step(self, point: Tensor, gradient: Tensor, rel_step_size: float | Tensor) -> Tensor:
        share = per_image(rel_step_size, point) if isinstance(rel_step_size, Tensor) else rel_step_size
        length = self.eps_like(point) * share
        if self.norm == "linf":
            return torch.addcmul(point, gradient.sign(), length)
        # These balls share one budget among the pixels, so none is spent pushing against the box.
        room = torch.where(gradient > 0, 1 - point, point)
        gradient = gradient * (room > 0)
        if self.norm == "l2":
            return point + length * _unit(gradient)
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        ranked_room = room.flatten(1).gather(1, order)
        budget_left = length.reshape(-1, 1) - (ranked_room.cumsum(1) - ranked_room)
        moves = torch.minimum(ranked_room, budget_left.clamp_min(0))
        return point + gradient.sign() * torch.empty_like(moves).scatter_(1, order, moves).view(point.shape)

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        radius = self.eps_like(x)
        if self.norm == "linf":
            return (point - x).clamp_(-radius, radius).add_(x).clamp_(0, 1)
        # Shrinking towards x cannot leave the box, so the box comes first.
        delta = point.clamp(0, 1) - x
        if self.norm == "l2":
            length = per_image(self.size(delta), x)
            delta = delta * torch.where(length > radius, radius / length, 1)
        else:
            ranked = delta.abs().flatten(1).sort(dim=1, descending=True).values
            counts = torch.arange(1, ranked.shape[1] + 1, device=x.device)
            cut = ((ranked.cumsum(1) - radius.reshape(-1, 1)) / counts).amax(1).clamp_min(0)
            delta = delta.sign() * (delta.abs() - per_image(cut, x)).clamp_min(0)
        return (x + delta).clamp_(0, 1)

    def fill(self, point: Tensor, x: Tensor, pattern: Tensor) -> Tensor:
        """Add as much of a pattern as the ball has room for, and return the new images.

        Args:
            point: The images so far. They must equal `x` wherever `pattern` is not zero.
            x: The clean images.
            pattern: The direction to add, with values of -1, 0 or 1.
        """
        room = self.eps_like(x)
        if self.norm != "linf":
            order, used = ORDERS[self.norm], per_image(self.size(point - x), x)
            room = (room**order - used**order).clamp_min(0) ** (1 / order) / per_image(self.size(pattern), x)
        return torch.addcmul(point, pattern, room).clamp_(0, 1)

    def sample(self, x: Tensor) -> Tensor:
        """A uniform draw from the ball around each image, clipped to the box."""
        if self.norm == "linf":
            delta = torch.empty_like(x).uniform_(-1, 1)
        else:
            direction = torch.randn_like(x)
            if self.norm == "l1":
                direction = direction.sign() * torch.empty_like(x).exponential_()
            length = torch.rand(len(x), device=x.device, dtype=x.dtype) ** (1 / x[0].numel())
            delta = direction * per_image(length / self.size(direction), x)
        return delta.mul_(self.eps_like(x)).add_(x).clamp_(0, 1)

    def redraw(self, point: Tensor, x: Tensor, patch: Patch, signs: Tensor, other: Callable[[], Patch]) -> Tensor:
        """Square's move: push one patch as far as the ball allows, and return the new images.

        Args:
            point: The images so far, (N, C, H, W). They are overwritten.
            x: The clean images.
            patch: The slices of the patch.
            signs: The direction for each image and channel, (N, C, 1, 1).
            other: Draws the patch that gives up its share of an L2 or L1 budget.
        """
        if self.norm == "linf":
            is_same = (self.fill(x[patch], x[patch], signs) == point[patch]).flatten(1).all(1)  # would waste a query
            point[patch] = self.fill(x[patch], x[patch], torch.where(per_image(is_same, x), -signs, signs))
            return point
        # A round ball has one budget for all pixels, so another patch gives up some or all of its part.
        pattern, donor = torch.zeros_like(x), other()
        point[donor] = x[donor].lerp(point[donor], max(0.0, 2 * float(torch.rand(())) - 1))
        pattern[patch], point[patch] = signs, x[patch]
        return self.fill(point, x, pattern)


def in_grey_levels(eps: float) -> str:
    levels = f"{255 * eps:.3g}"
    return "1 grey level" if levels == "1" else f"{levels} grey levels"


def _unit(gradient: Tensor) -> Tensor:
    # Scale first: the squares of a very small gradient underflow.
    largest = gradient.abs().flatten(1).amax(1).clamp_min(torch.finfo(gradient.dtype).tiny)
    scaled = gradient / per_image(largest, gradient)
    return scaled / per_image(scaled.flatten(1).norm(dim=1).clamp_min(1e-12), gradient)
